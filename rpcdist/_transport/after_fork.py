"""Drops the connections that a forked child inherits. Held open, they would hide the parent's death.

Sockets are found by their addresses, since gRPC does not expose its descriptors.
"""

import os
import socket
import stat
from collections.abc import Collection
from typing import Any


def cut_sockets(served: Collection[int | str], dialed: Collection[Any]) -> None:
    """Drop every socket that is bound to one of `served` (ports, Unix addresses) or connected to `dialed`.

    Each descriptor stays taken, by /dev/null, so that an inherited object that closes it harms no other file.
    """
    peers = set(map(_plain, dialed))
    nothing = os.open(os.devnull, os.O_RDWR)
    try:
        for descriptor in map(int, os.listdir("/dev/fd")):
            local, peer = _addresses(descriptor)
            if (local[1] if isinstance(local, tuple) else local) in served or peer in peers:
                os.dup2(nothing, descriptor, inheritable=False)
    finally:
        os.close(nothing)


def _addresses(descriptor: int) -> tuple[Any, Any]:
    local = peer = None
    try:
        if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            # With SOCK_NONBLOCK, Python does not change the descriptor's flags, which the parent shares.
            sock = socket.socket(type=socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0), fileno=descriptor)
            try:
                local = _plain(sock.getsockname())
                peer = _plain(sock.getpeername())
            finally:
                sock.detach()
    except OSError:
        pass
    return local, peer


def _plain(address: Any) -> Any:
    if isinstance(address, tuple):
        return str(address[0]).removeprefix("::ffff:"), address[1]  # gRPC reaches IPv4 through IPv6 sockets
    return os.fsdecode(address)
