"""Loans: the receiver copies a long run straight out of the sender's process, where the system allows that.

The sender names the memory on the lane, and leaves it alone until the receiver's verdict comes, or until it has shut
the socket that would bring it. The receiver gives its verdict after copying, so if that can be sent, the copy is true.
A run that is declined goes through the ring. Nothing ever writes to another process.
"""

import ctypes
import secrets
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable

from rpcdist._runtime.pools import transfer_pool
from rpcdist._wire.buffers.memcpy import address_of, has_4k_aliasing
from rpcdist._wire.buffers.view import BufferView

MIN_BATCH_CHUNKS = 8  # fewer are faster through the ring, in the caches of two cores
MAX_BATCH_CHUNKS = 64
_MAX_BATCH_BYTES = 32 << 20  # worth a round trip between the two ends, and short enough not to hold up a cancellation

TAKEN, DECLINED, NEVER = b"tdx"

# The run's address and size, then the address and value of a random seal.
TERMS = struct.Struct("<QQQ16s")

_PART_BYTES = 2 << 20
_PEER_CREDENTIALS = struct.Struct("iII")

_process_vm_readv = getattr(ctypes.CDLL(None), "process_vm_readv", None)
if _process_vm_readv:
    _process_vm_readv.argtypes = [ctypes.c_int, *[ctypes.c_void_p, ctypes.c_ulong] * 2, ctypes.c_ulong]
    _process_vm_readv.restype = ctypes.c_ssize_t


def chunks_per_batch(chunk_bytes: int) -> int:
    return min(MAX_BATCH_CHUNKS, _MAX_BATCH_BYTES // chunk_bytes)


class Loan:
    """A run in a lane's backlog. It keeps the memory that its terms name alive."""

    def __init__(self, view: BufferView, start: int, stop: int) -> None:
        self.run = view, start, stop
        self.offered = False
        self._seal = ctypes.create_string_buffer(secrets.token_bytes(16), 16)

    def terms(self) -> bytes:
        view, start, stop = self.run
        return TERMS.pack(
            address_of(view.read(start, stop)), stop - start, ctypes.addressof(self._seal), self._seal.raw
        )


def borrow(channel: socket.socket, terms: memoryview, place: memoryview | None, with_help: bool) -> tuple[int, int]:
    """Copy a loan to the start of `place`. Returns the verdict, and the number of bytes that it covers."""
    source, nbytes, seal_at, seal = TERMS.unpack(terms)
    if place is None or len(place) < nbytes or has_4k_aliasing(target := address_of(place), source):
        return DECLINED, 0
    credentials = channel.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size)
    pid, _, _ = _PEER_CREDENTIALS.unpack(credentials)
    found = ctypes.create_string_buffer(len(seal))
    # A sandbox may give the number of another process.
    if not _read(pid, ctypes.addressof(found), seal_at, len(seal)) or found.raw != seal:
        return NEVER, 0
    if with_help and nbytes >= 2 * _PART_BYTES:
        whole = _SharedRead(pid, place, source, nbytes).run()
    else:
        whole = _read(pid, target, source, nbytes)
    return (TAKEN, nbytes) if whole else (DECLINED, 0)  # memory that a driver maps cannot be read, for one


class _SharedRead:
    """A read on two threads: the sender only waits, so its core is free. They start at opposite ends, so that they
    fault different pages."""

    def __init__(self, pid: int, place: memoryview, source: int, nbytes: int) -> None:
        self._pid, self._target, self._source, self._nbytes = pid, address_of(place), source, nbytes
        self._place: memoryview | None = place  # alive while the helper may write to it, and no longer
        self._parts = deque(range(0, nbytes, _PART_BYTES))
        self._missing = set(self._parts)
        self._helping = threading.Lock()

    def run(self) -> bool:
        try:
            transfer_pool.submit(self._help)
            self._work(self._parts.popleft)
            self._end()
        except BaseException:  # not `finally`, since Ctrl-C is likeliest to strike in `_end` itself
            self._end()
            raise
        return not self._missing

    def _help(self) -> None:
        with self._helping:
            self._work(self._parts.pop)

    def _work(self, take: Callable[[], int]) -> None:
        while True:
            try:
                start = take()
            except IndexError:
                return
            if _read(self._pid, self._target + start, self._source + start, min(_PART_BYTES, self._nbytes - start)):
                self._missing.remove(start)

    def _end(self) -> None:
        self._parts.clear()
        with self._helping:  # a helper that comes later finds nothing to do
            self._place = None


def _read(pid: int, target: int, source: int, nbytes: int) -> bool:
    vectors = (ctypes.c_size_t * 4)(target, nbytes, source, nbytes)
    local = ctypes.addressof(vectors)
    remote = local + ctypes.sizeof(vectors) // 2
    return _process_vm_readv is not None and bool(_process_vm_readv(pid, local, 1, remote, 1, 0) == nbytes)
