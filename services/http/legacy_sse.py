"""The 2024-11-05 transport: one stream a session, and POSTs that may reach any front end."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from trunkline.actors.edge.announcer import Announcer
from trunkline.actors.edge.switchboard import Switchboard
from trunkline.actors.process import Process
from trunkline.core import jsonrpc, wire
from trunkline.core.jsonrpc import INVALID_REQUEST, RpcError
from trunkline.core.outcomes import OUTCOME_KEY
from trunkline.mesh.port import Peer
from trunkline.net.scope import Action, Scope
from trunkline.services.http.connection import JSON, Connection, Request
from trunkline.services.http.sinks import OnStream, refuse
from trunkline.services.http.streamable import Streamable, is_batch
from trunkline.services.http.visit import Ticket, Tickets, Visit, new_session

RELAY_TIME = 5.0

_GONE = RpcError(INVALID_REQUEST, "The session's stream has closed: connect again.")


class Relayed:
    """Stands for the connection of a POST that another front end received."""

    def __init__(self, peer: Peer, post: wire.Post) -> None:
        self._peer, self._id = peer, post.id
        self.address, self.deadline = post.address, min(post.deadline, peer.lease)
        self.memo: Any = None

    def respond(self, status: int, headers: bytes = b"", body: bytes = b"") -> None:
        self._peer.send(wire.Posted(self._id, status, body))


class LegacySse:
    def __init__(
        self,
        process: Process,
        scope: Scope,
        board: Switchboard,
        announcer: Announcer,
        streamable: Streamable,
        tickets: Tickets,
        handle: Callable[[Relayed, Request], object],
    ) -> None:
        self._process, self._scope, self._board = process, scope, board
        self._announcer, self._streamable, self._tickets = announcer, streamable, tickets
        self._relayed: dict[int, tuple[Connection | Relayed, bytes, Action, str]] = {}
        board.on_posted, board.on_link_lost = self._on_posted, self._on_link_lost

        def on_post(peer: Peer, post: wire.Post) -> None:
            request = Request(b"POST", post.url, post.headers)
            request.body = post.body
            handle(Relayed(peer, post), request)

        process.port.on(scope, wire.Post, on_post)

    def serve(
        self, connection: Connection | Relayed, request: Request, visit: Visit, trace: bytes | None
    ) -> None:
        ticket = visit.ticket
        if request.method == b"GET" and not ticket and isinstance(connection, Connection):
            self._open(connection, visit)
        elif request.method != b"POST" or not ticket:
            error = RpcError(INVALID_REQUEST, "GET this path, and POST to the URL that it gives.")
            refuse(connection, 405, visit.cors + b"allow: GET\r\n", error)
        elif ticket.holder == self._process.source:
            self._post(connection, request.body, visit, trace)
        else:
            request.headers = request.headers | ({b"traceparent": trace} if trace else {})
            self._relay(connection, request, visit, ticket.holder)

    def _open(self, connection: Connection, visit: Visit) -> None:
        session, identity = new_session(), visit.client.caller.identity
        connection.memo, visit.takes_events = None, True
        visit.client.caller = wire.Caller(identity, session, "2024-11-05")
        self._streamable.listen(connection, visit)
        connection.on_abort = partial(self._streamable.dispatcher.end_session, session)
        text = self._tickets.issue(Ticket(session, holder=self._process.source), identity, None)
        settings = self._process.settings
        if settings.public_url:
            path = urlsplit(settings.public_base).path + settings.sse_path
        else:  # Relative, so that it holds behind a proxy that strips a prefix.
            path = settings.sse_path.rpartition("/")[2]
        connection.event(f"{path}/{text}".encode(), b"endpoint")

    def _post(
        self, connection: Connection | Relayed, body: bytes, visit: Visit, trace: bytes | None
    ) -> None:
        listener = self._announcer.listeners.get(visit.client.caller.session)
        late = isinstance(connection, Relayed) and time.monotonic() > connection.deadline
        if listener is None or late:
            refuse(connection, 404, visit.cors, _GONE)
            return
        visit.client.caller = listener.client.caller  # As `initialize` left it.
        sink, exchange = OnStream(listener.sink), None
        try:
            if is_batch(body):
                self._streamable.batch(body, visit, sink)
            else:
                exchange = self._streamable.read(body, visit, trace, sink)
        except RpcError as error:
            refuse(connection, 400, visit.cors, error)
            return
        connection.respond(202, visit.cors)
        if exchange:
            if exchange.method == "initialize" and not exchange.modern:
                listener.client.caller = exchange.caller
            self._streamable.dispatcher.request(exchange)

    def _relay(
        self, connection: Connection | Relayed, request: Request, visit: Visit, holder: str
    ) -> None:
        link = self._board.links.get(holder)
        if link is None or not link.up:
            refuse(connection, 404, visit.cors, _GONE)
            return
        number, deadline = next(self._board.numbers), time.monotonic() + RELAY_TIME + link.offset
        cancel = self._scope.later(RELAY_TIME + 1, partial(self._give_up, number))
        self._relayed[number] = connection, visit.cors, cancel, holder
        link.send(
            wire.Post(
                number, connection.address, request.url, request.headers, request.body, deadline
            )
        )

    def _on_link_lost(self, holder: str) -> None:
        for number in [number for number, post in self._relayed.items() if post[3] == holder]:
            self._give_up(number)

    def _give_up(self, number: int) -> None:
        error = RpcError(jsonrpc.NOT_COMPLETED, "No answer; it may have run.", _UNKNOWN)
        body = jsonrpc.response(jsonrpc.NULL, error.body(), True)
        self._on_posted(wire.Posted(number, 504, body))

    def _on_posted(self, posted: wire.Posted) -> None:
        if found := self._relayed.pop(posted.id, None):
            connection, cors, cancel, _ = found
            cancel()
            connection.respond(posted.status, cors + (JSON if posted.body else b""), posted.body)


_UNKNOWN = {OUTCOME_KEY: "unknown"}
