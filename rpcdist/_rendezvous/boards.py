"""Boards: where rank 0 posts its coordinator's address, in jobs that have no agreed host and port."""

import json
import socket
from typing import Any, Protocol

from rpcdist._base.config import Address
from rpcdist._base.mpi import MpiWorld

_NOTE_BYTES = 512


class Board(Protocol):
    """Only the thread that joins may touch it. No method waits for another worker."""

    description: str  # completes "rank 0 has not posted its address ..."

    def host(self) -> str:
        """For rank 0: an address of its own that the others can reach."""

    def post(self, address: Address) -> None: ...

    def read(self) -> Address | None:
        """None until rank 0 has posted."""


class MpiBoard:
    description = "over MPI"

    def __init__(self, world: MpiWorld) -> None:
        self._comm = world.comm
        self._address: Address | None = None
        self._hostnames = set(self._comm.allgather(socket.gethostname()))

    def host(self) -> str:
        return "127.0.0.1" if len(self._hostnames) == 1 else socket.gethostname()

    def post(self, address: Address) -> None:
        for rank in range(1, self._comm.size):
            self._comm.Send(json.dumps([address.host, address.port]).encode().ljust(_NOTE_BYTES), rank)

    def read(self) -> Address | None:
        if self._address is None and self._comm.Iprobe(0, 0):
            note: Any = bytearray(_NOTE_BYTES)
            self._comm.Recv(note, 0, 0)
            self._address = Address(*json.loads(note))
        return self._address
