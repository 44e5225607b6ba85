"""Joining and leaving, over and over in the same three processes."""

import asyncio
import contextlib
import gc
import os
import random
import signal
import socket
import threading
import time

import psutil
import pytest

import rpcdist
from rpcdist import RpcdistError, RpcTimeoutError, WorkerLostError, rpc_async, rpc_sync
from rpcdist._worker import shutdown as shutdown_module
from rpcdist.testing import Ranks
from tests.rpc import kit


@pytest.fixture(scope="module")
def processes():
    with Ranks(3, join=False) as ranks:
        ranks.run(kit.collect_log)
        yield ranks


@pytest.fixture
def ranks(processes):
    processes.run(kit.reset)
    yield processes
    processes.run(assert_nothing_is_left)


def rank():
    return int(os.environ["RANK"])


def our_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("rpcdist")]


def assert_nothing_is_left():
    assert not rpcdist.is_initialized() and not kit.logged
    with contextlib.suppress(AssertionError):
        kit.eventually(lambda: not our_threads(), 5)  # an idle thread that was forgotten would end after 10 s
    assert not our_threads()


def assert_port_is_free():
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(os.environ["MASTER_PORT"]))).close()


def await_loss(lost):
    kit.eventually(lambda: lost not in [worker.id for worker in rpcdist.workers()])
    with pytest.raises(WorkerLostError) as caught:
        rpc_sync(lost, int)
    assert caught.value.worker.id == lost
    return str(caught.value)


def test_outside_a_job(ranks):
    def check():
        rpcdist.shutdown()
        for use in (rpcdist.workers, rpcdist.stats, rpcdist.serve, lambda: rpc_sync(0, int), lambda: rpcdist.RRef(1)):
            with pytest.raises(RpcdistError, match=r"call rpcdist\.init_rpc\(\) first"):
                use()
        with pytest.raises(rpcdist.RendezvousError):
            rpcdist.init_rpc(join_timeout=0.1)
        rpcdist.shutdown()
        assert_port_is_free()
        kit.logged.clear()  # it may have named the missing ranks

    ranks.run(check, on=[0])


def test_the_agent_and_the_arguments(ranks):
    def job():
        address = f"tcp://127.0.0.1:{os.environ['MASTER_PORT']}"
        with rpcdist.init_rpc("abc"[rank()], "NATIVE", -1, init_method=address, rpc_timeout=0.05) as agent:
            assert (agent.name, agent.rank, agent.world_size) == ("abc"[rank()], rank(), 3)
            assert [worker.name for worker in rpcdist.workers()] == ["a", "b", "c"] and rpcdist.is_initialized()
            with pytest.raises(RpcdistError, match="already"):
                rpcdist.init_rpc()
            with pytest.raises(RpcTimeoutError, match=r"within 0\.05 s"):
                rpc_sync("a", kit.until_cancelled)
        rpcdist.shutdown()

    ranks.run(job)


@pytest.mark.slow
def test_twenty_jobs_on_one_port_leave_nothing(ranks):
    def jobs():
        skew, stale = random.Random(rank()), None
        for number in range(20):
            time.sleep(skew.choice([0, 0, 0.03]))
            rpcdist.init_rpc()
            peer = (rank() + 1) % 3
            if stale:
                with pytest.raises(RpcdistError, match="job that has shut down"):
                    rpc_sync(peer, kit.echo, (stale,))
            stale = rpcdist.remote(peer, kit.echo_async, (bytes([number]) * 100_000,))
            assert stale.to_here() == bytes([number]) * 100_000
            rpc_async(peer, kit.note, (number,))
            time.sleep(skew.choice([0, 0, 0.03]))
            rpcdist.shutdown()
            assert kit.notes == list(range(number + 1))
            if number == 0:
                gc.collect()
                descriptors = psutil.Process().num_fds()
        gc.collect()  # as for the first count: now and then a reference cycle holds a stopped gRPC server's poller
        kit.eventually(lambda: psutil.Process().num_fds() <= descriptors, 10)

    ranks.run(jobs, timeout=100)


def pass_along(hops):
    time.sleep(0.005)
    kit.note(hops)
    if hops:
        rpc_async((rank() + 1) % 3, pass_along, (hops - 1,))


def test_shutdown_waits_for_calls_that_nobody_waits_for(ranks):
    def job():
        with rpcdist.init_rpc():
            if rank() == 0:
                late = rpc_async(1, time.sleep, (0.02,))
                late.then(lambda _: time.sleep(0.2) or rpc_async(1, pass_along, (29,)))
        return kit.notes

    assert sorted(hops for notes in ranks.run(job) for hops in notes) == list(range(30))


def test_a_handler_whose_caller_gave_up_gets_some_time_and_is_then_abandoned(ranks):
    def job():
        grace, shutdown_module._GRACE_SECONDS = shutdown_module._GRACE_SECONDS, 1.5
        with rpcdist.init_rpc():
            if rank() == 0:
                futures = [rpc_async(1, kit.at_gate), rpc_async(2, lambda: kit.at_gate() or time.sleep(0.2) or end())]
                for callee, future in enumerate(futures, 1):
                    kit.await_note(callee, "waiting")
                    future.cancel()
                kit.open_gate(2)
        shutdown_module._GRACE_SECONDS = grace
        if rank() == 1:
            kit.take_log("abandoning", "at_gate for worker0")
            kit.gate().set()
        return kit.notes

    def end():
        rpc_sync(0, kit.note, ("ended",))

    assert ranks.run(job)[0] == ["ended"]


def test_serve_ends_when_the_others_have_shut_down(ranks):
    def job():
        rpcdist.init_rpc()
        if rank() != 1:
            return rpcdist.serve()
        time.sleep(0.1)
        answers = rpcdist.run_on_all(rank)
        rpcdist.shutdown()
        return answers

    assert ranks.run(job) == [None, {0: 0, 1: 1, 2: 2}, None]


def test_a_shutdown_that_times_out_says_for_whom_and_leaves(ranks):
    def job():
        with rpcdist.init_rpc():
            if rank() != 2:
                return await_loss(2)
            with pytest.raises(RpcTimeoutError, match=r"waiting for worker0 \(rank 0\), worker1"):
                rpcdist.shutdown(timeout=0.5)
            assert not rpcdist.is_initialized()
            return None

    assert "timed out" in ranks.run(job)[0]


@pytest.mark.parametrize("leaver", [0, 1])
@pytest.mark.parametrize("how", ["exception", "at once"])
def test_the_others_hear_why_a_worker_left_and_carry_on(ranks, leaver, how):
    def leave():
        kit.eventually(lambda: kit.notes.count("waiting") == 2)
        pending = rpc_async(2, kit.until_cancelled)
        if how == "exception":
            raise KeyError("the cause")
        rpcdist.shutdown(graceful=False)
        with pytest.raises(RpcdistError, match="has shut down"):
            pending.wait()

    def job():
        try:
            with rpcdist.init_rpc():
                if rank() == leaver:
                    return leave()
                with pytest.raises(WorkerLostError, match="the cause" if how == "exception" else "without waiting"):
                    rpc_sync(leaver, kit.until_cancelled)
                return rpcdist.run_on_all(int)
        except KeyError:
            return None

    survivors = {0, 1, 2} - {leaver}
    assert ranks.run(job) == [None if r == leaver else dict.fromkeys(survivors, 0) for r in range(3)]


def interrupt_soon():
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()


def test_ctrl_c_ends_joining_and_frees_the_port(ranks):
    def join():
        for init in (rpcdist.init_rpc, lambda: asyncio.run(rpcdist.aio.init_rpc())):
            with pytest.raises(KeyboardInterrupt):
                interrupt_soon()
                init()
            assert_port_is_free()

    ranks.run(join, on=[0])
    ranks.run(join, on=[1])


@pytest.mark.parametrize("wait", [rpcdist.shutdown, rpcdist.serve, lambda: asyncio.run(rpcdist.aio.serve())])
def test_ctrl_c_ends_shutdown_and_serving_and_frees_the_port(ranks, wait):
    def job():
        with rpcdist.init_rpc():
            if rank() != 0:
                return await_loss(0)
            with pytest.raises(KeyboardInterrupt):
                interrupt_soon()
                wait()
            assert not rpcdist.is_initialized()
            return assert_port_is_free()

    ranks.run(job)


async def loop_id():
    return id(asyncio.get_running_loop())


def test_coroutine_handlers_run_on_the_loop_that_joined(ranks):
    async def job():
        async with rpcdist.aio.init_rpc() as agent:
            assert agent.rank == rank()
            with pytest.raises(RpcdistError, match=r"await rpcdist\.rpc_async"):
                rpc_sync(0, int)
            theirs = await asyncio.gather(*(rpc_async(peer, loop_id) for peer in range(3)))
        return await loop_id(), theirs

    mine, seen = zip(*ranks.run(job), strict=True)
    assert list(seen) == [list(mine)] * 3


def test_a_loop_keeps_serving_in_aio_shutdown_and_aio_serve(ranks):
    async def job():
        await rpcdist.aio.init_rpc()
        if rank() == 0:
            await asyncio.sleep(0.1)
            assert [await rpc_async(peer, kit.echo_async, (peer,)) for peer in (1, 2)] == [1, 2]
        await (rpcdist.aio.serve() if rank() == 1 else rpcdist.aio.shutdown())
        await rpcdist.aio.shutdown()

    ranks.run(job)


def test_tasks_that_a_handler_starts_on_the_users_loop_are_not_held_back(ranks):
    async def fan_out():
        async def one():
            return await rpc_async(1, kit.echo, ("through",))

        return await asyncio.create_task(one())

    async def job():
        async with rpcdist.aio.init_rpc():
            if rank() == 0:
                flood = [rpc_async(1, lambda _: kit.at_gate(), (bytes(8 << 20),)) for _ in range(20)]
                assert await asyncio.to_thread(rpc_sync, 0, fan_out) == "through"
                await asyncio.to_thread(kit.open_gate, 1)
                await asyncio.gather(*flood)

    ranks.run(job)
