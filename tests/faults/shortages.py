"""Makes the nth request for a descriptor, a thread, a mapping or an address fail in this process."""

import array
import contextlib
import errno
import mmap
import os
import socket
import threading
import time
from unittest import mock

import uvloop

TEXT = "a staged shortage"


class Shortage:
    """From the nth request on, those of its kind fail for `seconds`."""

    def __init__(self, nth, seconds):
        self.kind = None  # of the request that failed first
        self._left, self._seconds, self._ends = nth, seconds, 0.0
        self._lock = threading.Lock()
        self._patches = contextlib.ExitStack()

    def start(self):
        def error(number):
            return lambda: OSError(number, TEXT)

        self._patch(socket.socket, "__init__", "descriptor", error(errno.EMFILE), _opens_a_socket)
        for owner, name in (socket.socket, "accept"), (socket, "socketpair"), (os, "memfd_create"), (os, "pipe"):
            self._patch(owner, name, "descriptor", error(errno.EMFILE))
        self._patch(uvloop, "new_event_loop", "descriptor", error(errno.EMFILE))
        self._patch(socket.socket, "sendmsg", "descriptor in flight", error(errno.ETOOMANYREFS))
        self._patch(socket.socket, "connect_ex", "port", error(errno.EADDRNOTAVAIL))
        self._patch(socket, "getaddrinfo", "name", lambda: socket.gaierror(socket.EAI_AGAIN, TEXT))
        self._patch(mmap, "mmap", "mapping", error(errno.ENOMEM))
        self._patch(threading.Thread, "start", "thread", lambda: RuntimeError(TEXT))
        recvmsg = self._truncating(socket.socket.recvmsg)
        self._patches.enter_context(mock.patch.object(socket.socket, "recvmsg", recvmsg))

    def stop(self):
        self._patches.close()

    def _strikes(self, kind):
        with self._lock:
            self._left -= 1
            if self._left == -1:
                self.kind, self._ends = kind, time.monotonic() + self._seconds
                return True
            return kind == self.kind and time.monotonic() < self._ends

    def _patch(self, owner, name, kind, make_error, applies=lambda *args, **kwargs: True):
        real = getattr(owner, name)

        def request(*args, **kwargs):
            if applies(*args, **kwargs) and self._strikes(kind):
                raise make_error()
            return real(*args, **kwargs)

        self._patches.enter_context(mock.patch.object(owner, name, request))

    def _truncating(self, real):
        """The kernel closes the first descriptor that does not fit, and all after it."""

        def recvmsg(*args):
            data, extras, flags, address = real(*args)
            for level, kind, packed in extras:
                descriptors = array.array("i", packed)
                for fitting in range(len(descriptors)):
                    if self._strikes("descriptor"):
                        for descriptor in descriptors[fitting:]:
                            os.close(descriptor)
                        extras = [(level, kind, descriptors[:fitting].tobytes())] if fitting else []
                        return data, extras, flags | socket.MSG_CTRUNC, address
            return data, extras, flags, address

        return recvmsg


def _opens_a_socket(sock, family=-1, type=-1, proto=-1, fileno=None):
    return fileno is None
