import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from rpcdist._wire.buffers.memcpy import _LARGE_BYTES
from rpcdist._wire.buffers.view import BufferView, chunk_batches


@st.composite
def views(draw):
    """An array of distinct values, in any layout."""
    shape = draw(array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5))
    dtype = draw(st.sampled_from(["<i4", ">i4", "<f8", ">c16", "<M8[s]", "<u2"]))
    array = np.arange(int(np.prod(shape))).astype(dtype).reshape(shape)
    steps = tuple(slice(None, None, draw(st.sampled_from([1, 1, 2, -1]))) for _ in shape)
    return array[(*steps, ...)].transpose(draw(st.permutations(range(len(shape)))))


@given(views(), st.integers(1, 100))
def test_chunks_read_in_order_are_the_bytes_in_c_order(array, chunk_bytes):
    chunks = [bytes(view.read(start, stop)) for view, start, stop in chunk_batches([BufferView(array)], chunk_bytes)]
    assert b"".join(chunks) == array.tobytes()
    assert all(len(chunk) <= max(chunk_bytes, array.itemsize) for chunk in chunks)


@given(views(), st.integers(1, 100))
def test_chunks_are_written_in_place_and_converted(array, chunk_bytes):
    wire = array.dtype.newbyteorder("=")
    wanted = np.arange(7, 7 + array.size).astype(wire).reshape(array.shape)
    data = wanted.tobytes()
    for view, start, stop in chunk_batches([BufferView(array, wire)], chunk_bytes):
        view.write(start, data[start:stop])
    np.testing.assert_array_equal(array, wanted)


@pytest.mark.parametrize("nbytes", [_LARGE_BYTES - 1, _LARGE_BYTES, _LARGE_BYTES + 1])
@pytest.mark.parametrize(("source", "target"), [(0, 0), (0, 1), (1, 0), (0, 64), (0, 4097), (4097, 0)])
def test_a_chunk_may_overlap_its_place(nbytes, source, target):
    memory = np.random.default_rng(0).integers(0, 256, nbytes + 5000, np.uint8)
    expected = bytearray(memory)
    expected[target : target + nbytes] = memory[source : source + nbytes].tobytes()
    view = BufferView(memory)
    view.write(target, view.read(source, source + nbytes))
    assert memory.tobytes() == expected


def test_a_discarding_view_takes_writes_far_past_memory():
    view = BufferView.discarding(2**50, 8)
    view.write(2**50 - 16, bytes(range(16)))
    assert view.nbytes == 2**50
    assert bytes(view.read(0, 8)) == bytes(range(8, 16))
