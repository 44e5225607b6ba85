"""Makes a grpc.aio server without letting a shortage of descriptors crash the process.

The first server in a process starts gRPC's poller, which makes a socket pair. If that fails, gRPC dereferences a null
pointer. A check beforehand would leave a gap of many milliseconds, so the pair is made here and handed to gRPC.
"""

import socket
import threading
from types import SimpleNamespace
from typing import Any

import grpc
from grpc._cython import cygrpc

_lock = threading.Lock()


def new_server(**arguments: Any) -> Any:
    """Like `grpc.aio.server`, but raises OSError if descriptors are short."""
    spare = [socket.socketpair()]
    with _lock:
        socket_pair = {"socketpair": lambda: spare.pop() if spare else socket.socketpair()}
        cygrpc.socket = SimpleNamespace(**vars(socket) | socket_pair)
        try:
            return grpc.aio.server(**arguments)
        finally:
            cygrpc.socket = socket
            for unused in spare.pop() if spare else ():
                unused.close()
