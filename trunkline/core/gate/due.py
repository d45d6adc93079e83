"""A call's deadline, from the connector to the gate of the same host.

A broker counts a message's expiry from when it reads it, so one that was frozen passes on calls
that have been reported as failed. The gate drops them by this property, which comes first.
"""

from trunkline.core import topics
from trunkline.core.gate import packets

_DIGITS = 14  # Of Unix time in milliseconds.
_HEAD = packets.write_properties([packets.user_property(topics.DUE, "0" * _DIGITS)])[:-_DIGITS]
_SIZE = len(_HEAD) + _DIGITS


def stamp(deadline: float) -> bytes:
    return b"%b%014d" % (_HEAD, deadline * 1000)


def is_stamped(properties: bytes) -> bool:
    return properties.startswith(_HEAD)


def take(properties: bytes, now: float) -> bytes | None:
    """Stamped properties without their stamp. None if it has passed."""
    return properties[_SIZE:] if properties[:_SIZE] > stamp(now) else None
