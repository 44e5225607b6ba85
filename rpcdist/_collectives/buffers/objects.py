"""Any object as something to move. A bare array goes as its bytes alone, so it can land in a receiver's `out`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rpcdist._collectives.buffers import arrays
from rpcdist._wire.buffers import torch_views
from rpcdist._wire.buffers.cuda_staging import StagingBuffer
from rpcdist._wire.buffers.view import Array, BufferView
from rpcdist._wire.payload import Layout, Payload, Received, allocate, loads
from rpcdist._wire.serialize.pickler import dumps


class ArrayMeta(NamedTuple):
    dtype: str | bytes
    shape: tuple[int, ...]
    fortran: bool  # the elements come in Fortran order
    kind: int


class SendBuffer(NamedTuple):
    meta: ArrayMeta | None  # None for a pickled object
    payload: Payload
    array: Array | None


def load(x: Any, same_script: bool) -> SendBuffer:
    is_array = type(x) in (np.ndarray, np.memmap) and not x.dtype.hasobject and x.dtype.itemsize
    if not is_array and not torch_views.is_plain_tensor(x):
        return SendBuffer(None, dumps(x, same_script), None)
    array, kind = arrays.take(x)
    fortran = array.flags.fnc
    meta = ArrayMeta(arrays.encode_dtype(array.dtype), array.shape, fortran, kind)
    return SendBuffer(meta, Payload([], [BufferView(array.T if fortran else array)], []), array)


def keep_apart(payload: Payload, target: Array) -> None:
    """Copy what a pickled object shares with `target`, which may be written before the object has left."""
    payload.stream = [arrays.apart_from(np.frombuffer(part, np.uint8), target).data for part in payload.stream]
    payload.buffers = [
        view and BufferView(arrays.apart_from(view.array, target), view.dtype) for view in payload.buffers
    ]


def check_fit(meta: ArrayMeta | None, out: Any) -> Array:
    if meta is None:
        raise TypeError("out= takes a plain array or tensor, but another kind of object was sent")
    array = arrays.take_out(out)
    arrays.check_out(array, arrays.decode_dtype(meta[0]), meta[1])
    return array


class RecvBuffer:
    """The memory for one cargo. Fill `views`, unless it came `eager`, and then `open` it.

    One thread at a time may touch it.
    """

    def __init__(
        self, meta: ArrayMeta | None, eager: Received | None, layout: Layout | None, out: Any, limit: int
    ) -> None:
        self.views: list[BufferView] = []
        self._meta, self._eager, self._out = meta, eager, out
        target = None if out is None else check_fit(meta, out)
        if meta is not None:
            code, shape, fortran, _ = meta
            dtype = arrays.decode_dtype(code)
            if target is None:
                target = (
                    arrays.allocate(dtype, shape[::-1], limit).T if fortran else arrays.allocate(dtype, shape, limit)
                )
            self._array = target
            self.views = [BufferView(target.T if fortran else target, dtype)]
        elif layout is not None:
            self._eager, self.views = allocate(layout, limit)

    def open(self, handles: Sequence[Any]) -> Any:
        received = self._eager
        if self._meta is None:
            assert received is not None
            return loads(received, handles)
        if received is not None and self._array.size:
            self.views[0].write(0, received[1])  # type: ignore[arg-type]
        if self._out is None:
            return arrays.give(self._array, self._meta[3])
        return self._out.upload() if type(self._out) is StagingBuffer else self._out
