"""Settings of the gate, where devices and MQTT clients connect."""

from dataclasses import dataclass
from pathlib import Path

from trunkline.core.settings.access import AccessSettings
from trunkline.core.settings.fleet import FleetSettings


@dataclass(frozen=True, kw_only=True)
class GateSettings(AccessSettings, FleetSettings):
    mqtt_address: str | None = "mqtt://127.0.0.1:1883"
    mqtt_password_file: Path | None = None
    mqtt_allow_anonymous: bool = False

    def check(self) -> None:
        pass
