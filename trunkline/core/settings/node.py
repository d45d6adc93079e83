"""Settings that every process of a node shares."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from trunkline.core.settings.kinds import Duration, Secret, SettingError, Size


@dataclass(frozen=True, kw_only=True)
class NodeSettings:
    # Where the settings came from: set by the loader, not keys.
    config_file: Path | None = None
    config_dir: Path = Path()

    state_dir: Path = Path(".trunkline")
    call_timeout: Duration = 60.0
    max_message_size: Size = 16 * 2**20
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    audit: bool = True
    audit_arguments: bool = False
    otel_endpoint: str | None = None

    cluster_secret: Secret | None = None
    node_name: str = "local"  # In a cluster, the loader's default is unique to host and state_dir.
    node_address: str = "127.0.0.1"

    def check(self) -> None:
        if self.cluster_secret is not None and len(self.cluster_secret) < 32:
            raise SettingError(
                "cluster_secret", "needs at least 32 characters; try `openssl rand -hex 32`"
            )
