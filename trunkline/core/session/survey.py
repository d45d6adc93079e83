"""Fetches everything that a server lists, to the last page."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec import Raw

from trunkline.core import intake, jsonrpc, revisions, wire
from trunkline.core.entries import Listing
from trunkline.core.jsonrpc import Fields, field

if TYPE_CHECKING:
    from trunkline.core.session.session import Session

MAX_PAGES = 1000
MAX_BYTES = 32 * 2**20  # Of all of one server's lists.

Items = dict[str, list[Raw]]  # By list method.


def make_listing(
    hello: Fields,
    items: Items,
    check_tool: intake.Check = intake.check_tool,
    limit: int = intake.MAX_ITEMS,
) -> Listing:
    notes: list[str] = []

    def admit(method: str, kind: str, check: intake.Check | None = None) -> bytes:
        key = revisions.LISTS[method][1]
        return intake.admit(items.get(method, []), kind, key, notes, check, limit)

    return Listing(
        jsonrpc.one_line(jsonrpc.encode(hello)),
        admit("tools/list", "tool", check_tool),
        admit("prompts/list", "prompt"),
        admit("resources/list", "resource"),
        admit("resources/templates/list", "template"),
        tuple(notes),
    )


class Survey:
    """Calls `done(items, problem)` once. Only a failure to list tools is a problem."""

    def __init__(
        self,
        session: Session,
        done: Callable[[Items, str], object],
        methods: list[str] | None = None,
        max_bytes: int = MAX_BYTES,
    ) -> None:
        """By default, asks for the lists that the server's capabilities declare."""
        self._session, self._done, self._max_bytes = session, done, max_bytes
        if methods is None:
            declared = session.capabilities or {"tools": {}}
            methods = [name for name in revisions.LISTS if name.split("/")[0] in declared]
        self._methods = list(methods)
        self._items: Items = {}
        self._pages = self._bytes = 0
        self._cursors: set[str] = set()
        self._ask(None)

    def _ask(self, cursor: str | None) -> None:
        if self._methods:
            params = {} if cursor is None else {"cursor": cursor}
            self._session.request(self._methods[0], params, self._on_page)
        else:
            self._done(self._items, "")

    def _on_page(self, reply: wire.Reply | wire.Failed) -> None:
        method, cursor = self._methods[0], None
        if isinstance(reply, wire.Failed):
            problem = reply.reason
        elif reply.status == wire.Status.ERROR:
            problem = reply.body[:300].decode(errors="replace")
        elif self._bytes + len(reply.body) > self._max_bytes:
            problem = f"it goes on past {self._max_bytes >> 20} MiB"
        else:
            page = jsonrpc.decode_fields(reply.body)
            found = field(page, revisions.LISTS[method][0], list[Raw])
            self._pages, self._bytes = self._pages + 1, self._bytes + len(reply.body)
            cursor = field(page, "nextCursor", str)
            # An empty cursor is a cursor since 2026-07-28, yet some servers end a list with it.
            if "" in self._cursors and cursor in self._cursors:
                found, cursor = [], None
            elif not cursor and self._session.version != revisions.MODERN:
                cursor = None
            self._items.setdefault(method, []).extend(found or ())
            problem = "the reply holds no list" if found is None else ""
            if cursor in self._cursors or self._pages > MAX_PAGES:
                problem = f"it goes on past {MAX_PAGES} pages, or loops"
        if self._session.closed or (problem and method == "tools/list"):
            self._done(self._items, f"{method} failed: {problem}")
        elif cursor is not None and not problem:
            self._cursors.add(cursor)
            self._ask(cursor)
        else:
            self._methods.pop(0)
            self._cursors.clear()
            self._ask(None)
