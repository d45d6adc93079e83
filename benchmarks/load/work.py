"""Requests, and the checks of their replies."""

import itertools
import random
from collections.abc import Sequence
from typing import Any, Protocol

import msgspec
from msgspec import Raw, Struct

LEGACY, MODERN = "2025-11-25", "2026-07-28"
CLIENT_INFO = {"name": "benchmark", "version": "1.0.0"}
HELLO = {"protocolVersion": LEGACY, "capabilities": {}, "clientInfo": CLIENT_INFO}
INITIALIZED = b'{"jsonrpc":"2.0","method":"notifications/initialized"}'
_MODERN_META = {
    "io.modelcontextprotocol/protocolVersion": MODERN,
    "io.modelcontextprotocol/clientInfo": CLIENT_INFO,
    "io.modelcontextprotocol/clientCapabilities": {},
}

# Request ids, unique across clients, and long enough not to occur in a reply by chance.
serials = itertools.count(100_000_000)


class CallError(Exception):
    """A reply was missing, malformed or wrong."""


class Work(Protocol):
    method: str
    tool: str

    def request(self, serial: int) -> bytes: ...

    def check(self, reply: bytes, serial: int) -> None:
        """Raise CallError or ValueError unless this is the right answer."""


def request(serial: int | str, method: str, params: dict[str, Any], modern: bool = False) -> bytes:
    params = params | {"_meta": _MODERN_META} if modern else params
    return msgspec.json.encode({"jsonrpc": "2.0", "id": serial, "method": method, "params": params})


def result(reply: bytes, serial: int) -> dict[str, Any]:
    message = msgspec.json.decode(reply, type=dict[str, Any])
    if message.get("id") != serial or "result" not in message or message["result"].get("isError"):
        raise wrong(reply, serial)
    return dict(message["result"])


def wrong(reply: bytes, serial: int) -> CallError:
    shown = reply[:240].replace(b"%d" % serial, b"ID").decode(errors="replace")
    return CallError(f"wrong reply: {shown}")


class _Content(Struct, gc=False):
    text: str


class _Result(Struct, frozen=True, gc=False, rename="camel"):
    content: tuple[_Content, ...] = ()
    structured_content: Raw = Raw()
    is_error: bool = False


class _Reply(Struct, gc=False):
    id: int | None = None
    result: _Result = _Result()


_decode_reply = msgspec.json.Decoder(_Reply).decode


class Echoes:
    """Calls whose text is unique, and must come back. They go to each of `targets` in turn.

    A target is a tool's name and its further arguments.
    """

    method = "tools/call"

    def __init__(
        self,
        targets: Sequence[tuple[str, dict[str, str]]],
        *,
        modern: bool = False,
        size: int = 32,
        structured: bool = False,
    ) -> None:
        self.tool = targets[0][0]
        self._filler = random.randbytes(12 if structured else size // 2 - 4).hex()[1:]
        rows = {"rows": _rows(size)} if structured else {}
        self._structured = msgspec.json.encode(rows) if structured else b""
        templates = []
        for name, more in targets:
            params = {"name": name, "arguments": {"text": f"@@{self._filler}"} | rows | more}
            text = request("@@", self.method, params, modern).replace(b"%", b"%%")
            templates.append(text.replace(b'"@@"', b"%d").replace(b"@@", b"%d"))
        self._templates = itertools.cycle(templates)

    def request(self, serial: int) -> bytes:
        return next(self._templates) % (serial, serial)

    def check(self, reply: bytes, serial: int) -> None:
        message = _decode_reply(reply)
        found = message.result
        if message.id != serial or found.is_error or not found.content:
            raise wrong(reply, serial)
        if found.content[0].text != f"{serial}{self._filler}":
            raise wrong(reply, serial)
        if self._structured and bytes(found.structured_content) != self._structured:
            decode = msgspec.json.decode
            if decode(found.structured_content) != decode(self._structured):
                raise wrong(reply, serial)


def _rows(size: int) -> list[dict[str, Any]]:
    """Records that encode to about `size` bytes."""

    def row(n: int) -> dict[str, Any]:
        reading = {"value": n % 80 + 0.25, "unit": "kPa", "ok": n % 7 > 0}
        return {"id": 100_000 + n, "name": f"sensor {n:06d}", "tags": ["a", "b"], "last": reading}

    return [row(n) for n in range(size // len(msgspec.json.encode(row(11))))]


class Listings:
    """`tools/list`, which must give `count` echo tools. A reply is parsed only if it is new."""

    method, tool = "tools/list", ""

    def __init__(self, count: int) -> None:
        self._count = count
        self._before = self._after = b""  # A verified reply, around its id.

    def request(self, serial: int) -> bytes:
        return request(serial, self.method, {})

    def check(self, reply: bytes, serial: int) -> None:
        digits = b"%d" % serial
        start = self._before + digits
        same_size = len(reply) == len(start) + len(self._after)
        if self._after and same_size and reply.startswith(start) and reply.endswith(self._after):
            return
        names = [tool["name"] for tool in result(reply, serial)["tools"]]
        count = sum("pad_" in name or name.endswith("echo") for name in names)
        if count != self._count:
            raise CallError(f"{count} tools were listed, and not {self._count}")
        self._before, _, self._after = reply.partition(digits)
