"""Where a device on the network finds this host."""

import fcntl
import socket
import sys
from contextlib import suppress

from trunkline.core.addresses import is_loopback
from trunkline.core.settings import Settings

_SIOCGIFADDR = 0x8915 if sys.platform == "linux" else 0xC0206921


def lan_addresses() -> list[str]:
    """This host's IPv4 addresses, in the order of its interfaces; failing that, its name."""
    found = []
    with socket.socket(type=socket.SOCK_DGRAM) as handle:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                request = fcntl.ioctl(handle, _SIOCGIFADDR, name.encode().ljust(64, b"\0"))
                found.append(socket.inet_ntoa(request[20:24]))
    return [address for address in found if not is_loopback(address)] or [socket.gethostname()]


def firmware_urls(settings: Settings) -> list[str]:
    """The gate's listeners as a device must write them, which is never as 0.0.0.0."""
    return [
        str(listener).replace("//0.0.0.0:", f"//{host}:")
        for listener in settings.mqtt_listeners
        for host in (lan_addresses() if listener.host == "0.0.0.0" else [listener.host])
    ]
