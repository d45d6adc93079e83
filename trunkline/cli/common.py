"""What the commands share: options, output and failures."""

import json
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

import click

from trunkline import config
from trunkline.config.running import current
from trunkline.core.settings.kinds import FileError, SettingError

Command = Callable[..., Any]

NOT_RUNNING = (
    "Trunkline is not running; start it with `trunkline run`. "
    "If it runs from another folder, go there, or give its file with -c."
)


class Failure(click.ClickException):
    """Ends the command with one message: status 1 if it failed, 2 for bad usage or settings."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__("\n".join(map(printable, message.split("\n"))))
        self.exit_code = status  # type: ignore[misc]


def as_failure(error: Exception) -> Failure | None:
    """The message for an error that is no fault of ours."""
    from trunkline.mesh.query import QueryError

    if isinstance(error, SettingError):
        return Failure(str(error), 2)
    if isinstance(error, OSError) and error.filename:
        return Failure(f"{error.filename}: {error.strerror}")
    return Failure(str(error)) if isinstance(error, QueryError | OSError) else None


def _config_path(ctx: click.Context, _: object, path: Path | None) -> Path | None:
    before = ctx.parent and ctx.find_root().params.get("config")
    return config.find(path or (Path(before) if before else None))


config_option = click.option(
    "-c",
    "--config",
    "path",
    type=click.Path(dir_okay=False, path_type=Path),
    callback=_config_path,
    help="The configuration file.  [default: ./trunkline.conf, else built-in defaults]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


def with_settings(function: Command) -> Command:
    """Add -c, and pass `settings`: the running node's or, if it does not run, the file's."""

    @config_option
    @wraps(function)
    def command(*arguments: Any, path: Path | None, **options: Any) -> Any:
        settings = current(path)
        try:
            return function(*arguments, settings=settings, **options)
        except SettingError as error:
            raise place(error, path) from None

    return command


def place(error: SettingError, path: Path | None) -> SettingError:
    """The error with the file and line of its key."""
    from trunkline.config.source import line_of

    line = line_of(path, error.key) if path and not isinstance(error, FileError) else None
    return FileError(path, line, str(error)) if path and line else error


def complete_process(ctx: click.Context, _: object, incomplete: str) -> list[str]:
    try:
        names = current(config.find(ctx.params.get("path"))).processes
    except SettingError:
        return []
    return [name for name in names if name.startswith(incomplete)]


def printable(value: object) -> str:
    """Text that cannot steer a terminal: devices and servers choose much of what we show."""
    text = "" if value is None else str(value)
    return text if text.isprintable() else "".join(map(_escape, text))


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
