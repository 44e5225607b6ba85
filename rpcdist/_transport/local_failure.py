"""Tells a failure of this process or its host from one of a peer or the network."""

import errno
import socket

_DESCRIPTORS = "Raise `ulimit -n`."
_MEMORY = "This host is short of memory."
_PORTS = "This host has no free port, or no address from which to reach that one."

_ADVICE: dict[int | None, str] = {
    errno.EMFILE: _DESCRIPTORS,
    errno.ENFILE: _DESCRIPTORS,
    errno.ETOOMANYREFS: _DESCRIPTORS,
    errno.ENOMEM: _MEMORY,
    errno.ENOBUFS: _MEMORY,
    errno.EADDRNOTAVAIL: _PORTS,
    errno.EADDRINUSE: _PORTS,
    errno.EAFNOSUPPORT: "This host lacks that address family.",
    errno.EACCES: "This host forbids the connection.",
    errno.EPERM: "This host forbids the connection.",
}


def local_cause(error: BaseException) -> str | None:
    """Describe a local failure, with advice. Returns None for any other error."""
    if isinstance(error, MemoryError):
        return f"{error!r}. {_MEMORY}"
    if isinstance(error, socket.gaierror):
        return f"{error}. This host cannot resolve that name."
    # The numbers in an SSLError are OpenSSL's own.
    if isinstance(error, OSError) and type(error).__module__ == "builtins" and error.errno in _ADVICE:
        return f"{error}. {_ADVICE[error.errno]}"
    return None


def is_from_signal_handler(error: BaseException) -> bool:
    """Whether an OSError is a user's TimeoutError, such as an alarm's handler raises, and not a system call's."""
    return isinstance(error, TimeoutError) and error.errno is None
