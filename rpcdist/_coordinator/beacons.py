"""Finding the coordinators on this host, whose ports are often picked by a launcher or at random.

Each binds an abstract Unix socket whose name holds its address. Linux lists those names, and forgets each with
its process, so nothing is left behind. Nobody can connect to the socket.
"""

import contextlib
import os
import re
import socket
from collections.abc import Iterator
from pathlib import Path

from rpcdist._base.config import Address


@contextlib.contextmanager
def beacon(address: Address, first_port: int) -> Iterator[None]:
    """`first_port` is the one that the job was told to meet at, or 0."""
    with socket.socket(socket.AF_UNIX) as sock:
        with contextlib.suppress(OSError):  # not Linux
            sock.bind(f"\0{_prefix()}{address.host}/{address.port}/{first_port}")
        yield


def local_coordinators(first_port: int | None = None) -> list[Address]:
    """This user's, by port; with `first_port`, only those of jobs that met there."""
    try:
        listing = Path("/proc/net/unix").read_text(errors="replace")
    except OSError:
        return []
    found = re.findall(rf" @{_prefix()}([0-9a-f.:]+)/([0-9]{{1,5}})/{first_port or '[0-9]+'}$", listing, re.MULTILINE)
    return sorted((Address(host, int(port)) for host, port in found), key=lambda address: address.port)


def _prefix() -> str:
    return f"rpcdist-coordinator/{os.getuid()}/"
