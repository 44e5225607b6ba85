"""Sending over TCP with no copy: the socket gets references to the sender's pages, by way of a pipe.

The kernel reads a pinned page as late as when the receiver reads the socket, and closing the socket does not stop
that. So whoever pins must learn that the bytes arrived, and then tell the receiver that they had not changed.
"""

import ctypes
import fcntl
import os
import socket

from rpcdist._wire.copying import address_of

_PIPE_BYTES = 1 << 20  # the most that any user may ask for

_vmsplice = getattr(ctypes.CDLL(None), "vmsplice", None)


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
        except (OSError, AttributeError):  # the latter on other systems than Linux
            self.close()

    def send(self, sock: socket.socket, data: memoryview) -> int:
        """Like `sock.send`, which takes over where the system or the memory allows no pinning."""
        if self._descriptors and _vmsplice:
            outlet, inlet, nowhere = self._descriptors
            vector = (ctypes.c_size_t * 2)(address_of(data), min(len(data), _PIPE_BYTES))
            left: int = _vmsplice(inlet, vector, ctypes.c_size_t(1), os.SPLICE_F_NONBLOCK)
            if left > 0:
                try:
                    sent = os.splice(outlet, sock.fileno(), left)
                    left -= sent
                    return sent
                except BlockingIOError:
                    raise
                except OSError:
                    left = 0
                finally:
                    while left:
                        left -= os.splice(outlet, nowhere, left)
            self.close()
        return sock.send(data)

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())
