"""Arrays of any layout, as input and as `out`."""

import tempfile

import numpy as np

from tests.collectives.support import assert_same, blank_like, data, fold


def strided(array):
    view = np.zeros((2 * len(array), 3 * array.shape[1]), array.dtype)[::2, 1::3]
    view[...] = array
    return view


def unaligned(array):
    return np.frombuffer(bytearray(b"\0" + array.tobytes()), array.dtype, offset=1).reshape(array.shape)


def mapped(array):
    with tempfile.TemporaryFile() as file:
        copy = np.memmap(file, array.dtype, "w+", shape=array.shape)
    copy[...] = array
    return copy


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


WRITABLE = [
    strided,
    lambda array: np.array(array, order="F"),
    lambda array: array[::-1, ::-1].copy()[::-1, ::-1],
    lambda array: array.astype(array.dtype.newbyteorder()),
    unaligned,
    mapped,
]
READABLE = [*WRITABLE, read_only]


def any_layout(g):
    """Each rank has another layout than its neighbor, and `out` another than `x`."""
    for rows in (g.size, 23 * g.size):
        inputs = [data(rank, (rows, 7), np.float32) for rank in range(g.size)]
        total, joined = fold("sum", inputs), np.concatenate(inputs)
        exchanged = np.concatenate([np.split(x, g.size)[g.rank] for x in inputs])
        for turn in range(g.rank, g.rank + len(READABLE)):
            x = READABLE[turn % len(READABLE)](inputs[g.rank])
            shaped = WRITABLE[(turn + 1) % len(WRITABLE)]
            for call, expected in [
                (lambda out: g.broadcast(x, out=out), inputs[0]),
                (lambda out: g.sendrecv(x, (g.rank + 1) % g.size, (g.rank - 1) % g.size, out=out), inputs[g.rank - 1]),
                (lambda out: g.all_reduce(x, out=out), total),
                (lambda out: g.scan(x, out=out), fold("sum", inputs[: g.rank + 1])),
                (lambda out: g.reduce_scatter(x, out=out), np.split(total, g.size)[g.rank]),
                (lambda out: g.all_gatherv(x, out=out)[0], joined),
                (lambda out: g.all_to_allv(x, None, out=out)[0], exchanged),
            ]:
                assert_same(np.asarray(call(None)), expected)
                out = shaped(blank_like(expected))
                assert call(out) is out
                assert_same(np.asarray(out), expected)
            assert_same(g.all_gather(x), inputs)
            assert_same(np.asarray(x), inputs[g.rank])
            in_place = shaped(inputs[g.rank])
            assert_same(np.asarray(g.all_reduce(in_place, out=in_place)), total)


def no_dimensions_or_no_elements(g):
    for shape in ((), (0,), (3, 0), (0, 3)):
        inputs = [data(rank, shape, np.float64) for rank in range(g.size)]
        x, out = inputs[g.rank], np.zeros(shape)
        assert_same(g.all_gather(x), inputs)
        assert_same(g.broadcast(x, out=out), inputs[0])
        assert_same(g.all_reduce(x), fold("sum", inputs))
        assert_same(g.scan(x, out=out), fold("sum", inputs[: g.rank + 1]))
        assert_same(g.all_gatherv(x)[0], np.concatenate([np.atleast_1d(each) for each in inputs]))
