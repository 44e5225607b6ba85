"""Pickling that copies no large buffer: arrays and tensors of every layout, and references, go beside the stream."""

import hashlib
import pickle
from copyreg import dispatch_table as _registered_reducers
from functools import cache
from pickle import PickleBuffer
from types import BuiltinFunctionType, CellType, CodeType, FunctionType
from typing import Any, Self

import cloudpickle
import numpy as np

from rpcdist._wire.buffers.torch_views import TensorHook, is_tensor
from rpcdist._wire.buffers.view import Array, BufferView, chunk_batches
from rpcdist._wire.payload import Payload
from rpcdist._wire.serialize.classes import reduce_class, serial_of
from rpcdist._wire.serialize.functions import reduce_cell, reduce_code, reduce_definition
from rpcdist._wire.serialize.torchscript import is_script_module, reduce_script_module

# A smaller array goes into the stream, where it costs less than a buffer's bookkeeping.
OUT_OF_BAND_BYTES = 1024

_DIGEST_CHUNK_BYTES = 1024 * 1024

# Libraries register reducers for these with copyreg, which would bypass the check of the Python version.
_CODE_KINDS = (FunctionType, CodeType, CellType)


class Reference:
    """The base of objects whose `_handle` is not pickled, but handed over by other means."""

    __slots__ = ("_handle", "__weakref__")
    _handle: Any

    @classmethod
    def _around(cls, handle: Any) -> Self:
        reference = object.__new__(cls)
        reference._handle = handle
        return reference


class _Parts:
    """Collects what one pickler writes."""

    def __init__(self) -> None:
        self.stream: list[Any] = []
        self.buffers: list[BufferView | None] = []
        self.handles: list[Any] = []
        self._placeholder: PickleBuffer | None = None

    def write(self, part: Any) -> None:
        # Large bytes and bytearrays arrive here as they are. The view stops a bytearray from being resized.
        self.stream.append(part if type(part) is bytes else memoryview(part))

    def reserve(self, view: BufferView | None) -> PickleBuffer:
        """Return a placeholder to pickle next. In its place the receiver gets this buffer or the next reference."""
        self.buffers.append(view)
        self._placeholder = PickleBuffer(bytearray())
        return self._placeholder

    def take_buffer(self, buffer: PickleBuffer) -> None:
        if buffer is not self._placeholder:
            self.buffers.append(BufferView.over(buffer.raw()))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """One thread at a time may touch it."""

    def __init__(self) -> None:
        self.parts = _Parts()
        self.same_script = False
        self.hook: TensorHook | None = None
        self.first_by_value: Any = None
        super().__init__(self.parts, protocol=5, buffer_callback=self.parts.take_buffer)

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind in _registered_reducers and kind not in _CODE_KINDS:
            return NotImplemented
        if kind is BuiltinFunctionType:
            return obj.__reduce__()  # as pickle would, but without a search of cloudpickle's slow table of reducers
        if kind is FunctionType or issubclass(kind, type):
            reduced = reduce_definition(obj, self.same_script)
            return self._reduce_by_value(obj) if reduced is None else reduced
        if issubclass(kind, np.ndarray):
            return self._reduce_array(obj)
        if issubclass(kind, Reference):
            self.parts.handles.append(obj._handle)
            return _rebuild_reference, (self.parts.reserve(None), kind)
        if kind is CodeType:
            return reduce_code(obj)
        if kind is CellType:
            return reduce_cell(obj)
        if is_tensor(obj):
            return _tensor_reducer()(obj, self.hook, self.parts.reserve, OUT_OF_BAND_BYTES)
        if issubclass(kind, TensorHook):
            self.hook = obj
        elif is_script_module(kind):
            return reduce_script_module(obj)
        return NotImplemented

    def _reduce_by_value(self, definition: Any) -> Any:
        reduced = super().reducer_override(definition)
        if self.first_by_value is None and reduced is not NotImplemented:
            self.first_by_value = definition
        if type(definition) is FunctionType or reduced is NotImplemented or len(reduced) == 2:  # 2: a builtin type
            return reduced
        return reduce_class(definition, reduced, self.same_script, self._digest, self.first_by_value)

    def _digest(self, obj: Any) -> bytes:
        """Return a hash of what would be sent for `obj`. It can be compared only within this process."""
        pickler = _DigestPickler()
        pickler.same_script = self.same_script
        _dump(pickler, obj)
        digest = hashlib.sha256()
        views = Payload(pickler.parts.stream, pickler.parts.buffers, []).views()
        for view, start, stop in chunk_batches(views, _DIGEST_CHUNK_BYTES):
            digest.update(view.read(start, stop))
        return digest.digest()

    def _reduce_array(self, array: Array) -> Any:
        kind, dtype = type(array), array.dtype
        if dtype.hasobject or not dtype.itemsize or not _pickles_as_plain_array(kind):
            return NotImplemented
        fortran = array.flags.fnc
        plain = np.asarray(array)
        if array.nbytes < OUT_OF_BAND_BYTES:
            memory: Any = bytearray(plain.tobytes("F" if fortran else "C"))
        else:
            memory = self.parts.reserve(BufferView(plain.T if fortran else plain))
        described = dtype.str if dtype.isbuiltin == 1 else dtype
        subclass = None if kind in (np.ndarray, np.memmap) else kind
        return _rebuild_array, (memory, array.shape, described, fortran, subclass)


class _DigestPickler(_Pickler):
    """Writes a stream that is only hashed. One thread at a time may touch it."""

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        # Another class has versions of its own, and the bytes of a code object vary with reference counts.
        if kind is CodeType or (issubclass(kind, type) and obj is not int):
            return int, (serial_of(obj),)
        if issubclass(kind, Reference):
            return int, (hash(obj),)
        return super().reducer_override(obj)


@cache
def _tensor_reducer() -> Any:
    from rpcdist._wire.serialize.tensors import reduce_tensor  # it imports torch

    return reduce_tensor


def _pickles_as_plain_array(kind: type) -> bool:
    return kind is np.ndarray or all(
        getattr(kind, name) is getattr(np.ndarray, name) for name in ("__reduce__", "__reduce_ex__", "__setstate__")
    )


def _rebuild_array(memory: Any, shape: tuple[int, ...], dtype: Any, fortran: bool, subclass: Any) -> Any:
    return np.ndarray.__new__(subclass or np.ndarray, shape, dtype, memory, 0, None, "F" if fortran else "C")


def _rebuild_reference(handle: Any, kind: type[Reference]) -> Reference:
    return kind._around(handle)


_dump = pickle.Pickler.dump  # cloudpickle's override only rewords a RecursionError
_SCALARS = frozenset((type(None), bool, int, float))
_picklers: list[_Pickler] = []  # making one costs more than pickling a small call


def dumps(obj: Any, same_script: bool) -> Payload:
    """Pickle `obj`. `same_script` says whether every receiver runs this `__main__` script."""
    if type(obj) in _SCALARS:
        return Payload([pickle.dumps(obj, 5)], [], [])
    try:
        pickler = _picklers.pop()
    except IndexError:
        pickler = _Pickler()
    pickler.same_script = same_script
    _dump(pickler, obj)
    parts = pickler.parts
    payload = Payload(parts.stream, parts.buffers, parts.handles)
    # The memo never shrinks, and clearing a large one would slow every later call.
    if len(parts.stream) == 1 and len(parts.stream[0]) < 4096:
        pickler.clear_memo()
        pickler.globals_ref.clear()
        pickler.hook = pickler.first_by_value = None
        parts.stream, parts.buffers, parts.handles = [], [], []
        _picklers.append(pickler)
    return payload
