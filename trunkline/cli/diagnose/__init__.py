"""The checks of `trunkline doctor`."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    check: str
    result: Literal["ok", "warning", "failed"]
    detail: str
    fix: str = ""
    output: tuple[str, ...] = ()  # What a process last wrote.
