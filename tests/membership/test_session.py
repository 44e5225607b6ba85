import math
import os
import queue
import threading
import time

import psutil
import pytest

from rpcdist._base.errors import RpcdistError, RpcTimeoutError
from rpcdist._membership import proto_convert
from rpcdist._membership.events import WorkerStatus
from rpcdist._membership.view import RoundResult

from .processes import TIMEOUT
from .threads import Listener


def eventually(condition):
    """For facts that no event announces."""
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def join_round(threads, worker, calls=0, busy=False, deadline=math.inf):
    return threads.pool.submit(worker.session.join_round, calls, busy, deadline, threads.cancelled)


def test_rounds(threads, log):
    first, second = threads.start(2)
    for calls, busy, result in [
        (1, False, RoundResult.AGAIN),
        (2, True, RoundResult.AGAIN),
        (2, True, RoundResult.ORPHANS),
        (2, False, RoundResult.DONE),
    ]:
        rounds = join_round(threads, first), join_round(threads, second, calls, busy)
        assert [round_.result() for round_ in rounds] == [result, result]
    first.session.close("it shut down")
    second.session.report_suspect(0, "its channel closed")
    second.session.close("it shut down")
    assert first.events == second.events == log.all("WARNING") == []


@pytest.mark.parametrize("cores", [None, frozenset(), frozenset({0, 7, 8, 255})])
def test_the_roster_has_each_workers_cores(threads, monkeypatch, cores):
    if cores is None:
        cores = os.sched_getaffinity(0)
    else:
        monkeypatch.setattr(proto_convert, "allowed_cores", lambda: cores)
    assert [member.cores for member in threads.start(2)[1].session.roster.members] == [cores, cores]


def test_a_straggler_query_brings_the_small_details_of_the_ranks_that_it_names(threads):
    workers = threads.start(5)
    for worker, detail in zip(workers, [b"asker", b"x" * 4096, b"x" * 4097, b"", b"not named"], strict=True):
        worker.status = lambda operations, detail=detail: WorkerStatus(detail=detail)
    found = queue.SimpleQueue()
    workers[1].session.find_stragglers({(b"other", 0): [4]}, TIMEOUT, lambda answers: None)
    workers[0].session.find_stragglers({(b"group", 0): [1, 2, 3]}, TIMEOUT, found.put)
    assert found.get(timeout=TIMEOUT).details == {1: b"x" * 4096}


def test_leaving_omits_those_that_serve(threads):
    workers = threads.start(3)
    workers[1].session.begin_shutdown(serving=True)
    workers[2].session.begin_shutdown(serving=False)
    for round_ in [join_round(threads, worker) for worker in workers]:
        round_.result()
    assert [worker.session.leaving for worker in workers] == [{2}] * 3


def test_a_timeout_names_who_has_not_arrived(threads):
    first, second, _ = threads.start(3)
    waiting = join_round(threads, first)
    with pytest.raises(RpcTimeoutError, match=r"waiting for worker2 \(rank 2\)\."):
        join_round(threads, second, deadline=time.monotonic() + 0.7).result()
    threads.cancelled.set()
    with pytest.raises(RpcdistError, match="cancelled"):
        waiting.result()


def test_closing_ends_a_round(threads):
    first, _ = threads.start(2)
    waiting = join_round(threads, first)
    first.session.close("enough")
    assert waiting.result() is RoundResult.DONE


@pytest.mark.parametrize("rank", [0, 1])
def test_peers_hear_why_a_worker_left(threads, rank):
    workers = threads.start(3)
    leaver = workers[rank]
    leaver.session.close("it raised ValueError:\nbad")
    leaver.session.close("again")
    survivors = [worker for worker in workers if worker is not leaver]
    for worker in survivors:
        assert worker.expect("lost") == (rank, r"it raised ValueError:\nbad")
    threads.shut_down(*survivors)
    assert [worker.events for worker in workers] == [[]] * 3


def test_events_wait_for_start(threads):
    first, second = (join.result() for join in [threads.join(0, 2), threads.join(1, 2)])
    second.close("early")
    assert first.join_round(0, False, math.inf, threading.Event()) is RoundResult.AGAIN
    listener = Listener(first, 0, [])
    first.start(listener)
    assert listener.events == [("lost", 1, "early")]


def test_mutual_suspicions_evict_only_one(threads):
    host, first, second = threads.start(3)
    first.session.report_suspect(2, "its channel broke")
    second.session.report_suspect(1, "its channel broke")
    assert host.expect("lost")[0] in (1, 2)
    threads.shut_down(host, first, second)
    assert host.events == []


def test_a_worker_that_leaves_during_a_failover_is_heard(threads):
    host, candidate, leaver, other = threads.start(4)
    candidate.announce = lambda note: candidate.put("announce", note)
    host.session.close("first")
    leaver.expect("lost", 0)
    (note,) = candidate.expect("announce")
    leaver.session.close("second")
    Listener.announce(candidate, note)
    for worker in (candidate, other):
        assert worker.expect("lost", 2) == ("second",)
    threads.shut_down(candidate, other)


def test_twenty_skewed_runs_on_one_port_leave_nothing(cluster):
    workers = cluster.spawn(0, 1, 2)

    def run(times):
        for worker in workers:  # each goes on at its own pace
            for turn in range(times):
                worker.send("hold_gil", 0.02 * (turn % 3 == worker.rank))
                worker.send("join", {"rank": worker.rank, "world_size": 3})
                worker.send("shut_down")
        generations = {worker.expect("join") for worker in workers for _ in range(times)}
        assert len(generations) == times
        for worker in workers * times:
            worker.expect("shut_down")

    def usage(worker):
        process = psutil.Process(worker.popen.pid)
        return process.num_threads(), process.num_fds()

    threads = {worker: usage(worker)[0] for worker in workers}  # numpy starts some, by the number of cores

    def idle():
        # gRPC ends its own threads, and closes their descriptors, a moment after its last user.
        eventually(lambda: all(usage(worker)[0] == threads[worker] for worker in workers))
        return [usage(worker) for worker in workers]

    run(1)  # libuv and gRPC each open one pipe for the life of the process
    before = idle()
    run(20)
    eventually(lambda: all(now <= then for now, then in zip(idle(), before, strict=True)))
    assert [worker.all("lost") + worker.all("log") for worker in workers] == [[]] * 3
