import signal
import time

import pytest

from rpcdist._coordinator.protocol.limits import failover_timeout


def shut_down(*workers):
    for worker in workers:
        worker.send("shut_down")
    finished(*workers)


def finished(*workers):
    for worker in workers:
        worker.expect("shut_down")
        assert worker.all("lost") == []


@pytest.mark.parametrize("rank", [0, 2])
def test_a_kill_is_heard_at_once_and_ends_a_shutdown(cluster, rank):
    survivors = cluster.start(3)
    victim = survivors.pop(rank)
    for worker in survivors:
        worker.send("shut_down")
    killed = time.monotonic()
    victim.popen.kill()
    for worker in survivors:
        _, heard = worker.expect("lost", rank)
        assert heard - killed < 1
    finished(*survivors)


def test_coordinators_die_one_after_another(cluster):
    workers = cluster.start(4)
    while len(workers) > 1:
        victim = workers.pop(0)
        victim.popen.kill()
        for worker in workers:
            worker.expect("lost", victim.rank)
        workers[0].expect("announce")
    shut_down(*workers)


def test_the_candidate_and_another_die_with_rank_0(cluster):
    workers = cluster.start(5)
    victims, survivors = [workers[rank] for rank in (0, 1, 3)], [workers[2], workers[4]]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for victim in victims:
            victim.popen.send_signal(number)
    for worker in survivors:
        assert {worker.expect("lost")[0] for _ in victims} == {0, 1, 3}
    shut_down(*survivors)


@pytest.mark.slow
def test_the_lowest_ranks_fall_silent_together_and_are_passed_over_together(cluster):
    cluster.environ["RPCDIST_PEER_TIMEOUT"] = "1"
    workers = cluster.start(7)
    frozen, survivors = workers[:4], workers[4:]
    for worker in frozen:
        worker.popen.send_signal(signal.SIGSTOP)
    for worker in survivors:
        _, *candidates = (worker.expect("lost", victim.rank)[1] for victim in frozen)
        assert max(candidates) - min(candidates) < failover_timeout(1)
    shut_down(*survivors)


def test_a_frozen_worker_is_dropped_and_learns_it(cluster):
    cluster.environ["RPCDIST_PEER_TIMEOUT"] = "1"
    host, frozen = cluster.start(2)
    frozen.popen.send_signal(signal.SIGSTOP)
    host.expect("lost", 1)
    frozen.popen.send_signal(signal.SIGCONT)
    assert frozen.expect("lost")[0] == 1
    shut_down(host, frozen)


@pytest.mark.slow
def test_a_frozen_rank_0_is_replaced_and_learns_it(cluster):
    cluster.environ["RPCDIST_PEER_TIMEOUT"] = "1"
    frozen, *survivors = cluster.start(3)
    frozen.popen.send_signal(signal.SIGSTOP)
    for worker in survivors:
        worker.expect("lost", 0)
    shut_down(*survivors)
    frozen.popen.send_signal(signal.SIGCONT)
    assert frozen.expect("lost")[0] == 0
    shut_down(frozen)


def test_holding_the_gil_is_no_loss(cluster):
    cluster.environ["RPCDIST_PEER_TIMEOUT"] = "1"
    workers = cluster.start(3)
    for worker in workers[:2]:
        worker.send("hold_gil", 2)
    shut_down(*workers)


def test_ctrl_c_ends_a_shutdown(cluster, threads):
    (worker,) = cluster.spawn(1)
    worker.send("join", {"rank": 1, "world_size": 2})
    worker.send("shut_down")
    host = threads.join(0, 2).result()
    host.join_round(0, False, time.monotonic() + 30, threads.cancelled)  # the worker now waits in the next round
    worker.popen.send_signal(signal.SIGINT)
    worker.expect("error", "KeyboardInterrupt")
    worker.call("leave", "it was interrupted")
