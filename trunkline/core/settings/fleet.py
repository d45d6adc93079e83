"""Settings of the broker connection and of the devices behind it."""

from dataclasses import dataclass
from pathlib import Path

from trunkline.core.settings.kinds import Secret
from trunkline.core.settings.node import NodeSettings


@dataclass(frozen=True, kw_only=True)
class FleetSettings(NodeSettings):
    broker_url: tuple[Secret, ...] | None = None  # One address, or several to fail over between.
    broker_cafile: Path | None = None
    broker_certfile: Path | None = None
    broker_keyfile: Path | None = None
    broker_topic_prefix: str = "$mcp-"
    serve_mqtt: bool | None = None

    @property
    def serves_mqtt(self) -> bool:
        """Whether the upstreams are offered to MQTT clients."""
        return self.broker_url is None if self.serve_mqtt is None else self.serve_mqtt

    def check(self) -> None:
        pass
