"""Timers on the I/O thread that are cancelled when a future ends."""

import asyncio
from collections.abc import Callable
from typing import Any

from rpcdist._runtime import promise
from rpcdist._runtime.future import Future
from rpcdist._runtime.loop_thread import call_on

# The loop counts whole milliseconds, and could otherwise fire before `monotonic` reaches the deadline.
_SLACK_SECONDS = 0.002


def unless_done(loop: asyncio.AbstractEventLoop, future: Future[Any], seconds: float, fn: Callable[[], object]) -> None:
    """Call `fn` on the loop after `seconds`, unless the future is done by then. Any thread may call it."""

    def arm() -> None:
        timer = loop.call_later(min(seconds + _SLACK_SECONDS, 1e9), fn)
        promise.listen(future, lambda: call_on(loop, timer.cancel))

    call_on(loop, arm)
