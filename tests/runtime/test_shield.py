"""Work that Ctrl-C must not cut short, or make run twice."""

import sys
import threading

import pytest

from rpcdist._runtime.interrupts import shield


def test_ctrl_c_while_its_thread_starts_is_raised_and_runs_the_work_at_most_once():
    """There `Thread.start` turns the KeyboardInterrupt into a RuntimeError, as if the system had no more threads."""
    runs, may_begin, before = [], threading.Lock(), set(threading.enumerate())

    def hold_back(thread):
        bootstrap = thread._bootstrap
        thread._bootstrap = lambda: may_begin.acquire() and bootstrap()

    def profile(frame, event, argument):
        if event == "call" and frame.f_code is threading.Thread.start.__code__:
            hold_back(frame.f_locals["self"])
        if event == "c_return" and frame.f_code.co_name == "_release_save":
            raise KeyboardInterrupt

    may_begin.acquire()
    try:
        with pytest.raises(KeyboardInterrupt):
            sys.setprofile(profile)
            shield(lambda: runs.append(None))
    finally:
        sys.setprofile(None)
        may_begin.release()
        for thread in set(threading.enumerate()) - before:
            assert thread._started.wait(10)
            thread.join(10)
    assert runs == []
