"""Turns what the C module has read from a lane into a `Message`, for a receive that Python does."""

from typing import Any

from rpcdist._collectives.buffers import arrays, objects
from rpcdist._collectives.buffers.objects import ArrayMeta, RecvBuffer
from rpcdist._collectives.buffers.out_buffer import OutBuffer
from rpcdist._collectives.point_to_point.match_queue import Message
from rpcdist._collectives.point_to_point.sender import MESSAGE_BYTES
from rpcdist._speedups.arrays import DTYPES

_PICKLE, _NDARRAY, _TENSOR = range(3)  # `enum kind` in lane.h
_BFLOAT16 = b"cml_dtypes\nbfloat16\n."  # a pickle, so that the receiving thread does the import and not the I/O thread
_FIRST_LARGE_KEY = 2**62  # past the ids that a sender gives to large messages


class Unfinished(list[Any]):
    """What a `Port` returns for an operation that it leaves to Python. Making one must run no Python code."""

    IS_SENT = 0  # whether a `sendrecv` has sent its message
    RECEIVED = 1  # or else the large array that it has received, until a `Receive` has that
    IS_TENSOR = 2  # whether that was sent as a tensor
    ERROR = 3  # what has interrupted the operation since


def eager_message(key: int, kind: int, code: int, shape: tuple[int, ...], payload: bytes) -> Message:
    cost = len(payload) + MESSAGE_BYTES
    if kind == _PICKLE:
        return Message(key, None, payload, [], cost)
    dtype = DTYPES[code]
    meta = ArrayMeta(_BFLOAT16 if dtype is None else dtype.str, shape, False, _array_kind(kind == _TENSOR))
    return Message(key, meta, (b"", payload), [], cost)


def large_message(key: int, unfinished: Unfinished, limit: int) -> Message:
    """Return it as if it had been fetched into the `out` of a receive."""
    value, number = unfinished[Unfinished.RECEIVED], _FIRST_LARGE_KEY - key
    meta = objects.send_buffer(value, True).meta
    assert meta
    meta = meta._replace(kind=_array_kind(unfinished[Unfinished.IS_TENSOR]))
    message = Message(number, meta, number, [], 0)
    message.buffer, message.is_in_out = RecvBuffer(meta, None, None, OutBuffer(value), limit), True
    return message


def _array_kind(is_tensor: bool) -> int:
    return arrays.TENSOR if is_tensor else arrays.ARRAY
