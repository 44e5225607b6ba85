"""With the default chunk size: its boundaries, messages, memory limits, and what a group tells its user."""

import concurrent.futures
import contextlib
import io
import itertools
import logging
import pickle
import queue
import resource
from logging.handlers import QueueHandler
from unittest import mock

import numpy as np
import psutil
import pytest

import rpcdist
from rpcdist._api import current
from rpcdist._collectives import watchdog
from rpcdist.testing import Ranks
from tests.collectives.support import around, assert_same, assert_works, data, eventually, fold
from tests.interrupts import is_interrupted

LIMIT = 256 << 20
SMALL_AND_LARGE = pytest.mark.parametrize("n", [10, 100_000])


@pytest.fixture(scope="module")
def ranks():
    with Ranks(3, env={"RPCDIST_MAX_MESSAGE_BYTES": LIMIT}) as ranks:
        yield ranks


@pytest.fixture
def run(ranks):
    """Calls `check(group)` on every rank, with a group of its own."""

    def on_a_copy(check):
        with rpcdist.world().split(0) as group:
            check(group)
            group.barrier()

    return lambda check: ranks.run(on_a_copy, check)


def test_sizes_around_the_default_boundaries(run):
    def check(g):
        for n in around((256 << 10) // 3, 512 << 10, 3 * (512 << 10)):
            inputs = [data(rank, n) for rank in range(3)]
            assert_same(g.all_reduce(inputs[g.rank]), fold("sum", inputs))
            assert_same(g.broadcast(inputs[g.rank], 1), inputs[1])
            assert_same(g.all_gatherv(inputs[g.rank])[0], np.concatenate(inputs))

    run(check)


def test_messages_match_in_order_for_each_source_and_tag(run):
    def check(g):
        sizes = [1, 100_000, 2, 200_000, 3]
        if g.rank:
            sends = [g.aio.send(data([g.rank, tag, n], n), 0, tag) for tag in (1, 2) for n in sizes]
            g.barrier()
            rpcdist.wait_all(sends)
        else:
            g.barrier()
            for source, tag in [(2, 2), (1, 1), (1, 2), (2, 1)]:
                received = rpcdist.wait_all([g.aio.recv(source, tag) for _ in sizes])
                assert_same(received, [data([source, tag, n], n) for n in sizes])

    run(check)


@SMALL_AND_LARGE
def test_a_recv_that_gives_up_consumes_nothing(run, n):
    def check(g):
        if g.rank == 0:
            with pytest.raises(rpcdist.RpcTimeoutError, match=r"recv from worker1 .* tag 0"):
                g.recv(1, timeout=0.01)
            assert g.aio.recv(1).cancel()
        g.barrier()
        if g.rank == 1:
            g.send(data(1, n), 0)
        if g.rank == 0:
            with pytest.raises(ValueError, match="of shape"):
                g.recv(1, out=np.empty(n + 1, np.uint8))
            assert_same(g.recv(1), data(1, n))

    run(check)


def test_a_send_that_gives_up_is_never_received(run):
    def check(g):
        if g.rank == 1:
            with pytest.raises(rpcdist.RpcTimeoutError, match="send to worker0"):
                g.send(bytes(64 << 10), 0, timeout=0.01)  # the smallest that waits
            cancelled = g.aio.send(data(2, 100_000), 0)
            assert cancelled.cancel()
            with pytest.raises(concurrent.futures.CancelledError):
                cancelled.wait()
            g.send("third", 0)
        g.barrier()
        if g.rank == 0:
            assert g.recv(1) == "third"

    run(check)


def test_a_small_send_copies_at_once(run):
    def check(g):
        x = data(g.rank, 100)
        g.send(x, (g.rank + 1) % 3)
        x[:] = 0
        g.barrier()
        assert_same(g.recv((g.rank - 1) % 3), data((g.rank - 1) % 3, 100))

    run(check)


def test_bad_ranks_and_tags_are_refused_at_once(run):
    def check(g):
        for call, error, text in [
            (lambda: g.send(1, 3), ValueError, "to=3 is not in the group, whose ranks are 0 to 2"),
            (lambda: g.recv(-1), ValueError, "source=-1"),
            (lambda: g.sendrecv("never sent", g.rank, 9), ValueError, "source=9"),
            (lambda: g.sendrecv("never sent", g.rank, g.rank, progress="bar"), TypeError, "progress must be"),
            (lambda: g.send(1, 0, tag="a"), TypeError, "tag must be an integer"),
            (lambda: g.subgroup([g.rank, g.rank]), ValueError, "twice"),
            (lambda: g.subgroup([(g.rank + 1) % 3]), ValueError, "Only the new group's members"),
            (lambda: g.intergroup([0, 1], [1, 2]), ValueError, "twice"),
            (lambda: g.intergroup([g.rank], []), ValueError, "at least one"),
            (lambda: pickle.dumps(g), TypeError, "cannot be pickled"),
        ]:
            with pytest.raises(error, match=text):
                call()
        assert g.sendrecv("first", g.rank, g.rank) == "first"

    run(check)


def test_a_result_past_the_limit_raises_everywhere(run):
    def check(g):
        huge = np.broadcast_to(np.uint8(1), LIMIT + 1)
        for call in (g.broadcast, g.gather, g.all_reduce, lambda x: g.all_gatherv(x[: LIMIT // 2]), g.reduce):
            with pytest.raises(rpcdist.PayloadTooLargeError, match="RPCDIST_MAX_MESSAGE_BYTES"):
                call(huge)
        with pytest.raises(rpcdist.PayloadTooLargeError) as caught:
            g.send(huge, 0)
        assert (caught.value.nbytes, caught.value.limit) == (LIMIT + 1, LIMIT)
        assert_works(g)

    run(check)


def test_a_result_that_cannot_be_allocated_raises_everywhere(run):
    def check(g):
        assert_works(g)  # so that its connections and shm buffers exist
        huge, limits = np.broadcast_to(np.uint8(1), LIMIT), resource.getrlimit(resource.RLIMIT_AS)
        if g.rank == 2:
            resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + LIMIT // 2, limits[1]))
        try:
            for call in (g.broadcast, g.all_reduce):
                with pytest.raises(rpcdist.PayloadTooLargeError, match=r"worker2.*No memory"):
                    call(huge)
        finally:
            resource.setrlimit(resource.RLIMIT_AS, limits)
        assert_works(g)

    run(check)


def test_a_member_that_closed_the_group_is_not_waited_for(ranks):
    def check():
        with rpcdist.world().split(0) as g:
            if g.rank != 1:
                with pytest.raises(rpcdist.GroupBrokenError, match="closed the group"):
                    g.barrier()

    ranks.run(check)


@pytest.mark.parametrize("form", ["blocking", "aio"])
def test_ctrl_c_at_any_step_leaves_a_group_in_step_or_broken(ranks, form):
    def check():
        world = rpcdist.world()
        for step in itertools.count():
            with world.subgroup([0]) as g:
                interrupted = is_interrupted(step, (g.aio if form == "aio" else g).all_reduce, 1)
                comm = g._state.comm
                eventually(lambda: comm.running is None)  # else later collectives, and shutdown, would wait for good
                assert comm.next_seq == comm.latest[0] + 1 or "broken" in repr(g)
                assert g.shrink().all_reduce(2) == 2
            if not interrupted:
                assert step > 10
                break

    ranks.run(check, on=[0])


def test_closed_groups_leave_nothing(run):
    def check(g):
        def held():
            return psutil.Process().num_fds(), len(current.get()._registry.waits())

        rpcdist.run_on_all(int)  # control channels are made on first use, and stay
        g.barrier()
        before = held()
        for _ in range(20):
            with g.split(0) as plain, g.intergroup([0], [1, 2]) as inter:
                assert_works(plain)
                assert_works(inter.local)
                inter.barrier()
        eventually(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))

    run(check)


def test_reprs_say_who_is_in_a_group_and_how_it_is(run):
    def check(g):
        assert repr(g) == f"<rpcdist.Group: rank {g.rank} of 3, world ranks [0, 1, 2]>"
        with g.intergroup([2, 0], [1]) as inter:
            if g.rank == 0:
                assert repr(inter) == "<rpcdist.InterGroup: rank 1 of 2, world ranks [2, 0], facing [1]>"
                waiting = inter.aio.barrier()
                eventually(lambda: "; in barrier for " in repr(inter))
            g.barrier()
            waiting.wait() if g.rank == 0 else inter.barrier()
        assert repr(inter).endswith("; closed>")

    run(check)


@contextlib.contextmanager
def log_records():
    records = queue.Queue()
    logging.getLogger("rpcdist").addHandler(handler := QueueHandler(records))
    try:
        yield records
    finally:
        logging.getLogger("rpcdist").removeHandler(handler)


def test_a_long_wait_logs_who_has_not_arrived(run):
    def check(g):
        def standing():
            return next(each for each in current.get()._registry.waits() if each.group == g._state.comm.id)

        assert watchdog.WARN_SECONDS == 30
        g.barrier()
        with mock.patch.object(watchdog, "WARN_SECONDS", 0.2), log_records() as records:
            if g.rank == 1:
                rpcdist.world().barrier()
                rpcdist.world().barrier()
                assert standing()[1:] == ((0, 1, 2), 1, None, 0, 0.0)
                assert g.all_reduce(1) == 3
            else:
                if g.rank == 2:
                    waiting = g.aio.all_reduce(1)
                rpcdist.world().barrier()
                if g.rank == 0:
                    waiting = g.aio.all_reduce(1)
                    text = next(text for _ in range(9) if "all_reduce" in (text := records.get(timeout=30).message))
                    assert text.endswith("collective 1 of world ranks 0, 1, 2. Not arrived: worker1 (rank 1).")
                    assert standing()[1:5] == ((0, 1, 2), 2, "all_reduce", 1) and standing().seconds >= 0.2
                rpcdist.world().barrier()
                assert waiting.wait() == 3

    run(check)


def test_progress_draws_a_bar(run):
    def check(g):
        with contextlib.redirect_stderr(io.StringIO()) as terminal:
            g.broadcast(data(0, 3 << 20), progress=True)
        assert "broadcast: 100%" in terminal.getvalue() and "3.00M/3.00M" in terminal.getvalue()

    run(check)


def test_a_progress_function_that_fails_is_logged_and_harms_nothing(run):
    def check(g):
        with log_records() as records:
            assert_same(g.broadcast(data(g.rank, 3 << 20), progress=lambda done, total: 1 // 0), data(0, 3 << 20))
        assert "progress function of broadcast failed" in records.get_nowait().message and records.empty()

    run(check)
