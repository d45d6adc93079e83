"""MCP over legacy SSE, over MQTT and over a child's stdio."""

import socket
import subprocess
import time
from collections.abc import Sequence
from urllib.parse import urljoin, urlsplit

from benchmarks import mqtt
from benchmarks.load import work
from benchmarks.load.drive import Lane, Reader, Tally, await_reply, dial, receive
from benchmarks.load.streamable import Responses, event_data, template
from benchmarks.load.work import CallError, Work, serials


class SseLane(Lane):
    """A call is over when both its POST is accepted and its reply has come on the stream."""

    def __init__(self, port: int) -> None:
        self._port, self._stream, self._events = port, dial(port), Responses()
        self._rest = b""
        self._stream.sendall(template("GET", "/sse", port, {}) % (0, b""))
        url = urlsplit(urljoin("/sse", await_reply(self._stream, self._event).decode()))
        self._request = template("POST", url.path + (url.query and f"?{url.query}"), port, {})
        self._post, serial = dial(port), next(serials)
        self.send(work.request(serial, "initialize", work.HELLO))
        await_reply(self._post, Responses().feed)
        work.result(await_reply(self._stream, self._event), serial)
        self.send(work.INITIALIZED)
        await_reply(self._post, Responses().feed)

    def prepare(self, work: Work) -> dict[socket.socket, Reader]:
        self._post.close()
        self._post, self._responses = dial(self._port), Responses()
        return {self._post: self._on_response, self._stream: self._on_event}

    def send(self, request: bytes) -> None:
        self._reply: bytes | None = None
        self._accepted = False
        self._post.sendall(self._request % (len(request), request))

    def close(self) -> None:
        self._post.close()
        self._stream.close()

    def _event(self, data: bytes) -> bytes | None:
        self._events.feed(data)
        received = self._rest + b"".join(self._events.pieces)
        self._events.pieces.clear()
        *events, self._rest = received.replace(b"\r\n", b"\n").split(b"\n\n")
        for event in events:
            if b"data:" in event and b'"method":' not in event:
                return event_data(event + b"\n")
        return None

    def _on_event(self, data: bytes) -> bytes | None:
        self._reply = self._event(data) or self._reply
        return self._reply if self._accepted else None

    def _on_response(self, data: bytes) -> bytes | None:
        self._accepted = self._responses.feed(data) is not None
        return self._reply if self._accepted else None


class MqttLane(Lane):
    """A client that finds a server of the given name, and opens a session with it."""

    def __init__(self, port: int, name: str) -> None:
        own_id, serial = b"client-%d" % next(serials), next(serials)
        self._sock, self._rest = dial(port), b""
        self._sock.sendall(mqtt.connect(own_id, mqtt.CLIENT))
        _await_connack(self._sock)
        self._sock.sendall(mqtt.subscribe(b"$mcp-server/presence/+/" + name.encode()))
        presence = await_reply(self._sock, self._publish)
        server = mqtt.read_publish(presence)[0].removeprefix(b"$mcp-server/presence/")
        topic, properties = b"$mcp-rpc/%b/%b" % (own_id, server), mqtt.sent_by(mqtt.CLIENT, own_id)
        hello = work.request(serial, "initialize", work.HELLO)
        control = mqtt.publish(b"$mcp-server/" + server, properties, hello)
        self._sock.sendall(mqtt.subscribe(topic) + control)
        self._head = mqtt.string(topic) + properties
        work.result(await_reply(self._sock, self._reply), serial)
        self.send(work.INITIALIZED)

    def prepare(self, work: Work) -> dict[socket.socket, Reader]:
        return {self._sock: self._reply}

    def send(self, request: bytes) -> None:
        self._sock.sendall(b"\x30" + mqtt.sized(self._head + request))

    def close(self) -> None:
        self._sock.close()

    def _publish(self, data: bytes) -> bytes | None:
        packets, self._rest = mqtt.split(self._rest + data)
        found = None
        for kind, body in packets:
            if kind == mqtt.PUBLISH and b'"method":"notifications/tools/' not in body:
                found = body
        return found

    def _reply(self, data: bytes) -> bytes | None:
        body = self._publish(data)
        return mqtt.read_publish(body)[2] if body and body.startswith(b"$mcp-rpc/", 2) else None


def _await_connack(sock: socket.socket) -> None:
    packets, rest = mqtt.split(receive(sock))
    while not packets:
        packets, rest = mqtt.split(rest + receive(sock))
    kind, body = packets[0]
    if kind != mqtt.CONNACK or body[1]:
        raise CallError(f"the connection was refused: {body[:120]!r}")


def connects(port: int, at_once: int, seconds: float) -> Tally:
    """Connect and disconnect, each time under a new id, so that no verdict can be remembered."""
    tally, begin = Tally(), time.perf_counter()
    while tally.seconds < seconds:
        batch = []
        for _ in range(at_once):
            started, sock = time.perf_counter(), dial(port)
            sock.sendall(mqtt.connect(b"client-%d" % next(serials), mqtt.CLIENT))
            batch.append((started, sock))
        for started, sock in batch:
            with sock:
                _await_connack(sock)
                tally.latencies.append(time.perf_counter() - started)
                sock.sendall(mqtt.DISCONNECT)
        tally.seconds = time.perf_counter() - begin
    return tally


class StdioLane(Lane):
    """A client that starts its server as a child."""

    def __init__(self, command: Sequence[str]) -> None:
        self._sock, theirs = socket.socketpair()
        with theirs:
            self.child = subprocess.Popen(command, stdin=theirs.fileno(), stdout=theirs.fileno())
        self._sock.settimeout(30)
        self._rest, serial = b"", next(serials)
        self.send(work.request(serial, "initialize", work.HELLO))
        work.result(await_reply(self._sock, self._reply), serial)
        self.send(work.INITIALIZED)

    def prepare(self, work: Work) -> dict[socket.socket, Reader]:
        return {self._sock: self._reply}

    def send(self, request: bytes) -> None:
        self._sock.sendall(request + b"\n")

    def close(self) -> None:
        self._sock.close()
        self.child.kill()
        self.child.wait()

    def _reply(self, data: bytes) -> bytes | None:
        *lines, self._rest = (self._rest + data).split(b"\n")
        return next((line for line in lines if b'"method":' not in line), None)
