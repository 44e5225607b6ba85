"""Chunk batches that the receiver copies out of the sender's memory. Any system lets a process read its own."""

import itertools
import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rpcdist._runtime.pools import transfer_pool
from rpcdist._transport.busy_poll import SpinWaiter
from rpcdist._transport.data.channel import ChannelClosed, ChannelSettings, DataChannel
from rpcdist._transport.data.paths import cma
from rpcdist._transport.data.paths.shm import ShmPath
from rpcdist._wire.buffers.view import BufferView
from rpcdist.testing import requires
from tests.interrupts import is_interrupted
from tests.programs import ROOT
from tests.transport.test_shm import open_shm

pytestmark = requires("shm")

CHUNK = 64 * 1024
LEAST = cma.MIN_BATCH_CHUNKS * CHUNK


def channel_on(sock, **options):
    channel = DataChannel(sock, 0, ChannelSettings(CHUNK, SpinWaiter(False), **options))
    channel.deadline = time.monotonic() + 60
    return channel


def uses_cma(channel):
    return channel.paths[cma.CmaPath].enabled


@pytest.fixture
def pair():
    made = []

    def make(**options):
        made.extend(channel_on(sock, **options) for sock in socket.socketpair())
        return made

    yield make
    for channel in made:
        channel.close()
    transfer_pool.drain(10)


def in_page(nbytes, offset=0):
    memory = np.zeros(nbytes + 8192, np.uint8)
    return memory[-memory.ctypes.data % 4096 + offset :][:nbytes]


def noise(nbytes):
    data = in_page(nbytes)
    data[:] = np.random.default_rng(nbytes).integers(0, 256, nbytes, np.uint8)
    return data


def move(near, far, data, place):
    """Returns whether the data went by CMA: then the receiver needs nothing more from the sender."""
    near.send_view(BufferView(data), 0, len(data))
    near.send_frame(b"end")
    with ThreadPoolExecutor(1) as pool:
        flushing = pool.submit(near.flush)
        far.receive_into(BufferView(place), 0, len(place))
        assert far.receive_frame() == b"end"
        flushing.result()
    assert np.array_equal(place, data)
    assert near.bytes_sent == far.bytes_received
    return not any(np.any(slot) for slot in far.paths[ShmPath]._slots)


@pytest.mark.parametrize("spare_core", [False, True])
@pytest.mark.parametrize("nbytes", [LEAST - 1, LEAST, LEAST + 1, (4 << 20) - 1, 4 << 20, (33 << 20) + 1])
def test_a_long_batch_bypasses_shm(pair, nbytes, spare_core):
    data = noise(nbytes)
    data.flags.writeable = False
    near, far = pair(spare_core=spare_core)
    open_shm(near, far)
    assert move(near, far, data, in_page(nbytes)) == (nbytes >= LEAST)


@pytest.mark.parametrize("place", [lambda n: in_page(2 * n)[::2], lambda n: in_page(n, 4)], ids=["strided", "aliased"])
def test_a_batch_that_does_not_suit_its_place_goes_through_shm(pair, place):
    near, far = pair()
    assert not move(near, far, noise(9 * CHUNK), place(9 * CHUNK))
    assert uses_cma(near) and uses_cma(far)


def test_a_receiver_that_refuses_cma_is_not_asked_again(pair):
    near, far = pair(direct_copy=False)
    assert not move(near, far, noise(9 * CHUNK), in_page(9 * CHUNK))
    assert not uses_cma(near) and not uses_cma(far)


@pytest.mark.parametrize("spare_core", [False, True])
@pytest.mark.parametrize("failing", [0, 2, 3])
def test_a_batch_that_cannot_all_be_read_goes_through_shm(pair, monkeypatch, spare_core, failing):
    data, read = noise(8 << 20), cma._read
    hole = data.ctypes.data + failing * (2 << 20)

    def read_but_for_the_hole(pid, target, source, nbytes):
        return read(pid, target, 0 if source <= hole < source + nbytes else source, nbytes)

    monkeypatch.setattr(cma, "_read", read_but_for_the_hole)
    assert not move(*pair(spare_core=spare_core), data, in_page(len(data)))


@pytest.mark.parametrize("give_up", [DataChannel.abort, DataChannel.close])
@pytest.mark.parametrize("while_copying", [False, True])
def test_memory_that_the_sender_took_back_is_never_accepted(pair, monkeypatch, give_up, while_copying):
    near, far = pair()
    data, read = noise(LEAST), cma._read
    open_shm(near, far)
    near.send_view(BufferView(data), 0, LEAST)
    inherited = near.paths[ShmPath].acks_in.dup()  # as a child has it between fork and exec

    def take_back():
        give_up(near)
        data[:] = 0

    def read_too_late(pid, target, source, nbytes):
        if nbytes == LEAST:
            take_back()
        return read(pid, target, source, nbytes)

    if while_copying:
        monkeypatch.setattr(cma, "_read", read_too_late)
    else:
        take_back()
    with inherited, pytest.raises(ChannelClosed):
        far.receive_into(BufferView(in_page(LEAST)), 0, LEAST)
    assert near.paths[cma.CmaPath]._cookie is not None


def test_nothing_is_written_after_ctrl_c_at_any_step(monkeypatch):
    data, read = noise(8 << 20), cma._read
    writing = []

    def read_slowly(*args):
        if threading.current_thread() is not threading.main_thread():
            writing.append(True)
            time.sleep(0.02)
            writing.pop()
        return read(*args)

    monkeypatch.setattr(cma, "_read", read_slowly)
    for step in itertools.count():
        shared = cma._SharedRead(os.getpid(), in_page(len(data)).data, data.ctypes.data, len(data))
        interrupted = is_interrupted(step, shared.run)
        assert not writing
        transfer_pool.drain(10)
        if not interrupted:
            break
    assert step > 20


def send_from_a_child(sock):
    channel = channel_on(sock)
    channel.send_view(BufferView(noise(9 * CHUNK)), 0, 9 * CHUNK)
    channel.flush()
    os._exit(uses_cma(channel))


def receive_from_a_child(far, denied):
    channel, place = channel_on(far), in_page(9 * CHUNK)
    if denied and not os.geteuid():
        os.seteuid(65534)  # root may read any process
    channel.receive_into(BufferView(place), 0, len(place))
    assert np.array_equal(place, noise(len(place)))
    assert not uses_cma(channel) and os.wait()[1] == 0


def with_the_wrong_process_named():
    """Both ends of a socket pair name the process that made it, and a fork has the same addresses."""
    near, far = socket.socketpair()
    if not os.fork():
        send_from_a_child(near)
    receive_from_a_child(far, denied=False)


def with_a_sender_that_forbids_reading():
    name = f"\0rpcdist-test-{os.getpid()}"
    noise(1)  # imports what it needs while it may
    with socket.create_server(name, family=socket.AF_UNIX) as server:
        if not os.fork():
            assert cma.ctypes.CDLL(None).prctl(4, 0, 0, 0, 0) == 0  # PR_SET_DUMPABLE
            near = socket.socket(socket.AF_UNIX)
            near.connect(name)
            send_from_a_child(near)
        receive_from_a_child(server.accept()[0], denied=True)


@pytest.mark.parametrize("program", [with_the_wrong_process_named, with_a_sender_that_forbids_reading])
def test_shm_takes_over_where_the_system_does_not_show_the_sender(program):
    code = f"from {__name__} import *; {program.__name__}()"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
