"""Messages between the test's process and a rank."""

import io
import socket
import struct
from types import CellType, FunctionType
from typing import Any

import cloudpickle

from rpcdist._wire.serialize.functions import reduce_cell, reduce_definition

_LENGTH = struct.Struct("!Q")


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """As in a remote call, a closure sees the globals of its module on the rank, and not a copy of the test's."""

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is CellType:
            return reduce_cell(obj)
        if type(obj) is FunctionType and (reduced := reduce_definition(obj, same_script=False)) is not None:
            return reduced
        return super().reducer_override(obj)


def dumps(value: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


def send(sock: socket.socket, message: bytes) -> None:
    sock.sendall(_LENGTH.pack(len(message)) + message)


def receive(sock: socket.socket) -> bytearray:
    """The next message. Raises EOFError if the other end has gone."""
    return _read(sock, _LENGTH.unpack(_read(sock, _LENGTH.size))[0])


def _read(sock: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        try:
            count = sock.recv_into(rest)
        except ConnectionError:
            count = 0
        if not count:
            raise EOFError
        rest = rest[count:]
    return data
