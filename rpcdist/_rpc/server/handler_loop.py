"""The event loop that runs coroutine handlers: the user's, or one made on first need."""

import asyncio
import sys
import threading
from collections.abc import Awaitable, Callable
from typing import Any

from rpcdist._base.errors import RpcdistError
from rpcdist._rpc.server.torch_modes import reset_torch_modes
from rpcdist._runtime.blocking import handler_loops
from rpcdist._runtime.loop_thread import LoopThread, call_on
from rpcdist._runtime.thread_role import in_coroutine_handler
from rpcdist._transport.local_failure import local_cause

# Gets the result and None, or None and the exception.
Done = Callable[[Any, BaseException | None], None]

_NO_THREAD = "the system allows no more threads."


class HandlerLoop:
    """Any thread may touch it. It is never the I/O loop, which users' code must not be able to stall."""

    def __init__(self, loop: asyncio.AbstractEventLoop | None) -> None:
        self._loop = loop
        self._own: LoopThread | None = None
        self._lock = threading.Lock()
        self._tasks: set[asyncio.Task[None]] = set()  # a loop holds its tasks only weakly
        self._closed = False
        self._cause = ""  # why the loop last failed to start
        if loop is not None:
            handler_loops.add(loop)

    def call_soon(self, callback: Callable[[], object]) -> bool:
        """Schedule the callback, starting the loop if need be. Returns False if it is closed or cannot start."""
        with self._lock:
            if self._closed:
                return False
            if self._loop is None:
                try:
                    self._own = LoopThread("rpcdist-coroutines")
                except (RuntimeError, OSError, MemoryError) as error:  # the next call tries again
                    self._cause = _NO_THREAD if type(error) is RuntimeError else local_cause(error) or f"{error}."
                    return False
                self._loop = self._own.loop
                handler_loops.add(self._loop)
        return call_on(self._loop, callback)

    def run(self, awaitable: Awaitable[Any], done: Done) -> Callable[[], object]:
        """Await it on the loop and call `done` there. Returns the function that cancels it."""
        task: asyncio.Task[None] | None = None
        entered = False

        async def drive() -> None:
            nonlocal entered
            entered = True
            in_coroutine_handler.set(True)
            try:
                result = await awaitable
            except BaseException as error:  # SystemExit too, which would end the loop
                done(None, error)
            else:
                done(result, None)

        def never_ran(error: BaseException) -> None:
            if asyncio.iscoroutine(awaitable):
                awaitable.close()
            done(None, error)

        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not entered:
                never_ran(asyncio.CancelledError())

        def start() -> None:
            nonlocal task
            if self._own and not self._tasks and "torch" in sys.modules:
                reset_torch_modes()
            driver = drive()
            try:
                task = asyncio.get_running_loop().create_task(driver)
            except BaseException as error:  # the user's loop may have a task factory
                driver.close()
                never_ran(error)
                return
            self._tasks.add(task)
            task.add_done_callback(ended)

        if self._loop is not None and asyncio._get_running_loop() is self._loop:
            start()
        elif not self.call_soon(start):
            state = "is closed." if self._closed or (self._loop and not self._own) else f"cannot start: {self._cause}"
            never_ran(RpcdistError(f"The event loop that runs this worker's coroutine handlers {state}"))
        return lambda: self.call_soon(lambda: task and task.cancel())

    def is_in_handler(self) -> bool:
        return asyncio._get_running_loop() is not None and asyncio.current_task() in self._tasks

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if self._own is not None:
            self._own.stop(1.0)
        elif self._loop is not None:
            call_on(self._loop, lambda: [task.cancel() for task in self._tasks])
        handler_loops.discard(self._loop)
