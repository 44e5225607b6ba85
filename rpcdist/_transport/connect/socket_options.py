"""Options for TCP sockets."""

import contextlib
import ipaddress
import socket


def drop_pacing_on_loopback(sock: socket.socket, host: str) -> None:
    """Call this before connecting or accepting. Loopback has no congestion, and BBR's pacing halves its speed."""
    with contextlib.suppress(OSError, AttributeError, ValueError):
        if ipaddress.ip_address(host).is_loopback:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
