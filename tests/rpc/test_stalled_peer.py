"""Calls that are given up while their peer reads nothing."""

import asyncio
import os
import signal
from contextlib import contextmanager

import psutil
import pytest

import rpcdist
from rpcdist import RpcTimeoutError, rpc_async
from rpcdist._rpc.client.flow_control import MOST_CALLS
from tests import bigdata
from tests.rpc import kit

pytestmark = pytest.mark.usefixtures("on_rank_0")

DATA = bytes(60_000)


@contextmanager
def worker1_stopped():
    pid = rpc_async(1, os.getpid).wait()
    os.kill(pid, signal.SIGSTOP)
    try:
        kit.eventually(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def test_cancelled_calls_that_have_not_left_are_dropped():
    callee = psutil.Process(rpc_async(1, os.getpid).wait())
    before = callee.memory_info().rss
    with worker1_stopped(), bigdata.extra_memory_at_most(128 << 20):
        kept = []
        for number in range(6000):
            rpc_async(1, kit.note, ("cancelled", DATA)).cancel()
            if number % 1000 == 999:
                kept.append(rpc_async(1, kit.echo, (number,)))
    assert rpcdist.wait_all(kept) == list(range(999, 6000, 1000))
    assert callee.memory_info().rss - before < 128 << 20
    assert len(kit.notes_on(1)) < 1000  # only those that were on their way can have run


def test_cancelled_calls_that_cannot_be_dropped_keep_their_credit():
    rref = rpcdist.RRef(1)
    with worker1_stopped(), pytest.raises(RpcTimeoutError, match="held back"):
        for _ in range(2 * MOST_CALLS):
            call = rpc_async(1, len, ([rref, DATA],), timeout=0.5)
            if not call.cancel():
                call.value()
    assert rpc_async(1, kit.echo, (1,)).wait() == 1


async def test_asyncio_wait_refuses_bare_futures():
    call = rpc_async(1, kit.echo, (1,))
    with pytest.raises(TypeError, match="ensure_future"):
        await asyncio.wait([call])
    done, _ = await asyncio.wait([asyncio.ensure_future(call)])
    assert done.pop().result() == 1
