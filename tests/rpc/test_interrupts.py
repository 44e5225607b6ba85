"""Ctrl-C while a timer that all calls share is being set."""

import itertools
import math
import queue
import time

from rpcdist._rpc.client.deadlines import DeadlineTimer
from rpcdist._runtime.loop_thread import LoopThread
from tests.interrupts import is_interrupted
from tests.rpc import kit


def test_later_deadlines_still_pass():
    fired, io = queue.Queue(), LoopThread("rpcdist-test")
    try:
        for step in itertools.count():
            timer = DeadlineTimer(io.loop, lambda now, step=step: fired.put(step) or math.inf)
            interrupted = is_interrupted(step, timer.set, time.monotonic())
            if (deadline := time.monotonic() + 0.001) < timer.due:
                timer.set(deadline)
            while fired.get(timeout=kit.PATIENCE) != step:
                pass
            if not interrupted:
                assert step > 0  # `set` has no step but its entry, as long as it calls the loop directly
                break
    finally:
        io.stop()
