"""What plain sockets can tell sooner, or more exactly, than gRPC."""

import enum
import errno
import select
import socket
import struct
import threading
import time

from rpcdist._base.config import Address

_SETTINGS_FRAME = b"\x00\x00\x00\x04\x00\x00\x00\x00\x00"
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + _SETTINGS_FRAME


class Answer(enum.Enum):
    NOBODY = enum.auto()  # no connection was made
    MUTE = enum.auto()  # it was accepted, then closed or left silent
    FOREIGN = enum.auto()  # what came back is not HTTP/2
    HTTP2 = enum.auto()  # gRPC answers without the GIL, so a busy coordinator counts too


def resolve(address: Address) -> list[Address]:
    """The literal addresses of a host, IPv4 first. Raises OSError."""
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except UnicodeError as error:
        raise socket.gaierror(socket.EAI_NONAME, str(error)) from None
    hosts = dict.fromkeys(str(entry[4][0]) for entry in found)
    return [Address(host, address.port) for host in sorted(hosts, key=lambda host: ":" in host)]


def route_to(address: Address) -> str:
    """This host's own address on its route to a literal address. Nothing is sent."""
    with _socket(address, socket.SOCK_DGRAM) as sock:
        sock.connect((address.host, address.port))
        return str(sock.getsockname()[0])


def check_bindable(address: Address) -> None:
    """Raise the OSError that gRPC would turn into a bare RuntimeError and a line on stderr."""
    with _socket(address, socket.SOCK_STREAM) as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind((address.host, address.port))


def probe(address: Address, seconds: float, stopped: threading.Event) -> Answer:
    """Find out what listens at a literal address."""
    deadline = time.monotonic() + seconds
    answer = Answer.NOBODY
    try:
        with _socket(address, socket.SOCK_STREAM) as sock:
            sock.setblocking(False)
            # Leave no TIME_WAIT behind: the kernel may have lent this socket the very port we wait for.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            if sock.connect_ex((address.host, address.port)) not in (0, errno.EINPROGRESS):
                return answer
            _wait(sock, select.POLLOUT, deadline, stopped)
            if sock.getpeername() == sock.getsockname():  # and in that case it connects to itself
                return answer
            answer = Answer.MUTE
            sock.send(_HTTP2_GREETING)
            head = b""
            while len(head) < 4:
                _wait(sock, select.POLLIN, deadline, stopped)
                if not (piece := sock.recv(4 - len(head))):
                    return answer
                head += piece
            return Answer.HTTP2 if head[0] == 0 and head[3] == _SETTINGS_FRAME[3] else Answer.FOREIGN
    except OSError:
        return answer


def _socket(address: Address, kind: socket.SocketKind) -> socket.socket:
    return socket.socket(socket.AF_INET6 if ":" in address.host else socket.AF_INET, kind)


def _wait(sock: socket.socket, event: int, deadline: float, stopped: threading.Event) -> None:
    poller = select.poll()
    poller.register(sock, event)
    while True:
        # The clock is read first, so that a wait for the GIL after the poll does not pass for silence.
        late = time.monotonic() >= deadline
        if poller.poll(20):
            return
        if late or stopped.is_set():
            raise TimeoutError
