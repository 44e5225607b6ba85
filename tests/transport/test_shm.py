"""The two ends of a data channel trade the slots of their shm buffers."""

import contextlib
import os
import resource
import secrets
import socket
from collections import deque
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rpcdist
from rpcdist._api import current
from rpcdist._transport.busy_poll import SpinWaiter
from rpcdist._transport.connect import listener
from rpcdist._transport.data.channel import ChannelSettings, DataChannel
from rpcdist._transport.data.paths import shm
from rpcdist._transport.data.paths.shm import MAX_DEFERRED_ACKS, SLOTS, ShmPath
from rpcdist._wire.buffers.view import BufferView
from rpcdist.testing import Ranks, requires

pytestmark = requires("shm")


class End:
    """Sends numbered chunks, and checks those that it gets."""

    def __init__(self, sock):
        self.channel = DataChannel(sock, 0, ChannelSettings(8, SpinWaiter(False)))
        self.path = self.channel.paths[ShmPath]
        self.unread, self.sent = deque(), 0

    def send(self):
        self.sent += 1
        chunk = (id(self) + self.sent).to_bytes(8)
        _, [marker] = self.path.send(BufferView.over(chunk), 0, 8)
        self.channel.sock.send(marker)
        self.unread.append(chunk)
        return self.path._slots[shm._AT_PEER[marker[0]][0]][:8]

    def receive_from(self, other):
        slot = self.channel.receive_view(memoryview(bytearray(8)))
        assert slot == other.unread.popleft()
        self.channel.release_view()
        return slot


def open_shm(near, far):
    with pytest.raises(BlockingIOError):
        near.paths[ShmPath].open()
    assert far.paths[ShmPath].receive_view(far.read(1)[0], memoryview(b"")) is None
    assert near.paths[ShmPath].open()


@contextlib.contextmanager
def two_ends():
    ends = [End(sock) for sock in socket.socketpair()]
    try:
        for end, other in (ends, ends[::-1]):
            open_shm(end.channel, other.channel)
        yield ends
    finally:
        for end in ends:
            end.channel.close()


@given(st.lists(st.tuples(st.integers(0, 1), st.booleans(), st.integers(1, SLOTS + 1)), max_size=40))
def test_no_chunk_is_overwritten_and_each_end_can_always_send_some(steps):
    with two_ends() as ends:
        for side, sending, times in steps:
            end, other = ends[side], ends[1 - side]
            for _ in range(times):
                if not sending:
                    if other.unread:
                        end.receive_from(other)
                elif len(end.unread) < SLOTS - MAX_DEFERRED_ACKS:
                    end.send()
                elif len(end.unread) < SLOTS + MAX_DEFERRED_ACKS:  # it depends on the acks that either end has put off
                    with contextlib.suppress(BlockingIOError):
                        end.send()
                else:
                    with pytest.raises(BlockingIOError):
                        end.send()


@pytest.mark.parametrize("ahead", [1, 2, 3])
def test_an_end_writes_where_it_has_just_read(ahead):
    with two_ends() as ends:
        for end in ends * ahead:
            end.send()
        for turn in range(5 * SLOTS):
            for end, other in (ends, ends[::-1]):
                read = end.receive_from(other)
                assert end.send() == read or turn < SLOTS  # at first it has slots of its own left


@contextlib.contextmanager
def with_descriptors_left(count):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + 8, hard))
    taken = []
    try:
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(count):
            os.close(taken.pop())
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        for descriptor in taken:
            os.close(descriptor)


@pytest.mark.parametrize("left", [0, 1, 2])  # with two it takes both, but a mapping needs a third
def test_the_socket_serves_while_the_receiver_lacks_descriptors(left, monkeypatch):
    monkeypatch.setattr(shm, "_RETRY_SECONDS", 0)
    before = len(os.listdir("/dev/fd"))
    near, far = (End(sock).channel for sock in socket.socketpair())
    place = memoryview(bytearray(8))
    with contextlib.closing(near), contextlib.closing(far):
        near.send_view(BufferView.over(b"refusing"), 0, 8)
        near.flush()
        with with_descriptors_left(left):
            assert far.receive_view(place) is place and place == b"refusing"
        assert not near.paths[ShmPath].open()
        assert len(os.listdir("/dev/fd")) == before + 2
        near.send_view(BufferView.over(b"offering"), 0, 8)
        near.flush()
        assert far.receive_view(place) is place and place == b"offering"
        near.send_view(BufferView.over(b"accepted"), 0, 8)
        near.flush()
        assert far.receive_view(place) == b"accepted" != place


def join_as_another_host():
    listener._machine = lambda: f"of rank {os.environ['RANK']}"
    with rpcdist.init_rpc() as agent:
        x = np.arange(5 << 20)
        assert np.array_equal(rpcdist.rpc_sync(1 - agent.rank, np.negative, (x,)), -x)
        assert np.array_equal(rpcdist.world().all_reduce(x), 2 * x)
        return [current.get().peers.is_local(rank) for rank in range(2)]


def test_workers_on_different_hosts_talk_over_tcp():
    with Ranks(2, join=False) as ranks:
        assert ranks.run(join_as_another_host) == [[True, False], [False, True]]


def join_as_a_clone():
    """The last rank names a Unix socket that the others cannot reach, though all have one boot id."""
    if os.environ["RANK"] == "2":
        bind = listener.Listener.bind
        listener.Listener.bind = lambda *args, **kwargs: replace(bind(*args, **kwargs), unix_name=secrets.token_hex())
    with rpcdist.init_rpc() as agent:
        x = np.arange(5 << 20)
        assert current.get().peers.is_local(2)
        assert np.array_equal(rpcdist.rpc_async((agent.rank + 1) % 3, np.negative, (x,)).wait(), -x)
        assert np.array_equal(rpcdist.world().all_reduce(x), 3 * x)
        assert np.array_equal(rpcdist.world().broadcast(x + agent.rank, 0), x)
        assert np.array_equal(rpcdist.world().all_gather(x + agent.rank), [x, x + 1, x + 2])
        return len(rpcdist.workers())


@pytest.mark.slow
def test_a_unix_socket_that_cannot_be_reached_falls_back_on_tcp():
    with Ranks(3, join=False) as ranks:
        assert ranks.run(join_as_a_clone) == [3, 3, 3]
