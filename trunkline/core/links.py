"""The resource links in a result, respelt so that the client can read them where it called."""

import re
from urllib.parse import quote

from trunkline.core import revisions, routing, uris
from trunkline.core.jsonrpc import Fields, field, raw
from trunkline.core.routing import Destination
from trunkline.core.view import Shelf, View

_is_web = re.compile(r"(?i)https?://").match


def may_stray(view: View, shelf: Shelf) -> bool:
    """Whether a URI of this shelf's, read as it is, could lead to another or to nothing."""
    if shelf.hosted:
        return len(view.resource_servers) > 1
    return view.by_argument or not view.outlook.server


def respell(view: View, source: Destination, version: str, result: Fields) -> None:
    """Edit a tool's or a prompt's result, then put its content in the client's revision."""
    has_link = b'"resource_link"' in bytes(result.get("content", b""))
    if has_link and (blocks := field(result, "content", list[Fields])):
        result["content"] = raw([_respelt(view, source, block) for block in blocks])
    elif "messages" in result and (messages := field(result, "messages", list[Fields])):
        for message in messages:
            if block := field(message, "content", Fields):
                message["content"] = raw(_respelt(view, source, block))
        result["messages"] = raw(messages)
    if version < revisions.LINKS_SINCE:
        revisions.degrade(result, version)


def _respelt(view: View, source: Destination, block: Fields) -> Fields:
    shelf = source.shelf
    if field(block, "type", str) != "resource_link" or not (uri := field(block, "uri", str)):
        return block
    if _is_web(uri) and not (shelf.offer.has_uri(uri) or shelf.offer.could_make(uri)):
        return block  # The client fetches it by itself.
    if shelf.hosted and routing.holders(view, "resources/read", uri) == [shelf]:
        return block
    device = quote(source.target, safe="") if view.by_argument else ""
    return block | {"uri": raw(uris.qualify(shelf.server, uri, device))}
