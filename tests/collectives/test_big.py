"""Parts, totals and offsets past 2**31 and 2**32. Every byte is checked, and so is each rank's peak memory."""

import numpy as np
import pytest

import rpcdist
from rpcdist.testing import requires
from tests.bigdata import check, extra_memory_at_most, fill
from tests.collectives.support import TRANSPORTS, ranks_over

pytestmark = pytest.mark.timeout(900)

EXTRA = 64 << 20
CHUNK = 2**30 + 9  # two of them pass 2**31, so a third starts past it
COUNTS = [CHUNK, CHUNK + 2, 1001]
TOTAL = sum(COUNTS)
STARTS = [0, COUNTS[0], COUNTS[0] + COUNTS[1]]
SHM_AND_MPI = [pytest.param("shm", marks=requires("shm")), pytest.param("mpi", marks=requires("mpi"))]


def run(transport, size, fn, *args):
    with ranks_over(transport, size) as ranks:
        ranks.run(fn, *args, timeout=800)


def pattern(n, seed=0, offset=0):
    return fill(np.empty(n, np.uint8), seed, offset)


def assert_pattern(array, n, seed=0, offset=0):
    assert array.shape == (n,)
    check(array, seed, offset)


def assert_sum(array, n, seeds, offset=0):
    assert (array.shape, array.dtype) == ((n,), np.uint8)
    for start in range(0, n, 1 << 24):
        part = array[start : start + (1 << 24)]
        assert np.array_equal(part, sum(pattern(len(part), seed, offset + start) for seed in seeds))


@pytest.mark.big(gib=9)
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_broadcast_past_4_gib(transport):
    def job(n):
        g = rpcdist.world()
        x = None if g.rank else pattern(n)
        with extra_memory_at_most(EXTRA + (n if g.rank else 0)):
            x = g.broadcast(x)
        assert_pattern(x, n)

    run(transport, 2, job, 2**32 + 17)


@pytest.mark.big(gib=7)
def test_an_object_with_a_strided_array_past_2_gib_is_never_copied_whole():
    def job(n):
        g = rpcdist.world()
        x = None if g.rank else {"reversed": fill(np.empty(n, np.uint8)[::-1]), "note": "kept"}
        with extra_memory_at_most(EXTRA + (n if g.rank else 0)):
            x = g.broadcast(x)
        assert x["note"] == "kept"
        assert_pattern(x["reversed"], n)

    run("shm", 3, job, 2**31 + 17)


@pytest.mark.big(gib=9)
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_all_reduce_past_2_to_the_31_elements(transport):
    def job(n):
        g = rpcdist.world()
        x = pattern(n, g.rank)
        with extra_memory_at_most(EXTRA + (n if g.rank else 0)):
            result = g.all_reduce(x, out=None if g.rank else x)
        assert_sum(result, n, (0, 1))

    run(transport, 2, job, 2**31 + 17)


def move_chunks(name, inter):
    """Ranks 0 to 2 each give or get a part of COUNTS. The whole is on rank 3 of an intergroup, else on rank 2."""
    me = rpcdist.world().rank
    g, hub = (rpcdist.world().intergroup([0, 1, 2], [3]), 3) if inter else (rpcdist.world(), 2)
    count, start = (COUNTS[me], STARTS[me]) if me < 3 else (0, 0)
    if name.startswith("scatter"):
        whole = pattern(TOTAL) if me == hub else None
        with extra_memory_at_most(EXTRA + count):
            if name == "scatterv":
                chunk = g.scatterv(whole, np.array(COUNTS, np.int32), hub)
            else:
                chunk = g.scatter(np.split(whole, STARTS[1:]) if me == hub else None, hub)
        if me == 3:
            assert chunk is None
        else:
            assert_pattern(chunk, count, offset=start)
        return
    chunk = pattern(count, offset=start)
    gets_all = me == hub or (name.startswith("all") and not inter)
    with extra_memory_at_most(EXTRA + (TOTAL if gets_all else 0)):
        result = getattr(g, name)(chunk, *(() if name.startswith("all") else (hub,)))
    if gets_all and name.endswith("v"):
        assert result[1] == COUNTS
        assert_pattern(result[0], TOTAL)
    elif gets_all:
        for part, count, start in zip(result, COUNTS, STARTS, strict=True):
            assert_pattern(part, count, offset=start)
    elif name.startswith("all"):
        assert len(result[0]) == 0
    else:
        assert result is None


@pytest.mark.big(gib=5)
@pytest.mark.parametrize("name", ["gather", "scatter", "all_gather", "gatherv", "scatterv", "all_gatherv"])
@pytest.mark.parametrize("transport", SHM_AND_MPI)
def test_intergroup_totals_and_offsets_past_2_gib(transport, name):
    run(transport, 4, move_chunks, name, True)


@pytest.mark.big(gib=9)
@pytest.mark.parametrize("name", ["gatherv", "scatterv", "all_gatherv"])
@pytest.mark.parametrize("transport", SHM_AND_MPI)
def test_plain_totals_and_offsets_past_2_gib(transport, name):
    run(transport, 3, move_chunks, name, False)


@pytest.mark.big(gib=5)
def test_one_chunk_past_2_gib_on_an_intergroup():
    def job(n):
        me = rpcdist.world().rank
        x = pattern(n if me == 1 else 5, me)
        with extra_memory_at_most(EXTRA + (0 if me else n)):
            result = rpcdist.world().intergroup([0], [1, 2]).gatherv(x)
        if me == 0:
            assert result[1] == [n, 5]
            check(result[0][:n], 1)
            assert_pattern(result[0][n:], 5, 2)

    run("tcp", 3, job, 2**31 + 17)


@pytest.mark.big(gib=9)
@pytest.mark.parametrize("transport", SHM_AND_MPI)
def test_all_to_allv_with_both_offsets_past_2_gib(transport):
    def job():
        g, table = rpcdist.world(), [[3, 0, CHUNK], [7, 5, CHUNK], COUNTS]
        x, expected = pattern(sum(table[g.rank]), g.rank), [sent[g.rank] for sent in table]
        with extra_memory_at_most(EXTRA + sum(expected)):
            result, counts = g.all_to_allv(x, table[g.rank])
        assert counts == expected
        for source, part in enumerate(np.split(result, np.cumsum(counts)[:-1])):
            assert_pattern(part, counts[source], source, sum(table[source][: g.rank]))

    run(transport, 3, job)


@pytest.mark.big(gib=9)
@pytest.mark.parametrize("transport", SHM_AND_MPI)
def test_reduce_scatter_with_an_offset_past_2_gib(transport):
    def job():
        g = rpcdist.world()
        x = pattern(TOTAL, g.rank)
        with extra_memory_at_most(EXTRA + COUNTS[g.rank]):
            result = g.reduce_scatter(x, counts=COUNTS)
        assert_sum(result, COUNTS[g.rank], range(3), STARTS[g.rank])

    run(transport, 3, job)


@pytest.mark.big(gib=5)
@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_message_past_2_gib(transport):
    def job(n):
        g = rpcdist.world()
        x = np.ones(n, np.uint8) if g.rank else pattern(n)
        with extra_memory_at_most(EXTRA):
            g.recv(0, out=x) if g.rank else g.send(x, 1)
        assert_pattern(x, n)

    run(transport, 2, job, 2**31 + 17)
