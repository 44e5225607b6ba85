"""Members that die, freeze, or go to shutdown while the others wait for them."""

import os
import signal
import threading

import numpy as np
import pytest

import rpcdist
from rpcdist import GroupBrokenError, WorkerLostError
from tests.collectives.support import CHUNK, assert_works, data, ranks_over


def assert_lost(call, rank):
    with pytest.raises(WorkerLostError) as caught:
        call()
    assert caught.value.worker.id == rank


def lose(victim, how, midway):
    """The victim ends in the middle of a transfer, or before the world's first collective has connected anyone."""
    g = rpcdist.world()
    others = [rank for rank in range(g.size) if rank != victim]

    def end(done=1 << 30, total=None):
        if g.rank == victim and done > 8 * CHUNK:
            os.kill(os.getpid(), how)

    if g.rank == victim:
        for rank in others:
            g.recv(rank)
        if not midway:
            end()
    else:
        messages = [g.aio.recv(victim), g.aio.send(np.zeros(1 << 20), victim, tag=1)]
        apart = g.subgroup(others)
        g.send("ready", victim)
    collectives = [g.aio.all_reduce(data(g.rank, 200 * CHUNK, np.float32), progress=end), g.aio.barrier()]
    for future in collectives:
        assert_lost(future.wait, victim)
    for call in (messages[0].wait, messages[1].wait, g.barrier, lambda: g.send(1, victim)):
        assert_lost(call, victim)
    assert f"lost world ranks [{victim}]" in repr(g)
    assert_works(apart)
    survivors = g.shrink()
    assert survivors.ranks == survivors.all_gather(g.rank) == others
    assert_works(survivors)
    assert_lost(g.barrier, victim)


@pytest.mark.parametrize(
    ("transport", "size", "victim", "midway"),
    [("shm", 3, 1, True), ("tcp", 3, 0, True), ("shm", 6, 3, False)],
    ids=["in a transfer", "rank 0 with its coordinator", "not connected to all"],
)
def test_a_death_ends_every_wait_and_the_rest_go_on(transport, size, victim, midway):
    with ranks_over(transport, size, RPCDIST_CHUNK_BYTES=CHUNK, RPCDIST_PEER_TIMEOUT=600) as ranks:
        ranks.run(lose, victim, signal.SIGKILL, midway, dying=[victim])


@pytest.mark.slow
def test_a_frozen_member_is_lost_after_the_peer_timeout():
    with ranks_over("shm", 3, RPCDIST_CHUNK_BYTES=CHUNK, RPCDIST_PEER_TIMEOUT=3) as ranks:
        ranks.run(lose, 2, signal.SIGSTOP, True, dying=[2])


def test_shrink_outlasts_deaths_while_it_waits():
    """Rank 0 dies with its coordinator, and then its successor, which the others wait for in `shrink`."""

    def check():
        g = rpcdist.world()
        inter = g.intergroup([0, 3], [2, 1])
        if g.rank == 0:
            for rank in (1, 2, 3):
                g.recv(rank)
            os.kill(os.getpid(), signal.SIGKILL)
        g.send("ready", 0)
        assert_lost(g.barrier, 0)
        if g.rank == 1:
            for rank in (2, 3):
                g.recv(rank)
            os.kill(os.getpid(), signal.SIGKILL)
        shrinking = g.aio.shrink()
        g.send("waiting", 1)
        survivors = shrinking.wait()
        assert survivors.ranks == [2, 3]
        assert_works(survivors)
        assert inter.shrink().all_gather(g.rank) == [5 - g.rank]
        assert rpcdist.rpc_sync(5 - g.rank, abs, (-1,)) == 1

    with ranks_over("shm", 4, RPCDIST_PEER_TIMEOUT=600) as ranks:
        ranks.run(check, dying=[0, 1])


handler_runs = threading.Event()


def announce():
    handler_runs.set()


def join_late():
    rpcdist.run_on_all(announce)
    threading.Event().wait(1.5)  # long enough for the others to ask twice whether this worker is idle
    return rpcdist.world().all_reduce(2)


@pytest.mark.slow
def test_a_member_in_shutdown_takes_part_only_through_its_handlers():
    def check():
        g = rpcdist.world()
        if g.rank == 0:
            joining = rpcdist.rpc_async(2, join_late)
        if g.rank < 2:
            assert handler_runs.wait(30)
            assert g.all_reduce(g.rank) == 3
            assert g.rank or joining.wait() == 3
            for future in (g.aio.recv(2), g.aio.send(np.zeros(1 << 20), 2), g.aio.barrier()):
                with pytest.raises(GroupBrokenError, match=r"worker2 .* is in shutdown\(\)"):
                    future.wait()
        rpcdist.shutdown()
        with pytest.raises(rpcdist.RpcdistError, match=r"shut down|lost"):
            g.barrier()

    with ranks_over("shm", 3) as ranks:
        ranks.run(check)
