"""What the commands print: safe text, tables, JSON, and word of a wait."""

import json
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click


def printable(value: object) -> str:
    """Text that cannot steer a terminal: devices and servers choose much of what we show."""
    text = "" if value is None else str(value)
    return text if text.isprintable() else "".join(map(_escape, text))


def printable_lines(text: str) -> str:
    """Keeps line ends and tabs, and nothing else that could steer a terminal."""
    rows = text.replace("\r\n", "\n").removesuffix("\n").split("\n")
    return "\n".join("\t".join(map(printable, row.split("\t"))) for row in rows)


def _escape(character: str) -> str:
    return character if character.isprintable() else ascii(character)[1:-1]


@contextmanager
def progress(text: str) -> Iterator[None]:
    """Say on a terminal what we are waiting for, if that takes more than a second."""
    timer = threading.Timer(1, click.secho, [f"{text}..."], {"err": True, "dim": True})
    if sys.stderr.isatty():
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2 if sys.stdout.isatty() else None, default=str))


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], colors: dict[str, str] | None = None
) -> None:
    """Aligned columns. A cell whose text is a key of `colors` gets that color on a terminal."""
    table = [[heading.upper() for heading in headings], *([*map(printable, row)] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]

    def cell(text: str, width: int) -> str:
        color = (colors or {}).get(text)
        return (click.style(text, fg=color) if color else text) + " " * (width - len(text))

    lines = ["  ".join(map(cell, row, widths)).rstrip() for row in table]
    click.echo("\n".join([click.style(lines[0], bold=True), *lines[1:]]))
