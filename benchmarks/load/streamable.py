"""MCP over Streamable HTTP."""

import socket
from contextlib import suppress
from typing import Any

from httptools import HttpResponseParser

from benchmarks.load import work
from benchmarks.load.drive import FAULTS, Lane, Reader, await_reply, dial
from benchmarks.load.work import CallError, Work, serials


class Responses:
    """Reads a connection's responses. Headers are passed over, which halves the cost."""

    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        self.on_body = self.pieces.append
        self.parser = HttpResponseParser(self)
        self._complete = False

    def on_message_complete(self) -> None:
        self._complete = True

    def feed(self, data: bytes) -> bytes | None:
        """The body, once it is whole; of an event stream, the last message."""
        self.parser.feed_data(data)
        if not self._complete:
            return None
        body, self._complete = b"".join(self.pieces), False
        self.pieces.clear()
        if (status := self.parser.get_status_code()) >= 300:
            raise CallError(f"HTTP {status}: {' '.join(body[:160].decode('latin-1').split())}")
        return body if body[:1] == b"{" else event_data(body)


class _WithSession(Responses):
    session = b""

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"mcp-session-id":
            self.session = value


def event_data(events: bytes) -> bytes:
    """The data of the last event."""
    start = events.rfind(b"\ndata:") + len(b"\ndata:") if b"\ndata:" in events else len(b"data:")
    return events[start : events.find(b"\n", start)].strip()


def template(verb: str, path: str, port: int, headers: dict[str, str]) -> bytes:
    """A request, to be filled in with the body's length and the body."""
    headers = {
        "Host": f"127.0.0.1:{port}",
        "Accept": "application/json, text/event-stream",
        "Content-Type": "application/json",
    } | headers
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    head = f"{verb} {path} HTTP/1.1\r\n{lines}".replace("%", "%%")
    return head.encode() + b"Content-Length: %d\r\n\r\n%b"


class HttpLane(Lane):
    """A session. Each run has a new connection, since servers close those that stand idle."""

    def __init__(self, port: int, headers: dict[str, str] | None = None, modern: bool = False):
        self._port, self._modern = port, modern
        self.headers = dict(headers or {})
        self._sock: socket.socket | None = None
        if modern:
            self.headers["MCP-Protocol-Version"] = work.MODERN
        elif "Mcp-Session-Id" not in self.headers:
            self.headers["MCP-Protocol-Version"] = self.ask("initialize", work.HELLO)[
                "protocolVersion"
            ]
            self._exchange(self._template(), work.INITIALIZED)

    def ask(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        """One request and its result, outside the loop."""
        serial = next(serials)
        body = work.request(serial, method, params, self._modern)
        reply = self._exchange(self._template(method, params.get("name", "")), body)
        return work.result(reply, serial)

    def tool(self, ending: str = "echo") -> str:
        """The name under which the gateway lists a tool."""
        for tool in self.ask("tools/list", {})["tools"]:
            if tool["name"].endswith(ending):
                return str(tool["name"])
        raise CallError(f"no listed tool ends in {ending!r}")

    def listen(self) -> socket.socket:
        """Open the session's stream of notifications."""
        sock = dial(self._port)
        sock.sendall(template("GET", "/mcp", self._port, self.headers) % (0, b""))
        if not (head := sock.recv(65536)).startswith(b"HTTP/1.1 200"):
            sock.close()
            raise CallError(f"no stream: {head[:200]!r}")
        return sock

    def prepare(self, work: Work) -> dict[socket.socket, Reader]:
        if self._sock:
            self._sock.close()
        self._sock, self._request = dial(self._port), self._template(work.method, work.tool)
        self._sendall = self._sock.sendall
        return {self._sock: Responses().feed}

    def send(self, request: bytes) -> None:
        self._sendall(self._request % (len(request), request))

    def close(self) -> None:
        if self._sock:
            self._sock.close()
        if "Mcp-Session-Id" in self.headers:
            with suppress(*FAULTS):
                self._exchange(template("DELETE", "/mcp", self._port, self.headers), b"")

    def _template(self, method: str = "", name: str = "") -> bytes:
        routing = {"Mcp-Method": method, "Mcp-Name": name} if self._modern else {}
        headers = self.headers | {key: value for key, value in routing.items() if value}
        return template("POST", "/mcp", self._port, headers)

    def _exchange(self, request: bytes, body: bytes) -> bytes:
        responses = _WithSession()
        with dial(self._port) as sock:
            sock.sendall(request % (len(body), body))
            reply = await_reply(sock, responses.feed)
        if responses.session:
            self.headers["Mcp-Session-Id"] = responses.session.decode()
        return reply
