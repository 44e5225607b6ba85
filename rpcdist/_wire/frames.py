"""Frames: small msgpack tuples. On a lane each follows its 64-bit length; on a link they follow each other."""

import struct
from collections.abc import Callable
from functools import partial
from typing import Any

import msgpack

LENGTH = struct.Struct("<Q")

# Text may quote file names or exception messages that are not valid Unicode.
_ERRORS = "surrogatepass"

unpack: Callable[[bytes | memoryview], Any] = partial(msgpack.unpackb, use_list=False, unicode_errors=_ERRORS)

_packers: list[Any] = []  # making one costs more than packing a frame


def pack(frame: Any) -> bytes:
    try:
        packer = _packers.pop()
    except IndexError:
        packer = msgpack.Packer(unicode_errors=_ERRORS)
    data: bytes = packer.pack(frame)
    _packers.append(packer)
    return data


def with_length(data: bytes) -> bytes:
    return LENGTH.pack(len(data)) + data


def stream_unpacker() -> Any:
    """Feed it bytes in any portions, and iterate over it for the frames that are complete."""
    return msgpack.Unpacker(use_list=False, unicode_errors=_ERRORS, max_buffer_size=0, read_size=16384)
