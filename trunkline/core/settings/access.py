"""Settings for tokens and rules."""

from dataclasses import dataclass
from pathlib import Path

from trunkline.core.settings.http import HttpSettings
from trunkline.core.settings.kinds import Secret


@dataclass(frozen=True, kw_only=True)
class RuleFile:
    load_file: Path
    enable: bool = True
    deny_if_no_match: bool = True


@dataclass(frozen=True, kw_only=True)
class AccessSettings(HttpSettings):
    enable_auth: bool | None = None
    jwt_secret: Secret | None = None
    jwks_url: str | None = None
    jwt_audience: tuple[str, ...] = ()
    jwt_issuer: str | None = None

    broker_suggested_server_name: RuleFile | None = None
    broker_suggested_server_name_filters: RuleFile | None = None
    mcp_client_rbac: RuleFile | None = None
    http_client_rules: RuleFile | None = None

    @property
    def auth_enabled(self) -> bool:
        """Whether HTTP callers need a token."""
        if self.enable_auth is None:
            return bool(self.jwt_secret or self.jwks_url)
        return self.enable_auth

    def check(self) -> None:
        pass
