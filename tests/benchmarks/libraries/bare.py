"""The baselines: plain code, with no library."""

import os
import socket
import time

import numpy as np

from tests.benchmarks import timing

ADDRESS = "127.0.0.1", int(os.environ["MASTER_PORT"])


def connect():
    if timing.rank() == 0:
        with socket.create_server(ADDRESS) as server:
            return server.accept()[0]
    for _ in range(1000):
        try:
            return socket.create_connection(ADDRESS)
        except ConnectionRefusedError:
            time.sleep(0.01)
    raise TimeoutError("rank 0 does not listen")


def copy(case, sock):
    if timing.rank():
        return None
    source, target = timing.pattern(case.nbytes), np.empty(case.nbytes // 4, np.float32)
    return timing.median_seconds(case, lambda: np.copyto(target, source))


def exchange(case, sock, data):
    def ask():
        sock.sendall(data)
        assert sock.recv(1)

    def answer():
        assert sock.recv_into(data, 0, socket.MSG_WAITALL) == data.nbytes
        sock.sendall(b"!")

    return timing.median_seconds(case, answer if timing.rank() else ask)


def stream(case, sock):
    return exchange(case, sock, timing.pattern(case.nbytes).view(np.uint8))


def ping(case, sock):
    return exchange(case, sock, np.zeros(1, np.uint8))


if __name__ == "__main__":
    with connect() as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for case in timing.assigned():
            timing.report(case, globals()[case.work](case, sock))
