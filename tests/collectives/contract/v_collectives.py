"""The v-forms."""

import numpy as np

from tests.collectives.support import CHUNK, assert_same, check_both_ways, data, lengths


def uneven(n, size):
    """Row counts of which one is `n`, and from three ranks on one is 0."""
    return [[n, n + 1, 0, 2, 2 * n][(rank + n) % size] for rank in range(size)]


def cases(size):
    for n in lengths(size):
        yield n % size, uneven(n, size), (), np.uint8
    for n in (1, CHUNK // 4):  # rows that chunks cut through, and rows of nothing
        yield 0, uneven(n, size), (3, 5), np.float32
        yield 0, uneven(n, size), (0,), np.int16


def check_gatherv(g):
    for root, counts, row, dtype in cases(g.size):
        parts = [data(rank, (count, *row), dtype) for rank, count in enumerate(counts)]
        expected = (np.concatenate(parts), counts) if g.rank == root else None
        check_both_ways(lambda out: g.gatherv(parts[g.rank], root, out=out), expected)


def check_all_gatherv(g):
    for _, counts, row, dtype in cases(g.size):
        parts = [data(rank, (count, *row), dtype) for rank, count in enumerate(counts)]
        check_both_ways(lambda out: g.all_gatherv(parts[g.rank], out=out), (np.concatenate(parts), counts))
    assert_same(g.all_gatherv(g.rank / 2), (np.arange(g.size) / 2, [1] * g.size))


def check_scatterv(g):
    for root, counts, row, dtype in cases(g.size):
        whole = data(root, (sum(counts), *row), dtype)
        x, given = (whole, counts) if g.rank == root else (None, None)
        check_both_ways(lambda out: g.scatterv(x, given, root, out=out), np.split(whole, np.cumsum(counts))[g.rank])
        assert_same(g.scatterv(x, root=root), np.array_split(whole, g.size)[g.rank])


def check_all_to_allv(g):
    for _, counts, row, dtype in cases(g.size):
        table = [counts[source:] + counts[:source] for source in range(g.size)]
        inputs = [data(source, (sum(counts), *row), dtype) for source in range(g.size)]
        parts = [np.split(x, np.cumsum(sent))[g.rank] for x, sent in zip(inputs, table, strict=True)]
        expected = np.concatenate(parts), [len(part) for part in parts]
        check_both_ways(lambda out: g.all_to_allv(inputs[g.rank], table[g.rank], out=out), expected)


def check_all_to_allv_in_place(g):
    for n in (1, 3 * CHUNK):
        inputs = [data(source, (g.size, n)) for source in range(g.size)]
        x = inputs[g.rank].copy()
        assert g.all_to_allv(x, None, out=x)[0] is x
        assert_same(x, np.stack(inputs)[:, g.rank])
