"""An MCP server on stdio with the tool `echo`. Its argument is the number of tools to list.

It runs as a script, since gateways start it in a folder and an environment of their own choice.
"""

import os
import sys
from typing import Any

import msgspec
from msgspec import Raw, Struct

VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
ECHO_SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "description": "The text to return."},
        "rows": {"type": "array", "items": {"type": "object"}, "description": "Returned too."},
    },
    "required": ["text"],
}
_PAD_PROPERTIES = {
    "text": {"type": "string", "description": "The text to return."},
    "limit": {"type": "integer", "minimum": 1, "description": "Accepted and ignored."},
    "order": {"type": "string", "enum": ["asc", "desc"], "description": "Also ignored."},
}
_RESULT = b'{"jsonrpc":"2.0","id":%b,"result":%b}'
_TEXT = b'{"jsonrpc":"2.0","id":%b,"result":{"content":[{"type":"text","text":%b}]%b}}'
_UNKNOWN = b'{"jsonrpc":"2.0","id":%b,"error":{"code":-32601,"message":"Method not found"}}'


class Arguments(Struct, frozen=True, gc=False):
    text: Raw = Raw(b'""')
    rows: Raw = Raw()


class Params(Struct, frozen=True, gc=False, rename="camel"):
    arguments: Arguments = Arguments()
    protocol_version: str = ""


class Message(Struct, gc=False):
    id: Raw = Raw()
    method: str = ""
    params: Params = Params()


_decode = msgspec.json.Decoder(Message).decode


def catalogue(count: int) -> list[dict[str, Any]]:
    """`echo`, then tools of about 400 bytes each that do the same."""
    echo = {"name": "echo", "description": "Return the given text.", "inputSchema": ECHO_SCHEMA}
    return [echo] + [
        {
            "name": f"pad_{n:05d}",
            "description": f"Padding tool {n}. It makes the list larger, and returns the text.",
            "inputSchema": ECHO_SCHEMA | {"properties": _PAD_PROPERTIES},
        }
        for n in range(1, count)
    ]


class Echo:
    def __init__(self, tools: int = 1) -> None:
        self._listing = msgspec.json.encode({"tools": catalogue(tools)})

    def answer(self, data: bytes) -> bytes:
        """The response to a message; empty if it needs none."""
        message = _decode(data)
        if message.method == "tools/call":
            arguments = message.params.arguments
            rows = b',"structuredContent":{"rows":%b}' % arguments.rows if arguments.rows else b""
            return _TEXT % (message.id, arguments.text, rows)
        if not message.id or not message.method:
            return b""
        if message.method == "tools/list":
            return _RESULT % (message.id, self._listing)
        if message.method == "ping":
            return _RESULT % (message.id, b"{}")
        if message.method == "initialize":
            wanted = message.params.protocol_version
            hello = {
                "protocolVersion": wanted if wanted in VERSIONS else VERSIONS[-1],
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "echo-server", "version": "1.0.0"},
            }
            return _RESULT % (message.id, msgspec.json.encode(hello))
        return _UNKNOWN % message.id


def serve(echo: Echo) -> None:
    """Answer each batch of input with one write, until stdin closes."""
    partial: list[bytes] = []
    while chunk := os.read(0, 65536):
        partial.append(chunk)
        if b"\n" in chunk:
            *lines, rest = b"".join(partial).split(b"\n")
            partial = [rest] if rest else []
            if replies := [reply for line in lines if line and (reply := echo.answer(line))]:
                sys.stdout.buffer.write(b"\n".join([*replies, b""]))
                sys.stdout.buffer.flush()


if __name__ == "__main__":
    try:
        serve(Echo(int(sys.argv[1])))
    except (BrokenPipeError, KeyboardInterrupt):
        os._exit(0)  # A normal exit would flush the broken pipe again.
