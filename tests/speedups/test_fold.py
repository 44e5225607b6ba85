"""The compiled folds give the bits that `Reducer` gives with numpy alone."""

import itertools
import platform

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rpcdist._collectives.algorithms.reduce_ops import reducer_for
from rpcdist._speedups import load
from rpcdist._speedups.arrays import NAMES
from rpcdist.testing import requires

pytestmark = [requires("speedups"), requires("bf16")]

OPS = {
    "bool": ("min", "max", "and", "or", "xor"),
    "int": ("sum", "prod", "min", "max", "and", "or", "xor"),
    "float": ("sum", "prod", "mean", *(("min", "max") if platform.machine() == "x86_64" else ())),
    "complex": ("sum", "prod", "mean"),
}
CASES = [(name, op) for name in NAMES for kind, ops in OPS.items() if kind in name for op in ops]


def dtype_of(name):
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def edges(dtype):
    """Zeros, subnormals, the largest numbers, infinities and NaNs of both signs, or an integer's limits, as bits."""
    size = dtype.itemsize // (2 if dtype.kind == "c" else 1)
    top = 1 << 8 * size - 1
    bits = [0, 1, 2, top - 1]
    if dtype.kind not in "biu":
        infinity, one = np.array([np.inf, 1], dtype).real.copy().view(f"u{size}").tolist()
        bits += [infinity - 1, infinity, infinity + 1, (infinity | infinity >> 1), one, one + 1]
    return np.array(bits + [value | top for value in bits], f"u{size}")


def sample(rng, dtype, length):
    """A mixture of any bits, edges, and numbers so close in size that their sums must round."""
    special = edges(dtype)
    count = length * dtype.itemsize // special.itemsize
    anything = np.frombuffer(rng.bytes(length * dtype.itemsize), special.dtype)
    close = (rng.normal(size=length) * (3 + 2j if dtype.kind == "c" else 3)).astype(
        np.int64 if dtype.kind in "biu" else dtype
    )
    choices = [anything, rng.choice(special, count), close.astype(dtype).view(special.dtype)]
    return np.choose(rng.choice(3, count, p=rng.dirichlet([0.3] * 3)), choices).view(dtype)


def placed(x, offset):
    """A copy of `x` at this offset from an aligned address, and the memory around it."""
    memory = np.full(x.nbytes + 128, 0xA5, np.uint8)
    copy = memory[offset : offset + x.nbytes]
    copy[:] = x.view(np.uint8)
    return copy.view(x.dtype), memory


def check(op, inputs, offset=0, into=None):
    reducer = reducer_for(op, inputs[0].dtype)
    expected = np.empty_like(inputs[0])
    reducer.reduce(inputs, {len(inputs): expected})
    for portable in (False, True):
        copies = [placed(x, offset) for x in inputs]
        out, memory = placed(np.zeros_like(expected), offset) if into is None else copies[into % len(copies)]
        assert load().fold(reducer.code, out, tuple(x for x, _ in copies), portable)
        np.testing.assert_array_equal(memory, placed(expected, offset)[1])


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=12)
@given(
    count=st.integers(1, 7),
    length=st.integers(1, 70) | st.sampled_from([255, 256, 257, 1023, 1025, 4096, 4133]),
    offset=st.integers(0, 33),
    into=st.none() | st.integers(0, 6),
    seed=st.integers(0, 2**32),
)
def test_any_values_at_any_length_and_address(name, count, length, offset, into, seed):
    rng = np.random.default_rng(seed)
    inputs = [sample(rng, dtype_of(name), length) for _ in range(count)]
    for op in (op for dtype, op in CASES if dtype == name):
        check(op, inputs, offset, into)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_every_combination_of_edges(count):
    for name, op in CASES:
        dtype = dtype_of(name)
        columns = np.array(list(itertools.product(edges(dtype), repeat=count)), edges(dtype).dtype).T
        if dtype.kind == "c":  # so that real and imaginary parts meet in many ways
            columns = np.stack([columns, np.random.default_rng(0).permuted(columns, axis=1)], -1).reshape(count, -1)
        check(op, [column.copy().view(dtype) for column in columns])


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
@pytest.mark.parametrize("op", ["sum", "prod", "mean"])
def test_every_half(name, op):
    every = np.arange(1 << 16, dtype=np.uint16)
    others = [np.zeros_like(every), np.roll(every, 1), np.random.default_rng(0).permutation(every)]
    for rest in (*([other] for other in others), others):
        check(op, [x.view(dtype_of(name)) for x in (every, *rest)])


@pytest.mark.parametrize("name", ["float16", "float32", "complex64", ">f4", "longdouble"])
@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_a_reducer_keeps_no_chunk_longer_than_it_may(name, count):
    dtype = np.dtype(name)
    reducer = reducer_for("prod", dtype)
    inputs = [np.random.default_rng(rank).normal(size=100).astype(reducer.dtype) for rank in range(count)]

    def stream():
        scratch = [np.empty_like(inputs[0]) for _ in range(2)]
        for index, x in enumerate(inputs):
            scratch[index % 2][:] = x
            yield scratch[index % 2]

    expected, found = np.empty(100, dtype), np.empty(100, dtype)
    reducer.reduce(inputs, {count: expected})
    reducer.reduce(stream(), {count: found}, load())
    np.testing.assert_array_equal(found, expected)


def test_what_it_cannot_fold_is_left_alone():
    x, out, frozen = np.ones(4, np.float32), np.zeros(4, np.float32), np.zeros(4, np.float32)
    frozen.flags.writeable = False
    fold, add = load().fold, reducer_for("sum", x.dtype).code
    for other in (x[:3], x.astype(np.int32), x.astype(">f4"), np.ones(8, np.float32)[::2], [1.0] * 4):
        assert not fold(add, out, (x, other))
    for op in (-1, 8, reducer_for("xor", np.dtype(int)).code):
        assert not fold(op, out, (x, x))
    assert not fold(add, out, ())
    assert not fold(add, out[1:], (x[1:], out[:-1]))
    assert not fold(add, out[:-1], (out[1:], x[1:]))
    assert not fold(add, frozen, (x, x))
    assert not out.any() and not frozen.any()
