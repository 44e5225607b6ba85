"""Messages between two workers that have sent enough to get a lane. Without the compiled module, all holds as well."""

import contextlib
import itertools
import os
import random
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import partial
from unittest import mock

import numpy as np
import psutil
import pytest
import trustme

import rpcdist
from rpcdist._api import current
from rpcdist._collectives.point_to_point import lane_messages
from rpcdist._collectives.point_to_point.lanes import Lanes
from rpcdist._collectives.point_to_point.match_queue import Address
from rpcdist._collectives.point_to_point.operations import PointToPoint
from rpcdist._membership.peer_table import PeerTable
from rpcdist._speedups.arrays import DTYPES
from rpcdist.testing import requires
from tests.collectives.support import around, assert_same, blank_like, data, eventually, ranks_over
from tests.faults.shortages import Shortage
from tests.interrupts import at_step, finalizer, handler, is_interrupted
from tests.transport import certificates

KINDS = ["shm", pytest.param("shm without cma", marks=pytest.mark.slow), "tcp"]
SMALL, MEDIUM, LARGE = 10, 100_000, 700_001  # eager; within a ring; several rings
slow = pytest.mark.slow


def lane_to(peer):
    return current.get()._lanes.by_rank[peer]


def open_lane():
    """Return whether there is one."""
    g = rpcdist.world()
    peer = 1 - g.rank
    if not all(g.all_gather(bool(current.get()._transport.speedups))):
        return False

    def has_carried():
        g.sendrecv(None, peer, peer)
        return all(g.all_gather(bool(lane_to(peer) and lane_to(peer).tail)))

    eventually(has_carried)
    return True


@pytest.fixture(scope="module", params=KINDS)
def ranks(request):
    with ranks_over(request.param, 2) as ranks:
        ranks.run(open_lane)
        yield ranks


@pytest.fixture
def both(ranks):
    """Calls `check(group, peer)` on both ranks, and then finds that no message is left."""

    def on_a_group(check):
        with rpcdist.world().subgroup([0, 1]) as g:
            result = check(g, 1 - g.rank)
            assert g.sendrecv("end", 1 - g.rank, 1 - g.rank) == "end"
            return result

    return lambda check: ranks.run(on_a_group, check)


def numbered(index, n):
    return np.full(max(n // 8, 1), index, np.int64)


def number_of(array):
    assert array.min() == array.max()
    return int(array[0])


def test_usual_messages_take_the_lane(both):
    def check(g, peer):
        def round_is_quick():  # a rank that is late by 50 ms leaves the message to Python
            with (
                mock.patch.object(PointToPoint, "send", autospec=True, side_effect=PointToPoint.send) as send,
                mock.patch.object(PointToPoint, "recv", autospec=True, side_effect=PointToPoint.recv) as recv,
            ):
                for x in {"a": [1, 2.0]}, {"b": data(0, 2000)}, data(0, SMALL), data(1, MEDIUM), data(2, LARGE):
                    assert_same(g.sendrecv(x, peer, peer), x)
                    for sender in 0, 1:
                        g.send(x, peer, timeout=60) if g.rank == sender else assert_same(g.recv(peer), x)
            return all(g.all_gather(not send.called and not recv.called))

        if lane_to(peer):
            eventually(round_is_quick)
        return bool(lane_to(peer)), bool(current.get()._transport.speedups)

    has_lanes, have_module = zip(*both(check), strict=True)
    assert has_lanes == (all(have_module),) * 2


def test_arrays_of_every_dtype_shape_and_size_arrive_whole(both):
    def check(g, peer):
        sizes = around(64, 32 << 10, 48 << 10, 64 << 10, 128 << 10, 256 << 10, 512 << 10, 1 << 20)
        shapes = (), (0,), (3, 0, 2), (1, 2, 3, 4, 5, 6), (1,) * 7, (300, 301)
        cases = [(n, np.uint8) for n in sizes] + list(itertools.product(shapes, filter(None, DTYPES)))
        for index, case in enumerate(cases):
            mine, theirs = (data([index, rank], *case) for rank in (g.rank, peer))
            out = blank_like(theirs)
            assert g.sendrecv(mine, peer, peer, out=out) is out
            assert_same(out, theirs)
            for sender in 0, 1:
                if g.rank == sender:
                    g.send(mine, peer, timeout=60 if index % 2 else None)
                else:
                    assert_same(got := g.recv(peer), theirs)
                    assert got.flags.writeable
            assert_same(g.sendrecv(mine, peer, peer, out=mine), theirs)

    both(check)


@slow
@requires("torch", "bf16")
def test_tensors_stay_tensors_whoever_receives_them(both):
    def check(g, peer):
        import ml_dtypes
        import torch

        for n, dtype in itertools.product((0, SMALL, LARGE), (torch.bfloat16, torch.int64, torch.bool)):
            x = torch.arange(n).to(dtype)
            for receive in g.recv, lambda source: g.aio.recv(source).wait():
                for sender in 0, 1:
                    if g.rank == sender:
                        g.send(x, peer)
                    else:
                        got = receive(peer)
                        assert got.dtype == dtype and torch.equal(got, x)
        x = data(0, SMALL, np.float32).astype(ml_dtypes.bfloat16)
        for _ in range(2):
            g.send(x, peer)
        assert_same([g.recv(peer), g.aio.recv(peer).wait()], [x, x])
        assert g.sendrecv(np.ones(3, np.float32), peer, peer, out=torch.zeros(3)).tolist() == [1, 1, 1]

    both(check)


class Counted:
    """It counts how often it is pickled, and is loaded as `load(*arguments)`."""

    def __init__(self, load, *arguments):
        self.count, self._reduced = 0, (load, arguments)

    def __reduce__(self):
        self.count += 1
        return self._reduced


def test_an_object_is_pickled_once_and_one_that_cannot_be_loaded_is_gone(both):
    def check(g, peer):
        for n in SMALL, 65_400, 65_500, MEDIUM:
            x = Counted(len, bytes(n))
            assert g.sendrecv(x, peer, peer) == n
            for sender in 0, 1:
                assert g.send(x, peer) is None if g.rank == sender else g.recv(peer) == n
            assert x.count == 2
        with pytest.raises(TypeError, match="pickle"):
            g.sendrecv(threading.Lock(), peer, peer)
        g.send(Counted(int, "text"), peer)
        for call in lambda: g.recv(peer), lambda: g.sendrecv(Counted(int, "text"), peer, peer):
            with pytest.raises(ValueError, match="text"):
                call()
        assert g.sendrecv(rpcdist.RRef(g.rank), peer, peer).to_here() == peer
        g.barrier()

    both(check)


@pytest.mark.parametrize("damaged", [b"\xc1", b"\x05"], ids=["no msgpack", "no payload"])
def test_a_damaged_object_fails_only_its_own_receive(both, damaged):
    def check(g, peer):
        def is_damaged():  # only a message that takes the lane is
            with mock.patch.object(lane_messages, "pack", return_value=damaged):
                for x in 1, Fraction(2), 3:
                    g.send(x, peer)
            g.barrier()
            first, second, third = (g.aio.recv(peer, timeout=10) for _ in range(3))
            assert (first.wait(), third.wait()) == (1, 3)
            try:
                assert second.wait() == 2
            except ValueError:
                return all(g.all_gather(True))
            return all(g.all_gather(False))

        if lane_to(peer):
            eventually(is_damaged)

    both(check)


@pytest.mark.parametrize("n", [SMALL, LARGE])
def test_an_out_that_does_not_fit_raises_and_leaves_the_message(both, n):
    def check(g, peer):
        x = data(0, n)
        for out in np.zeros(n + 1, np.uint8), np.zeros(n, np.int8), np.zeros((n, 1), np.uint8), "text":
            if g.rank:
                g.send(x, peer)
                continue
            with pytest.raises((ValueError, TypeError), match="out "):
                g.recv(peer, out=out)
            assert isinstance(out, str) or not out.any()
            assert_same(g.recv(peer), x)
        g.send([1], peer)
        with pytest.raises((ValueError, TypeError)):
            g.recv(peer, out=x)
        assert g.recv(peer) == [1]

    both(check)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=slow) for seed in (1, 2, 3))])
def test_order_holds_for_each_group_and_tag_whatever_way_each_message_takes(both, seed):
    makers = (
        lambda index: index,
        lambda index: [Fraction(index), numbered(index, 2000)],  # only Python pickles it
        lambda index: numbered(index, 80)[::2],  # it takes the control channel
        lambda index: numbered(index, SMALL),
        lambda index: numbered(index, 60_000),
        lambda index: numbered(index, MEDIUM),
        lambda index: numbered(index, LARGE),
    )

    def check(g, peer):
        plan, own, indices = random.Random(seed), random.Random(f"{seed} {g.rank}"), itertools.count()
        groups = g, g.subgroup([0, 1])
        for _ in range(150):
            addresses = [(plan.choice(groups), plan.choice([0, -(2**63)])) for _ in range(plan.randrange(1, 9))]
            kinds = [plan.randrange(len(makers)) for _ in addresses]
            messages = [makers[kind](next(indices)) for kind in kinds]
            # Each address's messages are asked for in order, and the addresses in any order.
            turns = plan.sample(addresses, len(addresses)) if plan.random() < 0.5 else addresses
            waits = []
            if own.random() < 0.02:
                time.sleep(0.07)
            if g.rank == plan.randrange(2):
                for (group, tag), kind, x in zip(addresses, kinds, messages, strict=True):
                    if own.random() < 0.2 or (kind >= 5 and turns is not addresses):
                        waits.append(group.aio.send(x, peer, tag))
                    else:
                        group.send(x, peer, tag)
                rpcdist.wait_all(waits)
                continue
            left = list(zip(addresses, messages, strict=True))
            for group, tag in turns:
                _, x = left.pop([address for address, _ in left].index((group, tag)))
                out = blank_like(x) if isinstance(x, np.ndarray) and own.random() < 0.5 else None
                if own.random() < 0.2:
                    waits.append((group.aio.recv(peer, tag, out=out), x))
                else:
                    assert_same(group.recv(peer, tag, out=out), x)
            for future, x in waits:
                assert_same(future.wait(), x)

    both(check)


def test_threads_that_share_a_peer_each_get_their_own_messages(both):
    def check(g, peer):
        def talk(tag):
            for index in range(100):
                n = (SMALL, MEDIUM)[index % 10 == tag]
                assert number_of(g.sendrecv(numbered(1000 * tag + index, n), peer, peer, tag)) == 1000 * tag + index

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(talk, range(3)))

    both(check)


@slow
@pytest.mark.parametrize("kind", ["shm", "tcp"])
def test_threads_with_short_timeouts_in_a_ring_receive_exactly_what_was_sent(kind):
    def check():
        g, end = rpcdist.world(), time.monotonic() + 4
        to, source = (g.rank + 1) % 3, (g.rank - 1) % 3

        def send(tag):
            rng, sent = random.Random(f"{g.rank} {tag}"), []
            for index in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count()):
                x = numbered(index, rng.choice([SMALL, SMALL, 60_000, MEDIUM, LARGE]))
                with contextlib.suppress(rpcdist.RpcTimeoutError):
                    g.send([x] if rng.random() < 0.2 else x, to, tag, timeout=rng.choice([None, 0, 1e-3, 0.1]))
                    sent.append(index)
                x[:] = -2
                time.sleep(rng.choice([0, 0, 0, 5e-3 * tag]))
            g.send(None, to, tag)
            g.send(sent, to, tag + 2)

        def receive(tag):
            rng, found = random.Random(tag), []
            while True:
                with contextlib.suppress(rpcdist.RpcTimeoutError):
                    if (x := g.recv(source, tag, timeout=rng.choice([None, 0, 1e-3]))) is None:
                        break
                    found.append(number_of(x[0] if isinstance(x, list) else x))
            assert found and found == g.recv(source, tag + 2)

        with (
            mock.patch("rpcdist._collectives.point_to_point.sender._LOAN_SECONDS", 0.01),
            mock.patch("rpcdist._collectives.point_to_point.lanes._CATCH_UP_SECONDS", 0),
            ThreadPoolExecutor(4) as pool,
        ):
            for future in [pool.submit(work, tag) for work in (send, receive) for tag in (0, 1)]:
                future.result()

    with ranks_over(kind, 3) as ranks:
        ranks.run(check)


def test_a_first_send_at_any_step_forgets_no_receive_that_another_thread_posts():
    for step in itertools.count():
        lanes = Lanes(mock.Mock(), threading.RLock())
        lanes.by_rank[1] = mock.Mock()
        if not at_step(step, partial(lanes.note, Address(b"", 1, 0), True), lanes.is_open, 1):
            assert step
            break
        assert lanes.release(1) is None, step  # the I/O thread still has to read the lane


def test_small_messages_do_not_wait_for_a_receiver_that_reads_none(both):
    def check(g, peer):
        for index in range(300):  # far more than a ring or a socket holds
            g.send(numbered(index, 60_000), peer)
        g.barrier()
        assert [number_of(g.recv(peer)) for _ in range(300)] == list(range(300))

    both(check)


@pytest.mark.parametrize("n", [MEDIUM, 4 << 20])
def test_a_send_is_received_exactly_if_it_did_not_time_out(both, n):
    def check(g, peer):
        rng, found, out = random.Random(g.rank), [], numbered(0, n)
        if g.rank:
            for index in range(100):
                x = numbered(index, n)
                with contextlib.suppress(rpcdist.RpcTimeoutError):
                    g.send(x, peer, timeout=rng.choice([0, 1e-4, 1e-3, 1e-2]))
                    found.append(index)
                x[:] = -2
            g.send(numbered(-1, n), peer)
            return [*found, -1]
        while found[-1:] != [-1]:
            time.sleep(rng.choice([0, 0, 2e-3]))
            with contextlib.suppress(rpcdist.RpcTimeoutError):
                found.append(number_of(g.recv(peer, out=rng.choice([None, out]), timeout=rng.choice([0, 1e-3, 1]))))
        return found

    received, sent = both(check)
    assert received == sent


@pytest.mark.parametrize("n", [SMALL, LARGE])
def test_a_sendrecv_whose_send_times_out_gives_back_what_it_received(both, n):
    def check(g, peer):
        if g.rank:
            g.send(numbered(1, n), peer)
            g.send(numbered(2, SMALL), peer)
        else:
            out = numbered(0, n)
            with pytest.raises(rpcdist.RpcTimeoutError):
                g.sendrecv(numbered(3, LARGE), peer, peer, out=out, timeout=0.1)
            out[:] = 7
            assert [number_of(g.recv(peer)) for _ in range(2)] == [1, 2]
        g.barrier()

    both(check)


@contextlib.contextmanager
def on_alarm(action):
    before = signal.signal(signal.SIGALRM, lambda _, frame: action(frame))
    try:
        yield lambda seconds: signal.setitimer(signal.ITIMER_REAL, seconds)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def ctrl_c_in_rpcdist(frame):
    if frame.f_globals["__name__"].startswith("rpcdist."):
        raise KeyboardInterrupt


@pytest.mark.parametrize("n", [SMALL, pytest.param(4 << 20, marks=slow)])
@pytest.mark.parametrize("operation", ["recv", "sendrecv"])
def test_a_real_ctrl_c_loses_no_message_and_repeats_none(both, operation, n):
    def check(g, peer):
        rng, got, count = random.Random(0), [], 100
        if g.rank:
            replies = []
            for index in range(count):
                time.sleep(rng.choice([0, 1e-3]))
                sending = g.aio.send(numbered(index, n), peer) if index % 10 == 0 else None
                if operation == "recv":
                    sending.wait() if sending else g.send(numbered(index, n), peer)
                    continue
                # The peer's send may need several tries, and each that it gives up may arrive or not.
                reply = g.recv(peer) if sending else g.sendrecv(numbered(index, n), peer, peer)
                while (number := number_of(reply)) >= 0:
                    replies.append(number)
                    reply = g.recv(peer)
            assert replies == sorted(set(replies))
            return
        tries = itertools.count()
        with on_alarm(ctrl_c_in_rpcdist) as set_alarm:
            for index in range(count):
                for seconds in (*(rng.uniform(1e-6, 2e-3) for _ in range(3)), 0):
                    x, out = numbered(next(tries), n), numbered(0, n)
                    try:
                        set_alarm(seconds)
                        got += [g.recv(peer, out=out) if operation == "recv" else g.sendrecv(x, peer, peer, out=out)]
                        break
                    except KeyboardInterrupt:
                        x[::2], out[::2] = -5, -6
                set_alarm(0)
                assert number_of(got.pop()) == index
                if operation == "sendrecv":
                    g.send(numbered(-1, SMALL), peer)

    both(check)


@pytest.mark.parametrize("n", [SMALL, pytest.param(LARGE, marks=slow)])
@pytest.mark.parametrize("is_pickled", [False, True])
@pytest.mark.parametrize("operation", ["recv", "sendrecv"])
def test_ctrl_c_at_any_step_of_a_receive_leaves_its_message(both, operation, is_pickled, n):
    def check(g, peer):
        for step in itertools.count():
            got, interrupted = [], False
            if g.rank:
                for index in range(2):
                    g.send([numbered(index, n)] if is_pickled else numbered(index, n), peer)
            else:
                args = (peer,) if operation == "recv" else (step, peer, peer)
                interrupted = is_interrupted(step, lambda: got.append(getattr(g, operation)(*args)))
                got += [g.recv(peer) for _ in range(2 - len(got))]
                assert [number_of(x[0] if is_pickled else x) for x in got] == [0, 1]
                g.send("next", peer)
            assert not g.rank or list(iter(lambda: g.recv(peer), "next")) in ([], [step])
            if not any(g.all_gather(interrupted)):
                assert step
                break

    both(check)


@pytest.mark.parametrize("interruption", [finalizer, handler])
def test_a_send_on_top_of_a_sendrecv_arrives_or_is_refused(both, interruption):
    def check(g, peer):
        for step in itertools.count():
            sent = []

            def send():
                try:
                    g.send(step, peer, tag=1)
                    sent.append(step)
                except rpcdist.RpcdistError as error:
                    assert "cannot run here" in str(error)

            got = []
            reached = at_step(step, interruption(send), lambda: got.append(g.sendrecv(step, peer, peer)))
            g.send(None, peer, tag=1)
            arrived = list(iter(lambda: g.recv(peer, tag=1), None))
            all_reached, all_sent = zip(*g.all_gather((reached, sent)), strict=True)
            assert (got, arrived) == ([step], all_sent[peer])
            if not any(all_reached):
                break

    both(check)


@slow
def test_a_signal_handler_may_receive_from_the_peer_that_it_interrupts(both):
    def check(g, peer):
        rng, out = random.Random(0), numbered(0, 8 << 20)
        for index in range(20):
            if g.rank:
                with ThreadPoolExecutor(1) as pool:
                    side = pool.submit(lambda: g.send(g.recv(peer, tag=1), peer, tag=1))
                    g.send(numbered(index, 8 << 20), peer)
                    side.result()
                continue
            echoes = []

            def ask(frame):
                with contextlib.suppress(rpcdist.RpcdistError):  # it may find the thread holding a lock
                    echoes.append(g.sendrecv(index, peer, peer, tag=1))

            with on_alarm(ask) as set_alarm:
                set_alarm(rng.uniform(1e-4, 8e-3))
                assert number_of(g.recv(peer, out=out)) == index
            assert (echoes or [g.sendrecv(index, peer, peer, tag=1)]) == [index]

    both(check)


def test_closing_a_group_ends_a_recv_that_waits(both):
    def check(g, peer):
        doomed = g.subgroup([0, 1])
        (timer := threading.Timer(0.01, doomed.close)).start()
        for call in lambda: doomed.recv(peer), lambda: doomed.send(1, peer):
            with pytest.raises(rpcdist.GroupBrokenError, match="closed"):
                call()
        timer.join()

    both(check)


def test_a_forked_child_is_refused_and_takes_nothing(both):
    def check(g, peer):
        g.send("for the parent", peer)
        g.barrier()
        if not (child := os.fork()):
            refused = 0
            for call in lambda: g.recv(peer), lambda: g.send(1, peer), lambda: g.sendrecv(1, peer, peer):
                try:
                    call()
                except rpcdist.RpcdistError as error:
                    refused += "fork" in str(error)
            os._exit(refused)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
        assert g.recv(peer) == "for the parent"

    both(check)


@slow
def test_a_long_wait_sleeps(both):
    def check(g, peer):
        def wakeups():
            return sum(psutil.Process(thread.id).num_ctx_switches().voluntary for thread in psutil.Process().threads())

        if g.rank:
            time.sleep(2)
            g.send(1, peer)
        else:
            before = wakeups(), time.process_time()
            assert g.recv(peer) == 1
            assert wakeups() - before[0] < 200 and time.process_time() - before[1] < 0.5

    both(check)


@slow
@pytest.mark.parametrize("kind", ["shm", "shm without cma", "tcp"])
@pytest.mark.parametrize("victim", ["sender", "receiver"])
def test_a_death_in_the_middle_of_a_message_ends_the_wait(kind, victim):
    def check():
        open_lane()
        g, x = rpcdist.world(), np.zeros(64 << 20, np.uint8)
        g.barrier()
        if g.rank:
            g.send("last words", 0, tag=1)
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGKILL)).start()
        with pytest.raises(rpcdist.WorkerLostError):
            while True:
                g.send(x, 1 - g.rank) if bool(g.rank) == (victim == "sender") else g.recv(1 - g.rank, out=x)
        assert g.recv(1, tag=1) == "last words"
        eventually(lambda: not lane_to(1))

    with ranks_over(kind, 2, RPCDIST_PEER_TIMEOUT=600) as ranks:
        ranks.run(check, dying=[1])


@slow
@pytest.mark.parametrize("kind", ["shm", "tcp"])
def test_a_loss_during_a_sendrecv_leaves_the_messages_behind_the_one_that_it_took(kind):
    def lose():  # sooner than the news of a death could come on a busy machine
        transport = current.get()._transport
        transport.loop.call_soon_threadsafe(transport.lose, {1: "it is about to die"})

    def check():
        open_lane()
        g = rpcdist.world()
        if g.rank:
            rpcdist.rpc_sync(0, len, args=([lose],))
            g.sendrecv(None, 0, 0)
            g.send(numbered(1, MEDIUM), 0)
            g.send("last words", 0)
            rpcdist.rpc_async(0, lose)
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGKILL)
        g.sendrecv(None, 1, 1)
        with pytest.raises(rpcdist.WorkerLostError):
            g.sendrecv(numbered(0, MEDIUM), 1, 1)
        assert (number_of(g.recv(1)), g.recv(1)) == (1, "last words")

    with ranks_over(kind, 2) as ranks:
        ranks.run(check, dying=[1])


@slow
@pytest.mark.parametrize("kind", ["shm", "tcp"])
def test_a_send_raises_once_a_call_has_shown_that_its_peer_is_lost(kind):
    def check():
        open_lane()
        g, original = rpcdist.world(), PeerTable.mark_lost
        if g.rank:
            time.sleep(30)
        with mock.patch.object(PeerTable, "mark_lost", lambda *args: original(*args) or time.sleep(0.3)):
            with pytest.raises(rpcdist.WorkerLostError):
                rpcdist.rpc_sync(1, signal.raise_signal, args=(signal.SIGKILL,))
            with pytest.raises(rpcdist.WorkerLostError):
                g.send(1, 1)

    with ranks_over(kind, 2) as ranks:
        ranks.run(check, dying=[1])


@slow
@pytest.mark.parametrize("kind", ["shm", "tcp"])
def test_small_messages_outlast_a_sender_that_dies_long_after_it_sent_them(kind):
    def check():
        open_lane()
        g = rpcdist.world()
        if g.rank:
            time.sleep(0.1)
            for index in range(40):  # the sender's socket holds these, but the receiver's does not
                g.send(numbered(index, 60_000), 0)
            time.sleep(2)
            os.kill(os.getpid(), signal.SIGKILL)
        g.send("never read, so that the death resets the connection", 1)
        eventually(lambda: current.get().peers.lost)
        assert [number_of(g.recv(1)) for _ in range(40)] == list(range(40))

    with ranks_over(kind, 2) as ranks:
        ranks.run(check, dying=[1])


@slow
@pytest.mark.parametrize("kind", ["shm", "tcp"])
def test_messages_outlast_a_sender_that_goes_to_shutdown(kind):
    def check():
        open_lane()
        g = rpcdist.world()
        if g.rank:
            g.send(1, 0, tag=1)
        else:
            with pytest.raises(rpcdist.GroupBrokenError, match="shutdown"):
                g.recv(1)
            assert g.recv(1, tag=1) == 1
        rpcdist.shutdown()
        with open("/proc/self/maps") as maps:
            assert "rpcdist-lane" not in maps.read()

    with ranks_over(kind, 2) as ranks:
        ranks.run(check)


@slow
@pytest.mark.parametrize("kind", ["shm", "tcp"])
def test_a_lane_that_breaks_costs_a_worker_rather_than_a_gap_in_its_messages(kind):
    def check():
        if not open_lane():
            return
        g = rpcdist.world()
        if g.rank:
            with socket.fromfd(lane_to(0).data_fd, socket.AF_UNIX, socket.SOCK_STREAM) as sock:
                sock.shutdown(socket.SHUT_RDWR)
        with pytest.raises(rpcdist.RpcdistError, match=r"lost|dropped"):
            for index in itertools.count():
                time.sleep(0.01 * g.rank)
                assert g.sendrecv(index, 1 - g.rank, 1 - g.rank) == index
        rpcdist.shutdown(graceful=False)

    with ranks_over(kind, 2) as ranks:
        ranks.run(check)


@slow
@pytest.mark.parametrize("kind", ["shm", "tcp"])
@pytest.mark.parametrize("short", [0, 1])
def test_a_shortage_costs_only_the_lane(kind, short):
    def check(nth):
        worker, g = current.get(), rpcdist.world()
        peer, shortage = 1 - g.rank, Shortage(nth, 0.03)
        g.aio.sendrecv(None, peer, peer).wait()
        g.barrier()
        with mock.patch.object(worker.peers, "report_suspect") as report:
            if g.rank == short and nth < 0 and worker._transport.speedups:
                worker._transport.speedups.Lane = mock.Mock(side_effect=OSError)
            elif g.rank == short:
                shortage.start()
            for index in range(40):
                assert g.sendrecv(index, peer, peer) == index
                time.sleep(0.003)
            shortage.stop()
            g.barrier()
            assert not report.called
        return shortage.kind

    for nth in itertools.count(-1):  # first the module's own mapping fails
        with ranks_over(kind, 2) as ranks:
            if not ranks.run(check, nth)[short] and nth >= 0:
                break


@slow
def test_under_tls_messages_stay_encrypted(tmp_path):
    def check():
        g = rpcdist.world()
        for index in range(40):
            assert number_of(g.sendrecv(numbered(index, MEDIUM), 1 - g.rank, 1 - g.rank)) == index
            time.sleep(0.005)
        assert not lane_to(1 - g.rank)

    authority = trustme.CA()
    with ranks_over("tcp", 2, **certificates.issue(authority, authority, tmp_path)) as ranks:
        ranks.run(check)
