"""How fast a job changes size, what `regroup` and `agree` cost a step, and what departed workers leave behind."""

import gc
import os
import signal
import statistics
import threading
import time

import psutil

import rpcdist
from tests.elastic.support import found, join, pool

REPEATS = 9
CYCLES = 1000


def spread(seconds):
    low, middle, high = (pick(seconds) * 1e3 for pick in (min, statistics.median, max))
    return f"{middle:.0f} ms ({low:.0f}-{high:.0f})"


def join_and_be_called():
    began = time.perf_counter()
    rank, _ = join(elastic=True)
    rpcdist.rpc_sync(0, rpcdist.rpc_sync, (rank, int))
    seconds = time.perf_counter() - began
    rpcdist.leave()
    return seconds


def joining():
    firsts, laters = [], []
    for _ in range(REPEATS):
        with pool(3) as ranks:
            found(ranks, 2)
            firsts += ranks.run(join_and_be_called, on=[2])
            laters += ranks.run(join_and_be_called, on=[2])
            ranks.run(rpcdist.shutdown)
    yield "From `init_rpc` to the end of a call to the newcomer, in a new process", spread(firsts)
    yield "The same with gRPC already imported", spread(laters)


def outlive(victim):
    """Returns the time of the kill on rank 1, which does it, and on all the time when a step worked again."""
    group, killed_at = rpcdist.regroup(min_size=3), None
    pids = group.all_gather(os.getpid())
    for step in range(10**9):
        group = rpcdist.regroup()
        if step == 100 and group.rank == 1:
            killed_at = time.monotonic()
            os.kill(pids[victim], signal.SIGKILL)
        try:
            ok = group.all_reduce(1) == group.size
        except (rpcdist.WorkerLostError, rpcdist.GroupBrokenError):
            ok = False
        if group.agree(ok) and group.size == 2:
            break
    return killed_at, time.monotonic()


def recovery():
    for victim, who in ((2, "a worker"), (0, "rank 0, with the coordinator,")):
        seconds = []
        for _ in range(REPEATS):
            with pool(3) as ranks:
                found(ranks, 3)
                ends = ranks.run(outlive, victim, dying=[victim])
                seconds.append(max(end[1] for end in ends if end) - ends[1][0])
                ranks.run(rpcdist.shutdown)
        yield f"From SIGKILL of {who} to an agreed step of the other two", spread(seconds)


def time_a_step():
    group = rpcdist.regroup(min_size=rpcdist.world().size)
    times = {group.barrier: [], (lambda: rpcdist.regroup().agree(True)): []}
    for _ in range(REPEATS):
        for work, taken in times.items():
            began = time.perf_counter()
            for _ in range(2000):
                work()
            taken.append((time.perf_counter() - began) / 2000)
    return [statistics.median(taken) for taken in times.values()]


def steps():
    for size, transport, where in ((2, "auto", "one host"), (4, "auto", "one host"), (2, "tcp", "TCP")):
        with pool(size, RPCDIST_TRANSPORT=transport) as ranks:
            found(ranks, size)
            barrier, step = ranks.run(time_a_step)[0]
            ranks.run(rpcdist.shutdown)
        yield (
            f"An unchanged `regroup` and `agree`, {size} ranks, {where}",
            f"{step * 1e6:.1f} µs: {step / barrier:.1f} barriers",
        )


def come_and_go(count):
    for _ in range(count):
        join(elastic=True)
        for rank in (0, 1):
            rpcdist.remote(rank, bytes, (100_000,)).to_here()
        rpcdist.leave()


def holdings():
    time.sleep(1)
    gc.collect()
    process = psutil.Process()
    return process.memory_info().rss / 2**20, threading.active_count(), process.num_fds()


def churn():
    with pool(3) as ranks:
        found(ranks, 2)
        ranks.run(come_and_go, 100, on=[2])
        before = ranks.run(holdings, on=[0, 1])
        ranks.run(come_and_go, CYCLES, on=[2], timeout=600)
        after = ranks.run(holdings, on=[0, 1])
        ranks.run(rpcdist.shutdown)
    for who, old, new in zip(("Rank 0, with the coordinator,", "Rank 1"), before, after, strict=True):
        changes = f"{old[0]:.1f} to {new[0]:.1f} MiB, {old[1]} to {new[1]} threads, {old[2]} to {new[2]} descriptors"
        yield f"{who} over {CYCLES:,} joins and leaves", changes


if __name__ == "__main__":
    print("| What | Measured |\n|---|---|")
    for part in (joining, recovery, steps, churn):
        for row in part():
            print("| {} | {} |".format(*row), flush=True)
