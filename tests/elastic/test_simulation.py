"""Membership, `regroup` and `agree` through joins, leaves, deaths, failovers and partitions in any order."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rpcdist._base.members import QUORUM_LOST
from tests.elastic.simulation import World

seeds = st.integers(0, 2**32)
pauses = st.sampled_from([0, 1, 3, 10, 30, 100])


def scripts(*more):
    """Each event comes after a pause, or once one process has heard some news."""
    events = st.sampled_from(["join", "join", "kill", "leave", "kill the host", "kill it and the host", *more])
    news = st.sampled_from(["applicant", "newcomer", "doom", "loss", "answer", "group"])
    return st.lists(st.tuples(pauses | news, events, st.integers(0, 9)), min_size=1, max_size=6)


def play(world, script):
    world.run(world.rng.randrange(400))
    for moment, event, number in script:
        if moment in ("applicant", "newcomer") or (moment == "group" and number % 2):
            world.join(number)
        elif moment in ("doom", "loss") and (others := [each for each in world.running() if not each.hosted]):
            world.cut_off(others[number % len(others)])
        hearer = world.run(moment) if isinstance(moment, int) else world.run_until_one_hears(moment)
        if not (running := world.running()):
            break
        chosen = hearer or running[number % len(running)]
        if event == "join":
            world.join(number)
        elif event == "partition":
            world.partition()
        elif event == "leave":
            world.leave(chosen)
        if event in ("kill", "kill it and the host"):
            world.kill(chosen)
        if event.endswith("the host"):
            world.kill(next((process for process in running if process.hosted), chosen))
    return world.settle()


def assert_agreement(world, survivors):
    for heard in world.groups.values():
        assert len({group for process, group in heard if process in survivors}) <= 1
    assert len({bool(process.refusal) for process in survivors}) <= 1
    for process in survivors:
        assert list(process.view.workers) == list(survivors[0].view.workers)
        assert all(process.view.members[other.seat.rank].pid == other.pid for other in survivors)
        assert all(process.view.members[rank] == member for rank, member in survivors[0].view.members.items())


@settings(max_examples=150)
@given(seeds, st.integers(1, 5), scripts())
def test_the_survivors_never_disagree(seed, size, script):
    world = World(random.Random(seed), size, quorum=False)
    survivors = play(world, script)
    assert_agreement(world, survivors)
    assert all(process in survivors for process in world.processes if process.view and not process.is_dead)


@settings(max_examples=150)
@given(seeds, st.integers(2, 7), scripts("partition", "partition"))
@pytest.mark.slow
def test_with_a_quorum_at_most_one_side_goes_on(seed, size, script):
    world = World(random.Random(seed), size, quorum=True)
    survivors = play(world, script)
    assert len({process.side for process in survivors}) <= 1
    assert_agreement(world, survivors)


@given(seeds, st.integers(2, 6), pauses)
@pytest.mark.slow
def test_the_larger_side_goes_on_or_of_two_halves_that_with_the_lowest_rank(seed, size, pause):
    world = World(random.Random(seed), size, quorum=True)
    survivors = play(world, [(pause, "partition", 0)])
    sides = [[process for process in world.processes if process.side == side] for side in (0, 1)]
    assert survivors == max(sides, key=lambda side: (len(side), world.processes[0] in side))
    assert all(p.view.lost[p.seat.rank] == QUORUM_LOST for p in world.processes if p not in survivors)
