"""Kills a frozen broker, which has no link that would notice."""

import os
import signal
import time
from contextlib import suppress

import structlog

from trunkline.actors.base import Actor
from trunkline.mesh.sockets import BEAT, SILENT_BEATS
from trunkline.services.broker import answers

log = structlog.get_logger()


class BrokerWatch(Actor):
    def open(self) -> None:
        self.scope.spawn(self._watch)

    def _watch(self) -> None:
        home, silent = self.process.home, 0
        while True:
            started = time.monotonic()
            hung = self.process.settings.embeds_broker and answers(home, BEAT) is False
            silent = silent + 1 if hung else 0
            if silent >= SILENT_BEATS and (pid := home.record("broker").pid):
                log.error("killing a hung process", hung="broker", hung_pid=pid)
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
                silent = 0
            time.sleep(max(0, started + BEAT - time.monotonic()))
