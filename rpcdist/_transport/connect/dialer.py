"""Connects to a peer and authenticates it."""

import contextlib
import errno
import math
import os
import select
import socket
import time
from typing import Any

from rpcdist._base.errors import AuthenticationError, RpcdistError
from rpcdist._membership.peer_table import PeerTable
from rpcdist._transport.busy_poll import sleep_on
from rpcdist._transport.connect.handshake import CONTROL, MAX_HANDSHAKE_BYTES, Credentials, Dialing
from rpcdist._transport.connect.socket_options import drop_pacing_on_loopback
from rpcdist._transport.connect.tls import Connection, TlsContexts, TlsSocket, is_refusal, make_connection
from rpcdist._transport.data.channel import ChannelClosed, ChannelTimeout
from rpcdist._transport.local_failure import is_from_signal_handler, local_cause
from rpcdist._wire.frames import LENGTH, with_length

_RETRY_SECONDS = 0.005
_LOSS_CHECK_SECONDS = 0.02  # how often a waiting dial checks whether its peer is lost
_MAX_HANG_UPS = 200
_PING_SECONDS = 1.0


class Dialer:
    """Any thread may touch it."""

    def __init__(self, peers: PeerTable, credentials: Credentials, tls: TlsContexts | None, timeout: float) -> None:
        self.dialed: set[Any] = set()  # every address so far
        self._peers = peers
        self._credentials = credentials
        self._tls = tls
        self._timeout = timeout
        self._resolved: dict[int, tuple[socket.AddressFamily, Any]] = {}  # by rank

    def dial(self, peer: int, purpose: bytes, deadline: float) -> Connection:
        """Return a non-blocking socket, of which nothing past the handshake has been read.

        Raises ChannelTimeout at the deadline, RpcdistError from the OSError or MemoryError of a local failure, and
        otherwise ChannelClosed. Then the peer is lost, has been reported as a suspect, or has just answered a ping.
        """
        member = self._peers.members[peer]
        where = f"{member.info} at {member.endpoint.host} port {member.endpoint.port}"
        began, hang_ups = time.monotonic(), 0
        while True:
            try:
                sock = self._connect(peer, deadline)
                try:
                    self._shake_hands(sock, peer, Dialing(self._credentials, peer, purpose, where), deadline)
                    return sock
                except BaseException as error:
                    sock.close()
                    if is_refusal(error):
                        raise AuthenticationError(
                            f"TLS with {where} failed: {error}. Each worker's certificate must be current, valid for "
                            "both clients and servers, and signed by the other's RPCDIST_TLS_CA."
                        ) from None
                    if not isinstance(error, OSError) or local_cause(error) or is_from_signal_handler(error):
                        raise
                # A busy listener drops slow handshakes, and a dead one refuses the next connection.
                hang_ups += 1
                if hang_ups >= _MAX_HANG_UPS and time.monotonic() - began > self._timeout:
                    raise ConnectionAbortedError("it hangs up on every handshake")
            except (OSError, MemoryError) as error:
                if is_from_signal_handler(error):
                    raise
                self._check(peer)
                failed = f"{self._peers.infos[self._peers.rank]} could not connect to {where}"
                if cause := local_cause(error):
                    raise RpcdistError(f"{failed}: {cause}") from error
                self._peers.note_failure(peer, f"{failed}: {error}")
                # A live peer that is out of descriptors lets its backlog fill, and then connections to it time out.
                if purpose == CONTROL or not self._peers.ping(peer, min(deadline, time.monotonic() + _PING_SECONDS)):
                    self._check(peer, deadline)
                    self._peers.report_suspect(peer, f"{failed}: {error}")
                raise ChannelClosed(peer) from error
            time.sleep(_RETRY_SECONDS)

    def forget(self, peer: int) -> None:
        self._resolved.pop(peer, None)

    def _connect(self, peer: int, deadline: float) -> Connection:
        self._check(peer)
        endpoint = self._peers.members[peer].endpoint
        if self._peers.is_local(peer):
            # Clones of a virtual machine look like one host, and a sandbox may forbid abstract sockets.
            with contextlib.suppress(ConnectionRefusedError, FileNotFoundError, PermissionError):
                return self._connect_to(socket.AF_UNIX, f"\0{endpoint.unix_name}", peer, deadline)
        if peer not in self._resolved:
            family, _, _, _, address = socket.getaddrinfo(endpoint.host, endpoint.port, type=socket.SOCK_STREAM)[0]
            self._resolved[peer] = family, address
        return self._connect_to(*self._resolved[peer], peer, deadline)

    def _connect_to(self, family: socket.AddressFamily, address: Any, peer: int, deadline: float) -> Connection:
        sock = socket.socket(family)
        try:
            if family != socket.AF_UNIX:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                drop_pacing_on_loopback(sock, str(address[0]))
            self.dialed.add(address)
            sock.setblocking(False)
            limit = time.monotonic() + self._timeout
            while (code := sock.connect_ex(address)) == errno.EAGAIN:  # a Unix socket's backlog is full
                self._check(peer, deadline)
                time.sleep(_RETRY_SECONDS)
            if code == errno.EINPROGRESS:
                try:
                    self._wait(sock, select.POLLOUT, peer, min(limit, deadline))
                    code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
                except ChannelTimeout:
                    if deadline <= limit:
                        raise
                    code = errno.ETIMEDOUT
            if code:
                raise OSError(code, os.strerror(code))
            return make_connection(sock, self._tls, server_side=False)
        except BaseException:
            sock.close()
            raise

    def _shake_hands(self, sock: Connection, peer: int, handshake: Dialing, deadline: float) -> None:
        """Raises OSError if the listener hangs up."""
        while isinstance(sock, TlsSocket) and not sock.shake_hands():
            self._wait(sock, select.POLLIN, peer, deadline)
        sock.send(with_length(handshake.hello(self._read_frame(sock, peer, deadline))))  # a new socket has room
        handshake.check(self._read_frame(sock, peer, deadline))

    def _read_frame(self, sock: Connection, peer: int, deadline: float) -> bytes:
        data, size = b"", LENGTH.size
        while len(data) < size:
            try:
                part = sock.recv(size - len(data))
            except BlockingIOError:
                self._wait(sock, select.POLLIN, peer, deadline)
                continue
            data += part
            if len(data) == LENGTH.size:
                size += LENGTH.unpack(data)[0]
            if not part or size > LENGTH.size + MAX_HANDSHAKE_BYTES:
                raise ConnectionResetError
        return data[LENGTH.size :]

    def _wait(self, sock: Connection, events: int, peer: int, deadline: float) -> None:
        poller = select.poll()
        poller.register(sock, events)
        while not sleep_on(poller, min(deadline, time.monotonic() + _LOSS_CHECK_SECONDS)):
            self._check(peer, deadline)

    def _check(self, peer: int, deadline: float = math.inf) -> None:
        if self._peers.unreachable(peer):
            raise ChannelClosed(peer)
        if time.monotonic() > deadline:
            raise ChannelTimeout
