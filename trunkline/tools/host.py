"""`python -m trunkline.tools.host MODULE`: serve a module's `ToolType` over stdio."""

import os
import signal
import sys
import threading
import time
import traceback
from collections import deque
from types import ModuleType
from typing import Any

from trunkline.tools.declare import ToolType
from trunkline.tools.lanes import MAX_THREADS, spawn
from trunkline.tools.modules import LoadError, load_module
from trunkline.tools.server import Call, Session

DEFINES_HOOK = "trunkline/defines_hook"
READ_BYTES = 65536
TICK_SECONDS = 0.002
IDLE_TICKS = 50  # Then the watch sleeps until the next call.
DRAIN_SECONDS = 1.0


class Host:
    """Reads requests, runs them and writes the answers, a batch at a time.

    A change of thread costs more than a quick function does, so the reader runs those itself. If
    one holds it up after all, the watch leaves that thread to it and starts another reader.
    """

    def __init__(self, tools: ToolType, source: int, sink: int, meta: dict[str, Any] | None):
        self._session = Session(tools, self._send, behind_gateway=True, meta=meta)
        self._source, self._sink = source, open(sink, "wb")  # noqa: SIM115
        self._unread = bytearray()
        self._ready: deque[Call] = deque()
        self._answers: deque[bytes] = deque()
        self._writing = threading.Lock()
        self._reader = 0
        # Holds the call that the reader is in. Whoever pops it decides who reads next.
        self._inline: dict[Call, bool] = {}
        self._busy = threading.Event()
        self._batches = 0
        self._ended = False

    def serve(self) -> None:
        """Return when the input has ended."""
        spawn(self._read)
        self._watch()
        deadline = time.monotonic() + DRAIN_SECONDS
        while self._session.calls and time.monotonic() < deadline:
            time.sleep(TICK_SECONDS)
        self._session.close()
        time.sleep(TICK_SECONDS)  # The last call leaves the table just before it is answered.
        self._flush()

    def _watch(self) -> None:
        seen: tuple[Call, ...] = ()
        batches = idle = 0
        while not self._ended:
            time.sleep(TICK_SECONDS)
            current, count = tuple(self._inline), self._batches
            if current and current == seen and self._inline.pop(current[0], False):
                self._reader = 0
                current[0].handler.lane.adopt()
                spawn(self._read)
            idle = 0 if current or batches != count else idle + 1
            seen, batches = current, count
            if idle > IDLE_TICKS:
                self._busy.clear()
                if batches == self._batches and not (self._inline or self._ready or self._ended):
                    self._busy.wait()
                idle = 0

    def _read(self) -> None:
        try:
            self._read_until_replaced()
        except BaseException:  # Out of threads or memory. Deaf, we would only let calls time out.
            traceback.print_exc()
            os._exit(1)

    def _read_until_replaced(self) -> None:
        self._reader = threading.get_ident()
        ready, inline = self._ready, self._inline
        self._flush()
        while True:
            while ready:
                call = ready.popleft()
                lane = call.handler.lane
                if not lane.quick or lane.threads >= MAX_THREADS:
                    lane.submit(call)
                    continue
                inline[call] = True
                call.run()
                if not inline.pop(call, False):
                    self._flush()
                    lane.work()
                    return
            self._flush()
            if not self._take_batch():
                self._ended = True
                self._busy.set()
                self._reader = 0
                return

    def _take_batch(self) -> bool:
        """Read all that has come before running any of it: it may end in a cancellation."""
        data = os.read(self._source, READ_BYTES)
        if b"\n" not in data:
            self._unread += data
            return bool(data)
        *lines, rest = (bytes(self._unread) + data).split(b"\n")
        self._unread[:] = rest
        for line in lines:
            if line and not line.isspace() and (call := self._session.receive(line)):
                self._ready.append(call)
        self._batches += 1
        if not self._busy.is_set():
            self._busy.set()
        return True

    def _send(self, message: bytes) -> None:
        self._answers.append(message)
        if threading.get_ident() != self._reader:
            self._flush()

    def _flush(self) -> None:
        with self._writing:
            if batch := [self._answers.popleft() for _ in range(len(self._answers))]:
                try:
                    self._sink.write(b"\n".join(batch) + b"\n")
                    self._sink.flush()
                except ConnectionError:  # Nobody listens, so nothing more may start.
                    os._exit(1)


def tool_type_of(module: ModuleType, name: str) -> ToolType:
    found = {value for value in vars(module).values() if isinstance(value, ToolType)}
    if not found:
        raise LoadError(f'{name} declares no ToolType: add tools = ToolType("a-name") at its top')
    if len(found) > 1:
        names = ", ".join(sorted(tools.name for tools in found))
        raise LoadError(f"{name} has several ToolTypes ({names}): give each a module of its own")
    return found.pop()


def _claim_stdio() -> tuple[int, int]:
    """Keep the protocol's streams from `print`, `input`, C code and subprocesses."""
    source, sink = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return source, sink


def main(arguments: list[str]) -> int:
    if len(arguments) != 1 or arguments[0].startswith("-"):
        print("usage: python -m trunkline.tools.host MODULE", file=sys.stderr)
        return 2
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    source, sink = _claim_stdio()
    try:
        module = load_module(arguments[0], os.getcwd())
        tools = tool_type_of(module, arguments[0])
    except LoadError as error:
        print(error, file=sys.stderr)
        return 2
    meta = {DEFINES_HOOK: True} if hasattr(module, "on_tools_call") else None
    Host(tools, source, sink, meta).serve()
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
