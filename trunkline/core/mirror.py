"""The `Mcp-*` headers that repeat parts of a modern request's body, for both directions."""

import base64
import binascii
import re
from collections.abc import Iterator
from typing import Any

from trunkline.core import jsonrpc
from trunkline.core.jsonrpc import Fields, field

ANNOTATION = "x-mcp-header"
_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_PLAIN = re.compile(r"([!-~]([ -~]*[!-~])?)?")
_NO_FRACTION = re.compile(r"\.0+$")
_OPEN, _CLOSE = "=?base64?", "?="

# The name after `Mcp-Param-`, and the path of the argument that it repeats.
Mirrors = list[tuple[str, tuple[str, ...]]]


def mirrors(tool: Fields) -> Mirrors:
    """The arguments that a tool wants in headers. Raises ValueError if it asks wrongly."""
    schema = bytes(tool.get("inputSchema", b""))
    if ANNOTATION.encode() not in schema:
        return []
    found = list(_annotated(jsonrpc.decode(schema), ()))
    if len({name.lower() for name, _ in found}) < len(found):
        raise ValueError(f"two properties have the same {ANNOTATION}")
    return found


def _annotated(schema: Any, path: tuple[str, ...]) -> Iterator[tuple[str, tuple[str, ...]]]:
    if not isinstance(schema, dict):
        return
    if ANNOTATION in schema:
        name = schema[ANNOTATION]
        if not (path and isinstance(name, str) and _TOKEN.fullmatch(name)):
            raise ValueError(f"{ANNOTATION} {name!r} is not a header's name")
        types = named if isinstance(named := schema.get("type"), list) else [named]
        if any(kind in types for kind in ("number", "object", "array")):
            raise ValueError(f"{ANNOTATION} {name!r} is not on a string, integer or boolean")
        yield name, path
    if isinstance(properties := schema.get("properties"), dict):
        for key, inner in properties.items():
            yield from _annotated(inner, (*path, key))


def argument(params: Fields, path: tuple[str, ...]) -> str | None:
    """An argument as a header spells it, before encoding. None if it is absent or null."""
    return _spelt(_value(params, path))


def repeats(header: bytes | None, params: Fields, path: tuple[str, ...]) -> bool:
    """Whether a header, or its absence, agrees with an argument. As numbers, 42.0 is 42."""
    value, text = _value(params, path), decode_value(header)
    if value is None:
        return header is None
    if text and type(value) in (int, float):
        text = _NO_FRACTION.sub("", text)
    return text == _spelt(value)


def _value(params: Fields, path: tuple[str, ...]) -> object:
    holder = field(params, "arguments", Fields)
    for key in path[:-1]:
        holder = field(holder, key, Fields)
    return field(holder, path[-1], object)


def _spelt(value: object) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return jsonrpc.encode(value).decode()


def encode_value(text: str) -> str:
    if _PLAIN.fullmatch(text) and not (text.startswith(_OPEN) and text.endswith(_CLOSE)):
        return text
    return _OPEN + base64.b64encode(text.encode()).decode() + _CLOSE


def decode_value(value: bytes | None) -> str | None:
    """None if the header is absent or malformed."""
    if value is None or not value.isascii():
        return None
    text = value.decode()
    if not (text.startswith(_OPEN) and text.endswith(_CLOSE)):
        return text
    try:
        return base64.b64decode(text[len(_OPEN) : -len(_CLOSE)], validate=True).decode()
    except (binascii.Error, UnicodeError):
        return None
