"""Tells a latecomer where the coordinator went on, once it has left its first TCP port to torch.

torch does not use that port number over UDP, so the question and the answer are datagrams. Both are signed.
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


def ask_for_port(address: Address, token: bytes) -> int | None:
    """Return the port of the coordinator that first listened at this literal address, if one answers."""
    nonce = secrets.token_bytes(_NONCE_BYTES)
    with contextlib.suppress(OSError), socket_for(address, socket.SOCK_DGRAM) as sock:
        sock.settimeout(_ANSWER_SECONDS)
        sock.connect((address.host, address.port))
        sock.send(_question(token, nonce))
        answer = sock.recv(64)
        port = int.from_bytes(answer[:2])
        if hmac.compare_digest(answer, _answer(token, nonce, port)):
            return port
    return None


def _question(token: bytes, nonce: bytes) -> bytes:
    return nonce + auth_mac(token, b"which port", nonce)


def _answer(token: bytes, nonce: bytes, port: int) -> bytes:
    return port.to_bytes(2) + auth_mac(token, b"this port", nonce, port.to_bytes(2))


class PortRedirect:
    """Belongs to the coordinator's loop, which calls `answer` when `sock` is readable."""

    def __init__(self, first: Address, port: int, token: bytes) -> None:
        self._port = port
        self._token = token
        self.sock = socket_for(first, socket.SOCK_DGRAM)
        self.sock.setblocking(False)
        with contextlib.suppress(OSError):  # a job can run without it
            self.sock.bind((first.host, first.port))
            # On a wildcard address, the answer must come from the address that the question went to.
            if self.sock.family == socket.AF_INET6:
                self.sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)
            elif sys.platform == "linux":
                self.sock.setsockopt(socket.IPPROTO_IP, _IP_PKTINFO, 1)

    def answer(self) -> None:
        with contextlib.suppress(OSError):
            question, destination, _, sender = self.sock.recvmsg(64, 64)
            nonce = question[:_NONCE_BYTES]
            if hmac.compare_digest(question, _question(self._token, nonce)):
                self.sock.sendmsg([_answer(self._token, nonce, self._port)], destination, 0, sender)
