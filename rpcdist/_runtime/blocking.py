"""How a thread waits inside rpcdist, and where it may not."""

import threading
import time
from asyncio import _get_running_loop

from rpcdist._base.errors import RpcdistError
from rpcdist._runtime.interrupts import is_interrupting, refusal
from rpcdist._runtime.thread_role import handler_loops as handler_loops

# The threads that are now blocked inside rpcdist. A pool does not count them against its slots.
blocked_threads: set[int] = set()

# Set in a forked child of a worker, which has none of the threads that would finish its futures.
fork_refusal: str | None = None


def forbid_after_fork() -> None:
    if fork_refusal:
        raise RpcdistError(fork_refusal)


def forbid_on_handler_loop(blocking: str, awaitable: str, method: str = "") -> None:
    """Raise if this thread must not wait: on the handlers' loop, or in code that has interrupted ours.

    `method` takes the place of `{}` in the other two, which name the operation for the error.
    """
    if is_interrupting(2):
        raise refusal(blocking.replace("{}", method))
    if _get_running_loop() in handler_loops:
        raise RpcdistError(
            f"{blocking} would block the event loop that runs this worker's coroutine handlers, which can "
            f"deadlock. Use `await {awaitable}` instead.".replace("{}", method)
        )


def new_latch() -> threading.Lock:
    """A one-shot signal, several times cheaper than an Event: `release` opens it for one `wait_latch`."""
    latch = threading.Lock()
    latch.acquire()
    return latch


def wait_latch(latch: threading.Lock, seconds: float) -> bool:
    me = threading.get_ident()
    try:
        blocked_threads.add(me)
        return latch.acquire(True, -1 if seconds >= threading.TIMEOUT_MAX else max(seconds, 0.0))
    finally:
        blocked_threads.discard(me)


def wait_until(condition: threading.Condition, deadline: float) -> bool:
    """Wait once on a held condition. False if the deadline had already passed."""
    seconds = deadline - time.monotonic()
    if seconds <= 0:
        return False
    me = threading.get_ident()
    try:
        blocked_threads.add(me)
        condition.wait(min(seconds, threading.TIMEOUT_MAX))
    finally:
        blocked_threads.discard(me)
    return True
