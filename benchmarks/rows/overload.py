"""What becomes of calls past the most that the gateway carries."""

import socket
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import usage
from benchmarks.bench import PLAIN, Bench
from benchmarks.echo import slow
from benchmarks.load.drive import Reader, drive
from benchmarks.load.streamable import HttpLane, Responses
from benchmarks.load.work import CallError, Echoes, Work
from benchmarks.results import Figure, at_least

PLACES = 3072  # One server's share of the default max_calls_in_flight.
EXCESS = 128
_REFUSED = b"refused"


class _Insistent(HttpLane):
    """Takes a 429 for an answer, and so calls again at once."""

    def prepare(self, work: Work) -> dict[socket.socket, Reader]:
        responses = Responses()

        def read(data: bytes) -> bytes | None:
            try:
                return responses.feed(data)
            except CallError:
                if data.startswith(b"HTTP/1.1 429") and b"\nretry-after: " in data.lower():
                    return _REFUSED
                raise

        return dict.fromkeys(super().prepare(work), read)


class _Counted(Echoes):
    refused = 0

    def check(self, reply: bytes, serial: int) -> None:
        if reply is _REFUSED:
            self.refused += 1
        else:
            super().check(reply, serial)


def overload(bench: Bench) -> Iterator[Figure]:
    """Default limits, a slow server with all its places taken, and callers who retry at once."""
    gateway = bench.trunkline(PLAIN, {"mcp_bridge_tools_slow.py": Path(slow.__file__).read_text()})
    (first,) = bench.lanes(lambda: HttpLane(gateway.port), 1)
    gateway.until(lambda: first.tool(slow.NAMES[-1]))
    work = _Counted([(first.tool(name), {}) for name in slow.NAMES])
    lanes = bench.lanes(lambda: _Insistent(gateway.port, first.headers), PLACES + EXCESS)
    sizes, ratios, rates = [sum(usage.pss(gateway.roots).values())], [], []
    for _ in range(2):
        work.refused = 0
        tally = drive(lanes, work, 2 * slow.WAIT - 0.5)
        if tally.errors:
            raise CallError(str(dict(tally.errors.most_common(2))))
        served = len(tally.latencies) - work.refused
        ratios.append(len(tally.latencies) / served)
        rates.append(work.refused / tally.seconds)
        sizes.append(sum(usage.pss(gateway.roots).values()))
    begin = time.perf_counter()
    first.ask("tools/call", {"name": first.tool("echo"), "arguments": {"text": "after"}})
    yield Figure("Overload, the next call", "ms", [(time.perf_counter() - begin) * 1000])
    yield Figure("Overload, calls made for each served", "", ratios, at_least(10))
    yield Figure("Overload, refusals", "a second", rates)
    yield Figure("Overload, more memory after one round", "MiB", [sizes[1] - sizes[0]])
    yield Figure("Overload, more after a second", "MiB", [sizes[2] - sizes[1]])
