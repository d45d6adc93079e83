"""The results as text and as JSON."""

import json
import os
import platform
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.peers import PACKAGES, node_version
from benchmarks.results import Figure, Outcome, Series
from trunkline import __version__


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _spread(values: Sequence[float]) -> str:
    ends = f" ({number(min(values))} to {number(max(values))})" if len(values) > 1 else ""
    return number(median(values)) + ends


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(("  " + "  ".join(map(str.ljust, row, widths))).rstrip(), flush=True)


def _series_cells(series: Series) -> list[str]:
    errors = sum(sum(run.errors.values()) for run in series.runs)
    return [
        series.name + (f" ({errors} failed)" if errors else ""),
        _spread(series.values("rate")),
        number(series.median("p50")),
        number(series.median("p99")),
        _spread(series.values("cpu")),
        f"{median(run.load_share for run in series.runs):.0%}",
    ]


def _split(series: Series) -> str:
    costs = {
        name: median(run.cpu_by_process.get(name, 0) for run in series.runs)
        for name in series.runs[0].cpu_by_process
    }
    least = series.median("cpu") / 100
    return ", ".join(f"{name} {number(cost)}" for name, cost in costs.items() if cost >= least)


def _figure_cells(figure: Figure) -> list[str]:
    target, ratio = figure.target, figure.ratio
    return [
        figure.name,
        f"{_spread(figure.values)} {figure.unit}",
        "" if ratio is None else f"{ratio:.2f}x {figure.reference}",
        f"{target.sign} {number(target.bound)}{'' if ratio is None else 'x'}" if target else "",
        {True: "met", False: "MISSED", None: ""}[figure.met],
    ]


def print_outcome(outcome: Outcome) -> None:
    if outcome.series:
        headings = ["", "calls/s", "p50 ms", "p99 ms", "CPU µs a call", "load's core"]
        _print_table([headings, *map(_series_cells, outcome.series)])
    for series in outcome.series:
        if series.ours:
            print(f"  CPU µs a call, {series.name}: {_split(series)}")
    for note in outcome.notes:
        print(f"  {note}")
    _print_table([_figure_cells(figure) for figure in outcome.figures])
    if outcome.failure:
        print(f"  FAILED: {outcome.failure}")
    print(f"  ({outcome.seconds:.0f} s)", flush=True)


def print_summary(outcomes: Sequence[Outcome]) -> None:
    judged = [figure for outcome in outcomes for figure in outcome.figures if figure.target]
    print(f"\nTargets: {sum(bool(figure.met) for figure in judged)} of {len(judged)} met")
    _print_table([_figure_cells(figure) for figure in judged])
    if failed := [outcome.name for outcome in outcomes if outcome.failure]:
        print(f"Rows that failed: {', '.join(failed)}")


def machine() -> dict[str, Any]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return {
        "cpu": next(models, platform.machine()),
        "cores": len(os.sched_getaffinity(0)),
        "system": platform.platform(),
        "python": platform.python_version(),
        "node": node_version(),
        "trunkline": __version__,
    }


def as_json(outcomes: Sequence[Outcome], options: dict[str, Any]) -> str:
    rows = [
        asdict(outcome)
        | {"figures": [asdict(f) | {"ratio": f.ratio, "met": f.met} for f in outcome.figures]}
        for outcome in outcomes
    ]
    document = {"machine": machine(), "peers": PACKAGES, "options": options, "rows": rows}
    return json.dumps(document, indent=1, ensure_ascii=False)
