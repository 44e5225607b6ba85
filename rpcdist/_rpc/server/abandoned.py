"""Stops the handlers that still run when a process that uses torch exits.

Python ends a daemon thread that asks for the GIL during finalization by unwinding its stack. Inside torch's C++ code
that aborts the process. So each handler gets SystemExit first, and one that is computing gets time to notice it.
"""

import ctypes
import sys
import threading
import time
import traceback

_POLL_SECONDS = 0.01
_ASLEEP_SECONDS = 0.25  # if the process uses next to no CPU for this long, the handlers that remain are only waiting
_LIMIT_SECONDS = 5.0


def stop_abandoned_handlers() -> None:
    if "torch" not in sys.modules:
        return
    for thread in _threads_in_handlers():
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(SystemExit))
    started = last_busy = time.monotonic()
    while _threads_in_handlers():
        others_cpu = time.process_time() - time.thread_time()
        time.sleep(_POLL_SECONDS)
        now = time.monotonic()
        if time.process_time() - time.thread_time() - others_cpu > _POLL_SECONDS / 20:
            last_busy = now
        if now - last_busy > _ASLEEP_SECONDS or now - started > _LIMIT_SECONDS:
            return


def _threads_in_handlers() -> list[int]:
    """This reads the stacks, so that serving a call need not record its thread."""
    return [
        thread
        for thread, top in sys._current_frames().items()
        if thread != threading.get_ident()
        and any(frame.f_globals.get("__package__") == __package__ for frame, _ in traceback.walk_stack(top))
    ]
