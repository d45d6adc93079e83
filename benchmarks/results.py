"""What is measured, and how it is held against a target."""

from dataclasses import dataclass, field
from statistics import median
from typing import Literal, NamedTuple

Measure = Literal["rate", "p50", "p99", "cpu"]
UNITS = {"rate": "calls/s", "p50": "ms", "p99": "ms", "cpu": "µs"}


@dataclass
class Run:
    """One timed round of load."""

    rate: float
    p50: float
    p99: float
    cpu: float  # A call.
    cpu_by_process: dict[str, float]
    load_share: float  # Of one core, used by the load itself. Near 1, the load is the limit.
    errors: dict[str, int]


@dataclass
class Series:
    """One contestant's rounds."""

    name: str
    ours: bool
    runs: list[Run] = field(default_factory=list)

    def values(self, measure: Measure) -> list[float]:
        return [getattr(run, measure) for run in self.runs]

    def median(self, measure: Measure) -> float:
        return median(self.values(measure))


class Target(NamedTuple):
    sign: Literal["≥", "≤"]
    bound: float


def at_least(bound: float) -> Target:
    return Target("≥", bound)


def at_most(bound: float) -> Target:
    return Target("≤", bound)


@dataclass
class Figure:
    """With a `reference`, the target is for the ratio of the two medians."""

    name: str
    unit: str
    values: list[float]
    target: Target | None = None
    reference: str = ""
    reference_values: list[float] = field(default_factory=list)
    against_peer: bool = False

    @property
    def ratio(self) -> float | None:
        return median(self.values) / median(self.reference_values) if self.reference else None

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        value = median(self.values) if self.ratio is None else self.ratio
        return value >= self.target.bound if self.target.sign == "≥" else value <= self.target.bound


def compare(
    name: str, measure: Measure, ours: Series, other: Series, target: Target | None = None
) -> Figure:
    values, others = ours.values(measure), other.values(measure)
    return Figure(name, UNITS[measure], values, target, other.name, others, not other.ours)


@dataclass
class Outcome:
    """All that one row gave."""

    name: str
    about: str
    figures: list[Figure] = field(default_factory=list)
    series: list[Series] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    failure: str = ""
    seconds: float = 0.0
