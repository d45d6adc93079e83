"""Runs contestants in turn, so that a change in the machine's speed falls on all alike."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from benchmarks import usage
from benchmarks.load.drive import FAULTS, Lane, Tally, drive
from benchmarks.load.streamable import HttpLane
from benchmarks.load.work import CallError, Echoes, Work
from benchmarks.peers import CONTEXTFORGE, NPM_PROXY, SUPERGATEWAY, Peer
from benchmarks.programs import Counterpart, Program, Trunkline, stdio_server
from benchmarks.results import Measure, Outcome, Run, Series

CONNECTIONS = 32
STDIO_PEERS = (SUPERGATEWAY, NPM_PROXY, CONTEXTFORGE)
PLAIN = {"stdio_servers": {"echo": stdio_server()}}
WARM_UP, NODE_WARM_UP = 0.5, 5.0  # In rounds. Node's compiler needs a few seconds of load, once.
QUALIFYING = 0.6  # A peer below this share of the best peer's score in the warm-up is left out.

AnyLane = TypeVar("AnyLane", bound=Lane)


@dataclass
class Contestant:
    name: str
    program: Program
    load: Callable[[float], Tally]  # Takes the seconds.


class Bench:
    """What a row starts is stopped at its end, but for the peers and the plain Trunkline."""

    def __init__(self, seconds: float, rounds: int, devices: Sequence[int], retained: int) -> None:
        self.seconds, self.rounds, self.devices, self.retained = seconds, rounds, devices, retained
        self._lasting, self._row = ExitStack(), ExitStack()
        self._peers: dict[str, Peer] = {}
        self._plain: Trunkline | None = None
        self._warm: set[Program] = set()
        self._yardsticks: list[str] = []
        self.outcome = Outcome("", "")

    @contextmanager
    def part(self) -> Iterator[None]:
        """Stop, at the end, whatever is started within."""
        outer, self._row = self._row, ExitStack()
        try:
            with self._row:
                yield
        finally:
            self._row = outer

    def clear(self) -> None:
        """Stop what earlier rows left running: it would take a share of PSS's shared pages."""
        self._lasting.close()
        self._peers, self._plain = {}, None

    def keep(self, program: Any) -> None:
        self._row.enter_context(program)

    def trunkline(self, config: dict[str, Any], files: dict[str, Any] | None = None) -> Trunkline:
        gateway = self._row.enter_context(Trunkline(config, files))
        gateway.start()
        return gateway

    def plain(self) -> Trunkline:
        """Trunkline with one stdio server."""
        if self._plain is None:
            gateway = self._lasting.enter_context(Trunkline(PLAIN))
            gateway.start()
            self._plain = gateway
        return self._plain

    def peers(self, names: Iterable[str], **options: Any) -> list[Peer]:
        known, stack = ({}, self._row) if options else (self._peers, self._lasting)
        found = []
        for name in names:
            if name not in known:
                known[name] = stack.enter_context(Peer(name, **options))
            found.append(known[name])
        for peer in found:
            peer.await_port()
        return found

    def counterpart(self, module: str, *arguments: int, port: int = 0) -> Counterpart:
        program = self._row.enter_context(Counterpart(module, *arguments, port=port))
        program.expect()
        return program

    def lanes(self, make: Callable[[], AnyLane], count: int = CONNECTIONS) -> list[AnyLane]:
        lanes = []
        for _ in range(count):
            lanes.append(make())
            self._row.callback(lanes[-1].close)
        return lanes

    def contestant(
        self, program: Program, lanes: Sequence[Lane], work: Work, label: str = ""
    ) -> Contestant:
        name = f"{program.name}, {label}" if label else program.name
        return Contestant(name, program, partial(drive, lanes, work))

    def http(
        self,
        program: Program,
        label: str = "",
        *,
        connections: int = CONNECTIONS,
        headers: dict[str, str] | None = None,
        modern: bool = False,
        work: Work | None = None,
        **payload: Any,
    ) -> Contestant:
        """Load over Streamable HTTP, with a session for each connection. By default, echoes."""
        lanes = self.lanes(lambda: HttpLane(program.port, headers, modern), connections)
        if work is None:
            tool = program.until(lanes[0].tool) if isinstance(program, Trunkline) else "echo"
            work = Echoes([(tool, {})], modern=modern, **payload)
        return self.contestant(program, lanes, work, label)

    def stdio_peers(self) -> list[Contestant]:
        """The peers on HTTP to stdio. After the first contest, only those that came close."""
        makers: dict[str, Callable[[], Contestant]] = {
            peer.name: partial(self.http, peer) for peer in self.peers(STDIO_PEERS)
        }
        supergateway = self._peers[SUPERGATEWAY]

        def one_session() -> Contestant:  # It starts a child for each session, which slows it.
            first = self.lanes(lambda: HttpLane(supergateway.port), 1)[0]
            return self.http(supergateway, "one session", headers=first.headers)

        makers[f"{SUPERGATEWAY}, one session"] = one_session
        return [makers[name]() for name in self._yardsticks or makers]

    def against_stdio_peers(self, *ours: Contestant) -> list[Series]:
        """As `contest`, where the yardstick is the best peer's rate from HTTP to stdio."""
        results = self.contest(ours, self.stdio_peers())
        if not self._yardsticks:
            peers = [each for each in self.outcome.series if not each.ours]
            best = results[-1].median("rate")
            self._yardsticks = [each.name for each in peers if each.median("rate") >= 0.8 * best]
        return results

    def contest(
        self, ours: Sequence[Contestant], peers: Sequence[Contestant] = (), by: Measure = "rate"
    ) -> list[Series]:
        """The series of each of ours, and then, if there are peers, that of the best."""
        for contestant in ours:
            self._run(contestant, self.seconds * WARM_UP)
        entries = [(each, Series(each.name, True)) for each in ours]
        entries += [(each, Series(each.name, False)) for each in self._qualify(peers, by)]
        for turn in range(self.rounds):
            for contestant, series in entries[:: -1 if turn % 2 else 1]:
                series.runs.append(self._run(contestant, self.seconds))
        results = [series for _, series in entries]
        self.outcome.series += results
        rivals = sorted(results[len(ours) :], key=lambda each: -_score(each.median(by), by))
        return results[: len(ours)] + rivals[:1]

    def _qualify(self, peers: Sequence[Contestant], by: Measure) -> list[Contestant]:
        scores = []
        for peer in peers:
            try:
                if (
                    peer.name.startswith((SUPERGATEWAY, NPM_PROXY))
                    and peer.program not in self._warm
                ):
                    self._warm.add(peer.program)
                    self._run(peer, self.seconds * NODE_WARM_UP)
                run = self._run(peer, self.seconds * WARM_UP)
                if run.errors:
                    raise CallError(next(iter(run.errors)))
                scores.append((peer, _score(getattr(run, by), by)))
            except FAULTS as error:
                cause = str(error).removeprefix(f"{peer.name}: ")[:160]
                self.outcome.notes.append(f"{peer.name} is left out, as calls failed: {cause}")
        if peers and not scores:
            raise CallError("no peer could do this work")
        best = max((score for _, score in scores), default=0)
        for peer, score in scores:
            if score < best * QUALIFYING:
                behind = f"{score / best:.0%} of the best peer's score"
                self.outcome.notes.append(f"{peer.name} is left out: {behind} in the warm-up")
        return [peer for peer, score in scores if score >= best * QUALIFYING]

    def _run(self, contestant: Contestant, seconds: float) -> Run:
        processes = usage.members(contestant.program.roots)
        before, own = usage.cpu(processes), time.process_time()
        tally = contestant.load(seconds)
        own = time.process_time() - own
        processes = usage.members(contestant.program.roots)
        calls = len(tally.latencies)
        if not calls or (tally.errors and isinstance(contestant.program, Trunkline)):
            causes = "; ".join(f"{cause} ({n} times)" for cause, n in tally.errors.most_common(2))
            raise CallError(f"{contestant.name}: {causes}")
        split: Counter[str] = Counter()
        for pid, used in usage.cpu(processes).items():
            split[processes[pid]] += round((used - before.get(pid, 0)) * 1e9)
        ordered = sorted(tally.latencies)
        return Run(
            rate=calls / tally.seconds,
            p50=ordered[calls // 2] * 1000,
            p99=ordered[int(0.99 * (calls - 1))] * 1000,
            cpu=split.total() / calls / 1000,
            cpu_by_process={name: used / calls / 1000 for name, used in split.most_common()},
            load_share=own / tally.seconds,
            errors=dict(tally.errors.most_common(3)),
        )

    def times(self, action: Callable[[], object], rounds: int = 0) -> list[float]:
        """The milliseconds that each of several runs takes."""
        values = []
        for _ in range(rounds or self.rounds):
            begin = time.perf_counter()
            action()
            values.append((time.perf_counter() - begin) * 1000)
        return values


def _score(value: float, measure: Measure) -> float:
    return value if measure == "rate" else 1 / value
