import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rpcdist import PayloadTooLargeError
from rpcdist._wire.frames import pack, unpack
from rpcdist._wire.payload import allocate, loads
from rpcdist._wire.serialize.pickler import dumps


def by_frame(obj):
    return loads(unpack(pack(dumps(obj, True).eager())))


def by_chunks(obj):
    payload = dumps(obj, True)
    received, views = allocate(unpack(pack(payload.layout())), 2**40)
    for source, target in zip(payload.views(), views, strict=True):
        target.write(0, source.read(0, source.nbytes))
    return loads(received)


BASE = np.arange(24_000).reshape(20, 30, 40)
ARRAYS = {
    "contiguous": BASE,
    "fortran": np.asfortranarray(BASE),
    "strided": BASE[::2, ::-1, 3:],
    "big-endian": BASE.astype(">f4"),
    "read-only": np.broadcast_to(BASE[0], (3, 30, 40)),
    "datetime": BASE.astype("M8[ms]"),
    "structured": np.rec.fromarrays([BASE, BASE / 2]),
    "text": BASE.astype("U6"),
    "objects": BASE[0].astype(object),
    "masked": np.ma.masked_greater(BASE, 100),
    "small": BASE[0, 0, ::3],
    "0-d": np.array(2.5),
    "empty": BASE[:, :0],
}


@pytest.mark.parametrize("carry", [by_frame, by_chunks])
@pytest.mark.parametrize("name", ARRAYS)
def test_an_array_arrives_equal_writable_and_independent(carry, name):
    array = ARRAYS[name]
    first, again = carry([array, array])
    assert first is again
    assert (type(first), first.dtype, first.shape) == (type(array), array.dtype, array.shape)
    assert first.tolist() == array.tolist()
    assert first.flags.writeable
    assert not np.shares_memory(first, array)


@given(st.recursive(st.none() | st.integers() | st.text() | st.binary(), lambda x: st.lists(x) | st.tuples(x, x)))
def test_plain_values_arrive_equal(value):
    assert by_frame(value) == value == by_chunks(value)


def test_a_large_strided_array_is_not_copied_into_the_stream():
    payload = dumps({"x": BASE[:, ::2]}, True)
    assert sum(map(len, payload.stream)) < 300
    assert np.shares_memory(payload.buffers[0].array, BASE)


@pytest.mark.parametrize(("nbytes", "limit"), [(1001, 1000), (2**61, 2**62)])
def test_a_payload_past_the_limit_or_the_memory_is_refused(nbytes, limit):
    with pytest.raises(PayloadTooLargeError) as caught:
        allocate(([0], [(nbytes, 1)]), limit)
    assert caught.value.nbytes == nbytes
