"""The coordinator's process freezes and wakes, while the workers can reach each other."""

import contextlib
import itertools
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import rpcdist
from rpcdist._api import current
from rpcdist.testing import Ranks

from .processes import TOKEN
from .test_losses import shut_down

PEER_TIMEOUT = 3
# Workers give up on a coordinator between 1.17 and 1.27 times this peer timeout.
STALLS = [0.5, 1.05, 1.18, 1.21, 1.24, 2.0]


def give_up_alone(cluster, embedded, hasty):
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
def test_when_one_worker_has_given_up_on_it_all_move(side_by_side):
    side_by_side(give_up_alone, list(itertools.product([False, True], ["the candidate", "another"])))


def die_during_a_stall(cluster, embedded, reported, reason):
    cluster.environ["RPCDIST_PEER_TIMEOUT"] = "4"
    if not embedded:
        stalled, cluster.environ["RPCDIST_COORDINATOR"] = cluster.daemon()
    *survivors, victim = cluster.start(3)
    if embedded:
        stalled = survivors[0].popen
    stalled.send_signal(signal.SIGSTOP)
    victim.popen.kill()
    if reported:
        survivors[0].send("report_suspect", 2)
    time.sleep(2.5)  # the length of the stall
    stalled.send_signal(signal.SIGCONT)
    for worker in survivors:
        assert worker.expect("lost", 2)[0] == reason
    shut_down(*survivors)
    assert [worker.all("announce") for worker in survivors] == [[], []]


@pytest.mark.slow
def test_a_worker_that_died_during_a_stall_is_lost_without_a_timeout_and_the_coordinator_stays(side_by_side):
    refused = "its process ended"  # the failover timeout gives a longer reason
    side_by_side(
        die_during_a_stall, [(False, True, "its channel broke"), (False, False, refused), (True, True, refused)]
    )


def connect_to_all():
    for rank in rpcdist.world().ranks:
        rpcdist.rpc_async(rank, abs, (1,)).wait()


def finish():
    """Return who was in the job at its end. A loss that is still to come delays the end, and so is counted."""
    peers = current.get().peers
    rpcdist.shutdown()
    return set(peers.live())


@pytest.mark.slow
def test_a_stall_of_any_length_leaves_one_job(cluster):
    cluster.environ["RPCDIST_PEER_TIMEOUT"] = str(PEER_TIMEOUT)
    cases = list(itertools.product([False, True], STALLS))

    def start(case):
        embedded, factor = case
        env = {"RPCDIST_PEER_TIMEOUT": PEER_TIMEOUT, "RPCDIST_TOKEN": TOKEN}
        if not embedded:
            daemon, env["RPCDIST_COORDINATOR"] = cluster.daemon()
        ranks = stack.enter_context(Ranks(3, env=env, join=False))
        ranks.run(lambda: rpcdist.init_rpc().rank)
        ranks.run(connect_to_all)
        return ranks, ranks.pids[0] if embedded else daemon.pid, factor

    def stall(job):
        ranks, pid, factor = job
        os.kill(pid, signal.SIGSTOP)
        time.sleep(factor * PEER_TIMEOUT)
        os.kill(pid, signal.SIGCONT)
        return ranks.run(finish)

    # Only a few jobs start at a time, or the load would stall those that already run.
    with ThreadPoolExecutor(3) as starters, contextlib.ExitStack() as stack, ThreadPoolExecutor(len(cases)) as pool:
        starts = [starters.submit(start, case) for case in cases]
        wait(starts)
        outcomes = list(pool.map(stall, [started.result() for started in starts]))
    for (embedded, factor), members in zip(cases, outcomes, strict=True):
        healthy, facts = [1, 2] if embedded else [0, 1, 2], (embedded, factor, members)
        assert all(members[rank] == members[1] >= set(healthy) for rank in healthy), facts
        assert members[0] in (members[1], set()), facts  # a rank 0 that was dropped knows it
        assert factor != 0.5 or members == [{0, 1, 2}] * 3, facts
