"""Frames: small msgpack tuples. On a lane each follows its 64-bit length; on a link each is a msgpack `bin`.

Either way a frame is parsed only once all of it has arrived, so what it claims to hold cannot outgrow it.
"""

import struct
from collections.abc import Callable
from functools import partial
from typing import Any

import msgpack

LENGTH = struct.Struct("<Q")
MAX_FRAME_BYTES = 2**31 - 1

# What `unpack` and a `frame_splitter` raise for bytes that are no frame.
MALFORMED = (ValueError, TypeError, msgpack.UnpackException)

# Text may quote file names or exception messages that are not valid Unicode.
_ERRORS = "surrogatepass"
_bin_header = partial(struct.Struct(">BI").pack, 0xC6)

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


def with_bin_header(data: bytes) -> bytes:
    return _bin_header(len(data)) + data


def frame_splitter() -> Any:
    """Feed it a link's bytes in any portions, and iterate over it for the packed frames that are complete."""
    return msgpack.Unpacker(max_buffer_size=MAX_FRAME_BYTES, max_array_len=0, max_map_len=0, read_size=16384)
