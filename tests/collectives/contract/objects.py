"""The collectives and messages that move any object."""

import numpy as np

import rpcdist
from tests.collectives.support import CHUNK, around, assert_same, check_both_ways, data, eventually, lengths

arrivals = []


def arrive(rank):
    arrivals.append(rank)


def objects(seed):
    return [
        None,
        f"text {seed}",
        {"seed": seed, "weights": [data(seed, (30, 7), np.float32), data(seed, 70_001)[::-2]], "pair": (1, 2)},
        data(seed, 3 * CHUNK + seed).tobytes(),
        np.array([seed, "mixed", None], object),
        data(seed, 100, np.int64).view("M8[ns]"),
        data(seed, 300).view([("a", "<i2"), ("b", "u1")]),
        np.array([f"name {seed}"] * 40),
    ]


def check_barrier(g):
    for turn in range(g.size):
        before = len(arrivals)
        g.barrier()
        if g.rank == turn:  # comes late, and leaves a trace everywhere first
            rpcdist.run_on_all(arrive, (turn,))
        g.barrier()
        assert arrivals[before:] == [turn]
        g.barrier()


def check_broadcast(g):
    for n in lengths(g.size):
        root, x = n % g.size, data(n, n)
        check_both_ways(lambda out: g.broadcast(x if g.rank == root else None, root, out=out), x)
    for index, x in enumerate(objects(0)):
        root = index % g.size
        assert_same(g.broadcast(x if g.rank == root else "ignored", root), x)
    buffer = data(g.rank, 3 * CHUNK)
    assert g.broadcast(out=buffer) is buffer
    assert_same(buffer, data(0, 3 * CHUNK))


def check_gather(g):
    for n in lengths(g.size):
        root, parts = n % g.size, [data(rank, n + rank) for rank in range(g.size)]
        assert_same(g.gather(parts[g.rank], root), parts if g.rank == root else None)
    for parts in zip(*map(objects, range(g.size)), strict=True):
        assert_same(g.gather(parts[g.rank]), None if g.rank else list(parts))


def check_all_gather(g):
    for n in lengths(g.size):
        parts = [data(rank, n + rank) for rank in range(g.size)]
        result = g.all_gather(parts[g.rank])
        assert_same(result, parts)
        assert all(part.flags.writeable and not np.shares_memory(part, parts[g.rank]) for part in result)
    for parts in zip(*map(objects, range(g.size)), strict=True):
        assert_same(g.all_gather(parts[g.rank]), list(parts))


def check_scatter(g):
    for n in [*lengths(g.size), *around(CHUNK // g.size)]:
        root, parts = n % g.size, [data(rank, n) for rank in range(g.size)]
        check_both_ways(lambda out: g.scatter(parts if g.rank == root else None, root, out=out), parts[g.rank])
    parts = [objects(rank)[(rank + 2) % 5] for rank in range(g.size)]
    assert_same(g.scatter(None if g.rank else parts), parts[g.rank])


def check_all_to_all(g):
    everyone = range(g.size)
    for n in [*lengths(g.size), *around(CHUNK // g.size)]:
        result = g.all_to_all([data([g.rank, to], n + g.rank * to) for to in everyone])
        assert_same(result, [data([source, g.rank], n + source * g.rank) for source in everyone])
    assert_same(g.all_to_all([objects(g.rank)[to] for to in everyone]), [objects(s)[g.rank] for s in everyone])


def check_references_travel_and_are_freed(g):
    for padding in (b"", bytes(3 * CHUNK)):
        mine = rpcdist.RRef(g.rank), padding
        everyone = list(range(g.size))
        assert [ref.to_here() for ref, _ in g.all_gather(mine)] == everyone
        assert [ref.to_here() for ref, _ in g.all_to_all([mine] * g.size)] == everyone
        assert g.broadcast(mine, g.size - 1)[0].to_here() == g.size - 1
        assert g.sendrecv(mine, (g.rank + 1) % g.size, (g.rank - 1) % g.size)[0].to_here() == (g.rank - 1) % g.size
    del mine
    eventually(lambda: rpcdist.stats()["owned_rrefs"] == 0)


def check_send_and_recv(g):
    to, source = (g.rank + 1) % g.size, (g.rank - 1) % g.size
    for n in [0, 1, *around(64 << 10), 68 << 10]:

        def ring(out):
            sending = g.aio.send(data(g.rank, n), to, tag=n)
            received = g.recv(source, tag=n, out=out)
            assert sending.wait() is None
            return received

        check_both_ways(ring, data(source, n))
    receives = [g.aio.recv(source) for _ in objects(0)]
    for x in objects(g.rank):
        assert g.send(x, to) is None
    assert_same(rpcdist.wait_all(receives), objects(source))


def check_sendrecv(g):
    to, source = (g.rank + 1) % g.size, (g.rank - 1) % g.size
    for n in [0, 1, *around(64 << 10)]:
        x = data(g.rank, n)
        check_both_ways(lambda out: g.sendrecv(x, to, source, out=out), data(source, n))
        assert g.sendrecv(x, to, source, 5, out=x) is x
        assert_same(x, data(source, n))
