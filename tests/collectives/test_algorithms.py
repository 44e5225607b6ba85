"""What each algorithm for streamed data must do besides passing the contract: notice a death, and spare memory."""

import itertools
import os
import signal

import numpy as np
import pytest

import rpcdist
from rpcdist import WorkerLostError
from rpcdist._collectives.transports.sockets import SocketTransport
from rpcdist.testing import requires
from tests.bigdata import extra_memory_at_most
from tests.collectives.on_hosts import FORCED, OnHosts
from tests.collectives.support import CHUNK, assert_same, data, fold

pytestmark = pytest.mark.once

STEPS = ("begin", "send_frame", "receive_frame", "send", "receive", "receive_view", "flush")

# In the order of the deaths: who dies, in what, and after what share of its steps. Ranks 0, 4 and 8 lead their hosts.
HOSTS = [0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2]
DEATHS = [
    (5, "all_reduce", 0),
    (4, "all_reduce", 0.02),
    (10, "all_reduce", 0.5),
    (8, "broadcast", 0.5),
    (2, "all_gatherv", 0.3),
    (0, "scan", 0.7),
    (6, "all_reduce", 1),
]


def run_counting_steps(call, last=None):
    """Return the number of times that `call` uses the transport. This process dies before step `last`."""
    counter = itertools.count()

    def counted(method):
        def step(*args):
            if next(counter) == last:
                os.kill(os.getpid(), signal.SIGKILL)
            return method(*args)

        return step

    with pytest.MonkeyPatch.context() as patch:
        for name in STEPS:
            patch.setattr(SocketTransport, name, counted(getattr(SocketTransport, name)))
        call()
    return next(counter)


def checked(g, name, dtype):
    inputs = [data(rank, 30 * CHUNK, dtype) for rank in range(g.size)]
    expected = {
        "all_reduce": fold("sum", inputs),
        "broadcast": inputs[0],
        "all_gatherv": (np.concatenate(inputs), [30 * CHUNK] * g.size),
        "scan": fold("sum", inputs[: g.rank + 1]),
    }
    return lambda: assert_same(getattr(g, name)(inputs[g.rank]), expected[name])


def die_in_turn(dtype):
    g = rpcdist.world()
    for victim, name, share in DEATHS:
        call = checked(g, name, dtype)
        for _ in range(3):  # the second collective of a group has extra steps
            steps = run_counting_steps(call)
        if rpcdist.world().rank == victim:
            for rank in set(range(g.size)) - {g.rank}:  # so that nobody is still in an earlier collective
                g.recv(rank)
            run_counting_steps(call, int(share * (steps - 1)))
            raise AssertionError("the victim outlived its steps")
        g.send(None, g.ranks.index(victim))
        with pytest.raises(WorkerLostError) as caught:
            call()  # which may finish, rightly, where the victim had done its part
            g.barrier()
        assert caught.value.worker.id == victim
        g = g.shrink()
    checked(g, "all_reduce", dtype)()


@pytest.mark.slow
@pytest.mark.parametrize("name", FORCED)
def test_a_death_at_any_stage_raises_on_all_the_others(name):
    with OnHosts(HOSTS, *FORCED[name][1:], RPCDIST_CHUNK_BYTES=CHUNK, RPCDIST_PEER_TIMEOUT=600) as ranks:
        dtype = np.int32 if name.startswith("unordered") else np.float32
        ranks.run(die_in_turn, dtype, dying=[victim for victim, *_ in DEATHS], timeout=100)


def move_much(dtype):
    g, n = rpcdist.world(), (240 << 20) // np.dtype(dtype).itemsize
    x, out = np.full(n, g.rank, dtype), np.ones(n, dtype)
    part, total = n // g.size, sum(range(g.size))
    for call, first, last in [
        (lambda: g.all_reduce(x, out=out), total, total),
        (lambda: g.scan(x, out=out), sum(range(g.rank + 1)), sum(range(g.rank + 1))),
        (lambda: g.reduce_scatter(x, out=out[:part]), total, total),
        (lambda: g.broadcast(x, 3, out=out), 3, 3),
        (lambda: g.all_gatherv(x[:part], out=out)[0], 0, g.size - 1),
    ]:
        with extra_memory_at_most(64 << 20):
            result = call()
        assert (result[0], result[-1]) == (first, last)


@pytest.mark.big(gib=4)
@pytest.mark.parametrize("name", FORCED)
def test_extra_memory_stays_small(name):
    with OnHosts(*FORCED[name]) as ranks:
        ranks.run(move_much, np.int16 if name.startswith("unordered") else np.float16, timeout=100)


def gather_into_strided_rows():
    g, n = rpcdist.world(), 2 << 20
    x, out = np.full(n, g.rank, np.int64), np.full(2 * n * g.size, -1, np.int64)[::2]
    g.all_gatherv(x[:100_000])  # MPI sets up its own buffers
    with extra_memory_at_most(64 << 20):
        g.all_gatherv(x, out=out)
    assert (out.reshape(g.size, n) == np.arange(g.size)[:, None]).all()


@requires("mpi")
@pytest.mark.big(gib=4)
def test_a_relay_on_mpi_holds_few_copies():
    with OnHosts([0, 0, 0, 0, 0, 1, 2, 3], "host chain", "tree", backend="mpi") as ranks:
        ranks.run(gather_into_strided_rows, timeout=100)
