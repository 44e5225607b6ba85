"""Finds out what listens at an address. Plain sockets tell that sooner, and more exactly, than gRPC."""

import enum
import errno
import select
import socket
import ssl
import struct
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from rpcdist._base.config import Address, Tls
from rpcdist._base.errors import AuthenticationError
from rpcdist._base.sockets import is_shortage, socket_for
from rpcdist._coordinator.protocol.errors import ForeignPort, Shortage, Unreachable

T = TypeVar("T")

_SETTINGS_FRAME = b"\x00\x00\x00\x04\x00\x00\x00\x00\x00"
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + _SETTINGS_FRAME
_TLS_ALERT = 0x15
_TLS_ADVICE = "Set RPCDIST_TLS_CERT, RPCDIST_TLS_KEY and RPCDIST_TLS_CA on both ends, or on neither."


class _Answer(enum.Enum):
    NOBODY = enum.auto()  # no connection was made
    SILENT = enum.auto()
    CLOSED = enum.auto()
    FOREIGN = enum.auto()  # what came back is not HTTP/2
    HTTP2 = enum.auto()  # gRPC answers without the GIL, so a busy coordinator counts too


def probe(address: Address, tls: Tls | None, seconds: float, stopped: threading.Event) -> str | None:
    """Check that a literal address speaks HTTP/2. With TLS, return a name from its certificate.

    Raises Unreachable, ForeignPort, Shortage, or AuthenticationError if the two ends differ on TLS.
    """

    def greet(context: ssl.SSLContext | None) -> _Greeting:
        return _Greeting(address, context, seconds, stopped)

    if tls is None:
        greeting = greet(None)
        if greeting.answer is _Answer.CLOSED and greet(_anonymous_context()).secured:
            raise AuthenticationError(f"The coordinator at {address} demands TLS. {_TLS_ADVICE}")
    else:
        try:
            context = tls.context(server=False)
        except OSError as error:
            _check_shortage(error)
            raise AuthenticationError(f"The TLS files can no longer be loaded ({error}): restore them.") from None
        greeting = greet(context)
        if isinstance(greeting.error, ssl.SSLCertVerificationError):
            raise AuthenticationError(
                f"The certificate of the coordinator at {address} is not trusted ({greeting.error.verify_message}). "
                "Give it a valid one, for servers and clients, from the CA in RPCDIST_TLS_CA."
            )
        # A coordinator that is stopping hangs up too, but not twice.
        if greeting.turned_away and greet(context).turned_away:
            raise AuthenticationError(
                f"The coordinator at {address} refused the certificate {tls.cert}. Use a valid one, for servers "
                "and clients, from the CA that the coordinator has in RPCDIST_TLS_CA."
            )
        if greeting.answer is _Answer.FOREIGN and greet(None).answer is _Answer.HTTP2:
            raise AuthenticationError(f"The coordinator at {address} does not use TLS. {_TLS_ADVICE}")

    if greeting.answer is _Answer.HTTP2:
        return None if tls is None else _any_name(address, greeting.certificate)
    if greeting.answer is _Answer.FOREIGN:
        raise ForeignPort(address)
    if greeting.answer is _Answer.NOBODY:
        raise Unreachable("nothing listens there")
    # This is worth a retry, since a port forwarder behaves so until rank 0 is up.
    raise Unreachable("the port seems held by another program, which does not answer as a coordinator", held=True)


class _Greeting:
    """One connection, made and closed by the constructor, and how far it got."""

    def __init__(
        self, address: Address, context: ssl.SSLContext | None, seconds: float, stopped: threading.Event
    ) -> None:
        self.answer = _Answer.NOBODY
        self.secured = False  # this end has finished a TLS handshake for HTTP/2
        self.certificate: Any = None
        self.error: OSError | None = None
        self._deadline = time.monotonic() + seconds
        self._stopped = stopped
        try:
            self._sock = socket_for(address, socket.SOCK_STREAM)
            try:
                self._talk(address, context)
            finally:
                self._sock.close()
        except OSError as error:
            _check_shortage(error)
            self.error = error.with_traceback(None)
            if self.answer is _Answer.SILENT and not isinstance(error, TimeoutError):
                garbled = type(error) is ssl.SSLError and not self.secured
                self.answer = _Answer.FOREIGN if garbled else _Answer.CLOSED

    @property
    def turned_away(self) -> bool:
        return self.secured and self.answer is _Answer.CLOSED

    def _talk(self, address: Address, context: ssl.SSLContext | None) -> None:
        sock = self._sock
        sock.setblocking(False)
        # Leave no TIME_WAIT behind: the kernel may have given this socket the very port that is awaited.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        if sock.connect_ex((address.host, address.port)) not in (0, errno.EINPROGRESS):
            return
        self._wait(select.POLLOUT)
        if sock.getpeername() == sock.getsockname():  # a socket that was given that port connects to itself
            return
        self.answer = _Answer.SILENT
        if context is not None:
            context.set_alpn_protocols(["h2"])
            self._sock = sock = context.wrap_socket(sock, do_handshake_on_connect=False)
            self._retry(sock.do_handshake)
            self.secured, self.certificate = sock.selected_alpn_protocol() == "h2", sock.getpeercert()
        self._retry(lambda: sock.send(_HTTP2_GREETING))
        head = b""
        while len(head) < 4:
            data = self._retry(lambda: sock.recv(4))
            head += data
            if not data or head[0] == _TLS_ALERT:
                raise ConnectionResetError
        self.answer = _Answer.HTTP2 if head[0] == 0 and head[3] == _SETTINGS_FRAME[3] else _Answer.FOREIGN

    def _retry(self, step: Callable[[], T]) -> T:
        while True:
            try:
                return step()
            except (BlockingIOError, ssl.SSLWantReadError):
                self._wait(select.POLLIN)
            except ssl.SSLWantWriteError:
                self._wait(select.POLLOUT)

    def _wait(self, event: int) -> None:
        poller = select.poll()
        poller.register(self._sock, event)
        while True:
            # The clock is read first, so that a wait for the GIL after the poll does not pass for silence.
            late = time.monotonic() >= self._deadline
            if poller.poll(20):
                return
            if late or self._stopped.is_set():
                raise TimeoutError


def _check_shortage(error: OSError) -> None:
    if is_shortage(error):
        raise Shortage(f"this process cannot open a connection ({error.strerror})") from None


def _anonymous_context() -> ssl.SSLContext:
    """Return a context that only finds out whether TLS is spoken. Nothing received through it is trusted."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


def _any_name(address: Address, certificate: Any) -> str:
    """gRPC cannot be told to skip the host name, so it is told to expect one that is there."""
    alternatives = certificate.get("subjectAltName", ())
    names = [name for kind, name in alternatives if kind == "DNS"]
    names += [str(socket.getaddrinfo(name, 0)[0][4][0]) for kind, name in alternatives if kind == "IP Address"]
    if not alternatives:
        names += [name for part in certificate["subject"] for kind, name in part if kind == "commonName"]
    if not names:
        raise AuthenticationError(
            f"The certificate of the coordinator at {address} names no host. Issue it with a DNS name; any will do."
        )
    return f"[{names[0]}]" if ":" in names[0] else names[0].replace("*", "any")
