"""The rows of the benchmark. Each is a function that yields figures; its docstring says what of."""

from collections.abc import Callable, Iterator

from benchmarks.bench import Bench
from benchmarks.results import Figure
from benchmarks.rows import commands, fleet, gate, overload, paths, sizes

# Those that share running peers come first, and those that must be alone come last.
_ORDER: list[Callable[[Bench], Iterator[Figure]]] = [
    *(paths.stdio, paths.modern, paths.tokens, paths.single, paths.device, paths.mqtt),
    *(paths.custom, paths.sse, paths.http, paths.grpc, paths.bridge),
    *(sizes.flat, sizes.structured, sizes.listing, sizes.crowd, sizes.streams, sizes.memory),
    *(gate.gate, gate.connect, overload.overload),
    *(commands.start, commands.recovery, commands.commands, commands.reload),
    *(fleet.fleet, fleet.direct, fleet.retained),
]
ROWS = {row.__name__: row for row in _ORDER}
