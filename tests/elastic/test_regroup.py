"""`regroup` and `agree`, in real jobs."""

import asyncio
import contextlib
import os
import signal
import time

import numpy as np
import pytest

import rpcdist
from rpcdist import GroupBrokenError, RpcdistError, RpcTimeoutError, WorkerLostError
from rpcdist._collectives.algorithms import data_movement
from rpcdist._collectives.comm import agreement
from rpcdist.testing import Ranks
from tests.collectives.support import ThroughAio, assert_works
from tests.elastic.support import come, found, join, kill, pool, state
from tests.interrupts import ctrl_c, sweep

FORMS = pytest.mark.parametrize("form", ["blocking", "aio"])


@pytest.fixture
def leaves_nothing():
    """The shared ranks outlive the test that starts them. The module's check still applies."""


@pytest.fixture(scope="module")
def ranks():
    with Ranks(3) as ranks:
        yield ranks


def in_form(group, form):
    return ThroughAio(group) if form == "aio" else group


def regroup(form, *args, **kwargs):
    return asyncio.run(rpcdist.aio.regroup(*args, **kwargs)) if form == "aio" else rpcdist.regroup(*args, **kwargs)


def assert_broken(group):
    with pytest.raises(GroupBrokenError):
        group.barrier()


@FORMS
def test_agree_is_true_only_if_all_say_so_also_in_a_broken_group(ranks, form):
    def check():
        with rpcdist.world().split(0) as group:
            g = in_form(group, form)
            assert [g.agree(True) for _ in range(5)] == [True] * 5 and group.epoch == 0
            assert_works(g)
            if g.rank:
                with pytest.raises(GroupBrokenError, match=r"worker0.*passed False"):
                    g.all_reduce(1)
            assert g.agree(g.rank != 0) is False
            assert_broken(g)
            assert (g.agree(True), g.agree(g.rank != 2), g.agree(np.True_)) == (True, False, True)
            assert g.shrink() is group and g.agree(True)
            assert_works(g)
        with pytest.raises(GroupBrokenError, match="closed"):
            g.agree(True)
        with rpcdist.world().intergroup([0], [1, 2]) as across:
            assert across.agree(True) and not across.agree(rpcdist.world().rank != 1)

    ranks.run(check)


@FORMS
@pytest.mark.slow
def test_a_member_that_times_out_breaks_the_group_and_counts_as_false(ranks, form):
    def check():
        world = rpcdist.world()
        with world.split(0) as group:
            g = in_form(group, form)
            if g.rank == 0:
                with pytest.raises(RpcTimeoutError):
                    g.agree(True, timeout=0.05)
                with pytest.raises(RpcTimeoutError, match=r"waits for worker1 \(rank 1\), worker2"):
                    g.agree(True, timeout=1)
            world.barrier()
            assert g.rank == 0 or (g.agree(True), g.agree(True)) == (False, True)
            assert g.agree(True)
            assert_broken(g)

    ranks.run(check)


@pytest.mark.parametrize("instead", ["close", "shrink", "regroup", "cancel"])
def test_a_member_that_goes_on_without_voting_counts_as_false(ranks, instead):
    def check():
        world, g = rpcdist.world(), rpcdist.regroup(instead, min_size=3)
        if instead == "cancel":
            assert g.rank or g.aio.agree(True).cancel()
            world.barrier()
        assert g.rank == 0 or g.agree(True) is False
        if instead == "close" and g.rank == 0:
            g.close()
        elif instead == "shrink":
            assert_works(g.shrink())
        else:
            again = rpcdist.regroup(instead)
            assert (again.epoch, again.ranks) == (2, [1, 2] if instead == "close" else [0, 1, 2])
            assert_works(again)
        world.barrier()

    ranks.run(check)


@FORMS
def test_entrants_follow_the_members_and_an_unchanged_group_is_the_same_object(ranks, form):
    def check():
        world, name = rpcdist.world(), f"order {form}"
        previous = g = None
        for turn, entrant in enumerate([2, 0, 1], 1):
            if g or world.rank == entrant:
                previous, g = g, regroup(form, name, min_size=turn if world.rank == 2 else 9)
                assert (g.epoch, g.ranks) == (turn, [2, 0, 1][:turn])
                assert all(regroup(form, name) is g and g.agree(True) for _ in range(3))
                assert_works(g)
                assert g.sendrecv(g.rank, (g.rank + 1) % turn, (g.rank - 1) % turn) == (g.rank - 1) % turn
                assert previous is None or "closed" in repr(previous)
            world.barrier()

    ranks.run(check)


def test_a_broken_group_advises_regroup(ranks):
    def check():
        g = rpcdist.regroup("advice", min_size=3)
        assert not g.agree(False)
        with pytest.raises(GroupBrokenError, match=r"call regroup\(\) on every member"):
            g.barrier()

    ranks.run(check)


@pytest.mark.slow
def test_those_who_give_up_are_not_waited_for_and_a_group_without_members_stays_dead(ranks):
    def check():
        world = rpcdist.world()
        for bad, error in [({"min_size": 0}, ValueError), ({"min_size": 1.0}, TypeError), ({"name": ""}, ValueError)]:
            with pytest.raises(error):
                rpcdist.regroup(**bad)
        if world.rank == 0:
            with pytest.raises(RpcTimeoutError, match="needs 1 more"):
                rpcdist.regroup("brief", min_size=2, timeout=1)
            rpcdist.regroup("so that the coordinator has heard of that")
        world.barrier()
        if world.rank == 1:
            g = rpcdist.regroup("brief")
            assert g.ranks == [1]
        world.barrier()
        if world.rank == 2:
            with pytest.raises(RpcTimeoutError, match="waits for worker1"):
                rpcdist.regroup("brief", timeout=1)
        world.barrier()
        if world.rank == 1:
            g.close()
        with pytest.raises(RpcdistError, match="No member remains"):
            rpcdist.regroup("brief")
        assert rpcdist.regroup("afresh", min_size=3).size == 3

    ranks.run(check)


@FORMS
def test_a_member_that_times_out_in_regroup_blames_the_others_and_stays(ranks, form):
    def check():
        world, name = rpcdist.world(), f"impatient {form}"
        g = regroup(form, name, min_size=3)
        if g.rank == 0:
            with pytest.raises(RpcTimeoutError, match=r"not every member|waits for worker1"):
                regroup(form, name, timeout=0.05)
        world.barrier()
        assert g.rank == 0 or g.agree(True) is False
        assert regroup(form, name).ranks == [0, 1, 2]

    ranks.run(check)


@pytest.mark.parametrize("role", ["entrant", "member of a new group", "member of an unchanged group"])
def test_a_regroup_that_is_cancelled_once_the_others_have_the_group_breaks_it(ranks, role):
    async def cancel_late(world):
        task = asyncio.create_task(rpcdist.aio.regroup(role, min_size=3))
        await asyncio.sleep(0)
        while "unchanged" not in role and role not in world._state.comm.deps.coordinator.session.regrouping.wanted:
            await asyncio.sleep(0.001)
        # The task has made its last request, and from here on its loop is kept busy.
        passed = [world.aio.barrier(), world.aio.barrier()]
        while not passed[1].done():
            time.sleep(0.001)
        time.sleep(0.1)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    def check():
        world = rpcdist.world()
        if role != "entrant":
            rpcdist.regroup(role, min_size=3).agree("unchanged" in role)
        if world.rank == 2:
            asyncio.run(cancel_late(world))
        else:
            world.barrier()
            g = rpcdist.regroup(role, min_size=3)
            world.barrier()
            with pytest.raises(GroupBrokenError, match=r"worker2.*(gave up|closed)"):
                g.broadcast(None, timeout=5)
            assert g.agree(True) is False
        if role != "entrant" or world.rank < 2:
            assert rpcdist.regroup(role).ranks == ([0, 1] if role == "entrant" else [0, 1, 2])

    ranks.run(check)


@FORMS
def test_an_agree_that_meets_another_collective_is_settled_once_all_have_voted(ranks, form):
    def check():
        world = rpcdist.world()
        with world.split(0) as group:
            if group.rank == 0:
                with pytest.raises(rpcdist.CollectiveMismatchError):
                    group.barrier()
            assert in_form(group, form).agree(True, timeout=5) is True
            world.barrier()

    ranks.run(check)


def test_ctrl_c_in_a_collective_or_a_vote_that_fails_anyway_leaves_neither_running(ranks):
    def time_out(*_):
        raise RpcTimeoutError("late")

    def check():
        with rpcdist.world().split(rpcdist.world().rank) as g:
            comm = g._state.comm
            assert not g.agree(False)

            def fail():
                with contextlib.suppress(GroupBrokenError):
                    g.barrier()
                with contextlib.suppress(RpcTimeoutError):
                    agreement.vote(comm, time_out, True, None)

            def is_at_rest():
                assert comm.running is None and all(map(comm.votes.ballot, range(comm.votes.begun)))

            sweep(ctrl_c, lambda: fail, is_at_rest)

    ranks.run(check)


def vote_while_one_dies(victim, barriers):
    """The victim dies when it has passed this many of the two barriers."""
    g = rpcdist.regroup(min_size=3)
    if g.rank == victim:
        for other in {0, 1, 2} - {victim}:
            g.recv(other)
        for _ in range(barriers):
            g._run(data_movement.agree, None, None)
        os.kill(os.getpid(), signal.SIGKILL)
    g.send(None, victim)
    answer = g.agree(True)
    while (g := rpcdist.regroup()).size == 3:
        g.agree(False)
    assert g.all_gather(answer) == [answer] * 2
    return answer


@pytest.mark.parametrize(
    ("victim", "barriers", "answers"),
    [
        (0, 0, {False}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [(0, 1, {True, False}), (2, 1, {True, False}), (0, 2, {True})]
        ),
    ],
)
def test_the_survivors_of_a_death_in_agree_get_one_answer(victim, barriers, answers):
    with Ranks(3) as ranks:
        assert set(ranks.run(vote_while_one_dies, victim, barriers, dying=[victim])) - {None} <= answers


def train(steps, min_size):
    group, step, total = state.get("loop", (None, 0, 0))
    while step < steps:
        previous, group = group, rpcdist.regroup(min_size=min_size)
        try:
            if group is not previous:
                step, total = group.broadcast((step, total))
            update, ok = group.all_reduce(step, "mean"), True
        except (WorkerLostError, GroupBrokenError):
            ok = False
        if group.agree(ok):
            step, total = step + 1, total + update
    state["loop"] = group, step, total
    return group.ranks, total


def test_a_loop_goes_on_with_a_replacement_for_each_of_its_members():
    with pool(4) as ranks:
        found(ranks, 2)
        assert ranks.run(train, 10, 2, on=[0, 1]) == [([0, 1], 45)] * 2
        for lost in (0, 1):
            kill(ranks, lost)
            come(ranks, lost + 2)
            steps, members = 20 + 10 * lost, [lost + 1, lost + 2]
            assert ranks.run(train, steps, 2, on=members) == [(members, sum(range(steps)))] * 2
        ranks.run(rpcdist.shutdown)


@pytest.mark.slow
def test_members_in_shutdown_are_dropped_and_a_late_newcomer_raises():
    def check():
        rank = state["agent"].rank
        if rank < 2:
            g = rpcdist.regroup(min_size=2)
        if rank == 0:
            assert g.agree(True) is False
            assert rpcdist.regroup().ranks == [0]
            rpcdist.store().set("done", "")
            time.sleep(0.2)
        if rank == 2:
            rpcdist.store().wait("done")
            with pytest.raises(RpcdistError, match="job is ending"):
                rpcdist.regroup("one that never forms", min_size=2)
        rpcdist.shutdown()

    with pool(3) as ranks:
        found(ranks, 2)
        ranks.run(lambda: join(elastic=True), on=[2])
        ranks.run(check)
