"""A cancellation waits only briefly for a thread that is held up, so an engine must not write to `out` after an abort.

A signal handler stands for the thread that cancels, since it runs while the engine's own thread is held up.
"""

import _thread
import contextlib
import itertools
import operator
import os
import signal
import threading
import time

import numpy as np
import pytest

from rpcdist._collectives.algorithms.reduce import all_reduce
from rpcdist._collectives.algorithms.v_collectives import all_gatherv
from rpcdist.testing import requires
from tests.speedups.test_engine_fuzz import Failed, new_engine

pytestmark = requires("speedups", "shm")


@pytest.fixture
def engines():
    descriptor = os.memfd_create("board", os.MFD_ALLOW_SEALING)
    engines = [new_engine(0), new_engine(1)]
    for me, engine in enumerate(engines):
        engine.open_board(descriptor, me == 0)
    os.close(descriptor)
    yield engines
    for engine in engines:
        engine.close()


def run(call, seconds):
    with contextlib.suppress(Failed):
        call.run(time.monotonic() + seconds)


def fail_after(handler, call):
    """The signal is pending when `call` starts, so the handler runs at the engine's first look."""
    previous = signal.signal(signal.SIGUSR1, lambda *_: handler())
    try:
        with pytest.raises(Failed):  # no Python code runs between the two steps
            steps = [(_thread.interrupt_main, signal.SIGUSR1), (call.run, time.monotonic() + 30)]
            list(itertools.starmap(operator.call, steps))
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_an_opening_that_ends_after_an_abort_starts_no_stream(engines):
    x, outs = np.ones(1000), np.zeros((2, 2000))

    def arrive_and_abort():
        run(engines[1].begin(all_gatherv, x, outs[1]), 0)
        engines[0].abort()

    fail_after(arrive_and_abort, engines[0].begin(all_gatherv, x, outs[0]))
    assert not outs[0].any()


def test_a_round_that_ended_before_an_abort_is_not_folded(engines):
    """An engine looks for signals every 0.1 s. These rounds are so short that the stream takes longer."""
    x, outs = np.ones(2**27, np.uint8), np.zeros((2, 2**27), np.uint8)

    def abort_and_reuse():
        engines[0].abort()
        outs[0] = 0

    peer = threading.Thread(target=run, args=(engines[1].begin(all_reduce, x, "sum", outs[1]), 30))
    peer.start()
    try:
        fail_after(abort_and_reuse, engines[0].begin(all_reduce, x, "sum", outs[0]))
    finally:
        engines[1].abort()
        peer.join()
    assert not outs[0].any()
