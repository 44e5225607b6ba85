import asyncio
import os
import signal
import threading

import numpy as np
import pytest

import rpcdist
from rpcdist import RpcTimeoutError, remote, rpc_async, rpc_sync
from rpcdist._api import current
from rpcdist._rpc.client.flow_control import FEWEST_CALLS, MOST_CALLS
from rpcdist.functions import async_execution
from tests import bigdata
from tests.rpc import kit

pytestmark = pytest.mark.usefixtures("on_rank_0")

LARGE = np.zeros(8 << 20, np.uint8)

_release = rpcdist.Future()


@async_execution
def slow(*ignored):
    return _release


def serving(count):
    kit.eventually(lambda: kit.stat(1, "calls_being_served") == count + 1)


def use_up_credit():
    futures = [rpc_async(1, hog, (LARGE,)) for _ in range(FEWEST_CALLS)]
    serving(FEWEST_CALLS)
    return futures


def hog(array):
    kit.note("hogging")
    kit.gate("credit").wait(kit.PATIENCE)


def test_a_thread_is_throttled_by_the_count_of_calls():
    futures = []

    def flood():
        for _ in range(MOST_CALLS + 500):
            futures.append(rpc_async(1, slow))

    thread = threading.Thread(target=flood)
    thread.start()
    kit.eventually(lambda: rpcdist.stats()["calls_in_flight"] == MOST_CALLS + 1)
    serving(MOST_CALLS)
    assert len(futures) == MOST_CALLS
    assert rpc_async(2, kit.echo, ("another peer",)).wait() == "another peer"
    rpc_sync(1, lambda: _release.set_result("released"))
    thread.join()
    assert rpcdist.wait_all(futures) == ["released"] * (MOST_CALLS + 500)


async def test_a_loop_is_never_blocked_and_the_callee_keeps_to_its_memory():
    def measure():
        with bigdata.extra_memory_at_most((FEWEST_CALLS + 8) * LARGE.nbytes):
            kit.at_gate(name="measured")

    measured = asyncio.ensure_future(asyncio.to_thread(rpc_sync, 1, measure))
    await asyncio.to_thread(kit.await_note, 1, "waiting")
    futures = [rpc_async(1, hog, (LARGE,)) for _ in range(4 * FEWEST_CALLS)]
    serving(FEWEST_CALLS + 1)
    kit.eventually(lambda: rpc_sync(1, lambda: kit.notes.count("hogging")) == FEWEST_CALLS)
    kit.open_gate(1, "measured")
    await measured
    kit.open_gate(1, "credit")
    await asyncio.gather(*futures)


async def test_throttled_calls_keep_their_small_arguments_as_they_were():
    hogs, array, futures = use_up_credit(), np.zeros(10), []
    for value in range(20):
        array[:] = value
        futures.append(rpc_async(1, np.max, (array,)))
    kit.open_gate(1, "credit")
    assert await asyncio.gather(*futures, *hogs) == [*range(20), *[None] * len(hogs)]


def test_a_throttled_call_times_out_unsent():
    hogs = use_up_credit()
    with pytest.raises(RpcTimeoutError, match="held back"):
        rpc_async(1, kit.note, ("ran",), timeout=0.05).value()
    kit.open_gate(1, "credit")
    rpcdist.wait_all(hogs)
    assert "ran" not in kit.notes_on(1)


def test_ctrl_c_ends_the_wait_for_credit():
    def interrupt():
        kit.eventually(lambda: rpcdist.stats()["calls_in_flight"] > FEWEST_CALLS)
        os.kill(os.getpid(), signal.SIGINT)

    hogs = use_up_credit()
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        rpc_async(1, kit.note, ("ran",))
    assert rpcdist.stats()["calls_in_flight"] == FEWEST_CALLS
    kit.open_gate(1, "credit")
    rpcdist.wait_all(hogs)
    assert "ran" not in kit.notes_on(1)


async def test_throttled_calls_keep_their_references_even_if_those_are_released():
    argument, target = remote(2, str, (7,)), remote(1, list, ("ab",))
    await target
    hogs = use_up_credit()
    created = remote(1, kit.echo, (argument,))
    uses = [target.rpc_async().count("a"), created.rpc_async().to_here(), rpc_async(2, lambda r: r.owner(), (created,))]
    cancelled = rpc_async(1, kit.note, ("ran", argument))
    for rref in (argument, target, created):
        rref.release()
    cancelled.cancel()
    await uses.pop()
    kit.open_gate(1, "credit")
    assert await asyncio.gather(*uses) == [1, "7"]
    await asyncio.gather(*hogs)
    assert "ran" not in kit.notes_on(1)


async def test_a_value_whose_creation_was_never_sent_fails_for_every_holder():
    hogs = use_up_credit()
    rref = remote(1, int, timeout=0.05)
    with pytest.raises(RpcTimeoutError, match=r"int on worker1 \(rank 1\) did not finish within 0.05 s"):
        await rpc_async(2, rref.to_here)
    kit.open_gate(1, "credit")
    await asyncio.gather(*hogs)


@pytest.mark.parametrize("name", ["mine", "rpcdist-x", "rpcdist-handler"])
def test_a_users_thread_is_treated_alike_whatever_its_name(name):
    found = {}

    def call():
        found["in handler"] = current.get().server.is_in_handler()
        found["call"] = rpc_async(1, kit.echo, (1,), timeout=0.05)

    hogs = use_up_credit()
    thread = threading.Thread(target=call, name=name)
    thread.start()
    thread.join()
    with pytest.raises(RpcTimeoutError, match="held back"):
        found["call"].wait()
    assert not found["in handler"]
    kit.open_gate(1, "credit")
    rpcdist.wait_all(hogs)


def test_blocking_calls_handlers_and_callbacks_are_not_throttled():
    async def in_task():
        return await rpc_async(1, kit.echo, ("task",))

    async def coroutine_handler():
        return await asyncio.create_task(in_task())

    hogs = use_up_credit()
    assert rpc_sync(1, kit.echo_async, ("blocking",)) == "blocking"
    assert rpc_sync(0, lambda: rpc_async(1, kit.echo, ("handler",)).wait()) == "handler"
    assert rpc_sync(0, coroutine_handler) == "task"
    called_back = rpc_async(2, kit.at_gate).then(lambda _: rpc_async(1, kit.echo, ("callback",)).wait())
    kit.open_gate(2)
    assert called_back.wait() == "callback"
    assert not any(future.done() for future in hogs)
    kit.open_gate(1, "credit")
    rpcdist.wait_all(hogs)
