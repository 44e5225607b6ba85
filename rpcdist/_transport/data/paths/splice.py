"""The splice copy path: a TCP socket gets references to the sender's pages through a pipe, so nothing is copied.

The kernel may read a page as late as when the receiver reads the socket, even if the sender has closed it. So the
caller must learn that the bytes arrived, and then tell the receiver that they had not changed.
"""

import ctypes
import errno
import fcntl
import os
import socket
from typing import cast

from rpcdist._transport.data.paths.base import CopyPath, Sent
from rpcdist._transport.local_failure import is_from_signal_handler
from rpcdist._transport.sigpipe import without_sigpipe
from rpcdist._wire.buffers.memcpy import address_of
from rpcdist._wire.buffers.view import BufferView

_PIPE_BYTES = 1 << 20  # the most that any user may ask for
_REFUSALS = errno.EINVAL, errno.ENOSYS, errno.EPERM, errno.ENOMEM

_vmsplice = getattr(ctypes.CDLL(None), "vmsplice", None)


class SplicePath(CopyPath):
    """It has no receiving half, since the peer sees plain bytes."""

    socket_kinds = ("tcp",)
    zero_copy = True

    def send(self, view: BufferView, start: int, stop: int) -> Sent | None:
        channel = self._channel
        if view.direct is None or stop - start < channel.chunk_bytes // 8:
            return None
        if PagePipe not in channel.resources:
            channel.resources[PagePipe] = PagePipe()
        return start + channel.resources[PagePipe].send(cast(socket.socket, channel.sock), view.direct[start:stop]), ()


class PagePipe:
    """Only one thread may touch it. It is empty between sends, so it serves any number of sockets.

    Close it when it is not in use, since large pipes count against a quota that all of a user's programs share.
    """

    def __init__(self) -> None:
        self._descriptors: list[int] = []
        try:
            self._descriptors += os.pipe()
            self._descriptors.append(os.open(os.devnull, os.O_WRONLY))
            fcntl.fcntl(self._descriptors[1], fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        except (OSError, AttributeError) as error:  # the latter on other systems than Linux
            self.close()
            if is_from_signal_handler(error):
                raise

    def send(self, sock: socket.socket, data: memoryview) -> int:
        """Like `sock.send`, which takes over where the system or the memory allows no splicing."""
        try:
            sent = self._splice(sock, data) if self._descriptors else None
        except BlockingIOError:
            raise
        except BaseException:  # the pipe may still hold bytes
            self.close()
            raise
        if sent is None:
            self.close()
            return sock.send(data)
        return sent

    def _splice(self, sock: socket.socket, data: memoryview) -> int | None:
        outlet, inlet, _ = self._descriptors
        vector = (ctypes.c_size_t * 2)(address_of(data), min(len(data), _PIPE_BYTES))
        if not _vmsplice or (held := _vmsplice(inlet, vector, ctypes.c_size_t(1), os.SPLICE_F_NONBLOCK)) <= 0:
            return None
        try:
            sent = without_sigpipe(os.splice, outlet, sock.fileno(), held)
        except BlockingIOError:
            self._discard(held)
            raise
        except OSError as error:
            if error.errno in _REFUSALS:
                return None
            raise
        self._discard(held - sent)
        return sent

    def _discard(self, nbytes: int) -> None:
        outlet, _, nowhere = self._descriptors
        while nbytes:
            nbytes -= os.splice(outlet, nowhere, nbytes)

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())
