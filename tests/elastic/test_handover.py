"""The narrow moments at which a coordinator can go, which a random schedule seldom hits."""

import random

import pytest

from rpcdist._base.members import QUORUM_LOST
from rpcdist._coordinator.protocol.errors import Refused
from rpcdist._coordinator.state.job import Job
from rpcdist._coordinator.v1 import coordinator_pb2 as pb
from tests.coordinator.requests import joiner
from tests.elastic.simulation import World


def started(size, quorum=False):
    """Return the world, the job at its first coordinator, and its processes."""
    world = World(random.Random(0), size, quorum)
    return world, world.processes[0].hosted.job, world.processes


def tell(process):
    process.be_sent_update()
    process.hear()


def take_over(process):
    process.view.give_up_on(0, "it died")
    return Job.inherited("job", "native", process.view.inheritance(), process.seat.rank)


def newcomer(name=""):
    request = joiner(0, 0, name)
    request.member.elastic = request.any_rank = True
    return request


def test_a_rank_that_some_workers_know_is_not_given_out_again():
    _, job, (_, second, third) = started(3)
    job.admit(newcomer())
    tell(second)
    for rank in range(3):
        job.acknowledge(rank, job.change)
    tell(third)
    assert list(third.view.workers) == [0, 1, 2, 3] and list(second.view.workers) == [0, 1, 2]
    successor, later = take_over(second), newcomer()
    successor.admit(later)
    assert successor.rank_of(later.member.seat) == 4 and [loss.rank for loss in successor.losses] == [3, 0]


def test_a_successor_makes_no_group_until_it_has_heard_of_all_that_were_made():
    _, job, (_, second, third) = started(3)
    job.regroup(pb.RegroupRequest(seat=third.seat, name="g", intent=pb.INTENT_ENTER, min_size=1))
    tell(third)
    successor = take_over(second)
    successor.regroup(pb.RegroupRequest(seat=second.seat, name="g", intent=pb.INTENT_ENTER, min_size=1))
    third.view.give_up_on(0, "it died")
    successor.resume(third.view.resume_request())
    assert [(group.epoch, group.ranks) for group in successor.state().groups] == [(1, [2])]


def test_nobody_is_told_yes_before_all_are_prepared():
    _, job, processes = started(2)

    def stage_after(process, ballot):
        job.vote(pb.VoteRequest(seat=process.seat, group=b"g", ranks=[0, 1], ballot=ballot))
        return job.state().polls[0].stage

    assert [stage_after(each, pb.BALLOT_YES) for each in processes] == [pb.POLL_STAGE_VOTING, pb.POLL_STAGE_PREPARING]
    assert [stage_after(each, pb.BALLOT_PREPARED) for each in processes] == [pb.POLL_STAGE_PREPARING, pb.POLL_STAGE_YES]


def test_a_worker_makes_no_majority_with_those_whose_loss_it_has_acknowledged():
    _, job, processes = started(5, quorum=True)
    for rank in (3, 4):
        job.remove(rank, "it is cut off")
    tell(processes[2])
    for rank in range(3):
        job.acknowledge(rank, job.change)
    assert job.live() == [0, 1, 2] and len(job.losses) == 2  # so ranks 0 and 1 are a majority from now on
    view = processes[2].view
    for rank in (0, 1):
        view.give_up_on(rank, "it is cut off")
    assert view.candidate() is None and view.lost[2] == QUORUM_LOST


def test_a_job_on_mpi_admits_no_newcomer():
    with pytest.raises(Refused, match="backend 'mpi', whose jobs cannot change size"):
        Job("job", joiner(0, 1, backend="mpi"), embedded=True).admit(newcomer())
