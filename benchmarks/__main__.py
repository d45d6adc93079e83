"""`python -m benchmarks [ROW...]`."""

import resource
import signal
import sys
import time
import traceback
from pathlib import Path

import click

from benchmarks import chart, report
from benchmarks.bench import Bench
from benchmarks.load.work import CallError
from benchmarks.programs import ROOT
from benchmarks.results import Outcome
from benchmarks.rows import ROWS

_EPILOG = "\b\nRows:\n" + "\n".join(f"  {name:<11}{row.__doc__}" for name, row in ROWS.items())
_COUNT = click.IntRange(1)


def _run(bench: Bench, name: str) -> Outcome:
    outcome = bench.outcome = Outcome(name, ROWS[name].__doc__ or "")
    print(f"\n{name}: {outcome.about}", flush=True)
    begin = time.perf_counter()
    try:
        with bench.part():
            for figure in ROWS[name](bench):
                outcome.figures.append(figure)
    except Exception as error:  # The other rows' results are still wanted.
        outcome.failure = str(error) if isinstance(error, CallError) else traceback.format_exc()
        bench.clear()
    outcome.seconds = time.perf_counter() - begin
    report.print_outcome(outcome)
    return outcome


@click.command(epilog=_EPILOG, context_settings={"show_default": True})
@click.argument("rows", nargs=-1, type=click.Choice(list(ROWS)), metavar="[ROW]...")
@click.option("--seconds", default=0.7, type=click.FloatRange(0.05), help="Length of a round.")
@click.option("--rounds", default=3, type=_COUNT, help="Rounds for each contestant.")
@click.option("--devices", default=(1000, 10_000), type=_COUNT, multiple=True, help="Fleet sizes.")
@click.option("--retained", default=100_000, type=_COUNT, help="Retained announcements.")
@click.option(
    "--output",
    default=ROOT / ".cache" / "bench",
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder for results.json and chart.svg.",
)
def main(
    rows: tuple[str, ...],
    seconds: float,
    rounds: int,
    devices: tuple[int, ...],
    retained: int,
    output: Path,
) -> None:
    """Measure Trunkline beside other MCP gateways, on loopback. By default, every row.

    The peers are installed into .cache/peers on first use, and need Node 24 on PATH. The exit
    status is 1 if a row failed, as it does on one wrong reply from Trunkline. A missed target is
    only reported.
    """
    if sys.platform != "linux":
        raise click.UsageError("the benchmark needs Linux, for /proc and epoll")
    most = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 2**20)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    for number in signal.SIGTERM, signal.SIGHUP:  # Unwind, and so stop what was started.
        signal.signal(number, signal.default_int_handler)
    output.mkdir(parents=True, exist_ok=True)
    print(", ".join(f"{key} {value}" for key, value in report.machine().items()))
    bench = Bench(seconds, rounds, devices, retained)
    try:
        outcomes = [_run(bench, name) for name in rows or ROWS]
    finally:
        bench.clear()
    report.print_summary(outcomes)
    options = {"seconds": seconds, "rounds": rounds}
    (output / "results.json").write_text(report.as_json(outcomes, options), "utf-8")
    figures = [figure for outcome in outcomes for figure in outcome.figures]
    (output / "chart.svg").write_text(chart.draw(figures), "utf-8")
    print(f"\nWrote results.json and chart.svg in {output}")
    sys.exit(any(outcome.failure for outcome in outcomes))


if __name__ == "__main__":
    main()
