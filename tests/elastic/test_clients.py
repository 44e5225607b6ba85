"""Processes that use a job without being its workers."""

import asyncio
import contextlib
import os
import signal
import threading

import numpy as np
import pytest

import rpcdist
from tests.collectives.support import eventually
from tests.elastic.support import come, found, keep_warnings, kill, pool, state, warnings, worker_ranks


def connect(address=None, **arguments):
    state["agent"] = rpcdist.connect(address, **arguments)
    return state["agent"].name


def owned():
    return rpcdist.stats()["owned_rrefs"]


def test_a_client_uses_the_job_and_its_end_disturbs_nobody():
    def use():
        assert worker_ranks() == [0, 1] and list(rpcdist.run_on_all(worker_ranks).values()) == [[0, 1]] * 2
        state["ref"] = rpcdist.remote("worker1", np.arange, (500_000,))
        assert rpcdist.rpc_sync(0, lambda ref: ref.to_here()[-1], (state["ref"],)) == 499_999
        assert rpcdist.rpc_sync(0, lambda ref: ref.to_here(), (rpcdist.RRef("the client's own"),)) == "the client's own"
        rpcdist.store().add("clients", 1)
        for call in (rpcdist.world, rpcdist.regroup, rpcdist.serve):
            with pytest.raises(rpcdist.RpcdistError, match=r"elastic"):
                call()

    with pool(4) as ranks:
        found(ranks, 2)
        ranks.run(keep_warnings)
        (address,) = ranks.run(lambda: state["agent"].address, on=[1])
        assert ranks.run(connect, address, on=[2]) == ["client0"]
        assert ranks.run(lambda: connect(name="notebook"), on=[3]) == ["notebook"]
        ranks.run(use, on=[2, 3])
        assert ranks.run(lambda: (rpcdist.store().add("clients", 0), owned()), on=[1]) == [(2, 2)]
        kill(ranks, 2)
        ranks.run(rpcdist.shutdown, on=[3])
        ranks.run(eventually, lambda: not owned(), on=[1])
        assert come(ranks, 3) == (2, "worker2")
        assert ranks.run(lambda: rpcdist.world().all_reduce(1), on=[0, 1]) == [2, 2]
        ranks.run(rpcdist.shutdown)
        assert ranks.run(warnings) == [[], [], None, []]


@pytest.mark.slow
def test_a_client_that_calls_without_pause_does_not_keep_the_job_alive():
    def pester():
        def call():
            with contextlib.suppress(rpcdist.WorkerLostError):
                while True:
                    rpcdist.rpc_sync(0, rpcdist.rpc_sync, (1, int))

        state["threads"] = [threading.Thread(target=call) for _ in range(2)]
        for thread in state["threads"]:
            thread.start()

    def find_it_ended():
        for thread in state["threads"]:
            thread.join()
        eventually(lambda: not rpcdist.workers())
        with pytest.raises(rpcdist.WorkerLostError, match="the job has ended"):
            rpcdist.rpc_sync(0, int)
        rpcdist.shutdown()

    with pool(3) as ranks:
        found(ranks, 2)
        ranks.run(connect, on=[2])
        ranks.run(pester, on=[2])
        ranks.run(rpcdist.shutdown, on=[0, 1])
        ranks.run(find_it_ended, on=[2])


def fetch(ref):
    return ref.owner().name, ref.to_here()


@pytest.mark.slow
def test_a_frozen_client_holds_up_no_newcomer_and_catches_up():
    with pool(3) as ranks:
        found(ranks, 1)
        ranks.run(connect, on=[1])
        os.kill(ranks.pids[1], signal.SIGSTOP)
        try:
            come(ranks, 2)
            ranks.run(lambda: state.update(call=rpcdist.rpc_async("client0", fetch, (rpcdist.RRef(5),))), on=[2])
        finally:
            os.kill(ranks.pids[1], signal.SIGCONT)
        assert ranks.run(lambda: state["call"].wait(), on=[2]) == [("worker1", 5)]
        ranks.run(rpcdist.shutdown)


@pytest.mark.slow
def test_a_client_follows_the_job_through_a_failover():
    async def visit():
        async with rpcdist.aio.connect(address):
            assert await rpcdist.rpc_async(1, os.getpid) == pid
            with pytest.raises(rpcdist.RpcdistError, match="store is gone"):
                await rpcdist.store().aio.keys()

    with pool(4) as ranks:
        found(ranks, 2)
        ranks.run(connect, on=[2])
        kill(ranks, 0)
        ranks.run(eventually, lambda: worker_ranks() == [1], on=[1, 2])
        pid, (address, seen) = ranks.pids[1], ranks.run(lambda: state["agent"].address, on=[1, 2])
        assert address == seen
        ranks.run(lambda: asyncio.run(visit()), on=[3])
        assert ranks.run(rpcdist.rpc_sync, 1, os.getpid, on=[2]) == [pid]
        ranks.run(rpcdist.shutdown)


def test_connect_finds_the_only_job_on_this_host_and_names_a_wrong_one():
    def check():
        del os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
        with pytest.raises(rpcdist.ConfigError, match="has no port"):
            connect("127.0.0.1")
        with pytest.raises(rpcdist.RendezvousError, match="belongs to job 'default'"):
            connect(address, job="another")
        with pytest.raises(rpcdist.AuthenticationError):
            connect(address, token="another")
        with pytest.MonkeyPatch.context() as patch:  # other tests may run coordinators at the same time
            everyone = rpcdist._api.lifecycle.local_coordinators
            patch.setattr(
                rpcdist._api.lifecycle, "local_coordinators", lambda: [a for a in everyone() if str(a) == address]
            )
            with rpcdist.connect() as agent:
                assert agent.address == address

    with pool(2) as ranks:
        found(ranks, 1)
        (address,) = ranks.run(lambda: state["agent"].address, on=[0])
        ranks.run(check, on=[1])
        ranks.run(rpcdist.shutdown)
