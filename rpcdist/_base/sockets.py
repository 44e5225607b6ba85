"""Addresses and ports, as plain sockets see them."""

import contextlib
import errno
import socket

from rpcdist._base.config import Address, is_wildcard


def is_shortage(error: BaseException | None) -> bool:
    """Whether this process lacked a descriptor, memory or a thread, which says nothing about the other end."""
    if isinstance(error, OSError):
        return error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and "start new thread" in str(error))


def require_descriptors(count: int) -> None:
    """Raise OSError unless this process can open that many more."""
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(socket.socket(socket.AF_UNIX))


def resolve(address: Address) -> list[Address]:
    """The literal addresses of a host, IPv4 first. Raises OSError."""
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except UnicodeError as error:
        raise socket.gaierror(socket.EAI_NONAME, str(error)) from None
    hosts = dict.fromkeys(str(entry[4][0]) for entry in found)
    return [Address(host, address.port) for host in sorted(hosts, key=lambda host: ":" in host)]


def from_here(address: Address) -> Address:
    """Return the address to connect to from this host: loopback for a wildcard, and otherwise the same one."""
    # Also for "::", which takes both families: containers often have IPv6 sockets, but no ::1.
    return Address("127.0.0.1", address.port) if is_wildcard(address.host) else address


def route_to(address: Address) -> str:
    """This host's own address on its route to a literal address. Nothing is sent."""
    with socket_for(address, socket.SOCK_DGRAM) as sock:
        sock.connect((address.host, address.port))
        return str(sock.getsockname()[0])


def bind_to(address: Address) -> socket.socket:
    sock = socket_for(address, socket.SOCK_STREAM)
    try:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind((address.host, address.port))
    except BaseException:
        sock.close()
        raise
    return sock


def check_bindable(address: Address) -> None:
    """Raise the OSError that gRPC would turn into a bare RuntimeError and a line on stderr."""
    bind_to(address).close()


def is_own(address: Address) -> bool:
    """Whether a literal address may be this host's."""
    try:
        check_bindable(Address(address.host, 0))
    except OSError as error:
        return error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
    return True


def socket_for(address: Address, kind: socket.SocketKind) -> socket.socket:
    return socket.socket(socket.AF_INET6 if ":" in address.host else socket.AF_INET, kind)
