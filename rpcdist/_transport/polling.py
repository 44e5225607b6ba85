"""Waiting for sockets: a short poll where that pays, then sleep."""

import math
import os
import select
import threading
from time import monotonic

from rpcdist._runtime.blocking import parked

_SPIN_SECONDS = 150e-6
_MOST_SKIPS = 64


class Waiter:
    """Waking a sleeping thread costs more than a small call, so one thread at a time polls first.

    Each poll that finds nothing doubles the number of waits that go straight to sleep. That stops the polling
    when answers are slow, or when another thread wants the GIL. Any thread may touch it: the counters are
    only hints.
    """

    def __init__(self, may_spin: bool) -> None:
        self._may_spin = may_spin
        self._spinning = False
        self._skips = 0
        self._penalty = 0

    def wait(self, poller: select.poll, deadline: float) -> bool:
        """False if the deadline passed with nothing ready."""
        if self._skips > 0:
            self._skips -= 1
        elif self._may_spin and not self._spinning:
            self._spinning = True
            try:
                end = monotonic() + _SPIN_SECONDS
                while not poller.poll(0):
                    if monotonic() > end:
                        self._skips = self._penalty = min(2 * self._penalty + 1, _MOST_SKIPS)
                        break
                    os.sched_yield()
                else:
                    self._penalty = 0
                    return True
            finally:
                self._spinning = False
        return sleep_on(poller, deadline)


def sleep_on(poller: select.poll, deadline: float) -> bool:
    """False if the deadline passed with nothing ready."""
    me = threading.get_ident()
    parked.add(me)
    try:
        while (seconds := deadline - monotonic()) > 0:
            if poller.poll(math.ceil(min(seconds, 86400) * 1000)):
                return True
        return bool(poller.poll(0))
    finally:
        parked.discard(me)
