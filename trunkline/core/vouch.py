"""How the gate tells the connector who an MQTT client is, through a broker that others share."""

from trunkline.core.seal import seal, unseal

KEY_PURPOSE = "vouch"


def vouch(key: bytes, identity: str, control_topic: str, client_id: str) -> str:
    """The value of the identity property on a client's `initialize`."""
    return seal(key, identity, f"{client_id}/{control_topic}")


def vouched(key: bytes, value: str, control_topic: str, client_id: str) -> str | None:
    """The identity that the gate vouched for, or None. The topic has the `$mcp-` prefix."""
    return unseal(key, value, str, f"{client_id}/{control_topic}")
