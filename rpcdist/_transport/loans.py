"""Loans: the receiver copies a long run straight out of the sender's process, where the system allows that.

The sender names the memory on the lane, and leaves it alone until the receiver's verdict comes, or until it has shut
the socket that would bring it. The receiver gives its verdict after copying, so if that can be sent, the copy is true.
A run that is declined goes through the ring. Nothing ever writes to another process.
"""

import ctypes
import errno
import secrets
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable
from functools import cache

from rpcdist._runtime.pool import background
from rpcdist._wire.copying import address_of, is_awkward
from rpcdist._wire.spans import Span

RUN_PIECES = 64  # a run that is worth a round trip between the two ends
LEAST_PIECES = 2

TAKEN, DECLINED, NEVER = b"tdx"

# The run's address and size, then the address and value of a random seal.
TERMS = struct.Struct("<QQQ16s")

_SHARE_BYTES = 2 << 20
_PEER_CREDENTIALS = struct.Struct("iII")


class Loan:
    """A run in a lane's backlog. It keeps the memory that its terms name alive."""

    def __init__(self, span: Span, start: int, stop: int) -> None:
        self.run = span, start, stop
        self.offered = False
        self._seal = ctypes.create_string_buffer(secrets.token_bytes(16), 16)

    def terms(self) -> bytes:
        span, start, stop = self.run
        return TERMS.pack(
            address_of(span.read(start, stop)), stop - start, ctypes.addressof(self._seal), self._seal.raw
        )


def borrow(lane: socket.socket, terms: memoryview, room: memoryview | None, with_help: bool) -> tuple[int, int]:
    """Copy a loan to the start of `room`. Returns the verdict, and the number of bytes that it covers."""
    source, nbytes, seal_at, seal = TERMS.unpack(terms)
    if room is None or len(room) < nbytes or is_awkward(target := address_of(room), source):
        return DECLINED, 0
    try:
        pid, _, _ = _PEER_CREDENTIALS.unpack(
            lane.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size)
        )
        found = ctypes.create_string_buffer(len(seal))
        _read(pid, ctypes.addressof(found), seal_at, len(seal))
    except OSError:
        return NEVER, 0
    if found.raw != seal:  # a sandbox may give the number of another process
        return NEVER, 0
    try:
        if with_help and nbytes >= 2 * _SHARE_BYTES:
            _read_on_two_threads(pid, room, source, nbytes)
        else:
            _read(pid, target, source, nbytes)
    except OSError:  # memory that a driver maps, for one
        return DECLINED, 0
    return TAKEN, nbytes


def _read_on_two_threads(pid: int, room: memoryview, source: int, nbytes: int) -> None:
    """The sender only waits, so its core is free. The threads start at opposite ends, to fault different pages."""
    shares = deque(range(0, nbytes, _SHARE_BYTES))
    failures: list[BaseException] = []
    helping = threading.Lock()

    def work(take: Callable[[], int]) -> None:
        try:
            while True:
                start = take()
                _read(pid, address_of(room) + start, source + start, min(_SHARE_BYTES, nbytes - start))
        except IndexError:
            pass

    def assist() -> None:
        with helping:
            try:
                work(shares.pop)
            except BaseException as error:
                failures.append(error)

    try:
        background.submit(assist)
        work(shares.popleft)
    finally:
        shares.clear()
        with helping:  # a helper that comes later finds nothing to do
            pass
    if failures:
        raise failures.pop()


def _read(pid: int, target: int, source: int, nbytes: int) -> None:
    vectors = (ctypes.c_size_t * 4)(target, nbytes, source, nbytes)
    local = ctypes.addressof(vectors)
    if _process_vm_readv()(pid, local, 1, local + ctypes.sizeof(vectors) // 2, 1, 0) != nbytes:
        raise OSError(f"cannot read the memory of process {pid}")


@cache
def _process_vm_readv() -> Callable[..., int]:
    function = getattr(ctypes.CDLL(None), "process_vm_readv", None)
    if function is None:
        raise OSError(errno.ENOSYS, "the C library has no process_vm_readv")
    pointer, count = ctypes.c_void_p, ctypes.c_ulong
    function.argtypes, function.restype = [ctypes.c_int, pointer, count, pointer, count, count], ctypes.c_ssize_t
    return function  # type: ignore[no-any-return]
