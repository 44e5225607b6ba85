"""Tries to connect to other workers, for a coordinator that checks on them."""

import contextlib
import errno
import selectors
import socket
import time
from collections.abc import Mapping

from rpcdist._base.config import Address
from rpcdist._base.sockets import resolve, socket_for

_CONNECT_SECONDS = 0.5  # half of what the coordinator waits for an answer
_REMOTE_CAUSES = (errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.ETIMEDOUT)


def try_connecting(addresses: Mapping[int, Address]) -> dict[int, int]:
    """Return, by rank, the errno of a TCP connection, or 0. A rank is left out if the attempt failed on this side."""
    codes = {}
    with contextlib.ExitStack() as stack:
        selector = stack.enter_context(selectors.PollSelector())
        for rank, address in addresses.items():
            with contextlib.suppress(OSError):
                literal = resolve(address)[0]
                sock = stack.enter_context(socket_for(literal, socket.SOCK_STREAM))
                sock.setblocking(False)
                code = sock.connect_ex((literal.host, literal.port))
                if code in (0, errno.EINPROGRESS):
                    selector.register(sock, selectors.EVENT_WRITE, (rank, sock))
                    codes[rank] = errno.ETIMEDOUT
                elif code in _REMOTE_CAUSES:
                    codes[rank] = code
        deadline = time.monotonic() + _CONNECT_SECONDS
        while selector.get_map() and (ready := selector.select(deadline - time.monotonic())):
            for key, _ in ready:
                rank, sock = key.data
                selector.unregister(sock)
                codes[rank] = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
    return codes
