"""The reductions, and the rank-order rule."""

import itertools
import math
import operator

import numpy as np
import pytest

import rpcdist
from tests.collectives.contract.layouts import strided
from tests.collectives.contract.v_collectives import uneven
from tests.collectives.support import CHUNK, UFUNCS, assert_same, check_both_ways, data, fold, lengths

DTYPES = [np.dtype(code) for code in "?bBhHiIqQefdgFDG"]
SENSIBLE = {
    "b": ("min", "max", "mean", "and", "or", "xor"),
    "i": tuple(UFUNCS),
    "u": tuple(UFUNCS),
    "f": ("sum", "prod", "min", "max", "mean"),
    "c": ("sum", "prod", "mean"),
}


def lopsided(a, b):
    """Neither commutative nor associative."""
    assert a.ndim == 1
    return a / 2 - b


def cases(g):
    for n in lengths(g.size, 4):
        yield n, "sum", [data(rank, n, np.float32) for rank in range(g.size)]
    for shape, (op, dtype) in itertools.product([(2, 3), (CHUNK // 2, 3)], [("mean", np.int8), (lopsided, np.float64)]):
        yield shape[0], op, [data(rank, shape, dtype) for rank in range(g.size)]


def gives_everywhere(g, reduction, op, inputs, expected):
    x = inputs[g.rank].copy()
    check_both_ways(lambda out: reduction(x, op, out=out), expected)
    assert_same(x, inputs[g.rank])
    if op != "mean":
        assert reduction(x, op, out=x) is (None if expected is None else x)
        assert_same(x, inputs[g.rank] if expected is None else expected)


def fold_flat(op, inputs):
    return fold(op, [x.ravel() for x in inputs]).reshape(inputs[0].shape) if inputs else None


def check_all_reduce(g):
    for _, op, inputs in cases(g):
        gives_everywhere(g, g.all_reduce, op, inputs, fold_flat(op, inputs))


def check_reduce(g):
    for n, op, inputs in cases(g):
        root = n % g.size
        expected = fold_flat(op, inputs) if g.rank == root else None
        gives_everywhere(g, lambda x, op, out: g.reduce(x, op, root, out=out), op, inputs, expected)


def check_scan(g):
    for _, op, inputs in cases(g):
        gives_everywhere(g, g.scan, op, inputs, fold_flat(op, inputs[: g.rank + 1]))


def check_exscan(g):
    for _, op, inputs in cases(g):
        gives_everywhere(g, g.exscan, op, inputs, fold_flat(op, inputs[: g.rank]))


def check_reduce_scatter(g):
    for _, op, inputs in cases(g):
        expected = np.array_split(fold_flat(op, inputs), g.size)[g.rank]
        check_both_ways(lambda out: g.reduce_scatter(inputs[g.rank], op, out=out), expected)
    for n in lengths(g.size, 4):
        counts = uneven(n, g.size)
        inputs = [data(rank, sum(counts), np.float32) for rank in range(g.size)]
        expected = np.split(fold("sum", inputs), np.cumsum(counts))[g.rank]
        assert_same(g.reduce_scatter(inputs[g.rank], counts=counts), expected)


def check_numbers_keep_their_kind(g):
    total = g.size * (g.size + 1) // 2
    for kind in (int, float, complex, np.float32, np.uint8, np.array):
        assert_same(g.all_reduce(kind(g.rank + 1)), kind(total))
    assert_same(g.all_reduce(g.rank + 1, "mean"), total / g.size)
    assert_same(g.all_reduce(g.rank == 0, "and"), g.size == 1)
    assert_same(g.exscan(1), g.rank or None)
    assert_same(g.reduce(2**62, "xor"), None if g.rank else 2**62 * (g.size % 2))


def python_ints_are_exact(g):
    folds = {"sum": operator.add, "prod": operator.mul, "min": min, "max": max, "xor": operator.xor}
    for first in (2**62, 2**63 - 1, -(2**63), -(2**63) - 1, 7**900):
        values = [first, *(2**63 - rank for rank in range(1, g.size))]
        for op, combine in folds.items():
            running = list(itertools.accumulate(values, combine))
            assert g.all_reduce(values[g.rank], op) == running[-1]
            assert g.reduce(values[g.rank], op, g.size - 1) == (running[-1] if g.rank == g.size - 1 else None)
        assert g.scan(values[g.rank], "prod") == math.prod(values[: g.rank + 1])
        assert g.exscan(values[g.rank]) == (sum(values[: g.rank]) if g.rank else None)
    if g.size > 1:
        wrapped = np.full(g.size, 2**62).sum()
        assert_same(g.all_reduce(2**62 if g.rank else np.int64(2**62)), int(wrapped) if g.rank else wrapped)
        with rpcdist.world().intergroup([0], range(1, g.size)) as across:
            assert across.all_reduce(2**70) == 2**70 * across.remote_size
            assert across.reduce(2**70 if g.rank else None) == (None if g.rank else 2**70 * (g.size - 1))


def members_may_call_all_reduce_in_different_ways(g):
    """Some ways take the short path of small arrays and some do not, so each meets each."""

    def in_place(x):
        return g.all_reduce(x, out=x)

    ways = [
        g.all_reduce,
        in_place,
        lambda x: g.all_reduce(x, out=np.empty_like(x)),
        lambda x: g.all_reduce(strided(x)),
        lambda x: in_place(strided(x)),
        lambda x: in_place(x.astype(x.dtype.newbyteorder())),
        lambda x: g.all_reduce(x, progress=lambda done, total: None),
    ]
    for seed, (usual, unusual) in enumerate(itertools.product(ways, repeat=2)):
        way = unusual if g.rank == g.size - 1 else usual
        inputs = [data([seed, rank], (3, 4), np.float32) for rank in range(g.size)]
        if g.size > 1:
            for other, words in [(np.ones((4, 3), np.float32), r"\(4, 3\)"), (np.ones((3, 4), np.int32), "int32")]:
                with pytest.raises(rpcdist.CollectiveMismatchError, match=f"worker{g.size - 1}.*{words}"):
                    way(other if g.rank == g.size - 1 else inputs[g.rank])
        assert_same(way(inputs[g.rank].copy()), fold("sum", inputs))
        assert_same(inputs[g.rank], data([seed, g.rank], (3, 4), np.float32))  # a mismatch wrote nothing


def follows_the_rule(g, dtype, ops):
    for n in (5, g.size * CHUNK // dtype.itemsize + 3):
        inputs = [data(rank, n, dtype) for rank in range(g.size)]
        for op in ops:
            assert_same(g.all_reduce(inputs[g.rank], op), fold(op, inputs))
        assert_same(g.scan(inputs[g.rank], "mean"), fold("mean", inputs[: g.rank + 1]))


def every_dtype(g):
    for dtype in DTYPES:
        follows_the_rule(g, dtype, SENSIBLE[dtype.kind])


def bfloat16(g):
    import ml_dtypes

    dtype = np.dtype(ml_dtypes.bfloat16)
    follows_the_rule(g, dtype, SENSIBLE["f"])
    # 256 + 1 is 256 in bfloat16, so a sum that rounded at each step would stay there.
    assert_same(g.all_reduce(np.array([1 if g.rank else 256], dtype)), np.array([255.0 + g.size]).astype(dtype))
    for n in (2, CHUNK):
        parts = [data(rank, (n + rank, 3), dtype) for rank in range(g.size)]
        assert_same(g.all_gatherv(parts[g.rank])[0], np.concatenate(parts))
        assert_same(g.all_gather({"x": parts[g.rank]}), [{"x": part} for part in parts])
        assert_same(g.broadcast(parts[g.rank]), parts[0])


def senseless_ops_move_no_data(g):
    refused = [(np.dtype(code), op) for code in "?efD" for op in UFUNCS if op not in SENSIBLE[np.dtype(code).kind]]
    before = rpcdist.stats()["bytes_sent"]
    for dtype, op in [*refused, (np.dtype("U3"), "max"), (np.dtype("M8[s]"), "sum")]:
        with pytest.raises(rpcdist.CollectiveMismatchError, match=f"op '{op}' makes no sense for"):
            g.all_reduce(np.zeros(1 << 20, dtype), op)
    assert rpcdist.stats()["bytes_sent"] - before < 1 << 19


def special_values_have_the_same_bits_everywhere(g):
    """Each pair meets alone, and at many places of a long array, where numpy runs other loops."""
    specials = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1.1]
    pairs = np.array(list(itertools.product(specials, repeat=2)))[:, g.rank % 2]
    for dtype in map(np.dtype, "efdFD"):
        x = pairs.astype(dtype)
        if dtype.kind == "c":
            x.imag = pairs[::-1]
        for op in SENSIBLE[dtype.kind]:
            long = g.all_reduce(np.tile(x, 19), op)
            assert_same(long, np.tile(long[: len(x)], 19))
            assert_same(g.all_reduce(x[17:18], op), long[17:18])  # the two NaNs
            np.testing.assert_array_equal(long[: len(x)].real, fold(op, g.all_gather(x)).real)
