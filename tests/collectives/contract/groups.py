"""Making groups, the order of operations, and progress."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rpcdist
from tests.collectives.support import CHUNK, assert_same, assert_works, data, fold


def check_split(g):
    with g.split(g.rank % 2, key=-g.rank) as half:
        members = [rank for rank in reversed(range(g.size)) if rank % 2 == g.rank % 2]
        assert (half.ranks, half.size, half.rank) == (members, len(members), members.index(g.rank))
        assert half.all_gather(g.rank) == members
        assert half.broadcast(g.rank, root=0) == members[0]
        assert_works(half)
    rest = g.split("rest" if g.rank else None, key=7)
    assert rest is None if g.rank == 0 else rest.ranks == list(range(1, g.size))
    if rest:
        rest.close()


def check_subgroup(g):
    members = [rank for rank in (4, 0, 2) if rank < g.size]
    if g.rank in members:
        with g.subgroup(members) as sub, sub.subgroup(reversed(range(sub.size))) as nested:
            assert (sub.ranks, nested.ranks) == (members, members[::-1])
            assert sub.all_gather(g.rank) == members
            assert (
                nested.sendrecv(g.rank, nested.size - 1 - nested.rank, nested.size - 1 - nested.rank)
                == members[nested.rank]
            )
            assert_works(sub)
            assert_works(nested)


def check_shrink_without_a_loss(g):
    assert g.shrink() is rpcdist.world()
    assert_works(g)


def check_progress(g):
    for n in (g.size, 5 * CHUNK * g.size):
        x = data(g.rank, n)
        calls = {
            **dict.fromkeys(("barrier", "shrink"), ()),
            **dict.fromkeys(("broadcast", "gather", "all_gather", "gatherv", "all_gatherv", "scatterv"), (x,)),
            **dict.fromkeys(("reduce", "all_reduce", "reduce_scatter", "scan", "exscan"), (x,)),
            **dict.fromkeys(("scatter", "all_to_all"), ([x] * g.size,)),
            "all_to_allv": (x, None),
            "sendrecv": (x, (g.rank + 1) % g.size, (g.rank - 1) % g.size),
            "split": (None,),
        }
        for name, arguments in calls.items():
            reports = []
            getattr(g, name)(*arguments, timeout=60, progress=lambda *report: reports.append(report))
            done, totals = zip(*reports, strict=True)
            assert list(done) == sorted(done) and set(totals) == {done[-1]} and done[-1] > 0, name
            if name == "broadcast" and n > CHUNK and g.size > 1:
                assert len(done) > 5 and done[-1] == n
    inputs, steps = [data(rank, 200 * CHUNK) for rank in range(g.size)], []
    gathered, _ = g.all_gatherv(inputs[g.rank], progress=None if g.rank else lambda *report: steps.append(report))
    assert_same(gathered, np.concatenate(inputs))
    assert g.rank or len(steps) >= 200


def closing(g):
    with g.split(0) as copy:
        pending = [copy.aio.all_reduce(np.full(CHUNK, step)) for step in range(3)]
        unmatched = copy.aio.recv(0)
    assert [future.wait()[-1] for future in pending] == [0, g.size, 2 * g.size]
    assert copy.aio.close().wait() is None
    for call in (copy.barrier, copy.shrink, unmatched.wait, lambda: copy.send(1, 0), lambda: copy.subgroup([g.rank])):
        with pytest.raises(rpcdist.GroupBrokenError, match="closed"):
            call()


async def collectives_keep_their_order(g):
    inputs = [[data([step, rank], 1 + step % 3 * CHUNK, np.float32) for rank in range(g.size)] for step in range(12)]
    futures = [g.aio.all_reduce(each[g.rank]) for each in inputs]
    assert await asyncio.to_thread(g.all_gather, g.rank) == list(range(g.size))
    assert_same((await asyncio.gather(*reversed(futures)))[::-1], [fold("sum", each) for each in inputs])


def groups_messages_and_calls_do_not_mix(g):
    to, source = (g.rank + 1) % g.size, (g.rank - 1) % g.size

    def reducing(group, seed):
        for step in range(10):
            inputs = [data([seed, step, rank], 1 + step % 2 * 700, np.float32) for rank in group.ranks]
            assert_same(group.all_reduce(inputs[group.rank]), fold("sum", inputs))

    def messaging(group, seed):
        for step in range(6):
            n = 1 + step % 2 * 70_000
            assert_same(group.sendrecv(data([seed, g.rank], n), to, source), data([seed, source], n))

    def calling():
        for step in range(6):
            x = data(step, 1 + step % 2 * 70_000)
            assert_same(rpcdist.rpc_sync(to, np.invert, (x,)), ~x)

    with g.split(0) as copy, g.split(g.rank % 2) as half, ThreadPoolExecutor(6) as threads:
        running = [threads.submit(reducing, group, seed) for seed, group in enumerate((g, copy, half))]
        running += [threads.submit(messaging, group, seed) for seed, group in enumerate((g, copy))]
        for each in [*running, threads.submit(calling)]:
            each.result()
        g.barrier()
