"""Large messages, long lists, many connections, and memory."""

from collections.abc import Iterator

from benchmarks import usage
from benchmarks.bench import PLAIN, Bench
from benchmarks.echo.stdio import catalogue
from benchmarks.load.streamable import HttpLane
from benchmarks.load.work import CallError, Echoes, Listings
from benchmarks.peers import CONTEXTFORGE, FASTMCP, NPM_PROXY, PYPI_PROXY, SUPERGATEWAY
from benchmarks.programs import Program, stdio_server
from benchmarks.results import Figure, at_least, at_most, compare
from benchmarks.rows.paths import guarded

SMALL, LARGE = 256 * 2**10, 4 * 2**20
LINEAR = 1.5  # How much more a unit of a large job may cost than a unit of a small one.
IDLE_STREAMS, FURTHER_UPSTREAMS = 5000, 4


def _payloads(bench: Bench, kind: str) -> Iterator[Figure]:
    # supergateway refuses bodies of these sizes.
    programs = bench.peers([FASTMCP, PYPI_PROXY, CONTEXTFORGE, NPM_PROXY])
    per_mib = []
    for label, size in ("256 KiB", SMALL), ("4 MiB", LARGE):
        # One connection, since ContextForge loses large replies that overlap.
        first, *peers = (
            bench.http(each, label, connections=1, size=size, structured=kind == "structured")
            for each in (bench.plain(), *programs)
        )
        ours, peer = bench.contest([first], peers, "cpu")
        yield compare(f"{label} {kind}, CPU a call", "cpu", ours, peer, at_most(0.5))
        per_mib.append([cpu * 2**20 / size for cpu in ours.values("cpu")])
    name = f"4 MiB {kind}, CPU a MiB"
    yield Figure(name, "µs", per_mib[1], at_most(LINEAR), "at 256 KiB", per_mib[0])


def flat(bench: Bench) -> Iterator[Figure]:
    """One long string, there and back."""
    return _payloads(bench, "flat")


def structured(bench: Bench) -> Iterator[Figure]:
    """An array of small nested records, there and back."""
    return _payloads(bench, "structured")


def listing(bench: Bench) -> Iterator[Figure]:
    """`tools/list` with 500 tools, 4 connections: whole, and cut to half by a role."""
    half = [tool["name"] for tool in catalogue(500)[::2]]
    role = {"name": "half", "allowed_methods": "all", "allowed_tools": half}
    config = {"stdio_servers": {"echo": stdio_server(500, rbac={"roles": [role]})}}
    whole = bench.trunkline(config)
    cut, headers = guarded(bench, config, {"rbac": [{"server_name": "echo", "role_name": "half"}]})
    whole.until(HttpLane(whole.port).tool)
    cut.until(HttpLane(cut.port, headers).tool)
    programs = bench.peers([SUPERGATEWAY, NPM_PROXY], tools=500)
    ours, filtered, peer = bench.contest(
        [
            bench.http(whole, connections=4, work=Listings(500)),
            bench.http(cut, "filtered", connections=4, headers=headers, work=Listings(250)),
        ],
        [bench.http(each, connections=4, work=Listings(500)) for each in programs],
    )
    yield compare("tools/list, 500 tools", "rate", ours, peer, at_least(10))
    yield compare("tools/list, filtered by a grant", "rate", filtered, peer, at_least(10))


def crowd(bench: Bench) -> Iterator[Figure]:
    """HTTP to a stdio server, 512 connections beside 32."""
    gateway = bench.plain()
    many, few = bench.contest(
        [bench.http(gateway, f"{count} connections", connections=count) for count in (512, 32)]
    )
    yield compare("512 connections", "rate", many, few, at_least(0.8))
    p99, p50 = many.values("p99"), many.values("p50")
    yield Figure("512 connections, p99", "ms", p99, at_most(5), "p50", p50)


def streams(bench: Bench) -> Iterator[Figure]:
    """5,000 idle streams on one front end, and calls beside them."""
    gateway = bench.trunkline(PLAIN)
    ours = bench.http(gateway, "5,000 streams")
    ours.load(bench.seconds)
    before = usage.pss(gateway.roots)
    held = []
    for _ in range(IDLE_STREAMS):
        held.append(HttpLane(gateway.port).listen())
        bench.keep(held[-1])
    busy, free = bench.contest([ours, bench.http(bench.plain())])
    grown = sum(usage.pss(gateway.roots).values()) - sum(before.values())
    for stream in held:
        stream.setblocking(False)
        try:
            while stream.recv(65536):
                pass
        except BlockingIOError:
            continue
        raise CallError("an idle stream was closed")
    yield Figure("5,000 idle streams, more memory", "MiB", [grown], at_most(100))
    yield compare("Calls beside 5,000 idle streams", "rate", busy, free, at_least(0.8))


def memory(bench: Bench) -> Iterator[Figure]:
    """PSS of the whole tree after load from 32 clients, with nothing else running."""

    def loaded(program: Program, tools: list[str]) -> float:
        tally = bench.http(program, work=Echoes([(tool, {}) for tool in tools])).load(bench.seconds)
        if tally.errors:
            raise CallError(f"{program.name}: {dict(tally.errors)}")
        sizes = usage.pss(program.roots)
        parts = ", ".join(f"{name} {size:.1f}" for name, size in sorted(sizes.items()))
        bench.outcome.notes.append(f"{program.name}, MiB: {parts}")
        return sum(sizes.values())

    def ours(upstreams: int) -> float:
        with bench.part():
            keys = [f"echo{n}" for n in range(upstreams)]
            gateway = bench.trunkline({"stdio_servers": dict.fromkeys(keys, stdio_server())})
            lane = HttpLane(gateway.port)
            return loaded(gateway, [gateway.until(lambda: lane.tool(f"{k}__echo")) for k in keys])  # noqa: B023

    for name in PYPI_PROXY, SUPERGATEWAY:  # The smallest and the fastest.
        bench.clear()
        with bench.part():
            size = loaded(bench.peers([name])[0], ["echo"])
        yield Figure(f"Memory of {name}", "MiB", [size])
    bench.clear()
    one, more = ours(1), ours(1 + FURTHER_UPSTREAMS)
    yield Figure("Memory, one upstream", "MiB", [one], at_most(220))
    further = (more - one) / FURTHER_UPSTREAMS
    yield Figure("Memory, each further upstream", "MiB", [further], at_most(25))
