"""One contract for data channels over shared memory, TCP and TLS."""

import gc
import socket
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import trustme

from rpcdist._base.config import Tls
from rpcdist._transport.busy_poll import SpinWaiter
from rpcdist._transport.connect.tls import TlsContexts
from rpcdist._transport.data.channel import ChannelClosed, ChannelSettings, ChannelTimeout, DataChannel
from rpcdist._transport.data.paths import shm
from rpcdist._wire.buffers.view import BufferView
from tests.transport.certificates import issue

CHUNK = 64 * 1024


def connected(kind, directory):
    if kind.startswith("shm"):
        return socket.socketpair()
    with socket.create_server(("127.0.0.1", 0)) as server:
        near, far = socket.create_connection(server.getsockname()), server.accept()[0]
    if kind == "tls":
        authority = trustme.CA()
        contexts = TlsContexts(Tls(*issue(authority, authority, directory).values()))
        near, far = contexts.secure(near, False), contexts.secure(far, True)
        while not all([near.shake_hands(), far.shake_hands()]):
            pass
    return near, far


@pytest.fixture(params=["shm", "shm without budget", "tcp", "tls"])
def channels(request, tmp_path, monkeypatch):
    settings = ChannelSettings(CHUNK, SpinWaiter(True))
    if "without" in request.param:
        monkeypatch.setattr(shm, "_BUDGET_BYTES", 0)
    pair = [DataChannel(sock, 1 - end, settings) for end, sock in enumerate(connected(request.param, tmp_path))]
    for channel in pair:
        channel.deadline = time.monotonic() + 60
    yield pair
    for channel in pair:
        channel.close()


def noise(nbytes, seed):
    return np.random.default_rng(seed).integers(0, 256, nbytes, np.uint8)


def test_a_closed_channel_is_freed_without_the_garbage_collector(channels):
    channels[0].send_view(BufferView(noise(CHUNK, 0)), 0, CHUNK)
    gc.disable()
    try:
        channels[0].close()
        channels[0].close()
        closed = weakref.ref(channels.pop(0))
        assert closed() is None
    finally:
        gc.enable()


def test_both_ends_may_send_everything_before_they_receive(channels):
    sizes = [edge + step for edge in (1, 16 * 1024, CHUNK, 4 * CHUNK) for step in (-1, 0, 1)] + [9 << 20]

    def exchange(channel):
        for size in sizes:
            channel.send_view(BufferView(noise(2 * size, channel.peer)[::2]), 0, size)
            channel.send_frame(noise(size % 100_000, channel.peer).tobytes())
        for size in sizes:
            place = np.zeros(size, np.uint8)
            channel.receive_into(BufferView(place[::-1] if size % 2 else place), 0, size)
            assert np.array_equal(place[::-1] if size % 2 else place, noise(2 * size, 1 - channel.peer)[::2])
            assert channel.receive_frame() == noise(size % 100_000, 1 - channel.peer).tobytes()
        channel.flush()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(exchange, channels))
    assert channels[0].bytes_sent == channels[1].bytes_received > sum(sizes)


def test_a_frame_that_arrived_with_the_end_of_a_chunk_is_read_without_more_traffic(channels):
    near, far = channels
    near.sock.send(b"chunk" + (3).to_bytes(8, "little") + b"end")
    place = bytearray(5)
    far.receive_into(BufferView.over(place), 0, 5)
    far.deadline = time.monotonic() + 5
    assert (place, bytes(far.receive_frame())) == (b"chunk", b"end")


@pytest.mark.parametrize("aborted", [0, 1])
def test_an_abort_at_either_end_wakes_a_blocked_sender(channels, aborted):
    near, _ = channels
    near.send_view(BufferView(np.broadcast_to(np.uint8(1), 2**30)), 0, 2**30)
    assert near.send_queue
    with ThreadPoolExecutor(1) as pool:
        flushing = pool.submit(near.flush)
        channels[aborted].abort()
        if aborted:
            channels[aborted].close()  # as its driver does on ChannelClosed
        with pytest.raises(ChannelClosed):
            flushing.result()


def test_a_silent_peer_ends_in_a_timeout_and_a_closed_one_in_an_error(channels):
    near, far = channels
    near.deadline = time.monotonic() + 0.02
    with pytest.raises(ChannelTimeout):
        near.receive_frame()
    near.close()
    with pytest.raises(ChannelClosed):
        far.receive_frame()


def test_a_timeout_that_a_signal_handler_raises_is_not_taken_for_a_broken_connection(channels):
    near, _ = channels
    with mock.patch.object(near, "sock", send=mock.Mock(side_effect=TimeoutError)), pytest.raises(TimeoutError):
        near.send_frame(b"frame")
