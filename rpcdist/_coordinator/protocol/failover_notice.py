"""Tells a frozen coordinator that its members have failed over.

When its process wakes, it finds every stream closed, just as if the members had died. So a member whose stream breaks
sends one datagram, which the kernel keeps. Across a partition the datagram is lost, as it should be: that coordinator
is not frozen, and goes on with the members that it has.
"""

import contextlib
import hmac
import socket
from collections.abc import Iterator

from rpcdist._base.auth import auth_mac
from rpcdist._base.config import Address
from rpcdist._base.sockets import socket_for

_MAX_AT_ONCE = 1024  # a flood must not hold the loop


def send_notice(address: Address, token: bytes, instance: bytes, rank: int) -> None:
    with contextlib.suppress(OSError), socket_for(address, socket.SOCK_DGRAM) as sock:
        sock.setblocking(False)
        sock.sendto(_notice(token, instance, rank), (address.host, address.port))


def _notice(token: bytes, instance: bytes, rank: int) -> bytes:
    return rank.to_bytes(4) + auth_mac(token, b"left coordinator", instance, rank.to_bytes(4))


class NoticeReceiver:
    """Listens on the coordinator's port number, over UDP. Belongs to the coordinator's loop."""

    def __init__(self, address: Address, token: bytes, instance: bytes) -> None:
        self._token = token
        self._instance = instance
        self._sock = socket_for(address, socket.SOCK_DGRAM)
        self._sock.setblocking(False)
        with contextlib.suppress(OSError):  # a job can run without notices
            self._sock.bind((address.host, address.port))

    def senders(self) -> Iterator[int]:
        """Yield the ranks whose notices have arrived since the last call."""
        for _ in range(_MAX_AT_ONCE):
            try:
                notice = self._sock.recv(64)
            except OSError:
                return
            rank = int.from_bytes(notice[:4])
            if hmac.compare_digest(notice, _notice(self._token, self._instance, rank)):
                yield rank

    def close(self) -> None:
        self._sock.close()
