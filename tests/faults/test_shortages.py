"""Each request for a resource fails in turn, at either end, under each kind of operation.

The operation then works or raises with the cause, nobody is suspected, nothing stays pending, and the next one works.
"""

import itertools
import math
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import rpcdist
from rpcdist._api import current
from rpcdist._runtime.loop_thread import call_on
from rpcdist._runtime.pools import drain_pools
from rpcdist.testing import Ranks, requires
from tests.faults.shortages import TEXT, Shortage
from tests.rpc import kit

CHUNK_BYTES = 64 * 1024
LARGE = np.arange(8 * CHUNK_BYTES)  # 64 chunks, which is enough for CMA and splice
SECONDS = 10
CAUSES = TEXT, "no more threads", "its recv failed"

here = SimpleNamespace(reports=[], shortage=None, group=None)  # a rank's state between runs


def blocking_call():
    assert rpcdist.rpc_sync(1, abs, (-3,), timeout=SECONDS) == 3


def async_call():
    assert rpcdist.rpc_async(1, abs, (-3,), timeout=SECONDS).wait() == 3


def coroutine_call():
    assert rpcdist.rpc_sync(1, kit.echo_async, (3,), timeout=SECONDS) == 3


def large_blocking_call():
    assert np.array_equal(rpcdist.rpc_sync(1, np.negative, (LARGE,), timeout=SECONDS), -LARGE)


def large_async_call():
    assert np.array_equal(rpcdist.rpc_async(1, np.negative, (LARGE,), timeout=SECONDS).wait(), -LARGE)


def rref():
    assert np.array_equal(rpcdist.remote(1, np.negative, (LARGE,), timeout=SECONDS).to_here(SECONDS), -LARGE)


def small_rref():
    async_call()  # a direct call would not wait for the control channel, whose redial could outlast the try
    blocking_call()  # it leaves a ring idle
    assert rpcdist.remote(1, abs, (-3,), timeout=SECONDS).to_here(SECONDS) == 3


def message():
    if here.group.rank == 0:
        here.group.aio.send(LARGE, 1, timeout=SECONDS).wait()  # a blocking one would soon take a lane, and need nothing
        return
    try:
        assert np.array_equal(here.group.recv(0, timeout=SECONDS), LARGE)
    except rpcdist.RpcdistError:
        if not here.shortage:
            raise
        here.shortage.stop()  # a recv that cannot connect leaves the message for the next one
        assert np.array_equal(here.group.recv(0, timeout=SECONDS), LARGE)
        raise


def collective():
    assert np.array_equal(here.group.all_reduce(LARGE, timeout=SECONDS), 2 * LARGE)


def queued_collective():
    assert np.array_equal(here.group.aio.broadcast(LARGE, 0, timeout=SECONDS).wait(SECONDS), LARGE)


CALLS = [blocking_call, async_call, coroutine_call, large_blocking_call, large_async_call, rref, small_rref]
ON_BOTH = [message, collective, queued_collective]


def set_up():
    here.group = rpcdist.world()
    current.get().peers.report_suspect = lambda *report: here.reports.append(report)


def on_io_thread(function):
    done = threading.Event()
    call_on(current.get()._transport.loop, lambda: (function(), done.set()))
    assert done.wait(SECONDS)


def stop_watching():
    """After this, closing a control channel is not reported."""
    worker = current.get()
    kit.await_no_leftovers()
    for control in worker._transport._controls.values():
        control._broken = lambda: None


def forget_resources():
    """Make the next operation take every connection and thread anew."""
    worker = current.get()
    transport = worker._transport

    def close_channels():
        worker.rrefs._controls.clear()
        worker.client.pending_calls._windows[1].control = None
        while transport._controls:
            transport._controls.popitem()[1].close()
        for peer in range(2):
            transport.channels._close_idle(peer, math.inf)

    on_io_thread(close_channels)
    for comm in worker._registry._comms.values():
        comm.transport.close()
        comm._accepted.clear()
        comm.engine = comm.transport.engine = None
        comm.next_seq = 1  # the collective that starts an engine
    transport._dialer._resolved.clear()
    if loop := worker.server._loop._own:
        loop.stop()
        worker.server._loop._own = worker.server._loop._loop = None
    drain_pools(SECONDS)
    worker.server._pool.drain(SECONDS)


def start_shortage(nth, seconds):
    here.shortage = Shortage(nth, seconds)
    here.shortage.start()


def stop_shortage():
    here.shortage.stop()
    return here.shortage.kind


def attempt(operation):
    try:
        operation()
    except rpcdist.RpcdistError as error:
        assert not isinstance(error, rpcdist.RpcTimeoutError | rpcdist.WorkerLostError), error
        assert any(cause in str(error) for cause in CAUSES), error
        return str(error)


def repair():
    here.group = here.group.shrink()


def check_health():
    assert not here.reports and len(rpcdist.workers()) == 2
    kit.await_no_leftovers()


@pytest.fixture(scope="module", params=["auto", "tcp"])
def ranks(request):
    with Ranks(2, env={"RPCDIST_TRANSPORT": request.param, "RPCDIST_CHUNK_BYTES": CHUNK_BYTES}) as ranks:
        ranks.run(set_up)
        yield ranks


@requires("shm")
@pytest.mark.slow
@pytest.mark.parametrize("short", [0, 1], ids=["caller", "callee"])
@pytest.mark.parametrize("operation", CALLS + ON_BOTH)
def test_a_shortage_costs_at_most_the_operation_that_met_it(ranks, operation, short):
    on = [0] if operation in CALLS else [0, 1]
    for nth in itertools.count():
        ranks.run(stop_watching)
        ranks.run(forget_resources)
        ranks.run(start_shortage, nth, 0.03, on=[short])
        errors = ranks.run(attempt, operation, on=on)
        [kind] = ranks.run(stop_shortage, on=[short])
        if kind in (None, "mapping", "descriptor in flight"):  # the socket serves in place of shared memory
            assert not any(errors)
        if any(errors) and operation in ON_BOTH and operation is not message:
            ranks.run(repair)
        ranks.run(operation, on=on)
        ranks.run(check_health)
        if kind is None:
            break
    assert nth > 0
