"""Tools' results: as text for a terminal, and for a call that failed on its way to the gateway."""

from typing import Any

from trunkline.cli.client.gateway import Failed
from trunkline.cli.client.requests import Json
from trunkline.cli.common import printable
from trunkline.core import jsonrpc

OUTCOME = "trunkline/outcome"

_ADVICE = {
    "not_sent": "The call did not run.",
    "unknown": "The call may have run, or may still run: check before repeating it.",
}


def failed_result(error: Failed) -> Json:
    """In the form that the gateway gives its own failures."""
    content = [{"type": "text", "text": f"{error} {_ADVICE[error.outcome]}"}]
    return {"content": content, "isError": True, "_meta": {OUTCOME: error.outcome}}


def text_of(result: Json) -> str:
    content, structured = result.get("content"), result.get("structuredContent")
    if content and isinstance(content, list):
        return "\n".join(map(_describe, content))
    return "" if structured is None else jsonrpc.encode(structured).decode()


def lines(text: str) -> str:
    """Keeps line ends and tabs, and nothing else that could steer a terminal."""
    rows = text.replace("\r\n", "\n").removesuffix("\n").split("\n")
    return "\n".join("\t".join(map(printable, row.split("\t"))) for row in rows)


def _describe(block: Any) -> str:
    if not isinstance(block, dict):
        return str(block)
    inner = block["resource"] if isinstance(block.get("resource"), dict) else block
    if isinstance(text := inner.get("text"), str):
        return text
    about = block.get("type"), inner.get("mimeType"), inner.get("uri")
    return f"[{' '.join(map(str, filter(None, about)))}; --json has it]"
