"""What a function returns, as an encoded MCP result."""

from typing import Any

import msgspec

encode = msgspec.json.Encoder(enc_hook=str).encode


def of_tool(value: Any) -> bytes:
    """A dict with a `content` list as it is; anything else as text, an item per list element."""
    if _is_result(value, "content"):
        return encode(value)
    return encode({"content": [_text_item(item) for item in _items(value)]})


def of_failed_tool(message: str) -> bytes:
    return encode({"content": [_text_item(message)], "isError": True})


def of_resource(uri: str, mime_type: str | None, value: Any) -> bytes:
    if _is_result(value, "contents"):
        return encode(value)
    if isinstance(value, bytes | bytearray):  # msgspec writes them in base64.
        body: dict[str, Any] = {"mimeType": mime_type or "application/octet-stream", "blob": value}
    else:
        usual = "text/plain" if isinstance(value, str) else "application/json"
        body = {"mimeType": mime_type or usual, "text": _text(value)}
    return encode({"contents": [{"uri": uri} | body]})


def of_prompt(value: Any) -> bytes:
    if _is_result(value, "messages"):
        return encode(value)
    return encode({"messages": [_message(item) for item in _items(value)]})


def _message(item: Any) -> dict[str, Any]:
    if not (isinstance(item, dict) and "role" in item):
        return {"role": "user", "content": _text_item(item)}
    content = item["content"]
    return item if isinstance(content, dict) else item | {"content": _text_item(content)}


def _is_result(value: Any, key: str) -> bool:
    return isinstance(value, dict) and isinstance(value.get(key), list)


def _items(value: Any) -> list[Any] | tuple[Any, ...]:
    if value is None:
        return ()
    return value if isinstance(value, (list, tuple)) else (value,)


def _text_item(value: Any) -> dict[str, str]:
    return {"type": "text", "text": _text(value)}


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    # JSON would turn `inf` and `nan` into null.
    return str(value) if isinstance(value, float) else encode(value).decode()
