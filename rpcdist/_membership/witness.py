"""Tries to connect to other workers, for a coordinator that checks a report."""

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


def try_connecting(addresses: Mapping[int, Address]) -> dict[int, bool]:
    """Return, by rank, whether a TCP connection was accepted. A rank is left out if the attempt failed on this side."""
    connected = {}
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
                elif code not in _REMOTE_CAUSES:
                    continue
                connected[rank] = False
        deadline = time.monotonic() + _CONNECT_SECONDS
        while selector.get_map() and (ready := selector.select(deadline - time.monotonic())):
            for key, _ in ready:
                rank, sock = key.data
                selector.unregister(sock)
                connected[rank] = not sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
    return connected
