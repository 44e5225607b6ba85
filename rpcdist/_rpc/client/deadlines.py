"""One timer for all of a worker's calls, since a timer apiece would cost more than a small call."""

import asyncio
import math
from collections.abc import Callable
from time import monotonic

_STEP_SECONDS = 0.01  # the least time between firings, since each scans every pending call
_LONGEST_SECONDS = 86400


class DeadlineTimer:
    """Calls `expire(now)` on the loop, and gets the next deadline from it. Any thread may call `set`."""

    def __init__(self, loop: asyncio.AbstractEventLoop, expire: Callable[[float], float]) -> None:
        self.due = math.inf  # only a deadline before this one needs a `set`
        self._loop = loop
        self._expire = expire
        self._timer: asyncio.TimerHandle | None = None
        self._timer_deadline = math.inf

    def set(self, deadline: float) -> None:
        self.due = deadline
        try:
            self._loop.call_soon_threadsafe(self._schedule, deadline)
        except RuntimeError:  # the loop is closed
            pass

    def _schedule(self, deadline: float) -> None:
        if self._timer is not None:
            if self._timer_deadline <= deadline:
                return
            self._timer.cancel()
        self._timer_deadline = deadline
        self._timer = self._loop.call_later(min(deadline - monotonic(), _LONGEST_SECONDS), self._fire)

    def _fire(self) -> None:
        self._timer = None
        self.due = math.inf  # reset first, so that a call which `expire` misses sets the timer itself
        now = monotonic()
        if (earliest := self._expire(now)) < math.inf:
            self.due = deadline = max(earliest, now + _STEP_SECONDS)
            self._schedule(deadline)
