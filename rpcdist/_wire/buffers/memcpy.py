"""Copying between buffers as fast as the CPU can, and without the GIL."""

import ctypes

import numpy as np

_LARGE_BYTES = 128 * 1024


def address_of(buffer: memoryview | bytes) -> int:
    """Where a contiguous buffer that is not empty starts."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(buffer))  # type: ignore[arg-type, unused-ignore]
    except TypeError:  # it is read-only
        return np.frombuffer(buffer, np.uint8).ctypes.data


def has_4k_aliasing(target: int, source: int) -> bool:
    """On AMD CPUs, memcpy and the kernel take up to five times as long if the target is just ahead within its page."""
    return 0 < (target - source) % 4096 < 32


def copy(target: memoryview, source: memoryview | bytes) -> None:
    nbytes = len(source)
    if nbytes < _LARGE_BYTES or nbytes != len(target) or target.readonly:
        target[:] = source
    elif has_4k_aliasing(to := address_of(target), origin := address_of(source)):
        np.positive(np.frombuffer(source, np.uint8), np.frombuffer(target, np.uint8))
    else:
        ctypes.memmove(to, origin, nbytes)
