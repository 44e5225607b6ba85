"""Joins and clients at awkward moments."""

import asyncio
import contextlib
import os
import random
import signal
import threading
import time
from types import SimpleNamespace

import pytest

import rpcdist
from rpcdist._base.config import Address
from rpcdist._base.members import FIRST_CLIENT_RANK
from rpcdist._coordinator.protocol.errors import Moved, Refused, Unavailable
from rpcdist._coordinator.protocol.limits import failover_timeout
from rpcdist._coordinator.server.referrals import Referrals
from rpcdist._coordinator.server.update_stream import UpdateStream
from rpcdist._coordinator.state.job import Cursor, Job
from rpcdist._coordinator.v1 import coordinator_pb2 as pb
from rpcdist._membership.events import EventQueue
from rpcdist._membership.view import View
from tests.collectives.support import eventually
from tests.coordinator.requests import joiner
from tests.elastic.simulation import World
from tests.elastic.support import come, found, kill, pool, state, worker_ranks


def newcomer(client=False):
    request = joiner(0, 0, "")
    request.any_rank, request.member.client, request.member.elastic = True, client, not client
    return request


def running(size):
    job = Job("job", joiner(0, size), embedded=True)
    for rank in range(1, size):
        job.admit(joiner(rank, size))
    return job


def acknowledge(job):
    for rank in job.behind():
        job.acknowledge(rank, job.change)


def bring(job, request):
    job.admit(request)
    acknowledge(job)
    acknowledge(job)


def view_of(job, rank, events):
    client = SimpleNamespace(instance=b"first", address=Address("127.0.0.1", 1))
    return View(job.members[rank].seat, client, job.update(Cursor(), True), events)


def half_joined(seed, size, newcomers):
    """Every worker has heard that the newcomers are members, but the coordinator does not know that yet."""
    world = World(random.Random(seed), size, quorum=True)
    workers = list(world.processes)
    for _ in range(newcomers):
        world.add(newcomer()).apply()
    acknowledge(workers[0].hosted.job)
    for worker in workers:
        worker.be_sent_update()
        worker.hear()
        assert len(worker.view.workers) == size + newcomers
    return world


@pytest.mark.parametrize(("size", "newcomers", "staying"), [(2, 1, 1), (3, 2, 2), (4, 1, 2)])
@pytest.mark.parametrize("seed", range(5))
def test_newcomers_that_were_never_admitted_give_no_second_side_a_quorum(seed, size, newcomers, staying):
    world = half_joined(seed, size, newcomers)
    for process in world.processes[staying:]:
        process.side = 1
    assert world.settle() == world.processes[:staying]


@pytest.mark.parametrize("newcomers", [1, 2])
@pytest.mark.parametrize("seed", range(5))
def test_a_majority_outlives_a_coordinator_that_dies_while_it_admits_newcomers(seed, newcomers):
    world = half_joined(seed, 3, newcomers)
    world.kill(world.processes[0])
    assert world.settle() == world.processes[1:]


def test_a_newcomer_that_is_lost_before_it_is_admitted_gets_no_roster():
    async def updates():
        written = []

        async def write(update):
            written.append(update)

        stream = UpdateStream(job, 10.0, lambda stream: None)
        stream.end()
        await stream.serve(request.member.seat, write, with_roster=True)
        return written

    job, request = running(2), newcomer()
    job.admit(request)
    acknowledge(job)
    job.remove(2, "a worker could not reach it")
    assert asyncio.run(updates()) == []


def test_a_worker_whose_first_update_says_that_it_is_lost_is_told_so():
    job, events, told = running(2), EventQueue(), []
    job.remove(1, "its stream ended")
    view = view_of(job, 1, events)
    events.start(SimpleNamespace(lost=lambda rank, reason: told.append(rank)))
    assert (told, view.roster.lost, view.over) == ([1], {}, True)


def test_a_client_waits_for_a_job_that_is_forming_whatever_its_quorum_and_troubles_nobody():
    first, namesake = joiner(0, 2), newcomer(client=True)
    first.quorum, namesake.member.name = True, "worker0"
    job = Job("job", first, embedded=True)
    with pytest.raises(Unavailable, match="has not started"):
        job.admit(newcomer(client=True))
    with pytest.raises(Refused, match="name is taken"):
        job.admit(namesake)
    assert not job.refusals


@pytest.mark.slow
def test_the_peer_timeout_of_a_client_or_of_the_departed_hurries_no_worker_to_a_successor():
    async def take_over():
        UpdateStream(job, 30.0, lambda stream: None).expect_members()
        await asyncio.sleep(failover_timeout(0.001) + 0.2)

    old = running(3)
    for request in (newcomer(), newcomer(client=True)):
        request.member.peer_timeout = 0.001
        bring(old, request)
    known = old.update(Cursor(), True)
    known.losses.extend(pb.Loss(rank=rank, reason="killed") for rank in (0, 3))
    job = Job.inherited("job", "native", known, 1)
    asyncio.run(take_over())
    assert job.is_live(2)


def test_a_worker_can_resume_however_many_clients_have_come_and_gone():
    job = running(2)
    view = view_of(job, 1, EventQueue())
    view.lost.update(dict.fromkeys(range(FIRST_CLIENT_RANK, FIRST_CLIENT_RANK + 50_000), "killed" * 20))
    view.lose(0, "killed")
    request = view.resume_request()
    assert request.ByteSize() < 4 << 20  # the most that a gRPC server takes
    assert 0 in [loss.rank for loss in request.losses]


def test_clients_are_served_while_a_pool_waits_for_its_program_and_again_once_a_newcomer_has_come():
    def is_ending():
        view.hear(view.client, job.update(Cursor(), False), 0)
        return view.is_ending

    job = running(1)
    bring(job, newcomer())
    bring(job, newcomer(client=True))
    view = view_of(job, 0, EventQueue())
    job.begin_shutdown(0, serving=True)
    job.begin_shutdown(1, serving=True)
    assert not is_ending()
    job.begin_shutdown(1, serving=False)
    assert is_ending()
    bring(job, newcomer())
    assert not is_ending()


def relay():
    return rpcdist.rpc_sync(1, rpcdist.rpc_sync, (0, time.sleep, (0.2,)))


@pytest.mark.parametrize("end", [rpcdist.shutdown, rpcdist.serve])
@pytest.mark.slow
def test_a_client_whose_calls_always_have_a_worker_calling_does_not_keep_the_job_alive(end):
    def call():
        with contextlib.suppress(rpcdist.WorkerLostError):
            while True:
                rpcdist.rpc_sync(0, relay)

    def pester():
        rpcdist.connect()
        rpcdist.rpc_sync(0, relay)
        state["threads"] = [threading.Thread(target=call) for _ in range(4)]
        for thread in state["threads"]:
            thread.start()
            time.sleep(0.05)

    with pool(3) as ranks:
        found(ranks, 2)
        ranks.run(pester, on=[2])
        ranks.run(lambda: end() if state["agent"].rank else rpcdist.shutdown(timeout=10), on=[0, 1])
        assert ranks.run(lambda: [thread.join() for thread in state["threads"]], on=[2]) == [[None] * 4]
        ranks.run(rpcdist.shutdown, on=[2])


def test_a_daemon_keeps_a_referral_when_a_later_one_ends():
    referrals, current = Referrals(), pb.Referral(port=1)
    with referrals.hold("job", current):
        with referrals.hold("job", pb.Referral(port=2)):  # from a coordinator that does not yet know that it is out
            pass
        with pytest.raises(Moved) as caught:
            referrals.check("job")
    assert caught.value.referral == current


@pytest.mark.slow
def test_a_successor_that_was_dropped_takes_its_signs_down_while_its_process_goes_on():
    with pool(4, RPCDIST_PEER_TIMEOUT="1") as ranks:
        found(ranks, 3)
        kill(ranks, 0)
        ranks.run(eventually, lambda: worker_ranks() == [1, 2] and state["agent"].address, on=[1, 2])
        ranks.run(lambda: rpcdist.connect(join_timeout=10) and rpcdist.shutdown(), on=[3])  # so the signs are up
        os.kill(ranks.pids[1], signal.SIGSTOP)
        try:
            ranks.run(eventually, lambda: worker_ranks() == [2], on=[2])
        finally:
            os.kill(ranks.pids[1], signal.SIGCONT)
        ranks.run(eventually, lambda: not worker_ranks(), on=[1])
        assert come(ranks, 3, join_timeout=10) == (3, "worker3")
        ranks.run(rpcdist.shutdown)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["address", "file"])
def test_a_rank_0_that_was_dropped_stops_answering_while_its_process_goes_on(way, tmp_path):
    url = f"file://{tmp_path}/job" if way == "file" else None
    with pool(3, RPCDIST_PEER_TIMEOUT="1") as ranks:
        found(ranks, 2, init_method=url)
        os.kill(ranks.pids[0], signal.SIGSTOP)
        try:
            ranks.run(eventually, lambda: worker_ranks() == [1], on=[1])
        finally:
            os.kill(ranks.pids[0], signal.SIGCONT)
        ranks.run(eventually, lambda: 1 not in worker_ranks(), on=[0])
        assert come(ranks, 2, join_timeout=8, init_method=url) == (2, "worker2")
        ranks.run(lambda: rpcdist.shutdown(graceful=False))
