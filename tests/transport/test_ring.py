"""The ring under a data channel: what it carries, how it ends, and what a peer's nonsense can do to it."""

import mmap
import os
import random
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from rpcdist import _speedups
from rpcdist._transport.busy_poll import SpinWaiter
from rpcdist._transport.data import ring
from rpcdist._transport.data.channel import (
    MOST_TRAILING_BYTES,
    ChannelClosed,
    ChannelSettings,
    ChannelTimeout,
    DataChannel,
)
from rpcdist._wire.frames import unpack

speedups = _speedups.load()
pytestmark = pytest.mark.skipif(speedups is None, reason="the compiled module is missing")

CAPACITY = 512 * 1024


def settings_with(module=speedups, may_spin=False):
    return ChannelSettings(256 * 1024, SpinWaiter(may_spin), speedups=module)


def channel_on(sock, settings):
    channel = DataChannel(sock, 0, settings)
    channel.deadline = time.monotonic() + 30
    return channel


def answer_offer(channel):
    ring.on_ring(channel, unpack(channel.receive_frame()))


def mapped_rings():
    return Path("/proc/self/maps").read_text().count("rpcdist-ring")


@pytest.fixture
def pool():
    with ThreadPoolExecutor(1) as pool:
        yield pool


@pytest.fixture
def connect(pool):
    made = []

    def connect(dialer, listener):
        near, far = map(channel_on, socket.socketpair(), (dialer, listener))
        made.extend((near, far))
        answer = pool.submit(answer_offer, far)
        ring.offer_ring(near)
        answer.result()
        return near, far

    before = mapped_rings()
    yield connect
    for channel in made:
        channel.close()
    assert mapped_rings() == before


@pytest.mark.parametrize("listener", ["spinning", "sleeping", "without the module"])
def test_frames_and_trailing_buffers_arrive_whole(connect, pool, listener):
    may_spin, module = listener == "spinning", None if "without" in listener else speedups
    near, far = connect(settings_with(may_spin=may_spin), settings_with(module, may_spin))
    assert bool(near.ring) == bool(far.ring) == bool(module)
    rng = np.random.default_rng(0)
    sizes = [edge + step for edge in (1, 8, 32 * 1024, CAPACITY - 8, CAPACITY, 900_000) for step in (-1, 0, 1)]
    messages = [[rng.bytes(size) for size in rng.choice(sizes, 3)] for _ in range(40)]

    def echo():
        for _, *buffers in messages:
            frame = bytes(far.receive_frame())
            received = far.receive_trailing([len(buffer) for buffer in buffers])
            far.send_frame(b"".join([frame, *received]))
            far.flush()

    echoing = pool.submit(echo)
    for frame, *buffers in messages:
        near.send_with_trailing(frame, buffers, sum(map(len, buffers)))
        assert near.receive_frame() == b"".join([frame, *buffers])
    echoing.result()
    assert (near.bytes_sent, near.bytes_received) == (far.bytes_received, far.bytes_sent)


def test_a_worker_makes_only_so_many_rings(connect, monkeypatch):
    monkeypatch.setattr(ring, "MOST_RINGS", 1)
    settings = settings_with()
    first, _ = connect(settings, settings_with())
    sock, other = socket.socketpair()
    with other, sock:
        ring.offer_ring(second := channel_on(sock, settings))
        assert first.ring and not second.ring
    first.close()
    assert connect(settings, settings_with())[0].ring


@pytest.mark.parametrize("end", [DataChannel.close, DataChannel.abort])
def test_what_was_sent_before_the_end_arrives(connect, pool, end):
    near, far = connect(settings_with(), settings_with())
    near.send_frame(b"last")
    first, second = pool.submit(far.receive_frame), pool.submit(far.receive_frame)
    end(near)
    assert first.result() == b"last" and isinstance(second.exception(), ChannelClosed)
    for channel in near, far:
        with pytest.raises(ChannelClosed):
            channel.send_frame(b"late")


def test_both_kinds_of_wait_end_at_the_deadline_and_on_abort(connect, pool):
    for wait in DataChannel.receive_frame, lambda channel: channel.send_frame(bytes(2 * CAPACITY)):
        near, _ = connect(settings_with(), settings_with())
        near.deadline = time.monotonic() + 0.02
        with pytest.raises(ChannelTimeout):
            wait(near)
        _, far = connect(settings_with(), settings_with())
        waiting = pool.submit(wait, far)
        far.abort()
        assert isinstance(waiting.exception(), ChannelClosed)


HALF_A_WRITE = """
import socket, sys
from tests.transport.test_ring import CAPACITY, answer_offer, channel_on, settings_with
channel = channel_on(socket.socket(fileno=int(sys.argv[1])), settings_with())
answer_offer(channel)
channel.ring.send(lambda: (print(flush=True), sys.stdin.read()), bytes(2 * CAPACITY))
"""


def test_a_peer_that_is_killed_in_the_middle_of_a_write():
    sock, other = socket.socketpair()
    command = [sys.executable, "-c", HALF_A_WRITE, str(other.fileno())]
    with other:
        peer = subprocess.Popen(command, pass_fds=[other.fileno()], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    channel = channel_on(sock, settings_with())
    with peer:
        try:
            ring.offer_ring(channel)
            assert peer.stdout.readline() == b"\n"
            peer.send_signal(signal.SIGKILL)
            with pytest.raises(ChannelClosed):
                channel.receive_frame()
        finally:
            peer.kill()
            channel.close()


def test_trailing_buffers_cannot_claim_much_memory(connect):
    near, _ = connect(settings_with(), settings_with())
    for sizes in [MOST_TRAILING_BYTES + 1], [2**40, -(2**40)]:
        with pytest.raises(ChannelClosed):
            near.receive_trailing(sizes)


def test_memory_of_the_wrong_size_is_refused():
    with open(os.memfd_create("short"), "wb") as file, pytest.raises(OSError, match="a ring has"):
        speedups.Ring(file.fileno(), False, False, ChannelClosed, 0)


def test_nonsense_in_shared_memory_gives_frames_within_the_limit_or_an_error():
    def give_up():
        raise ChannelTimeout

    rng, outcomes = random.Random(0), set()
    with open(os.memfd_create("fuzz"), "r+b") as file:
        file.truncate(speedups.RING_BYTES)
        with mmap.mmap(file.fileno(), 0) as memory:
            for _ in range(3000):
                memory[:4096] = bytes(4096)
                end = speedups.Ring(file.fileno(), rng.random() < 0.5, False, ChannelClosed, 0)
                for _ in range(4):
                    # The header's fields are 128 bytes apart, and each stream starts with a length.
                    for at in rng.sample([*range(0, 768, 128), 4096, 4096 + CAPACITY], 3):
                        value = rng.choice([0, 100, CAPACITY, 2**32, 2**63]) + rng.randrange(-9, 10)
                        memory[at : at + 8] = (value % 2**64).to_bytes(8, "little")
                    try:
                        if rng.random() < 0.5:
                            end.send(give_up, bytes(rng.choice([1, 40_000])))
                        else:
                            assert len(end.receive(give_up, 100_000)) <= 100_000
                        outcomes.add(None)
                    except (ChannelClosed, ChannelTimeout) as error:
                        outcomes.add(type(error))
                end.close()
    assert outcomes == {None, ChannelClosed, ChannelTimeout}
