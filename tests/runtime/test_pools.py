import threading

import pytest

import rpcdist
from rpcdist._runtime import promise
from rpcdist._runtime.pools import callback_pool, drain_pools, operation_pool, transfer_pool
from rpcdist._runtime.thread_pool import _SLOTS

PATIENCE = 30


@pytest.mark.parametrize("busy", [False, True], ids=["blocked", "busy"])
def test_users_callbacks_do_not_hold_up_the_other_pools(busy, monkeypatch):
    monkeypatch.setattr(callback_pool, "_limit", _SLOTS)  # else it would grow until no callback is queued
    count = 2 * _SLOTS
    started, release, lock = [], threading.Event(), threading.Lock()

    def callback(future):
        started.append(future)
        with lock:  # one computes at a time, to spare the machine
            while not release.wait(0 if busy else PATIENCE):
                pass

    try:
        for _ in range(count):
            future = rpcdist.Future()
            future.add_done_callback(callback)
            promise.complete(future, None)
        for pool in (transfer_pool, operation_pool):
            ran = rpcdist.Future()
            pool.submit(lambda ran=ran: ran.set_result(len(started)))
            assert ran.wait(PATIENCE) <= _SLOTS
    finally:
        release.set()
        drain_pools(PATIENCE)
    assert len(started) == count
