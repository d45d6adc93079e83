"""Echo devices, each on an MQTT connection of its own. Arguments: the port and their number.

Prints a line each time that all are connected and announced. A device that is cut off connects
again after a second.
"""

import select
import socket
import sys
import time
from collections import deque
from functools import cache

import msgspec

from benchmarks import mqtt
from benchmarks.echo.stdio import Echo, catalogue

TYPES, TOOLS = 20, 10
CONNECTING_AT_ONCE = 64  # Below Mosquitto's listen backlog, past which a connect waits a second.
RETRY_DELAY = 1.0
ROLE = {
    "name": "user",
    "description": "",
    "allowed_methods": ["notifications/initialized", "tools/list", "tools/call"],
    "allowed_tools": ["echo"],
    "allowed_resources": [],
}


def device_id(number: int) -> str:
    return f"device-{number:06d}"


def device_type(number: int) -> str:
    return f"fleet/type{number % TYPES:02d}"


def address(number: int) -> bytes:
    """The end of each of a device's topics."""
    return f"{device_id(number)}/{device_type(number)}".encode()


@cache
def _tools(name: str) -> msgspec.Raw:
    tools = [tool | {"title": f"{tool['name']} of {name}"} for tool in catalogue(TOOLS)]
    return msgspec.Raw(msgspec.json.encode(tools))


def presence(number: int) -> bytes:
    name = device_type(number)
    meta = {"room": f"room-{number % 97}", "rbac": {"roles": [ROLE]}, "tools": _tools(name)}
    params = {"server_name": name, "description": f"Echo device {number}", "meta": meta}
    message = {"jsonrpc": "2.0", "method": "notifications/server/online", "params": params}
    properties = mqtt.sent_by(mqtt.SERVER, device_id(number).encode())
    topic = b"$mcp-server/presence/" + address(number)
    return mqtt.publish(topic, properties, msgspec.json.encode(message), retain=True)


class Device:
    sock: socket.socket

    def __init__(self, number: int) -> None:
        own_id, self._address = device_id(number).encode(), address(number)
        self.connect = mqtt.connect(own_id, mqtt.SERVER, b"$mcp-server/presence/" + self._address)
        filters = b"$mcp-server/" + self._address, b"$mcp-rpc/+/" + self._address
        self.announce = mqtt.subscribe(*filters) + presence(number)
        self._properties = mqtt.sent_by(mqtt.SERVER, own_id)
        self.rest = b""
        self.online = False

    def answer(self, body: bytes, echo: Echo) -> bytes:
        topic, properties, payload = mqtt.read_publish(body)
        if not topic.startswith(b"$mcp-rpc/"):
            value = properties.partition(mqtt.CLIENT_ID)[2]
            topic = b"$mcp-rpc/%b/%b" % (value[2 : 2 + int.from_bytes(value[:2])], self._address)
        reply = echo.answer(payload)
        return reply and mqtt.publish(topic, self._properties, reply)


class Fleet:
    def __init__(self, port: int, count: int) -> None:
        self._port, self._count, self._online = port, count, 0
        self._waiting = deque((0.0, Device(number)) for number in range(count))
        self._connected: dict[int, Device] = {}
        self._poller, self._echo = select.epoll(), Echo(TOOLS)

    def run(self) -> None:
        print("starting", flush=True)
        while True:
            while self._waiting and self._waiting[0][0] <= time.monotonic():
                if len(self._connected) - self._online >= CONNECTING_AT_ONCE:
                    break
                self._connect(self._waiting.popleft()[1])
            for fd, _ in self._poller.poll(0.02 if self._waiting else None):
                device = self._connected[fd]
                try:
                    self._read(device)
                except ConnectionError:
                    del self._connected[fd]
                    self._drop(device)

    def _connect(self, device: Device) -> None:
        sock = device.sock = socket.socket()
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            sock.connect(("127.0.0.1", self._port))
            sock.sendall(device.connect)
        except ConnectionError:
            self._drop(device)
            return
        self._connected[sock.fileno()] = device
        self._poller.register(sock, select.EPOLLIN)

    def _drop(self, device: Device) -> None:
        device.sock.close()
        self._online -= device.online
        device.online, device.rest = False, b""
        self._waiting.append((time.monotonic() + RETRY_DELAY, device))

    def _read(self, device: Device) -> None:
        data = device.sock.recv(65536)
        if not data:
            raise ConnectionError
        packets, device.rest = mqtt.split(device.rest + data)
        output = []
        for kind, body in packets:
            if kind == mqtt.PUBLISH:
                output.append(device.answer(body, self._echo))
            elif kind == mqtt.CONNACK and not body[1]:
                output.append(device.announce)
            elif kind == mqtt.SUBACK:
                device.online = True
                self._online += 1
                if self._online == self._count:
                    print("ready", flush=True)
        if reply := b"".join(output):
            device.sock.sendall(reply)


if __name__ == "__main__":
    Fleet(int(sys.argv[1]), int(sys.argv[2])).run()
