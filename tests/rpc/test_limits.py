"""The limits on threads and on the size of a payload."""

import concurrent.futures
import resource
import threading
import time

import numpy as np
import psutil
import pytest

import rpcdist
from rpcdist import OverloadedError, PayloadTooLargeError, rpc_async, rpc_sync
from tests.rpc import kit
from tests.rpc.test_calls import FORMS, bounce, every_form

THREADS, BYTES = 4, 1 << 30
ENV = {"RPCDIST_MAX_THREADS": THREADS, "RPCDIST_MAX_MESSAGE_BYTES": BYTES}

pytestmark = pytest.mark.usefixtures("on_rank_0")


async def count_waiting():
    return kit.notes.count("waiting")


def test_past_the_thread_limit_a_call_is_refused_and_does_not_run():
    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        blocking = [threads.submit(rpc_sync, 1, kit.at_gate, (1,)) for _ in range(2)]
        started = [rpc_async(1, kit.at_gate, (1,)) for _ in range(THREADS - 2)]
        kit.eventually(lambda: rpc_sync(1, count_waiting) == THREADS)
        refused = [
            threads.submit(rpc_sync, 1, kit.note, ("ran",)).result,
            rpc_async(1, kit.note, ("ran", bytes(1 << 20))).wait,
            rpc_async(1, kit.note, ("ran", rpcdist.RRef(1))).wait,
        ]
        for outcome in refused:
            with pytest.raises(OverloadedError, match=r"worker1 .* all its 4 handler threads .* RPCDIST_MAX_THREADS"):
                outcome()
        kit.open_gate(1)
        assert [future.result() for future in blocking] + rpcdist.wait_all(started) == [1] * THREADS
    assert "ran" not in kit.notes_on(1)


def test_nesting_past_the_limit_is_an_error_and_not_a_hang():
    with pytest.raises(OverloadedError):
        bounce("sync", 3 * THREADS)
    assert bounce("sync", 2 * THREADS) == 2 * THREADS


def test_a_burst_of_short_calls_waits_its_turn():
    def work():
        kit.note(threading.get_ident())
        most = len(kit.notes)
        time.sleep(0.002)
        kit.notes.remove(threading.get_ident())
        return most

    with concurrent.futures.ThreadPoolExecutor(3 * THREADS) as threads:
        started = [rpc_async(1, work) for _ in range(100)]
        blocking = list(threads.map(lambda _: rpc_sync(1, work), range(100)))
    assert max(blocking + rpcdist.wait_all(started)) <= THREADS


def zeros(nbytes):
    return np.broadcast_to(np.uint8(0), nbytes)


@every_form
def test_a_payload_past_the_limit_fails_only_its_call(form):
    for func, args in ((len, (zeros(BYTES + 1),)), (zeros, (BYTES + 1,))):
        with pytest.raises(PayloadTooLargeError, match="RPCDIST_MAX_MESSAGE_BYTES") as caught:
            FORMS[form](1, func, args)
        assert caught.value.limit == BYTES < caught.value.nbytes
    assert FORMS[form](1, len, (zeros(1 << 20),)) == 1 << 20


def allow_memory(nbytes):
    hard = resource.getrlimit(resource.RLIMIT_AS)[1]
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + nbytes if nbytes else hard, hard))


@every_form
@pytest.mark.parametrize("short", [0, 1], ids=["caller", "callee"])
def test_a_payload_that_cannot_be_allocated_fails_only_its_call(form, short):
    nbytes = 256 << 20
    rpc_sync(short, allow_memory, (nbytes * 3 // 4,))
    try:
        with pytest.raises(PayloadTooLargeError, match="No memory"):
            FORMS[form](1, *((len, (zeros(nbytes),)) if short else (zeros, (nbytes,))))
    finally:
        rpc_sync(short, allow_memory, (0,))
    assert FORMS[form](1, kit.echo, (1,)) == 1
