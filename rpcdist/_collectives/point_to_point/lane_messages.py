"""What the C module leaves to Python: objects that need its pickler, and messages that go to a receive's queue."""

from typing import Any, NamedTuple

from numpy import ndarray

from rpcdist._collectives.buffers import arrays, objects
from rpcdist._collectives.buffers.objects import ArrayMeta, RecvBuffer, SendBuffer
from rpcdist._collectives.buffers.out_buffer import OutBuffer
from rpcdist._collectives.point_to_point.match_queue import Message
from rpcdist._collectives.point_to_point.sender import MESSAGE_BYTES, may_block
from rpcdist._speedups.arrays import DTYPES
from rpcdist._wire.buffers.torch_views import is_tensor
from rpcdist._wire.frames import pack, unpack
from rpcdist._wire.payload import EAGER_BYTES, loads

PICKLE, NDARRAY, TENSOR, OBJECT = range(4)  # `enum kind` in lane.h
_BFLOAT16 = b"cml_dtypes\nbfloat16\n."  # a pickle, so that the receiving thread does the import and not the I/O thread
_FIRST_LARGE_KEY = 2**62  # past the ids that a sender gives to large messages


class Unfinished(list[Any]):
    """What a `Port` returns for an operation that it leaves to Python. Making one must run no Python code."""

    IS_SENT = 0  # whether a `sendrecv` has sent its message
    RECEIVED = 1  # the bytes of an OBJECT, or a large array whose `sendrecv` has not sent; until a `Receive` has that
    KIND = 2  # of that message
    PICKLED = 3  # None, or a `Pickled` to send in place of the object
    ERROR = 4  # what has interrupted the operation since it received


class Pickled(NamedTuple):
    packed: bytes | None  # if it may take a lane
    buffer: SendBuffer


def pickle_for_lane(same_script: list[bool], x: Any, peer: int) -> Pickled | None:
    if isinstance(x, ndarray) or is_tensor(x) or not may_block():
        return None
    buffer = objects.send_buffer(x, same_script[peer])
    payload = buffer.payload
    return Pickled(None if payload.handles or payload.nbytes >= EAGER_BYTES else pack(payload.eager()), buffer)


def load_object(unfinished: Unfinished) -> Any:
    return loads(unpack(unfinished[Unfinished.RECEIVED]), ())


def eager_message(key: int, kind: int, code: int, shape: tuple[int, ...], payload: bytes) -> Message:
    cost = len(payload) + MESSAGE_BYTES
    if kind in (PICKLE, OBJECT):
        return Message(key, None, payload if kind == PICKLE else unpack(payload), [], cost)
    dtype = DTYPES[code]
    meta = ArrayMeta(_BFLOAT16 if dtype is None else dtype.str, shape, False, _array_kind(kind))
    return Message(key, meta, (b"", payload), [], cost)


def received_message(key: int, unfinished: Unfinished, limit: int) -> Message:
    """Return it as if a receive had taken it; an array, as if that had fetched it into its `out`."""
    value, kind, number = unfinished[Unfinished.RECEIVED], unfinished[Unfinished.KIND], _FIRST_LARGE_KEY - key
    if kind == OBJECT:
        return Message(key, None, unpack(value), [], 0)
    meta = objects.send_buffer(value, True).meta
    assert meta
    meta = meta._replace(kind=_array_kind(kind))
    message = Message(number, meta, number, [], 0)
    message.buffer, message.is_in_out = RecvBuffer(meta, None, None, OutBuffer(value), limit), True
    return message


def _array_kind(kind: int) -> int:
    return arrays.TENSOR if kind == TENSOR else arrays.ARRAY
