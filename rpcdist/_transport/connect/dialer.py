"""Connecting to a peer, up to the end of the handshake."""

import errno
import os
import select
import socket
import time
from collections.abc import Callable
from typing import Any

from rpcdist._base.errors import AuthenticationError, RpcdistError
from rpcdist._membership.peer_table import PeerTable
from rpcdist._transport.busy_poll import sleep_on
from rpcdist._transport.connect.handshake import MAX_HANDSHAKE_BYTES, Credentials, Dialing
from rpcdist._transport.connect.socket_options import drop_pacing_on_loopback
from rpcdist._transport.connect.tls import TlsContexts, TlsSocket, is_refusal
from rpcdist._transport.data.channel import ChannelClosed, ChannelTimeout, DataChannel

_RETRY_SECONDS = 0.005
_MAX_HANG_UPS = 200


class Dialer:
    """Any thread may touch it. `wrap` and `discard` make and end the lanes, so that a loss aborts a dial too."""

    def __init__(self, peers: PeerTable, credentials: Credentials, tls: TlsContexts | None, timeout: float) -> None:
        self.dialed: set[Any] = set()  # every address so far
        self._peers = peers
        self._credentials = credentials
        self._tls = tls
        self._timeout = timeout

    def dial(
        self,
        peer: int,
        purpose: bytes,
        deadline: float,
        wrap: Callable[[socket.socket, int], DataChannel],
        discard: Callable[[DataChannel], None],
    ) -> DataChannel:
        member = self._peers.members[peer]
        where = f"{member.info} at {member.endpoint.host} port {member.endpoint.port}"
        began, hang_ups = time.monotonic(), 0
        while True:
            channel = None
            try:
                try:
                    sock, address = self._new_socket(peer)
                    channel = wrap(sock, peer)
                    channel.deadline = deadline
                    self._connect(channel, sock, address)
                    if _shake_hands(channel, Dialing(self._credentials, peer, purpose, where), where):
                        made, channel = channel, None
                        return made
                finally:
                    if channel is not None:
                        discard(channel)
                # A busy listener drops slow handshakes, and a dead one refuses the next connection.
                hang_ups += 1
                if hang_ups >= _MAX_HANG_UPS and time.monotonic() - began > self._timeout:
                    raise ConnectionAbortedError("it hangs up on every handshake")
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE):  # our trouble, not the peer's
                    raise RpcdistError(f"Cannot connect to {where}: {error}. Raise `ulimit -n`.") from error
                if not self._peers.unreachable(peer):
                    me = self._peers.infos[self._peers.rank]
                    self._peers.report_suspect(peer, f"{me} could not connect to {where}: {error}")
                raise ChannelClosed(peer) from error
            time.sleep(_RETRY_SECONDS)

    def _new_socket(self, peer: int) -> tuple[socket.socket, Any]:
        endpoint = self._peers.members[peer].endpoint
        if self._peers.is_local(peer):
            return socket.socket(socket.AF_UNIX), f"\0{endpoint.unix_name}"
        family, _, _, _, address = socket.getaddrinfo(endpoint.host, endpoint.port, type=socket.SOCK_STREAM)[0]
        sock = socket.socket(family)
        drop_pacing_on_loopback(sock, str(address[0]))
        return sock, address

    def _connect(self, channel: DataChannel, sock: socket.socket, address: Any) -> None:
        self.dialed.add(address)
        limit = time.monotonic() + self._timeout
        while (code := sock.connect_ex(address)) == errno.EAGAIN:  # a Unix socket's backlog is full
            if time.monotonic() > channel.deadline:
                raise ChannelTimeout
            if self._peers.unreachable(channel.peer):  # an abort does not reach a socket that is not connected
                raise ChannelClosed(channel.peer)
            time.sleep(_RETRY_SECONDS)
        if code == errno.EINPROGRESS:
            if _wait_for(channel, select.POLLOUT, min(limit, channel.deadline)):
                code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            elif channel.deadline <= limit:
                raise ChannelTimeout
            else:
                code = errno.ETIMEDOUT
        if code:
            raise OSError(code, os.strerror(code))
        if self._tls and sock.family != socket.AF_UNIX:
            channel.secure(self._tls)


def _shake_hands(channel: DataChannel, handshake: Dialing, where: str) -> bool:
    """False if the listener hung up."""
    try:
        while isinstance(channel.sock, TlsSocket) and not channel.sock.shake_hands():
            if not _wait_for(channel, select.POLLIN, channel.deadline):
                raise ChannelTimeout
        channel.send_frame(handshake.hello(channel.receive_frame(MAX_HANDSHAKE_BYTES)))
        handshake.check(channel.receive_frame(MAX_HANDSHAKE_BYTES))
    except (ChannelClosed, OSError) as error:
        cause = error.__cause__ if isinstance(error, ChannelClosed) else error
        if is_refusal(cause):
            raise AuthenticationError(
                f"TLS with {where} failed: {cause}. Each worker's certificate must be current, valid for both "
                "clients and servers, and signed by the other's RPCDIST_TLS_CA."
            ) from None
        return False
    return True


def _wait_for(channel: DataChannel, events: int, deadline: float) -> bool:
    poller = select.poll()
    poller.register(channel.sock, events)
    return sleep_on(poller, deadline)
