"""Workers that are killed, frozen or merely busy."""

import asyncio
import concurrent.futures
import ctypes
import os
import signal
import time

import numpy as np
import pytest

import rpcdist
from rpcdist import RRef, WorkerLostError, remote, rpc_async, rpc_sync
from rpcdist._rpc.client.flow_control import FEWEST_CALLS
from rpcdist.testing import Ranks
from tests.lifecycle.test_shutdown import await_loss, rank
from tests.rpc import kit

PEER_TIMEOUT = 2


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def assert_lost(victim, wait):
    with pytest.raises(WorkerLostError, match=f"worker{victim}") as caught:
        wait()
    assert caught.value.worker == rpcdist.get_worker_info(victim)


def every_wait_ends(victim, pid, number):
    """Signal the victim while this worker waits for it in every way."""
    threads = concurrent.futures.ThreadPoolExecutor()
    ready, unready = remote(victim, list), remote(victim, kit.at_gate)
    ready.to_here()
    waits = [
        rpc_async(victim, kit.at_gate).wait,
        rpc_async(victim, kit.until_cancelled).wait,
        threads.submit(rpc_sync, victim, kit.at_gate).result,
        threads.submit(rpc_sync, victim, kit.until_cancelled).result,
        threads.submit(unready.to_here).result,
        ready.to_here,
        ready.remote().copy().to_here,
        lambda: rpc_async(victim, int).wait(),
        lambda: remote(victim, int).to_here(),
    ]
    kit.eventually(lambda: kit.notes_on(victim).count("waiting") == 5)

    async def flood():  # the last ones wait for credit
        return [rpc_async(victim, kit.at_gate, (bytes(8 << 20),)).wait for _ in range(FEWEST_CALLS + 2)]

    waits += asyncio.run(flood())
    os.kill(pid, number)
    for wait in waits:
        assert_lost(victim, wait)
    threads.shutdown()


def kill_during_transfer(victim, pid, start):
    endless = np.broadcast_to(np.uint8(1), 1 << 30)
    before = rpcdist.stats()

    def kill():
        kit.eventually(lambda: sum(rpcdist.stats()[k] - before[k] for k in ("bytes_sent", "bytes_received")) > 4 << 20)
        os.kill(pid, signal.SIGKILL)

    with concurrent.futures.ThreadPoolExecutor() as threads:
        threads.submit(kill)
        assert_lost(victim, lambda: start(victim, endless))


TRANSFERS = [
    lambda to, array: rpc_sync(to, len, (array,)),
    lambda to, array: rpc_async(to, len, (array,)).wait(),
    lambda to, array: rpc_sync(to, np.broadcast_to, (array[0], array.shape)),
    lambda to, array: rpc_async(to, np.broadcast_to, (array[0], array.shape)).wait(),
]


def test_a_kill_ends_every_wait_also_on_a_rank_that_never_connected():
    with Ranks(3) as ranks:
        ranks.run(kit.collect_log)
        ranks.run(every_wait_ends, 2, ranks.pids[2], signal.SIGKILL, on=[0], dying=[2])
        ranks.run(await_loss, 2)
        ranks.run(kit.await_no_leftovers)
        assert ranks.run(lambda: (rpcdist.run_on_all(rank), kit.logged))[:2] == [({0: 0, 1: 1}, [])] * 2


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_kill_in_a_transfer(transport):
    def send_and_die():
        rpc_async(0, kit.note, ("ran", np.broadcast_to(np.uint8(1), 1 << 30)))
        kit.eventually(lambda: rpcdist.stats()["bytes_sent"] > 4 << 20)
        die()

    transfers = TRANSFERS[::3] if transport == "auto" else TRANSFERS[1:3]
    with Ranks(4, env={"RPCDIST_TRANSPORT": transport}) as ranks:
        for victim, start in enumerate(transfers, 1):
            ranks.run(kill_during_transfer, victim, ranks.pids[victim], start, on=[0], dying=[victim])
        ranks.run(send_and_die, on=[3], dying=[3])
        ranks.run(await_loss, 3)
        ranks.run(kit.await_no_leftovers)
        assert ranks.run(lambda: kit.notes)[0] == []


def test_the_references_of_a_killed_holder_are_freed_and_those_it_passed_on_are_not():
    def hand_out():
        rpc_sync(2, kit.note, ([remote(1, int, (i,)) for i in range(2000)],))

    def pass_on_and_die():
        (given,) = kit.notes
        made = remote(1, kit.at_gate, ("made",))
        rpc_sync(0, kit.note, ([*given[::100], made, RRef("mine")],))
        kit.await_note(1, "waiting")
        for _ in range(100):  # some of these are under way at the end
            rpc_async(0, len, (given[:50],))
        die()

    def survive():
        await_loss(2)
        *kept, made, its_own = kit.notes.pop()
        kit.eventually(lambda: kit.stat(1, "owned_rrefs") == 21)
        kit.open_gate(1)
        assert [rref.to_here() for rref in kept] == list(range(0, 2000, 100)) and made.to_here() == "made"
        assert_lost(2, its_own.to_here)
        assert repr(its_own).endswith("owner lost>")

    with Ranks(3) as ranks:
        ranks.run(hand_out, on=[0])
        ranks.run(pass_on_and_die, on=[2], dying=[2])
        ranks.run(survive, on=[0])
        ranks.run(kit.await_no_leftovers)


def test_survivors_call_and_shut_down_after_each_host_of_the_coordinator_dies():
    def carry_on(live):
        kit.eventually(lambda: [worker.id for worker in rpcdist.workers()] == live)
        assert rpcdist.run_on_all(rank) == {r: r for r in live}
        assert [remote(r, rank).to_here() for r in live] == live

    def shut_down_while_the_host_dies():
        if rank() == 1:
            kit.eventually(lambda: kit.notes.count("leaving") == 2)
            time.sleep(0.1)
            die()
        rpc_sync(1, kit.note, ("leaving",))
        rpcdist.shutdown()

    with Ranks(4) as ranks:
        ranks.run(every_wait_ends, 0, ranks.pids[0], signal.SIGKILL, on=[3], dying=[0])
        ranks.run(carry_on, [1, 2, 3])
        ranks.run(shut_down_while_the_host_dies, dying=[1])


def hold_the_gil():
    ctypes.PyDLL(None).usleep(int(1.5e6 * PEER_TIMEOUT))
    return "held"


async def block_the_loop():
    time.sleep(1.5 * PEER_TIMEOUT)
    return "blocked"


@pytest.mark.slow
def test_a_busy_worker_is_not_lost_but_a_frozen_one_is_and_learns_it():
    def keep_busy():
        busy = [rpc_async(0, hold_the_gil), rpc_async(2, hold_the_gil), rpc_async(1, block_the_loop)]
        assert rpcdist.wait_all(busy) == ["held", "held", "blocked"]

    def learn():
        kit.eventually(lambda: not rpcdist.workers())
        with pytest.raises(WorkerLostError, match="this worker was dropped"):
            rpc_sync(0, int)
        kit.gate().set()

    with Ranks(3, env={"RPCDIST_PEER_TIMEOUT": PEER_TIMEOUT}) as ranks:
        ranks.run(keep_busy, on=[1])
        assert ranks.run(lambda: len(rpcdist.workers())) == [3, 3, 3]
        ranks.run(every_wait_ends, 2, ranks.pids[2], signal.SIGSTOP, on=[1])
        ranks.run(await_loss, 2, on=[0])
        os.kill(ranks.pids[2], signal.SIGCONT)
        ranks.run(learn, on=[2])
        assert ranks.run(rpcdist.run_on_all, rank, on=[0, 1]) == [{0: 0, 1: 1}] * 2
