"""Whatever the system allows, a pipe of pages behaves as `send` does."""

import contextlib
import errno
import itertools
import os
import select
import socket

import numpy as np
import pytest

from rpcdist._transport.data.paths import splice
from rpcdist._transport.data.paths.splice import PagePipe
from tests.interrupts import is_interrupted
from tests.transport.test_data_channel import connected


def refuse(*args):
    raise PermissionError(errno.EPERM, "not here")


OBSTACLES = {
    "none": (),
    "no vmsplice": (splice, "_vmsplice", None),
    "vmsplice refused": (splice, "_vmsplice", lambda *args: -1),
    "splice refused": (os, "splice", refuse),
    "no large pipe": (splice.fcntl, "fcntl", refuse),
    "no descriptor": (os, "pipe", refuse),
}


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_one_pipe_serves_several_sockets_that_fill_up(obstacle, monkeypatch):
    if OBSTACLES[obstacle]:
        monkeypatch.setattr(*OBSTACLES[obstacle], raising=False)
    pipe, pairs = PagePipe(), dict(connected("tcp", None) for _ in range(2))
    data = {near: np.random.default_rng(near.fileno()).bytes((9 << 20) + 1) for near in pairs}
    unsent = {near: memoryview(data[near]) for near in pairs}
    received = {far: bytearray() for far in pairs.values()}
    full = 0
    try:
        for near in pairs:
            near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 100_000)
            near.setblocking(False)
        while waiting := [far for near, far in pairs.items() if len(received[far]) < len(data[near])]:
            for near in pairs:
                try:
                    while unsent[near]:
                        unsent[near] = unsent[near][pipe.send(near, unsent[near]) :]
                except BlockingIOError:
                    full += 1
            for far in select.select(waiting, [], [], 30)[0]:
                received[far] += far.recv(1 << 20)
    finally:
        pipe.close()
        for sock in (*pairs, *received):
            sock.close()
    assert full and all(received[far] == data[near] for near, far in pairs.items())


def test_ctrl_c_at_any_step_neither_hangs_nor_leaves_bytes_for_another_socket():
    for step in itertools.count():
        pipe, (first, first_far), (second, second_far) = PagePipe(), connected("tcp", None), connected("tcp", None)
        with first, first_far, second, second_far, contextlib.closing(pipe):
            interrupted = is_interrupted(step, pipe.send, first, memoryview(b"first"))
            assert pipe.send(second, memoryview(b"second")) == 6
            assert second_far.recv(100) == b"second"
        if not interrupted:
            break
    assert step
