"""Pickles what most calls carry, in a fraction of the general pickler's time, where the compiled module is there.

*Simple* objects are numbers, strings, bytes, and small tuples, lists and dicts of simple objects, which the module
writes; and a module's own functions and classes, and contiguous arrays and tensors, whose opcodes come from here. The
result is an ordinary pickle. Anything else, anywhere in the object, leaves all of it to the general pickler.
"""

import ctypes
import pickle
import sys
from collections.abc import Callable
from copyreg import dispatch_table as _registered_reducers
from functools import lru_cache
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np

from rpcdist._speedups.arrays import NAMES, describe_tensor
from rpcdist._wire.buffers.view import BufferView
from rpcdist._wire.payload import Payload
from rpcdist._wire.serialize import main_script
from rpcdist._wire.serialize.functions import is_local
from rpcdist._wire.serialize.pickler import OUT_OF_BAND_BYTES, dumps

Dumps = Callable[[Any, bool], Payload]

_DEFINITIONS = frozenset((FunctionType, BuiltinFunctionType, type))
_END_OF_CALL = pickle.TUPLE + pickle.REDUCE
_Memory = ctypes.c_char * sys.maxsize  # one type for every length, since making a type is slow


def choose_dumps(speedups: Any) -> Dumps:
    """Return the fastest function that does what `dumps` does. `speedups` is the compiled module, or None."""
    if speedups is None:
        return dumps
    dump_simple = speedups.dump_simple

    def dumps_simple_first(obj: Any, same_script: bool) -> Payload:
        buffers: list[BufferView | None] = []
        stream = dump_simple(obj, _opcodes_for, same_script, buffers)
        return dumps(obj, same_script) if stream is None else Payload([stream], buffers, [])

    return dumps_simple_first


def _opcodes_for(obj: Any, same_script: bool, buffers: list[BufferView | None]) -> bytes | None:
    kind = type(obj)
    if kind in _registered_reducers:
        return None
    if kind not in _DEFINITIONS:
        return _array_opcodes(obj, buffers) if kind is np.ndarray else _tensor_opcodes(obj, buffers)
    home, name = obj.__module__, obj.__name__
    module = sys.modules.get(home)
    if module is None or getattr(module, name, None) is not obj:
        return None
    if module is sys.modules["__main__"]:
        return _in_script(name) if same_script and not main_script.under_tool else None
    return None if is_local(module) else _global(home, name)


def _array_opcodes(array: Any, buffers: list[BufferView | None]) -> bytes | None:
    dtype = array.dtype
    if dtype.isbuiltin != 1 or dtype.kind not in "biufc" or not array.flags.c_contiguous:
        return None
    start = _array_start(array.shape, dtype.char)
    if (nbytes := array.nbytes) < OUT_OF_BAND_BYTES:
        return b"".join((start, pickle.BYTEARRAY8, nbytes.to_bytes(8, "little"), array.tobytes(), _END_OF_CALL))
    buffers.append(BufferView(array))
    return start + pickle.NEXT_BUFFER + _END_OF_CALL


def _tensor_opcodes(tensor: Any, buffers: list[BufferView | None]) -> bytes | None:
    if (described := describe_tensor(tensor)) is None:
        return None
    storage, address, code, shape = described
    start, end = _around_tensor(shape, code)
    if (nbytes := tensor.nbytes) < OUT_OF_BAND_BYTES:
        return b"".join((start, pickle.BINBYTES, nbytes.to_bytes(4, "little"), ctypes.string_at(address, nbytes), end))
    memory: Any = _Memory.from_address(address)
    memory.storage = storage
    buffers.append(BufferView(np.frombuffer(memory, np.uint8, nbytes)))
    return start + pickle.NEXT_BUFFER + end


def _literals(*values: Any) -> bytes:
    """The opcodes that push these values. What they put in the memo is never looked up."""
    return b"".join(pickle.dumps(value, 3)[2:-1] for value in values)


@lru_cache(1024)
def _global(module: str, name: str) -> bytes:
    return _literals(module, name) + pickle.STACK_GLOBAL


@lru_cache(1024)
def _in_script(name: str) -> bytes:
    return _global("rpcdist._wire.serialize.functions", "_load_from_main") + _literals((name,)) + pickle.REDUCE


@lru_cache(1024)
def _array_start(shape: tuple[int, ...], char: str) -> bytes:
    return _global("numpy", "ndarray") + pickle.MARK + _literals(shape, np.dtype(char).str)


@lru_cache(1024)
def _around_tensor(shape: tuple[int, ...], code: int) -> tuple[bytes, bytes]:
    start = _global("rpcdist._wire.serialize.tensors", "_make_dense") + pickle.MARK
    return start, _literals(NAMES[code], tuple(shape), None) + _END_OF_CALL
