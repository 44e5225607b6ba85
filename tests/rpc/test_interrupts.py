"""Ctrl-C while a timer that all calls or references share is being set."""

import itertools
import math
import queue
import time

import pytest

import rpcdist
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
                assert step > 1
                break
    finally:
        io.stop()


@pytest.mark.usefixtures("on_rank_0")
def test_later_references_are_still_freed():
    for step in itertools.count():
        first, second = rpcdist.RRef(1), rpcdist.RRef(2)
        interrupted = is_interrupted(step, first.release)
        handle = first._handle
        handle.rrefs.delete_fork_soon(handle.fork_id)  # the interrupt may have cost this one its delete
        second.release()
        kit.await_no_leftovers()
        if not interrupted:
            assert step > 3
            break
