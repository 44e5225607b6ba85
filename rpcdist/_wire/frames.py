"""Packs and unpacks frames, which are small msgpack tuples.

On a data channel each follows its 64-bit length, and on a control channel each is a msgpack `bin`. A frame is parsed
only once all of it has arrived, so it cannot claim more memory than its size allows.
"""

import struct
from functools import partial
from typing import Any

import msgpack

LENGTH = struct.Struct("<Q")
MAX_FRAME_BYTES = 2**31 - 1

# What `unpack` and a `frame_splitter` raise for bytes that are no frame.
MALFORMED = (ValueError, TypeError, msgpack.UnpackException)

# Text may quote file names or exception messages that are not valid Unicode.
_ERRORS = "surrogatepass"
bin_header = partial(struct.Struct(">BI").pack, 0xC6)

_packers: list[Any] = []  # making one costs more than packing a frame


def pack(frame: Any) -> bytes:
    try:
        packer = _packers.pop()
    except IndexError:
        packer = msgpack.Packer(unicode_errors=_ERRORS)
    data: bytes = packer.pack(frame)
    _packers.append(packer)
    return data


def unpack(data: bytes | memoryview) -> Any:
    return msgpack.unpackb(data, use_list=False, unicode_errors=_ERRORS)  # a partial with keywords is slower


def with_length(data: bytes) -> bytes:
    return LENGTH.pack(len(data)) + data


def with_bin_header(data: bytes) -> bytes:
    return bin_header(len(data)) + data


def frame_splitter() -> Any:
    """Return an object that is fed a control channel's bytes, and yields each packed frame that is complete."""
    return msgpack.Unpacker(max_buffer_size=MAX_FRAME_BYTES, max_array_len=0, max_map_len=0, read_size=16384)
