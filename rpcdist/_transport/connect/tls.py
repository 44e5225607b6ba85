"""Mutual TLS on a TCP connection between workers. The CA chain is checked; host names are not."""

import socket
import ssl
import threading

from rpcdist._base.config import Tls
from rpcdist._transport.sigpipe import NoSignalSocket, without_sigpipe

_BLOCKED = (ssl.SSLWantReadError, ssl.SSLWantWriteError)
_HUNG_UP = (ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError)


class TlsContexts:
    """The certificates of one worker. Any thread may touch it."""

    def __init__(self, files: Tls) -> None:
        self._server = files.context(server=True)
        self._server.minimum_version = ssl.TLSVersion.TLSv1_3
        self._server.num_tickets = 0
        self._client = files.context(server=False)

    def secure(self, sock: socket.socket, server_side: bool) -> "TlsSocket":
        context = self._server if server_side else self._client
        sock.setblocking(False)
        return TlsSocket(context.wrap_socket(sock, server_side=server_side, do_handshake_on_connect=False))


def is_refusal(error: BaseException | None) -> bool:
    """Whether TLS itself failed, rather than the connection under it."""
    return isinstance(error, ssl.SSLError) and not isinstance(error, _HUNG_UP)


class TlsSocket:
    """Looks like a plain non-blocking socket. Any thread may touch it, which OpenSSL alone does not allow.

    After a send that blocked, the next must start with the same bytes.
    """

    def __init__(self, sock: ssl.SSLSocket) -> None:
        self._sock = sock
        self._lock = threading.Lock()
        self.fileno = sock.fileno
        self.setblocking = sock.setblocking

    def shake_hands(self) -> bool:
        """Take the TLS handshake as far as it goes now. Returns True once it is complete."""
        try:
            without_sigpipe(self._sock.do_handshake)
        except _BLOCKED:  # only a read blocks: a new socket's buffer has room for all that a handshake writes
            return False
        return True

    def pending(self) -> int:
        """Count the bytes that are decrypted and unread, which a poll does not show."""
        return self._sock.pending()

    def send(self, data: bytes | memoryview) -> int:
        return without_sigpipe(self._send, memoryview(data))

    def _send(self, view: memoryview) -> int:
        sent = 0
        with self._lock:
            try:
                while sent < len(view):  # each write is one record of 16 KiB
                    sent += self._sock.send(view[sent:])
            except _BLOCKED:
                if not sent:
                    raise BlockingIOError from None
        return sent

    def recv(self, nbytes: int) -> bytes:
        with self._lock:
            try:
                return without_sigpipe(self._sock.recv, nbytes)  # a read that fails writes an alert
            except _BLOCKED:
                raise BlockingIOError from None

    def recv_into(self, place: memoryview) -> int:
        with self._lock:
            try:
                return without_sigpipe(self._sock.recv_into, place)
            except _BLOCKED:
                raise BlockingIOError from None

    def shutdown(self, how: int) -> None:
        # SSLSocket's own method would drop TLS first, and another thread might then write in the clear.
        socket.socket.shutdown(self._sock, how)

    def close(self) -> None:
        self._sock.close()


Connection = socket.socket | TlsSocket


def make_connection(sock: socket.socket, tls: TlsContexts | None, server_side: bool) -> Connection:
    """Take over a connected socket. The result is non-blocking, and never raises SIGPIPE."""
    if tls and sock.family != socket.AF_UNIX:
        return tls.secure(sock, server_side)
    return NoSignalSocket(sock.detach())
