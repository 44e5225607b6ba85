"""The coordinator's process freezes and wakes, while the workers can reach each other."""

import contextlib
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import rpcdist
from rpcdist._api import current
from rpcdist.testing import Ranks

from .processes import TOKEN
from .test_losses import shut_down

PEER_TIMEOUT = 3
# Workers give up on a coordinator between 1.17 and 1.27 times this peer timeout.
STALLS = [0.5, 1.05, 1.18, 1.21, 1.24, 2.0]


@pytest.mark.slow
@pytest.mark.parametrize("embedded", [False, True])
@pytest.mark.parametrize("hasty", ["the candidate", "another"])
def test_when_one_worker_has_given_up_on_it_all_move(cluster, embedded, hasty):
    if not embedded:
        stalled, cluster.environ["RPCDIST_COORDINATOR"] = cluster.daemon()
    leaver = embedded + (hasty == "another")
    for rank in range(3 + embedded):
        cluster.environ["RPCDIST_PEER_TIMEOUT"] = "1" if rank == leaver else "30"
        cluster.spawn(rank)[0].send("join", {"rank": rank, "world_size": 3 + embedded})
    for worker in cluster.workers:
        worker.expect("join")
    if embedded:
        stalled = cluster.workers[0].popen
    stalled.send_signal(signal.SIGSTOP)
    cluster.workers[leaver].expect("announce")
    stalled.send_signal(signal.SIGCONT)
    for worker in cluster.workers * embedded:
        assert worker.expect("lost")[0] == 0
    shut_down(*cluster.workers[embedded:])


@pytest.mark.slow
def test_a_worker_that_died_during_a_stall_is_lost_and_the_daemon_stays(cluster):
    cluster.environ["RPCDIST_PEER_TIMEOUT"] = "4"
    daemon, cluster.environ["RPCDIST_COORDINATOR"] = cluster.daemon()
    *survivors, victim = cluster.start(3)
    daemon.send_signal(signal.SIGSTOP)
    victim.popen.kill()
    survivors[0].send("report_suspect", 2)
    time.sleep(2.5)  # the length of the stall
    daemon.send_signal(signal.SIGCONT)
    for worker in survivors:
        assert worker.expect("lost", 2)[0] == "its channel broke"
    shut_down(*survivors)
    assert [worker.all("announce") for worker in survivors] == [[], []]


def connect_to_all():
    for rank in rpcdist.world().ranks:
        rpcdist.rpc_async(rank, abs, (1,)).wait()


def finish():
    """Return who was in the job at its end. A loss that is still to come delays the end, and so is counted."""
    peers = current.get().peers
    rpcdist.shutdown()
    return set(peers.live())


@pytest.mark.slow
@pytest.mark.parametrize("embedded", [False, True])
def test_a_stall_of_any_length_leaves_one_job(cluster, embedded):
    cluster.environ["RPCDIST_PEER_TIMEOUT"] = str(PEER_TIMEOUT)
    healthy = [1, 2] if embedded else [0, 1, 2]

    def stall(ranks, pid, factor):
        os.kill(pid, signal.SIGSTOP)
        time.sleep(factor * PEER_TIMEOUT)
        os.kill(pid, signal.SIGCONT)
        return ranks.run(finish)

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(STALLS)) as pool:
        jobs, pids = [], []
        for _ in STALLS:
            env = {"RPCDIST_PEER_TIMEOUT": PEER_TIMEOUT, "RPCDIST_TOKEN": TOKEN}
            if not embedded:
                daemon, env["RPCDIST_COORDINATOR"] = cluster.daemon()
            jobs.append(stack.enter_context(Ranks(3, env=env, join=False)))
            jobs[-1].run(lambda: rpcdist.init_rpc().rank)
            jobs[-1].run(connect_to_all)
            pids.append(jobs[-1].pids[0] if embedded else daemon.pid)
        outcomes = dict(zip(STALLS, pool.map(stall, jobs, pids, STALLS), strict=True))
    for factor, members in outcomes.items():
        assert all(members[rank] == members[1] >= set(healthy) for rank in healthy), (factor, members)
        assert members[0] in (members[1], set()), (factor, members)  # a rank 0 that was dropped knows it
    assert outcomes[0.5] == [{0, 1, 2}] * 3
