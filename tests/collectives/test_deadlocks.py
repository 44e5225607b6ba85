"""The budget for messages that have not been received, and ranks that wait for each other."""

import asyncio
import concurrent.futures
import itertools
from unittest import mock

import numpy as np
import psutil
import pytest

import rpcdist
from rpcdist._api import current
from rpcdist._collectives import watchdog
from rpcdist._collectives.point_to_point import sender
from rpcdist._wire import frame_types
from rpcdist.testing import Ranks
from tests.collectives.support import eventually
from tests.collectives.test_groups import log_records

PART = bytes(60_000)
FITS = -(-sender.budget_for(3) // (len(PART) + sender.MESSAGE_BYTES))  # about so many fill the budget
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks():
    with Ranks(3) as ranks:
        yield ranks


@pytest.fixture
def fresh_ranks():
    """For a test after which a budget stays raised."""
    with Ranks(3) as ranks:
        yield ranks


def fill(g, to):
    """Send until the budget is used up, and return how many messages that took."""
    current.get()._transport.post(to, (frame_types.SEND_HELD, None, None))
    rpcdist.rpc_async(to, int).wait()  # the credit for earlier tests' messages comes ahead of this reply
    for count in range(FITS + 1):
        try:
            g.send((count, PART), to, timeout=0.05)
        except rpcdist.RpcTimeoutError as error:
            assert "too many earlier messages" in str(error) and count > 0.95 * FITS
            return count
    raise AssertionError("no send had to wait")


def flood(g, to, count=FITS + 20):
    for index in range(count):
        g.send((index, PART), to)


def drain(g, source, count=FITS + 20):
    assert [g.recv(source)[0] for _ in range(count)] == list(range(count))


def test_a_send_past_the_budget_waits_unless_its_receive_is_posted(ranks):
    def check():
        g = rpcdist.world()
        if g.rank == 0:
            g.send(fill(g, 1), 1, tag=1, timeout=30)
        elif g.rank == 1:
            drain(g, 0, g.recv(0, tag=1))
        g.barrier()

    ranks.run(check)


def test_held_sends_keep_their_order_and_can_be_cancelled(ranks):
    large = bytes(100_000)

    async def hold(g):
        count, ref = fill(g, 1), rpcdist.RRef("never sent")
        sends = [g.aio.send(x, 1, tag=2) for x in ([ref], large, "second", "withdrawn", large, "last")]
        assert not any(send.done() for send in sends)
        assert sends.pop(3).cancel() and sends.pop(0).cancel()
        await g.aio.send(count, 1, tag=1)
        await asyncio.gather(*sends)

    def check():
        g = rpcdist.world()
        if g.rank == 0:
            asyncio.run(hold(g))
            eventually(lambda: not rpcdist.stats()["owned_rrefs"])
        elif g.rank == 1:
            count = g.recv(0, tag=1)
            assert [g.recv(0, tag=2) for _ in range(4)] == [large, "second", large, "last"]
            drain(g, 0, count)
        g.barrier()

    ranks.run(check)


@slow
def test_a_flood_of_aio_sends_from_a_thread_takes_bounded_memory(ranks):
    def check():
        g, before, most = rpcdist.world(), psutil.Process().memory_info().rss, 0
        for index in range(8 * FITS if g.rank < 2 else 0):
            if g.rank == 0:
                assert g.aio.send((index, PART), 1).done()
            else:
                assert g.recv(0)[0] == index
            if index % 100 == 0:
                most = max(most, psutil.Process().memory_info().rss - before)
        assert most < 2 * sender.BUDGET_BYTES

    ranks.run(check)


@slow
def test_aio_sends_return_while_the_receiver_waits_unseen_for_their_thread(fresh_ranks, tmp_path):
    def check():
        g, x = rpcdist.world(), np.zeros(len(PART) // 8, np.int64)
        if g.rank == 0:
            sends = []
            with mock.patch.object(sender, "_LONG_TICKS", 10**9):
                for index in range(2 * FITS):
                    x[:] = index
                    sends.append(g.aio.send(x, 1))
            assert not sends[-1].done()
            (tmp_path / "sent").touch()
            rpcdist.wait_all(sends)
        elif g.rank == 1:
            eventually((tmp_path / "sent").exists)
            assert [g.recv(0)[0] for _ in range(2 * FITS)] == list(range(2 * FITS))

    fresh_ranks.run(check)


def in_a_ring(g):
    flood(g, (g.rank + 1) % 3)
    drain(g, (g.rank - 1) % 3)


def to_itself(g):
    flood(g, g.rank)
    drain(g, g.rank)


def while_the_receiver(wait, end=lambda g: None):
    def program(g):
        if g.rank == 0:
            flood(g, 1)
            end(g)
        elif g.rank == 1:
            wait(g)
            drain(g, 0)

    return program


def before_a_collective(g):
    if g.rank == 0:
        flood(g, 1)
    g.barrier()
    if g.rank == 1:
        drain(g, 0)


def in_a_call_of_the_receivers(g):
    if g.rank == 1:
        rpcdist.rpc_sync(0, lambda: flood(rpcdist.world(), 1))
        drain(g, 0)


PROGRAMS = {
    "ring": in_a_ring,
    "itself": to_itself,
    "collective": before_a_collective,
    "call": in_a_call_of_the_receivers,
    "other tag": while_the_receiver(lambda g: g.recv(0, tag=1), lambda g: g.send(None, 1, tag=1)),
    "store": while_the_receiver(lambda g: rpcdist.store().get("sent"), lambda g: rpcdist.store().set("sent", "")),
}


@slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_send_that_would_deadlock_goes_over_the_budget(fresh_ranks, name):
    def check():
        with mock.patch.object(sender, "_LONG_TICKS", 10**9):  # so that only finding the cycle can end the wait
            PROGRAMS[name](rpcdist.world())
            rpcdist.world().barrier()

    fresh_ranks.run(check)


@slow
def test_a_send_goes_over_the_budget_if_the_coordinator_cannot_say_who_waits(fresh_ranks):
    def check():
        refuse = mock.patch.object(current.get()._session, "find_stragglers", lambda _, __, done: done("It is old."))
        with refuse, mock.patch.object(sender, "_LONG_TICKS", 10**9):
            in_a_ring(rpcdist.world())

    fresh_ranks.run(check)


@slow
def test_a_long_wait_for_a_receiver_that_waits_unseen_is_logged_and_ends(fresh_ranks, tmp_path):
    def check():
        g = rpcdist.world()
        if g.rank == 0:
            with log_records() as records, mock.patch.object(sender, "_LONG_TICKS", 5):
                flood(g, 1, FITS + 5)
            assert "waits in send, since worker1 (rank 1) has not received 32" in records.get_nowait().message
            (tmp_path / "sent").touch()
        elif g.rank == 1:
            eventually((tmp_path / "sent").exists)
            drain(g, 0, FITS + 5)

    fresh_ranks.run(check)


@slow
def test_a_sendrecv_whose_send_needs_a_later_recv_lets_that_one_go(ranks):
    def check():
        g, large = rpcdist.world(), bytes(100_000)
        if g.rank == 0:
            exchange = g.aio.sendrecv(large, 1, 1)
            g.send(g.recv(1), 1, tag=1)
            assert exchange.wait() == "first"
        elif g.rank == 1:
            g.send("first", 0)
            g.send("second", 0)
            assert (g.recv(0, tag=1), g.recv(0)) == ("second", large)

    ranks.run(check)


def test_ranks_that_give_subgroup_different_sets_all_raise_and_can_try_again(ranks):
    def check():
        g = rpcdist.world()
        with mock.patch.object(watchdog, "_TICK_SECONDS", 0.05):
            with pytest.raises(rpcdist.RpcdistError, match=r"wait for each other.* \[0, 1\] and \[0, 1, 2\]"):
                g.subgroup([0, 1] if g.rank == 0 else [0, 1, 2])
            g.barrier()
        assert g.subgroup([0, 1, 2]).all_reduce(1) == 3
        assert g.rank == 2 or g.subgroup([0, 1]).all_reduce(1) == 2

    ranks.run(check)


@slow
def test_a_subgroup_raises_if_a_listed_rank_waits_for_it_in_a_collective(ranks):
    def check():
        g = rpcdist.world()
        if g.rank == 0:
            with pytest.raises(rpcdist.CollectiveMismatchError, match="wait for each other"):
                g.subgroup([0, 2])
        g.barrier()

    ranks.run(check)


@slow
def test_subgroups_that_are_only_posted_in_different_orders_are_no_deadlock(ranks):
    def check():
        g = rpcdist.world()
        if g.rank == 0:
            first = g.aio.subgroup([0, 1])
            rpcdist.store().get("looked")
            assert [g.subgroup([0, 1, 2]).size, first.wait().size] == [3, 2]
            return
        registry, looks = current.get()._registry, itertools.count(1)
        on_graph = registry.on_graph

        def count(graph):
            on_graph(graph)
            if next(looks) == 3:
                rpcdist.store().aio.set("looked", "")

        with mock.patch.object(registry, "on_graph", count), mock.patch.object(watchdog, "_TICK_SECONDS", 0.1):
            g.subgroup([0, 1, 2])
        if g.rank == 1:
            g.subgroup([0, 1])

    ranks.run(check)


@slow
def test_subgroups_that_threads_call_in_different_orders_are_no_deadlock(ranks):
    def check():
        g, registry, looks = rpcdist.world(), current.get()._registry, itertools.count(1)
        on_graph = registry.on_graph
        lists = [[[0, 1], [0, 1, 2]], [[0, 1, 2], [0, 1]], [[0, 1, 2]]][g.rank]

        def count(graph):
            on_graph(graph)
            if next(looks) == 3:
                rpcdist.store().aio.set("looked at threads", "")

        with (
            mock.patch.object(registry, "on_graph", count),
            mock.patch.object(watchdog, "_TICK_SECONDS", 0.1),
            concurrent.futures.ThreadPoolExecutor() as threads,
        ):
            made = [threads.submit(g.subgroup, lists[0])]
            rpcdist.store().get("looked at threads", timeout=30)
            made += [threads.submit(g.subgroup, each) for each in lists[1:]]
            assert [future.result().ranks for future in made] == lists

    ranks.run(check)
