"""A worker's listening sockets, and its side of each handshake."""

import asyncio
import errno
import logging
import os
import secrets
import socket
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rpcdist._base.capabilities import capability
from rpcdist._base.config import Tls
from rpcdist._base.errors import RendezvousError
from rpcdist._base.members import Endpoint
from rpcdist._transport.connect.handshake import DATA, MAX_HANDSHAKE_BYTES, Credentials, Listening
from rpcdist._transport.connect.socket_options import drop_pacing_on_loopback
from rpcdist._transport.connect.tls import Connection, TlsContexts, TlsSocket, is_refusal, make_connection
from rpcdist._transport.local_failure import local_cause
from rpcdist._wire.frames import LENGTH, with_length

logger = logging.getLogger("rpcdist")

_BACKLOG = 4096
# A worker that is dropped for either of these dials again.
_HANDSHAKE_SECONDS = 10.0
_MAX_HANDSHAKES = 512


def _machine() -> str:
    """Return an id of this boot and network namespace, which is as far as abstract Unix sockets reach."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return ""


@dataclass
class _Handshake:
    state: Listening
    timer: asyncio.TimerHandle
    greeted: bool = False
    received: bytes = b""


class Listener:
    """The joining thread binds it. From `start` on, only the I/O thread may touch it.

    Connections wait in the kernel's backlog until `start`.
    """

    def __init__(self, tls: Tls | None = None, ports: range | None = None) -> None:
        self.tls = TlsContexts(tls) if tls else None
        self.served: list[int | str] = []  # its port, and the address of any Unix socket
        self._ports = ports
        self._sockets: list[socket.socket] = []
        self._handshakes: dict[Connection, _Handshake] = {}
        self._warned = False

    def bind(self, host: str, shared_memory: bool) -> Endpoint:
        self.close()
        self._sockets.append(_listen_on_tcp(host, self._ports))
        address, port, *_ = self._sockets[0].getsockname()
        drop_pacing_on_loopback(self._sockets[0], address)
        machine, unix_name = _machine(), ""
        if shared_memory and machine and capability("shm"):
            unix_name = f"rpcdist-{secrets.token_hex(12)}"
            self._sockets.append(socket.create_server(f"\0{unix_name}", family=socket.AF_UNIX, backlog=_BACKLOG))
        self.served = [port, f"\0{unix_name}"]
        return Endpoint(host, port, unix_name, machine)

    def start(
        self,
        loop: asyncio.AbstractEventLoop,
        credentials: Credentials,
        admit: Callable[[Connection, int, bytes], None],
        prepare_thread: Callable[[], bool],
    ) -> None:
        self._loop = loop
        self._credentials = credentials
        self._admit = admit
        self._prepare_thread = prepare_thread
        for server in self._sockets:
            server.setblocking(False)
            self._watch(server)

    def stop(self) -> None:
        for sock in list(self._handshakes):
            self._end_handshake(sock).close()
        for server in self._sockets:
            asyncio.get_running_loop().remove_reader(server.fileno())
        self.close()

    def close(self) -> None:
        while self._sockets:
            self._sockets.pop().close()

    def _watch(self, server: socket.socket) -> None:
        if server in self._sockets:
            self._loop.add_reader(server.fileno(), self._accept, server)

    def _accept(self, server: socket.socket) -> None:
        try:
            plain, _ = server.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:  # out of descriptors: the socket stays readable, so stop watching it for a while
            self._warn_once(f"Cannot accept a connection yet: {local_cause(error) or error}")
            self._loop.remove_reader(server.fileno())
            self._loop.call_later(0.1, self._watch, server)
            return
        try:
            if plain.family != socket.AF_UNIX:
                plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock = make_connection(plain, self.tls, server_side=True)
        except (OSError, MemoryError):  # it has hung up already, or will dial again
            plain.close()
            return
        if len(self._handshakes) >= _MAX_HANDSHAKES:
            self._drop(next(iter(self._handshakes)))
        state = Listening(self._credentials)
        self._handshakes[sock] = _Handshake(state, self._loop.call_later(_HANDSHAKE_SECONDS, self._drop, sock))
        self._loop.add_reader(sock.fileno(), self._advance, sock)
        self._advance(sock)

    def _advance(self, sock: Connection) -> None:
        handshake = self._handshakes[sock]
        if handshake.greeted:
            self._read_hello(sock, handshake)
            return
        try:
            if isinstance(sock, TlsSocket) and not sock.shake_hands():
                return
        except OSError as error:
            if is_refusal(error):
                self._warn_once(f"Refused a connection whose TLS handshake failed: {error}")
        else:
            handshake.greeted = _send_frame(sock, handshake.state.greeting())
        if not handshake.greeted:
            self._drop(sock)

    def _read_hello(self, sock: Connection, handshake: _Handshake) -> None:
        try:
            data = sock.recv(MAX_HANDSHAKE_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._drop(sock)
            return
        received = handshake.received = handshake.received + data
        length = LENGTH.unpack_from(received)[0] if len(received) >= 8 else 0
        if length <= MAX_HANDSHAKE_BYTES and len(received) < 8 + length:
            return
        accepted = handshake.state.authenticate(received[8:])
        self._end_handshake(sock)
        if accepted is None:
            self._warn_once("Refused a connection that did not prove that it holds this job's token")
            _send_frame(sock, Listening.REFUSAL)
            sock.close()
        elif accepted[1] == DATA and not self._prepare_thread():
            _send_frame(sock, Listening.busy(accepted[2]))
            sock.close()
        elif _send_frame(sock, accepted[2]):
            self._admit(sock, accepted[0], accepted[1])
        else:
            sock.close()

    def _end_handshake(self, sock: Connection) -> Connection:
        self._handshakes.pop(sock).timer.cancel()
        self._loop.remove_reader(sock.fileno())
        return sock

    def _drop(self, sock: Connection) -> None:
        self._end_handshake(sock).close()

    def _warn_once(self, message: str) -> None:
        logger.log(logging.DEBUG if self._warned else logging.WARNING, message)
        self._warned = True


def _listen_on_tcp(host: str, ports: range | None) -> socket.socket:
    family, _, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
    listen = partial(socket.create_server, family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::")
    if ports is None:
        return listen(address)
    for port in ports:
        try:
            return listen((address[0], port, *address[2:]))
        except OSError as error:
            if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                raise
    raise RendezvousError(
        f"No port from {ports[0]} to {ports[-1]} is free on {host}. RPCDIST_PORT_RANGE needs one for each worker "
        "on a host."
    )


def _send_frame(sock: Connection, frame: bytes) -> bool:
    data = with_length(frame)
    try:
        return sock.send(data) == len(data)  # a new socket's buffer always has room
    except OSError:
        return False
