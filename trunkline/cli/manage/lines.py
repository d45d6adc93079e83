"""Log lines as they are shown: readable on a terminal, JSON elsewhere."""

import json
import os
import re
import sys
import threading
from contextlib import suppress
from datetime import UTC, datetime
from queue import Full, Queue
from typing import Any

import click

from trunkline.cli.common import printable

MAX_WAITING, MAX_LINE = 10_000, 2**20
_COLORS = {"debug": "blue", "info": "green", "warning": "yellow", "error": "red"}


def event_of(process: str, line: bytes) -> dict[str, Any]:
    """A log or audit line decoded, or other output (Mosquitto's, a traceback) wrapped."""
    text = line.decode(errors="replace").rstrip()
    with suppress(ValueError, RecursionError):
        event = json.loads(text)
        if isinstance(event, dict) and "event" in event:
            return {"process": process} | event
        if process.startswith("audit-"):
            stamp = _timestamp(datetime.fromtimestamp(event.pop("time"), UTC))
            return {"process": process[6:], "event": "audit", "timestamp": stamp, **event}
    if process == "broker" and (found := re.fullmatch(r"(\d{10}): (.*)", text)):
        stamp = _timestamp(datetime.fromtimestamp(int(found[1]), UTC))
        return {"process": process, "event": found[2], "level": "warning", "timestamp": stamp}
    return {"process": process, "event": text}


def render(event: dict[str, Any], readable: bool) -> str:
    if not readable:
        return json.dumps(event, separators=(",", ":"))
    rest, clock = dict(event), ""
    with suppress(ValueError):
        clock = f"{datetime.fromisoformat(str(rest.pop('timestamp', ''))).astimezone():%H:%M:%S}"
    level, trace = printable(rest.pop("level", "")), str(rest.pop("exception", ""))
    words = [
        click.style(clock.ljust(8), dim=True),
        click.style(level.ljust(7), fg=_COLORS.get(level)),
        click.style(printable(rest.pop("process")).ljust(10), bold=True),
        printable(rest.pop("event")),
        *(click.style(f"{printable(key)}=", fg="cyan") + _value(v) for key, v in rest.items()),
    ]
    return "\n    ".join([" ".join(words), *map(printable, trace.splitlines())])


def _value(value: object) -> str:
    text = printable(value)
    return f'"{text}"' if " " in text else text


def _timestamp(moment: datetime) -> str:
    return f"{moment:%Y-%m-%dT%H:%M:%S.%f}Z"


class Echo:
    """Merges the processes' output. A reader that stalls loses lines, and holds nothing up."""

    def __init__(self) -> None:
        self.readable = sys.stdout.isatty()
        self._partial: dict[str, bytes] = {}
        self._queue: Queue[str] = Queue(MAX_WAITING)
        threading.Thread(target=self._write, daemon=True).start()

    def output(self, process: str, data: bytes) -> None:
        *lines, rest = (self._partial.get(process, b"") + data).split(b"\n")
        self._partial[process] = rest[:MAX_LINE]
        for line in filter(None, lines):
            self._show(event_of(process, line))

    def event(self, level: str, text: str, **fields: object) -> None:
        self._show({"process": "run", "event": text, "level": level} | fields)

    def text(self, text: str) -> None:
        with suppress(Full):
            self._queue.put_nowait(text)

    def flush(self) -> None:
        """Wait, but not for long, until all is written."""
        with self._queue.all_tasks_done:
            self._queue.all_tasks_done.wait_for(lambda: not self._queue.unfinished_tasks, 1)

    def _show(self, event: dict[str, Any]) -> None:
        event.setdefault("timestamp", _timestamp(datetime.now(UTC)))
        self.text(render(event, self.readable))

    def _write(self) -> None:
        while True:
            data = f"{self._queue.get()}\n".encode(errors="backslashreplace")
            with suppress(OSError):
                while data:
                    data = data[os.write(1, data) :]
            self._queue.task_done()
