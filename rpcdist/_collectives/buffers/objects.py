"""Send and receive buffers for any object. A plain array travels unpickled, so it can land in a receiver's `out`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rpcdist._collectives.buffers import arrays
from rpcdist._collectives.buffers.out_buffer import OutBuffer
from rpcdist._wire.buffers import torch_views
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


def send_buffer(x: Any, same_script: bool) -> SendBuffer:
    is_array = type(x) in (np.ndarray, np.memmap) and not x.dtype.hasobject and x.dtype.itemsize
    if not is_array and not torch_views.is_plain_tensor(x):
        return SendBuffer(None, dumps(x, same_script), None)
    array, kind = arrays.take(x)
    fortran = array.flags.fnc
    meta = ArrayMeta(arrays.encode_dtype(array.dtype), array.shape, fortran, kind)
    return SendBuffer(meta, Payload([], [BufferView(array.T if fortran else array)], []), array)


def as_plain(x: Any) -> Any:
    """Return a tensor, even a Parameter or a channels-last one on a GPU, in a form that travels unpickled."""
    if not torch_views.is_tensor(x):
        return x
    if x.is_cuda and torch_views.is_dense(x) and torch_views.is_permuted(x):
        torch_views.address_of(x)  # a kernel that reads freed storage would ruin the process's CUDA context
        return x.detach().contiguous()
    return x.detach()


def keep_apart(payload: Payload, target: Array) -> None:
    """Copy what a pickled object shares with `target`, which may be written before the object has left."""
    payload.stream = [arrays.apart_from(np.frombuffer(part, np.uint8), target).data for part in payload.stream]
    payload.buffers = [
        view and BufferView(arrays.apart_from(view.array, target), view.dtype) for view in payload.buffers
    ]


def check_fit(meta: ArrayMeta | None, out: OutBuffer) -> Array:
    if meta is None:
        raise TypeError("out= takes a plain array or tensor, but another kind of object was sent")
    return out.check(arrays.decode_dtype(meta[0]), meta[1])


class RecvBuffer:
    """The memory for one object. Fill `views`, unless it came `eager`. One thread at a time may touch it."""

    def __init__(
        self, meta: ArrayMeta | None, eager: Received | None, layout: Layout | None, out: OutBuffer | None, limit: int
    ) -> None:
        self.views: list[BufferView] = []
        self._meta, self._eager, self._out = meta, eager, out
        target = check_fit(meta, out) if out else None
        if meta is not None:
            code, shape, fortran, _ = meta
            dtype = arrays.decode_dtype(code)
            if target is None:
                target = arrays.allocate(dtype, shape, limit, "F" if fortran else "C")
            self._array = target
            self.views = [BufferView(target.T if fortran else target, dtype)]
        elif layout is not None:
            self._eager, self.views = allocate(layout, limit)

    def result(self, handles: Sequence[Any], raise_if_revoked: Callable[[], None] | None = None) -> Any:
        received = self._eager
        if self._meta is None:
            assert received is not None
            return loads(received, handles)
        if received is not None and self._array.size:
            self.views[0].write(0, received[1])  # type: ignore[arg-type]
        return self._out.commit(raise_if_revoked) if self._out else arrays.give(self._array, self._meta[3])
