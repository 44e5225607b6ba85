"""Tells a latecomer where the coordinator went on, once it no longer has the job's first TCP port.

It may have left that port to torch, or have taken over from one that had it. In the second case the TCP port stays
free for the job's next run, and only newcomers and clients get an answer.

The question and the answer are datagrams to the same port number. Both are signed.
"""

import contextlib
import hmac
import secrets
import socket
import sys

from rpcdist._base.auth import auth_mac
from rpcdist._base.config import Address
from rpcdist._base.sockets import socket_for

_ANSWER_SECONDS = 0.2  # waited in full only where the network drops the question
_NONCE_BYTES = 16
_IP_PKTINFO = 8  # Linux's; Python names it from 3.12 on


def ask_where(address: Address, token: bytes, *, as_newcomer: bool) -> Address | None:
    """Return the address of the coordinator that first listened at this literal one, if it answers."""
    nonce = secrets.token_bytes(_NONCE_BYTES)
    with contextlib.suppress(OSError), socket_for(address, socket.SOCK_DGRAM) as sock:
        sock.settimeout(_ANSWER_SECONDS)
        sock.connect((address.host, address.port))
        sock.send(_question(token, nonce, as_newcomer))
        answer = sock.recv(256)
        port, host = int.from_bytes(answer[:2]), answer[len(_answer(token, nonce, 0, b"")) :]
        if hmac.compare_digest(answer, _answer(token, nonce, port, host)):
            return Address(host.decode() or address.host, port)
    return None


def _question(token: bytes, nonce: bytes, as_newcomer: bool) -> bytes:
    return nonce + auth_mac(token, b"where now" if as_newcomer else b"which port", nonce)


def _answer(token: bytes, nonce: bytes, port: int, host: bytes) -> bytes:
    return port.to_bytes(2) + auth_mac(token, b"this port", nonce, port.to_bytes(2) + host) + host


class PortRedirect:
    """Belongs to one thread, which calls `answer` when `sock` is readable."""

    def __init__(self, first: Address, target: Address, token: bytes, *, newcomers_only: bool = False) -> None:
        """An empty host in `target` stands for the one that was asked."""
        self._target = target
        self._token = token
        self._askers = (True,) if newcomers_only else (True, False)
        self.is_bound = False
        self.sock = socket_for(first, socket.SOCK_DGRAM)
        self.sock.setblocking(False)
        with contextlib.suppress(OSError):  # a job can run without it
            self.sock.bind((first.host, first.port))
            self.is_bound = True
            # On a wildcard address, the answer must come from the address that the question went to.
            if self.sock.family == socket.AF_INET6:
                self.sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)
            elif sys.platform == "linux":
                self.sock.setsockopt(socket.IPPROTO_IP, _IP_PKTINFO, 1)

    def answer(self) -> None:
        with contextlib.suppress(OSError):
            question, destination, _, sender = self.sock.recvmsg(64, 64)
            nonce = question[:_NONCE_BYTES]
            if any(hmac.compare_digest(question, _question(self._token, nonce, asker)) for asker in self._askers):
                answer = _answer(self._token, nonce, self._target.port, self._target.host.encode())
                self.sock.sendmsg([answer], destination, 0, sender)
