"""Notices that the coordinator itself has not run for a while."""

import asyncio
import math
import time
from collections.abc import Callable


class StallClock:
    """Belongs to the coordinator's loop. It cannot tell a frozen process from one that held the GIL."""

    def __init__(self, peer_timeout: float, needed: Callable[[], bool]) -> None:
        """Tick for as long as `needed` returns true."""
        self._peer_timeout = peer_timeout
        self._needed = needed
        self._last_seen = time.monotonic()
        self._woke = -math.inf
        if peer_timeout < math.inf:
            self._tick()

    def since_stall(self) -> float:
        """Return the seconds since the end of the last stall that a member could have given up on, or inf."""
        now = time.monotonic()
        if now - self._last_seen > self._peer_timeout / 2:
            self._woke = now
        self._last_seen = now
        return now - self._woke

    def _tick(self) -> None:
        self.since_stall()
        if self._needed():
            asyncio.get_running_loop().call_later(self._peer_timeout / 10, self._tick)
