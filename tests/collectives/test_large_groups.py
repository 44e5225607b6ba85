"""A group too large for each member to talk to every other."""

import numpy as np
import pytest

import rpcdist
from rpcdist import GroupBrokenError
from rpcdist._collectives.transports import sockets
from tests.collectives.on_hosts import OnHosts
from tests.collectives.support import assert_works

pytestmark = [pytest.mark.slow, pytest.mark.once]

SIZE = 20


@pytest.fixture
def leaves_nothing():
    """The ranks outlive the test that starts them. The module's check still applies."""


@pytest.fixture(scope="module")
def ranks():
    with OnHosts([rank // 5 for rank in range(SIZE)]) as ranks:
        yield ranks


def gather_once():
    with rpcdist.world().split(0) as g:
        channels, x = g._state.comm.transport._channels, np.full(100_000, g.rank)
        for _ in range(2):
            parts = g.gather(x, 7)
            assert g.rank != 7 or (len(channels) == SIZE - 1 and [part[-1] for part in parts] == list(range(SIZE)))
            for _ in range(2 * sockets._PERIOD_COLLECTIVES):
                g.barrier()
            assert channels.keys() == g._state.comm.partners
        assert_works(g)


def test_channels_that_are_no_longer_used_close_and_come_back_when_needed(ranks):
    ranks.run(gather_once, timeout=100)


def time_out_alone(impatient, absent):
    world = rpcdist.world()
    with world.split(0) as g:
        if g.rank == impatient:
            with pytest.raises(TimeoutError):
                g.barrier(timeout=1)
        elif g.rank != absent:
            with pytest.raises(GroupBrokenError, match=f"worker{impatient}"):
                g.barrier()
        world.barrier()
        with pytest.raises(GroupBrokenError, match=f"worker{impatient}"):
            g.barrier()
        with g.shrink() as again:
            assert again.size == SIZE
            assert_works(again)


@pytest.mark.parametrize(("impatient", "absent"), [(3, 10), (15, 16)])
def test_the_news_of_a_timeout_reaches_every_member(ranks, impatient, absent):
    ranks.run(time_out_alone, impatient, absent)


def cancel_after_most_have_left(root, slow):
    world = rpcdist.world()
    held_up = []

    def hold_up(*_):
        if not held_up:
            held_up.append(world.barrier())

    with world.split(0) as g:
        x = np.zeros(8 << 20 if g.rank == slow else 20_000, np.uint8)  # the small ones fit in a socket
        if g.rank == slow:
            with pytest.raises(GroupBrokenError, match=f"worker{root}.* cancelled"):
                g.gather(x, root, progress=hold_up)
            return
        if g.rank == root:
            gathering = g.aio.gather(x, root)
            for rank in set(range(SIZE)) - {root, slow}:
                world.recv(rank)
            gathering.cancel()
            world.barrier()
            return
        g.gather(x, root)
    world.send(None, root)
    world.barrier()


def test_members_that_have_closed_the_group_still_pass_the_news_on(ranks):
    ranks.run(cancel_after_most_have_left, 0, 7)
