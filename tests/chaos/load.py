"""Paced calls on every path, each with a tag of its own, and what became of them."""

import http.client
import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from math import inf

from tests.chaos.clients import GIVE_UP, PATHS, Unsent

RATE = 4  # Calls a second on each path.
# A hasty call's deadline passes during a brief fault. A patient call shows harm.
HASTY, PATIENT = 0.3, 3.0


@dataclass
class Call:
    tag: str
    front: str
    server: str
    timeout: float
    sent: float = inf
    ended: float = inf
    # ok, not_sent or unknown, as the gateway said; or closed, unsent, silence or odd.
    outcome: str = ""
    text: str = ""

    @property
    def path(self):
        return self.front, self.server


class Load:
    def __init__(self, clients, seed):
        self.calls = []
        self.last_good = dict.fromkeys(PATHS, 0.0)  # When the latest call that worked was sent.
        self._clients, self._random = clients, random.Random(seed)
        self._pool = ThreadPoolExecutor(int(len(PATHS) * RATE * GIVE_UP))
        self._stop, self._pacer = threading.Event(), threading.Thread(target=self._pace)

    def __enter__(self):
        self._pacer.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._pacer.join()
        self._pool.shutdown()

    def _pace(self):
        for number, path in enumerate(itertools.cycle(PATHS)):
            if self._stop.wait(1 / RATE / len(PATHS)):
                return
            call = Call(f"call-{number}", *path, self._random.choice((HASTY, PATIENT, PATIENT)))
            self.calls.append(call)
            # Some calls take a while, so that a fault finds calls in flight.
            self._pool.submit(self._make, call, self._random.choice((0, 0, 0.1)))

    def _make(self, call, seconds):
        arguments, call.sent = {"tag": call.tag, "seconds": seconds}, time.monotonic()
        try:
            call.outcome, call.text = self._clients.call(*call.path, arguments, call.timeout)
        except Unsent as error:
            call.outcome, call.text = "unsent", str(error)
        except TimeoutError:
            call.outcome = "silence"
        except (OSError, http.client.HTTPException) as error:
            call.outcome, call.text = "closed", repr(error)
        except Exception as error:
            call.outcome, call.text = "odd", repr(error)
        call.ended = time.monotonic()
        if call.outcome == "ok":
            self.last_good[call.path] = max(self.last_good[call.path], call.sent)
