"""The watchers, timers and greenlets of one owner, which stop together."""

import sys
from collections.abc import Callable
from typing import Any, Protocol

import gevent

READ, WRITE = 1, 2

Action = Callable[[], object]


class Watcher(Protocol):
    def start(self, callback: Callable[..., object], *args: object) -> None: ...
    def stop(self) -> None: ...
    def close(self) -> None: ...


class Scope:
    """Runs an owner's callbacks on the gevent loop, and reports the first that raises.

    Callbacks run in the hub, one at a time, so they need no locks and must not block. Work that
    blocks goes in `spawn`, or, if gevent cannot make it yield, in `in_thread`.
    """

    def __init__(self, on_error: Callable[[BaseException], None]) -> None:
        self.loop: Any = gevent.get_hub().loop
        self.closed = False
        self._on_error = on_error
        self._cleanups: dict[Action, None] = {}

    def run(self, callback: Callable[..., object], *args: object) -> None:
        """Call now, on this owner's account."""
        if not self.closed:
            try:
                callback(*args)
            except Exception as error:
                self._on_error(error)

    def soon(self, callback: Callable[..., object], *args: object) -> None:
        """Call once everything that is ready in this turn of the loop has run."""
        self.loop.run_callback(self.run, callback, *args)

    def later(self, seconds: float, callback: Action) -> Action:
        """Call once after a delay. Returns a function that cancels it."""
        timer = self.loop.timer(seconds)

        def fire() -> None:
            cancel()
            callback()

        cancel = self._hold(timer)
        timer.start(self.run, fire, update=True)
        return cancel

    def every(self, seconds: float, callback: Action) -> Action:
        """Call at an interval, never in a burst. Returns a function that cancels it."""
        timer = self.loop.timer(seconds, seconds)

        def fire() -> None:
            timer.again(self.run, fire)
            callback()

        timer.start(self.run, fire, update=True)
        return self._hold(timer)

    def watch(self, fd: int, events: int, callback: Action) -> Action:
        """Call whenever a descriptor is ready. Returns a function that stops it."""
        watcher = self.loop.io(fd, events)
        watcher.start(self.run, callback)
        return self._hold(watcher)

    def spawn(self, function: Callable[..., object], *args: object) -> Action:
        """Run in a greenlet, which may block. Returns a function that kills it."""
        greenlet = gevent.spawn(self.run, function, *args)

        def kill() -> None:
            greenlet.kill(block=False)

        self.on_close(kill)
        greenlet.rawlink(lambda _: self.forget(kill))
        return kill

    def in_thread(
        self, function: Callable[[], Any], done: Callable[[Any, BaseException | None], object]
    ) -> None:
        """Run in gevent's thread pool, then call `done(result, error)` on the loop."""

        def attempt() -> tuple[Any, BaseException | None]:
            try:
                return function(), None
            except BaseException:
                return None, sys.exception()

        self.spawn(lambda: done(*gevent.get_hub().threadpool.apply(attempt)))

    def on_close(self, cleanup: Action) -> None:
        self._cleanups[cleanup] = None

    def forget(self, cleanup: Action) -> None:
        self._cleanups.pop(cleanup, None)

    def close(self) -> None:
        """Run the cleanups, newest first. No callback runs afterwards."""
        self.closed = True
        while self._cleanups:
            try:
                self._cleanups.popitem()[0]()
            except Exception as error:
                self._on_error(error)

    def _hold(self, watcher: Watcher) -> Action:
        cancel = _Cancel(self, watcher)
        self.on_close(cancel)
        return cancel


class _Cancel:
    """A closure would refer to itself, and so stay in memory until the next collection."""

    __slots__ = ("_scope", "_watcher")

    def __init__(self, scope: Scope, watcher: Watcher) -> None:
        self._scope, self._watcher = scope, watcher

    def __call__(self) -> None:
        self._scope.forget(self)
        self._watcher.stop()
        self._watcher.close()
