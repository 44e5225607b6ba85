"""Workers that come late, and that leave early."""

import asyncio
import os
import signal
import threading
import time

import numpy as np
import pytest

import rpcdist
from rpcdist import RendezvousError, WorkerLostError
from rpcdist._coordinator.client.client import CoordinatorClient
from rpcdist._membership.bootstrap.first_start import FirstStart
from tests.collectives.support import eventually
from tests.elastic.support import come, found, join, keep_warnings, kill, pool, state, warnings, worker_ranks

LARGE = np.arange(500_000)


def call_everyone(expected):
    assert worker_ranks() == expected
    for rank in expected:
        assert rpcdist.rpc_sync(rank, lambda: rpcdist.get_worker_info().id) == rank
        assert np.array_equal(rpcdist.remote(rank, np.copy, (LARGE,)).to_here(), LARGE)
    assert rpcdist.run_on_all(worker_ranks) == dict.fromkeys(expected, expected)


def test_a_running_job_admits_newcomers_and_never_gives_a_rank_out_twice():
    with pool(5) as ranks:
        found(ranks, 2)
        assert come(ranks, 2, rank=7) == (7, "worker7")
        assert come(ranks, 3, rank=1, world_size=9) == (2, "worker2")
        ranks.run(call_everyone, [0, 1, 2, 7], on=range(4))
        ranks.run(lambda: state.update(info=rpcdist.get_worker_info(1), ref=rpcdist.remote(1, list)), on=[0, 2])
        kill(ranks, 1)
        ranks.run(eventually, lambda: 1 not in worker_ranks(), on=[0])
        assert come(ranks, 4, rank=1, name="worker1") == (3, "worker1")

        def the_name_has_passed_on():
            assert rpcdist.rpc_sync("worker1", os.getpid) == pids[4]
            for old in (1, state["info"]):
                with pytest.raises(WorkerLostError):
                    rpcdist.rpc_sync(old, os.getpid)
            with pytest.raises(WorkerLostError):
                state.pop("ref").to_here()

        def is_not_in_the_world():
            assert state["agent"].world_size == 2 and worker_ranks() == [0, 2, 3, 7]
            with pytest.raises(rpcdist.RpcdistError, match="regroup"):
                rpcdist.world()
            with pytest.raises(WorkerLostError, match="worker1"):
                rpcdist.rpc_sync(1, os.getpid)

        pids = ranks.pids
        ranks.run(the_name_has_passed_on, on=[0, 2])
        ranks.run(is_not_in_the_world, on=[4])
        assert ranks.run(lambda: rpcdist.world().ranks, on=[0]) == [[0, 1]]
        ranks.run(rpcdist.shutdown)


def refused(kind, text, **arguments):
    began = time.monotonic()
    with pytest.raises(kind, match=text):
        join(**arguments)
    return time.monotonic() - began


def test_whoever_cannot_join_is_told_why_at_once():
    with pool(2) as ranks:
        found(ranks, 1)

        def try_them():
            waits = [
                refused(RendezvousError, "name is taken by worker0", elastic=True, name="worker0"),
                refused(rpcdist.AuthenticationError, "token", elastic=True, token="another token"),
                refused(rpcdist.ConfigError, "cannot change size", elastic=True, backend="mpi"),
                refused(RendezvousError, "rank is taken.*elastic=True", rank=0, world_size=1),
                refused(RendezvousError, "WORLD_SIZE 2.*elastic=True", rank=1, world_size=2),
                refused(rpcdist.ConfigError, "not under.*elastic=True", rank=1, world_size=1),
            ]
            for name, value, text in [
                ("RPCDIST_JOB", "other", "belongs to job"),
                ("RPCDIST_QUORUM", "majority", "off"),
            ]:
                with pytest.MonkeyPatch.context() as patch:
                    patch.setenv(name, value)
                    waits.append(refused(RendezvousError, text, elastic=True))
            assert max(waits) < 20  # and so not the join timeout

        ranks.run(try_them, on=[1])
        assert come(ranks, 1) == (1, "worker1")
        ranks.run(rpcdist.shutdown)


@pytest.mark.slow
def test_elastic_workers_help_to_form_a_job_and_make_way_for_those_with_a_rank():
    with pool(4) as ranks:
        pids = ranks.pids

        def start():
            index = pids.index(os.getpid())
            time.sleep(0.5 * (index == 1))
            rank, name = join(rank=index, world_size=4) if index < 2 else join(elastic=True)
            assert rpcdist.world().all_gather(name) == [f"worker{each}" for each in range(4)]
            rpcdist.shutdown()
            return rank

        taken = ranks.run(start)
        assert taken[:2] == [0, 1] and sorted(taken[2:]) == [2, 3]


@pytest.mark.slow
def test_a_worker_that_is_slow_to_join_outlasts_the_coordinator_that_it_first_met(tmp_path):
    """An elastic rank 0 listens for an earlier run before it starts its own coordinator, at the same address."""

    def dawdle():
        follow = CoordinatorClient.follow

        def follow_late(client, request):
            if not client.embedded:
                met.touch()
                time.sleep(1)
            return follow(client, request)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(CoordinatorClient, "follow", follow_late)
            assert join(elastic=True, rank=1, world_size=2) == (1, "worker1")

    def start():
        check_time = FirstStart.check_time
        with pytest.MonkeyPatch.context() as patch:  # it stands in until the other has met it
            patch.setattr(FirstStart, "check_time", lambda first: met.exists() and check_time(first))
            join(elastic=True, rank=0, world_size=2)

    met = tmp_path / "met"
    with pool(2) as ranks:
        pids = ranks.pids
        ranks.run(lambda: start() if os.getpid() == pids[0] else dawdle())
        ranks.run(rpcdist.shutdown)


@pytest.mark.slow
def test_a_newcomer_waits_for_a_worker_that_cannot_hear_of_it():
    with pool(3) as ranks:
        found(ranks, 2)
        os.kill(ranks.pids[1], signal.SIGSTOP)
        try:
            ranks.run(lambda: refused(RendezvousError, "rank 1 must first hear", elastic=True, join_timeout=1), on=[2])
            assert ranks.run(worker_ranks, on=[0]) == [[0, 1]]
        finally:
            os.kill(ranks.pids[1], signal.SIGCONT)
        assert come(ranks, 2) == (2, "worker2")
        ranks.run(rpcdist.shutdown)


def slow_and_large():
    state["began"].set()
    assert state["may end"].wait(30)
    return LARGE


@pytest.mark.parametrize("leaver", [0, 1], ids=["with the coordinator", "another"])
@pytest.mark.slow
def test_a_worker_that_leaves_finishes_its_calls_and_refuses_new_ones(leaver):
    other = 1 - leaver

    def leave():
        assert state["began"].wait(30)
        own = rpcdist.rpc_async(other, lambda: state["may end"].wait(30))
        asyncio.run(rpcdist.aio.leave()) if leaver else rpcdist.leave()
        assert own.wait() and not rpcdist.is_initialized()

    def stay():
        ref, call = rpcdist.remote(leaver, list), rpcdist.rpc_async(leaver, slow_and_large)
        with pytest.raises(WorkerLostError, match="it left the job"):
            while True:
                rpcdist.rpc_sync(leaver, int)
        assert leaver in worker_ranks()
        state["may end"].set()
        os.kill(pids[leaver], signal.SIGUSR2)
        assert np.array_equal(call.wait(), LARGE)
        for need in (rpcdist.world().barrier, ref.to_here):
            with pytest.raises(WorkerLostError, match="it left the job"):
                need()

    def prepare():
        state.update({"began": threading.Event(), "may end": threading.Event()})
        signal.signal(signal.SIGUSR2, lambda *_: state["may end"].set())
        keep_warnings()

    with pool(2) as ranks:
        pids = ranks.pids
        ranks.run(prepare)
        found(ranks, 2)
        ranks.run(lambda: leave() if state["agent"].rank == leaver else stay())
        assert come(ranks, leaver, rank=leaver) == (2, "worker2")
        ranks.run(call_everyone, [other, 2])
        ranks.run(rpcdist.shutdown)
        assert ranks.run(warnings) == [[], []]


@pytest.mark.slow
def test_a_leave_that_times_out_leaves_anyway():
    def check():
        if state["agent"].rank:
            call = rpcdist.rpc_async(0, time.sleep, (1,))
            with pytest.raises(rpcdist.RpcTimeoutError, match="1 of this worker's calls"):
                rpcdist.leave(timeout=0.05)
            with pytest.raises(rpcdist.RpcdistError):
                call.wait()
            assert not rpcdist.is_initialized()
        rpcdist.shutdown()

    with pool(2) as ranks:
        found(ranks, 2)
        ranks.run(check)


@pytest.mark.slow
def test_a_local_cluster_scales_up_and_down(capfd):
    with rpcdist.LocalCluster(2) as cluster:
        cluster.scale(4)
        call_everyone([0, 1, 2, 3])
        assert list(rpcdist.run_on_all(os.getpid).values()) == cluster.pids
        os.kill(cluster.pids[2], signal.SIGKILL)
        eventually(lambda: worker_ranks() == [0, 1, 3])
        cluster.scale(1)
        assert worker_ranks() == [0]
        cluster.scale(2)
        rpcdist.rpc_sync("worker4", print, ("hello",))
        assert repr(cluster).endswith("worker2 was killed by SIGKILL>")
        with pytest.raises(rpcdist.ConfigError, match="from 1"):
            cluster.scale(0)
    assert capfd.readouterr() == ("[rank 4] hello\n", "")
