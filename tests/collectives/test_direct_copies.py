"""Large collectives read the senders' arrays where they lie. That must never outlast the operation."""

import contextlib
import os
import threading
from unittest import mock

import numpy as np
import pytest

import rpcdist
from rpcdist import GroupBrokenError, RpcTimeoutError
from rpcdist._api import current
from rpcdist._collectives.transports.mpi import MpiTransport
from rpcdist._runtime.loop_thread import call_on
from rpcdist._transport.data.paths import cma, splice
from rpcdist.testing import Ranks, requires
from tests.collectives.support import CHUNK, assert_same, data, fold, ranks_over

LARGE = 40 * CHUNK  # bytes: enough for a zero-copy send, and few enough for a socket's buffers


def go_deaf():
    """Until the event is set, the news that the group is broken does not come, as it may not on a network."""
    hearing = threading.Event()
    call_on(current.get()._transport.loop, hearing.wait, 60)
    rpcdist.store().set("deaf", "")
    return hearing


def reuse_after_giving_up(nbytes, in_place):
    g, store, x = rpcdist.world(), rpcdist.store(), data(0, nbytes)
    for _ in range(2):  # a deaf member accepts no connection, and an engine takes over those of the first collective
        g.broadcast(x, progress=lambda done, total: None)
    if g.rank == 0:
        store.get("deaf")
        with pytest.raises(RpcTimeoutError):
            g.broadcast(x, timeout=1)
        x[:] = 0
        store.set("reused", "")
        return
    hear_soon = threading.Timer(0.5, go_deaf().set)

    def dawdle(done, total):
        store.get("reused")
        if not hear_soon.ident:
            hear_soon.start()

    # A receiver of copies may finish, if MPI can deliver them without the sender's help.
    with pytest.raises(GroupBrokenError) if in_place else contextlib.suppress(GroupBrokenError):
        assert_same(g.broadcast(progress=dawdle), x)
    hear_soon.join()


@pytest.mark.slow
def test_a_slow_receiver_never_gets_what_a_sender_wrote_after_giving_up():
    with ranks_over("tcp", 2, RPCDIST_CHUNK_BYTES=CHUNK) as ranks:
        ranks.run(reuse_after_giving_up, LARGE, True)


@requires("mpi")
@pytest.mark.parametrize(
    ("nbytes", "setting", "in_place"), [(400_000, "auto", True), (400_000, "off", False), (200_000, "auto", False)]
)
@pytest.mark.slow
def test_mpi_never_delivers_what_a_sender_wrote_after_giving_up(nbytes, setting, in_place):
    with ranks_over("mpi", 2, RPCDIST_DIRECT_COPY=setting) as ranks:
        ranks.run(reuse_after_giving_up, nbytes, in_place)


def reuse_after_cancelling_a_held_up_thread():
    g, store, x = rpcdist.world(), rpcdist.store(), data(0, 400_000)
    g.barrier()
    if g.rank == 1:
        hearing = go_deaf()
        with pytest.raises(RpcTimeoutError):  # nothing more comes, and it does not hear why
            g.broadcast(progress=lambda done, total: store.get("reused"), timeout=3)
        hearing.set()
        return
    held_up, go_on, poll = threading.Event(), threading.Event(), MpiTransport._poll

    def poll_late(transport, peer, ready):
        def look():
            held_up.set()
            go_on.wait()
            while not ready():
                pass
            return True

        poll(transport, peer, look if sent.called else ready)

    store.get("deaf")
    with (
        mock.patch.object(MpiTransport, "send", autospec=True, side_effect=MpiTransport.send) as sent,
        mock.patch.object(MpiTransport, "_poll", poll_late),
    ):
        future = g.aio.broadcast(x)
        held_up.wait()
        assert future.cancel()
        x[:] = 0
        store.set("reused", "")
        go_on.set()


@requires("mpi")
@pytest.mark.slow
def test_a_cancelled_sender_does_not_vouch_for_its_data():
    with ranks_over("mpi", 2) as ranks:
        ranks.run(reuse_after_cancelling_a_held_up_thread)


def join_with_rank_1_off():
    """Returns whether this rank read another's memory or spliced its own."""
    if os.environ["RANK"] == "1":
        os.environ["RPCDIST_DIRECT_COPY"] = "off"
    used, read = [], cma._read
    cma._read = lambda *args: used.append(True) or read(*args)
    splice._vmsplice = lambda *args: used.append(True) or -1
    with rpcdist.init_rpc():
        g = rpcdist.world()
        inputs = [data(rank, 9 * LARGE, np.float32) for rank in range(g.size)]
        for _ in range(2):
            assert_same(g.all_gatherv(inputs[g.rank])[0], np.concatenate(inputs))
            assert_same(g.all_reduce(inputs[g.rank]), fold("sum", inputs))
            assert_same(g.broadcast(inputs[g.rank], root=2), inputs[2])
    return bool(used)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_one_member_may_turn_them_off(transport):
    with Ranks(3, env={"RPCDIST_TRANSPORT": transport, "RPCDIST_CHUNK_BYTES": CHUNK}, join=False) as ranks:
        uses_cma = transport == "auto" and bool(rpcdist.capabilities()["shm"])
        assert ranks.run(join_with_rank_1_off) == [uses_cma, False, uses_cma]


def cancel_while_held_up(name):
    g, x, out = rpcdist.world().split(0), data(0, LARGE), np.zeros(LARGE, np.uint8)
    held_up, go_on = threading.Event(), threading.Event()

    def hold_up(done, total):
        if out.any():
            held_up.set()
            go_on.wait()

    future = getattr(g.aio, name)(x, out=out, progress=hold_up)
    held_up.wait()
    assert future.cancel()
    out[:] = 0
    go_on.set()
    g.shrink()
    assert not out.any()


@pytest.mark.slow
def test_a_member_with_only_its_own_part_left_stops_when_cancelled():
    with Ranks(1, env={"RPCDIST_CHUNK_BYTES": CHUNK}) as ranks:
        for name in ("all_gatherv", "all_reduce"):
            ranks.run(cancel_while_held_up, name)


def scatter_objects_that_hold_out():
    g, memory = rpcdist.world(), bytearray(b"7" * 10 * LARGE)
    out = np.frombuffer(memory, np.uint8)
    for part in ([out], [out[::2]], [memory]):
        out[:] = ord("7")
        expected = bytes(part[0])
        if g.rank == 0:
            assert not g.scatter([np.zeros_like(out), part], out=out).any()
        else:
            assert bytes(g.scatter(None)[0]) == expected


def test_the_root_of_a_scatter_may_receive_into_what_a_pickled_part_holds():
    with Ranks(2, env={"RPCDIST_CHUNK_BYTES": CHUNK, "RPCDIST_DIRECT_COPY": "off"}) as ranks:
        ranks.run(scatter_objects_that_hold_out)
