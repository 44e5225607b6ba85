"""An event loop on a thread of its own."""

import asyncio
import threading
from collections.abc import Callable

import uvloop

from rpcdist._runtime.thread_role import Role, this_thread


def call_on(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: object) -> bool:
    """Schedule a callback from any thread. False if the loop is closed."""
    try:
        loop.call_soon_threadsafe(callback, *args)
    except RuntimeError:
        return False
    return True


class LoopThread:
    """Runs a uvloop loop until stopped. Any thread may touch it."""

    def __init__(self, name: str) -> None:
        self.loop: asyncio.AbstractEventLoop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def stop(self, seconds: float | None = None) -> None:
        """Run what is already scheduled, cancel the tasks, and close the loop."""
        call_on(self.loop, self.loop.stop)
        if self._thread is not threading.current_thread():
            self._thread.join(seconds)

    def _run(self) -> None:
        this_thread.role = Role.LIBRARY
        loop = self.loop
        try:
            loop.run_forever()
            if tasks := asyncio.all_tasks(loop):
                for task in tasks:
                    task.cancel()
                loop.run_until_complete(asyncio.wait(tasks))
            loop.run_until_complete(loop.shutdown_asyncgens())
        finally:
            loop.close()
