"""Keeps a write to a closed connection from raising SIGPIPE, which kills a program that has restored its default."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps each result in an enum, which is slow
import signal
import socket
from collections.abc import Callable, MutableSequence
from functools import partial, reduce
from typing import Any, TypeVar

T = TypeVar("T")

NO_SIGNAL: int = getattr(socket, "MSG_NOSIGNAL", 0)


class NoSignalSocket(socket.socket):
    """A non-blocking socket whose `send` passes MSG_NOSIGNAL. It refers to itself until it is closed."""

    def __init__(self, descriptor: int, taken_from: MutableSequence[int] | None = None) -> None:
        if taken_from:  # until now its owner would have closed it after Ctrl-C
            del taken_from[-1]
        super().__init__(fileno=descriptor)
        self.setblocking(False)
        # This makes `send(data)` call `socket.send(data, NO_SIGNAL)` with no Python frame in between, which would take
        # time, and in which Ctrl-C could lose the count of the bytes sent.
        vars(self)["send"] = partial(reduce, super().send, (NO_SIGNAL,))

    def close(self) -> None:
        super().close()
        vars(self).pop("send", None)


def without_sigpipe(write: Callable[..., T], *args: Any) -> T:
    """Call a function that may write to a socket and takes no flags. While SIGPIPE is ignored, that is all."""
    if _signal.getsignal(signal.SIGPIPE) == _signal.SIG_IGN:
        return write(*args)
    mask = _signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        _signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGPIPE,))
        return write(*args)
    finally:
        if signal.SIGPIPE in _signal.sigpending():
            signal.sigwait((signal.SIGPIPE,))
        _signal.pthread_sigmask(signal.SIG_SETMASK, mask)
