"""Address stores: where rank 0 publishes its coordinator's address, in jobs that have no port of their own.

A record may outlive its run, so it is only a hint. It names the coordinator's instance, and a worker that does not
find that instance there reads the store again. Records are signed, since anyone can write to torch's store, and could
otherwise lead the workers through a relay and so get on the job's network path.
"""

import contextlib
import hmac
import json
import os
import secrets
import socket
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol, Self

from rpcdist._base.auth import auth_mac
from rpcdist._base.config import Address
from rpcdist._base.mpi import MpiWorld

_RECORD_BYTES = 4096
_MOST_HOSTS = 16


@dataclass(frozen=True, slots=True)
class AddressRecord:
    hosts: tuple[str, ...]  # ways to reach rank 0's host, the best first
    port: int
    instance: bytes
    signed: bool = True  # with the reader's token

    def encode(self, token: bytes) -> bytes:
        place = json.dumps({"hosts": self.hosts[:_MOST_HOSTS], "port": self.port, "id": self.instance.hex()}).encode()
        return place + b"\n" + _signature(token, place)

    @classmethod
    def decode(cls, data: bytes | None, token: bytes) -> Self | None:
        place, _, signature = (data or b"").partition(b"\n")
        signed = hmac.compare_digest(signature.strip(), _signature(token, place))
        try:
            fields = json.loads(place)
            record = cls(tuple(map(str, fields["hosts"])), int(fields["port"]), bytes.fromhex(fields["id"]), signed)
        except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError):
            return None
        return record if record.hosts and 0 < record.port < 65536 else None


def _signature(token: bytes, place: bytes) -> bytes:
    return auth_mac(token, b"post", place).hex().encode()


class AddressStore(Protocol):
    """Only the thread that joins may touch it. No method waits for another worker; failures are OSError."""

    description: str  # completes "rank 0 has not posted its address ..."
    near: Address | None  # an address that every worker can reach, if one is known

    def publish(self, data: bytes) -> Callable[[], None] | None:
        """Store the record. This may return a function that removes it, which any thread may call."""

    def read(self) -> bytes | None:
        """Return the latest record, if there is one."""


class MpiAddressStore:
    description = "over MPI"

    def __init__(self, world: MpiWorld) -> None:
        self._comm = world.comm
        self._data: bytes | None = None
        one_host = len(set(self._comm.allgather(socket.gethostname()))) == 1
        self.near = Address("127.0.0.1", 1) if one_host else None

    def publish(self, data: bytes) -> None:
        for rank in range(1, self._comm.size):
            self._comm.Send(data, rank)

    def read(self) -> bytes | None:
        if self._data is None and self._comm.rank != 0 and self._comm.Iprobe(0, 0):
            buffer: Any = bytearray(b" " * _RECORD_BYTES)
            self._comm.Recv(buffer, 0, 0)
            self._data = bytes(buffer)
        return self._data


class FileAddressStore:
    """Writes beside the given path, which torch may be using for a store of its own."""

    near: Address | None = None

    def __init__(self, path: Path, *, moved: bool = False) -> None:
        """A coordinator that has taken over has a file of its own, which only newcomers and clients read."""
        self._path = path.with_name(path.name + (".rpcdist-moved" if moved else ".rpcdist"))
        self.description = f"in {self._path}, which every host must see"

    def publish(self, data: bytes) -> Callable[[], None]:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = self._path.with_name(f".rpcdist-{secrets.token_hex(8)}")
        try:
            draft.write_bytes(data)
            draft.replace(self._path)
        finally:
            draft.unlink(missing_ok=True)
        return partial(self._remove, data)

    def read(self) -> bytes | None:
        try:
            # NFS remembers that a file was missing until its directory is opened again.
            with contextlib.suppress(PermissionError):
                os.close(os.open(self._path.parent, os.O_RDONLY))
            with self._path.open("rb") as file:
                return file.read(_RECORD_BYTES)
        except FileNotFoundError:
            return None

    def _remove(self, data: bytes) -> None:
        with contextlib.suppress(OSError):
            if self.read() == data:
                self._path.unlink()
