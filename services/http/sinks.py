"""The ways in which messages go back to an HTTP client."""

from typing import Protocol

from trunkline.actors.edge.exchange import Exchange, Sink
from trunkline.core import jsonrpc
from trunkline.core.jsonrpc import RpcError
from trunkline.services.http.connection import JSON, RETRY, Connection
from trunkline.services.http.visit import Visit

MAX_GATHERED = 256 * 2**20  # By all the batches of a front end.
SMALL_RESPONSE = 4096  # Always has room, so that a failure keeps its true outcome.

_MODERN_STATUS = {
    jsonrpc.METHOD_NOT_FOUND: 404,
    jsonrpc.HEADER_MISMATCH: 400,
    jsonrpc.MISSING_CAPABILITY: 400,
    jsonrpc.UNSUPPORTED_VERSION: 400,
}


class Responder(Protocol):
    def respond(self, status: int, headers: bytes = b"", body: bytes = b"") -> None: ...


def refuse(responder: Responder, status: int, headers: bytes, error: RpcError) -> None:
    body = jsonrpc.response(error.request_id, error.body(), True)
    responder.respond(status, JSON + headers, body)


class Response:
    """The response to one POST: plain JSON, unless something has to go ahead of it.

    Once it is finished it writes nothing: the connection may be serving another caller by then.
    """

    __slots__ = ("_connection", "_finished", "_visit", "headers", "modern")

    def __init__(self, connection: Connection, visit: Visit) -> None:
        self._connection, self._visit, self.modern = connection, visit, False
        self.headers, self._finished = visit.cors, False
        connection.on_slow = self.stream

    def stream(self) -> bool:
        if self._visit.takes_events and not self._connection.streaming:
            self._connection.start_events(self.headers)
        return self._visit.takes_events

    def send(self, data: bytes) -> bool:
        if self._finished or self._connection.stream.closed or not self.stream():
            return False
        self._connection.event(data)
        return True

    def finish(self, data: bytes, code: int = 0) -> None:
        connection, self._finished = self._connection, True
        status = _MODERN_STATUS.get(code, 200) if self.modern else 200
        if not connection.streaming:
            if code == jsonrpc.OVERLOADED:
                connection.respond(429, JSON + RETRY + self.headers, data)
                return
            if status != 200 or (data and self._visit.takes_json):
                connection.respond(status, JSON + self.headers, data)
                return
        if self.stream():
            if data:
                connection.event(data)
            connection.end_events()
        else:
            connection.respond(202, self.headers)


class Batches:
    """What they hold while they wait for their last responses."""

    def __init__(self, max_message: int) -> None:
        self.limit, self.size = max_message, 0


class Batch:
    """Gathers the responses to a 2025-03-26 batch into one array."""

    def __init__(self, sink: Sink, batches: Batches) -> None:
        self._sink, self._batches = sink, batches
        self._waiting, self._size = 1, 0
        self._responses: list[bytes] = []

    def expect(self, exchange: Exchange | None = None) -> None:
        self._waiting += 1
        if exchange:
            exchange.sink = _InBatch(self, exchange)

    def has_room(self, size: int) -> bool:
        limit, gathered = self._batches.limit, self._batches.size
        fits = not self._size or self._size + size <= limit  # Our own lists may be larger.
        return fits and gathered + size <= max(MAX_GATHERED, limit)

    def seal(self) -> bool:
        """Nothing more is expected. False if nothing was, in which case the sink is left alone."""
        if self._waiting == 1 and not self._responses:
            return False
        self.finish(b"")
        return True

    def send(self, data: bytes) -> bool:
        return self._sink.send(data)

    def finish(self, data: bytes, code: int = 0) -> None:
        self._waiting -= 1
        if data:
            self._responses.append(data)
            self._size += len(data)
            self._batches.size += len(data)
        if not self._waiting:
            self._batches.size -= self._size
            responses, self._responses = self._responses, []
            self._sink.finish(b"[%b]" % b",".join(responses) if responses else b"")


class _InBatch:
    """Puts a failure in the place of a response that its batch has no room for."""

    def __init__(self, batch: Batch, exchange: Exchange) -> None:
        self._batch, self._exchange = batch, exchange

    def send(self, data: bytes) -> bool:
        return self._batch.send(data)

    def finish(self, data: bytes, code: int = 0) -> None:
        batch, exchange = self._batch, self._exchange
        exchange.sink = batch  # Or the two would keep each other, and the params, alive.
        if len(data) <= SMALL_RESPONSE or batch.has_room(len(data)):
            batch.finish(data)
        else:
            stand_in = Exchange(exchange.client, exchange.id, exchange.method, {}, b"", batch)
            reason = "The batch has no room for so large a response."
            stand_in.fail("unknown", reason, exchange.request_id)


class OnStream:
    """A request of the 2024-11-05 transport: everything goes on the session's one stream."""

    def __init__(self, stream: Sink) -> None:
        self._stream = stream

    def send(self, data: bytes) -> bool:
        return self._stream.send(data)

    def finish(self, data: bytes, code: int = 0) -> None:
        if data:
            self.send(data)
