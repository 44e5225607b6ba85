"""The CMA copy path: the receiver reads a long chunk batch straight out of the sender's process.

The sender sends a descriptor of the memory, and leaves it alone until the ack comes. The receiver acks after
process_vm_readv. A sender that gives up shuts the ack socket first, so an ack that can be sent proves that the memory
was still valid. A declined batch takes the next path. Nothing ever writes to another process.
"""

import ctypes
import secrets
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from rpcdist._runtime.pools import transfer_pool
from rpcdist._transport.data.paths.base import CopyPath, Sent
from rpcdist._transport.data.paths.shm import ShmPath
from rpcdist._wire.buffers.memcpy import address_of, has_4k_aliasing
from rpcdist._wire.buffers.view import BufferView

if TYPE_CHECKING:
    from rpcdist._transport.data.channel import DataChannel

# Fewer chunks are faster through shm, in the caches of two cores. And `receive_view`, which reads single chunks,
# cannot take a descriptor.
MIN_BATCH_CHUNKS = 8
MAX_BATCH_CHUNKS = 64
_MAX_BATCH_BYTES = 32 << 20  # long enough to be worth a round trip, and short enough not to delay a cancellation

_TAKEN, _DECLINED, _NEVER = b"tdx"  # the acks

# The batch's address and size, then the address and value of a random cookie.
_DESCRIPTOR = struct.Struct("<QQQ16s")

_PART_BYTES = 2 << 20
_UCRED = struct.Struct("iII")

_process_vm_readv = getattr(ctypes.CDLL(None), "process_vm_readv", None)
if _process_vm_readv:
    _process_vm_readv.argtypes = [ctypes.c_int, *[ctypes.c_void_p, ctypes.c_ulong] * 2, ctypes.c_ulong]
    _process_vm_readv.restype = ctypes.c_ssize_t


def chunks_per_batch(chunk_bytes: int) -> int:
    return min(MAX_BATCH_CHUNKS, _MAX_BATCH_BYTES // chunk_bytes)


class CmaPath(CopyPath):
    socket_kinds = ("unix",)
    markers = b"l"

    def __init__(self, channel: "DataChannel") -> None:
        super().__init__(channel)
        self.enabled = True  # until either end has refused for good
        self.batch_chunks = chunks_per_batch(channel.chunk_bytes)
        self._shm: ShmPath = channel.paths[ShmPath]
        self._cookie: ctypes.Array[ctypes.c_char] | None = None  # set while a descriptor awaits its ack

    def send(self, view: BufferView, start: int, stop: int) -> Sent | None:
        if self._cookie is not None:
            ack = self._shm.next_ack()
            self._cookie = None
            self._note(ack)
            return (stop, ()) if ack == _TAKEN else None
        is_long = stop - start >= MIN_BATCH_CHUNKS * max(self._channel.chunk_bytes, view.itemsize)
        if not is_long or not self.enabled or view.direct is None or not self._shm.open():
            return None
        cookie = self._cookie = ctypes.create_string_buffer(secrets.token_bytes(16), 16)
        address = address_of(view.direct[start:stop])
        descriptor = _DESCRIPTOR.pack(address, stop - start, ctypes.addressof(cookie), cookie.raw)
        return start, (memoryview(self.markers + descriptor),)  # the batch stays queued, which keeps its memory alive

    def receive(self, marker: int, view: BufferView, start: int, end: int, stop: int) -> int:
        channel = self._channel
        source, nbytes, cookie_at, cookie = _DESCRIPTOR.unpack(channel.read(_DESCRIPTOR.size))
        channel.pump_all()  # so that other receivers can copy meanwhile
        if not channel.settings.direct_copy:
            ack = _NEVER
        elif view.direct is None or stop - start < nbytes:
            ack = _DECLINED
        else:
            ack = self._copy(view.direct[start : start + nbytes], source, cookie_at, cookie)
        assert self._shm.acks_out
        try:
            self._shm.acks_out.send(bytes([ack]))
        except OSError as error:  # the sender gave up, and its memory may have changed since
            channel.fail(error)
        self._note(ack)
        return start + nbytes if ack == _TAKEN else start

    def _copy(self, place: memoryview, source: int, cookie_at: int, cookie: bytes) -> int:
        channel, target, nbytes = self._channel, address_of(place), len(place)
        if has_4k_aliasing(target, source):
            return _DECLINED
        sock = cast(socket.socket, channel.sock)
        pid, *_ = _UCRED.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size))
        found = ctypes.create_string_buffer(len(cookie))
        # In a sandbox the pid may name another process, which would not hold the cookie.
        if not _read(pid, ctypes.addressof(found), cookie_at, len(cookie)) or found.raw != cookie:
            return _NEVER
        if channel.settings.spare_core and not channel.busy and nbytes >= 2 * _PART_BYTES:
            whole = _SharedRead(pid, place, source, nbytes).run()
        else:
            whole = _read(pid, target, source, nbytes)
        return _TAKEN if whole else _DECLINED  # for example, memory that a driver maps cannot be read

    def _note(self, ack: int) -> None:
        if ack == _NEVER:
            self.enabled, self.batch_chunks = False, 1


class _SharedRead:
    """A read on two threads, since the waiting sender's core is free. They start at opposite ends, so that they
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
