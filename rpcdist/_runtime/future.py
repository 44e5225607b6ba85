"""The future that calls and collectives return: for threads and for any event loop."""

import asyncio
import concurrent.futures
import logging
import math
import os
import threading
from collections.abc import Callable, Generator, Iterable
from functools import partial
from typing import Any, Generic, TypeVar

from rpcdist._base.durations import Duration, to_seconds
from rpcdist._base.errors import RpcdistError, RpcTimeoutError
from rpcdist._runtime.blocking import forbid_after_fork, forbid_on_handler_loop, new_latch, wait_latch
from rpcdist._runtime.loop_thread import call_on
from rpcdist._runtime.thread_pool import background

logger = logging.getLogger("rpcdist")

T = TypeVar("T")
U = TypeVar("U")

# One lock for all futures: each holds it for a few bytecodes, and a lock apiece costs more.
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]

# The futures whose callbacks are queued or running. They may start calls, so a graceful shutdown looks here.
calling_back: "set[Future[Any]]" = set()


class Outcome:
    """How a future ended, unless with a plain value. Any thread may touch it."""

    __slots__ = ()

    def get(self) -> Any:
        raise NotImplementedError


class Deferred(Outcome):
    """A value made by the first thread that asks, so that the I/O thread never runs users' unpickling."""

    __slots__ = ("_make", "_lock", "_value")

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make: Callable[[], Any] | None = make
        self._lock = threading.Lock()

    def get(self) -> Any:
        with self._lock:
            if self._make is not None:
                self._value = self._make()
                self._make = None
        return self._value


class Failure(Outcome):
    """An exception, or the way to make one. It is logged if it is let go unseen."""

    __slots__ = ("_error", "unseen")

    def __init__(self, error: BaseException | Callable[[], BaseException], unseen: str | None) -> None:
        self._error = error
        self.unseen = unseen

    def get(self) -> Any:
        self.unseen = None
        try:
            raise self._error if isinstance(self._error, BaseException) else self._error()
        finally:
            del self  # the traceback would otherwise close a cycle that keeps the callers' frames alive

    def __del__(self) -> None:
        if self.unseen is not None:
            logger.error("Nobody waited for a future that failed: %s", self.unseen)


def failure(error: BaseException) -> Failure:
    return Failure(error, f"{type(error).__name__}: {error}")


class _Cancelled(Outcome):
    def get(self) -> Any:
        raise concurrent.futures.CancelledError


_PENDING = Outcome()
_CANCELLED = _Cancelled()


class Future(Generic[T]):
    """A result that may not be there yet. `wait` for it on any thread, or `await` it on any loop.

    Cancelling a task that awaits the future cancels the future, as in asyncio.
    """

    __slots__ = ("_outcome", "_listeners", "_callbacks", "_abort", "__weakref__")

    def __init__(self) -> None:
        self._outcome: Any = _PENDING
        self._listeners: list[Callable[[], object]] | None = None
        self._callbacks: list[Callable[[Future[T]], object]] | None = None
        self._abort: Callable[[], object] | None = None  # stops the work behind the future

    def done(self) -> bool:
        """Whether the future has a result, has failed or was cancelled."""
        return self._outcome is not _PENDING

    def cancelled(self) -> bool:
        """Whether `cancel` ended the future."""
        return self._outcome is _CANCELLED

    def value(self) -> T:
        """The result of a future that is done. Raises its exception, or `concurrent.futures.CancelledError`."""
        outcome = self._outcome
        if not isinstance(outcome, Outcome):
            return outcome  # type: ignore[no-any-return]
        if outcome is _PENDING:
            raise RpcdistError("The future is not done yet: use wait(), or await it.")
        try:
            return outcome.get()  # type: ignore[no-any-return]
        finally:
            del self, outcome

    def wait(self, timeout: Duration = None) -> T:
        """Block until done, and return `value()`.

        After `timeout` (by default there is no limit) it raises RpcTimeoutError. That, like Ctrl-C, stops only
        the waiting: the work goes on, and can be waited for again.
        """
        if self._outcome is _PENDING or timeout is not None:
            seconds = to_seconds(timeout, math.inf)
            if not self._block(seconds):
                raise RpcTimeoutError(
                    f"{self._subject() or 'The future'} was not done within {seconds:g} s.", timeout=seconds
                )
        try:
            return self.value()
        finally:
            del self

    def __await__(self) -> Generator[Any, None, T]:
        if self._outcome is _PENDING:
            try:
                yield from self._ended()
            except asyncio.CancelledError:
                self.cancel()
                raise
        if self._outcome is _CANCELLED:
            raise asyncio.CancelledError
        try:
            return self.value()
        finally:
            del self

    def cancel(self) -> bool:
        """Give up. False if the future is already done.

        A call that has not started is dropped, a remote coroutine is cancelled, and a plain function runs on.
        """
        if self._outcome is not _PENDING:
            return False
        abort = self._abort
        if abort is not None:
            abort()
        return self._settle(_CANCELLED) or self.cancelled()

    def add_done_callback(self, fn: "Callable[[Future[T]], object]") -> None:
        """Call `fn(future)` when done: at once if it is, else on a thread where it may block."""
        with _lock:
            if self._outcome is _PENDING:
                if self._callbacks is None:
                    self._callbacks = []
                self._callbacks.append(fn)
                return
        self._run_callbacks([fn])

    def then(self, fn: "Callable[[Future[T]], U]") -> "Future[U]":
        """A future of `fn(future)`, which is called as by `add_done_callback`, also after a failure.

        Cancelling the new future skips `fn`, and leaves this one alone.
        """
        chained: Future[U] = Future()

        def run(done: Future[T]) -> None:
            if not chained.done():
                chained._settle_with(fn, done)

        self.add_done_callback(run)
        return chained

    def set_result(self, result: T) -> None:
        """Complete the future, and run its callbacks on this thread. Ignored after `cancel`."""
        self._set(result)

    def set_exception(self, exception: BaseException) -> None:
        """Fail the future, and run its callbacks on this thread. Ignored after `cancel`."""
        if not isinstance(exception, BaseException):
            raise TypeError(f"set_exception takes an exception, not {exception!r}")
        self._set(failure(exception))

    def __repr__(self) -> str:
        state = "cancelled" if self.cancelled() else "done" if self.done() else "pending"
        subject = self._subject()
        return f"<rpcdist.Future {'failed' if self._failed() else state}{subject and ': '}{subject}>"

    def __reduce__(self) -> Any:
        raise TypeError(
            "A Future cannot be pickled. To reply with its result, mark the function that returns it with "
            "@rpcdist.functions.async_execution."
        )

    # The rest is for the library.

    def _subject(self) -> str:
        """What the future stands for, if that is known."""
        return ""

    def _failed(self) -> bool:
        return isinstance(self._outcome, Failure)

    def _overlook(self) -> None:
        """Do not log a failure that nobody sees."""
        if isinstance(self._outcome, Failure):
            self._outcome.unseen = None

    def _set(self, outcome: Any) -> None:
        if not self._settle(outcome, inline=True) and not self.cancelled():
            raise RpcdistError("The future is already done.")

    def _settle(self, outcome: Any, inline: bool = False) -> bool:
        """Finish with a value or an Outcome, unless done. Runs no user code, unless `inline`."""
        with _lock:
            if self._outcome is not _PENDING:
                if isinstance(outcome, Failure) and outcome is not self._outcome:
                    outcome.unseen = None  # it came too late to be anyone's outcome
                return False
            self._outcome = outcome
            listeners, callbacks = self._listeners, self._callbacks
            self._listeners = self._callbacks = self._abort = None
        if listeners:
            for listener in listeners:
                listener()
        if callbacks and inline:
            self._run_callbacks(callbacks)
        elif callbacks:
            calling_back.add(self)
            background.submit(partial(self._call_back, callbacks))
        return True

    def _settle_with(self, fn: Callable[..., Any], *args: Any) -> None:
        """Finish with what `fn` returns or raises."""
        try:
            self._settle(fn(*args))
        except BaseException as error:
            self._settle(failure(error))

    def _listen(self, listener: Callable[[], object]) -> None:
        """Call `listener` on the thread that finishes the future. It must not block or raise."""
        with _lock:
            if self._outcome is _PENDING:
                if self._listeners is None:
                    self._listeners = []
                self._listeners.append(listener)
                return
        listener()

    def _ended(self) -> asyncio.Future[None]:
        """Done, on the running loop, when this is. Cancelling it leaves this alone."""
        forbid_after_fork()
        loop = asyncio.get_running_loop()
        signal = loop.create_future()
        self._listen(partial(call_on, loop, _fire, signal))
        return signal

    def _block(self, seconds: float) -> bool:
        if self._outcome is not _PENDING or not seconds:
            return self.done()
        forbid_after_fork()
        forbid_on_handler_loop("Future.wait()", "future")
        gate = new_latch()
        self._listen(gate.release)
        if wait_latch(gate, seconds):
            return True
        with _lock:
            if self._listeners:
                self._listeners.remove(gate.release)
        return self.done()

    def _wait_or_cancel(self) -> T:
        """The blocking form of an operation: Ctrl-C cancels it."""
        try:
            return self.wait()
        finally:
            self.cancel()
            del self

    def _run_callbacks(self, callbacks: "list[Callable[[Future[T]], object]]") -> None:
        for callback in callbacks:
            try:
                callback(self)
            except Exception:
                logger.exception("The done-callback %r failed", callback)

    def _call_back(self, callbacks: "list[Callable[[Future[T]], object]]") -> None:
        try:
            self._run_callbacks(callbacks)
        finally:
            calling_back.discard(self)


def _fire(signal: asyncio.Future[None]) -> None:
    if not signal.done():
        signal.set_result(None)


def _listed(futures: Iterable[Future[T]]) -> list[Future[T]]:
    parts = list(futures)
    for part in parts:
        if not isinstance(part, Future):
            raise TypeError(f"Expected rpcdist futures, got {type(part).__name__}")
    return parts


def collect_all(futures: Iterable[Future[T]]) -> Future[list[Future[T]]]:
    """A future of the given futures, done when all are, failed or not. Cancelling it cancels them."""
    parts = _listed(futures)
    whole: Future[list[Future[T]]] = Future()
    countdown = iter(range(len(parts), -1, -1))

    def count() -> None:
        if next(countdown) == 0:
            whole._settle(parts)

    def abort() -> None:
        whole._settle(_CANCELLED)
        for part in parts:
            part.cancel()

    whole._abort = abort
    for part in parts:
        part._listen(count)
    count()
    return whole


def first_failure(futures: list[Future[T]]) -> Future[Future[T] | None]:
    """The first of the futures to fail, or None once all are done."""
    first: Future[Future[T] | None] = Future()

    def check(part: Future[T]) -> None:
        if part._failed():
            first._settle(part)

    for part in futures:
        part._listen(partial(check, part))
    collect_all(futures)._listen(partial(first._settle, None))
    return first


def wait_all(futures: Iterable[Future[T]]) -> list[T]:
    """Wait for every future, and return the results in order. Raises the first failure in that order.

    It has no time limit but the calls' own. Ctrl-C ends the waiting and cancels nothing.
    """
    parts = _listed(futures)
    for part in reversed(parts):  # the last tends to end last, so this thread sleeps only once
        if part._outcome is _PENDING:
            forbid_on_handler_loop("wait_all()", "asyncio.gather(*futures)")
            part._block(math.inf)
    return [part.value() for part in parts]
