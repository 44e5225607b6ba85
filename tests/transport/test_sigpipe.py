"""No write to a closed connection raises SIGPIPE. A handler stands in for the default, which would end the tests."""

import contextlib
import signal
import socket

import pytest

from rpcdist._transport.busy_poll import SpinWaiter
from rpcdist._transport.connect.tls import make_connection
from rpcdist._transport.data.channel import ChannelClosed, ChannelSettings, DataChannel
from rpcdist._wire.buffers.view import BufferView
from rpcdist.testing import requires
from tests.transport.test_data_channel import CHUNK, connected
from tests.transport.test_shm import open_shm

DATA = BufferView.over(bytes(CHUNK))


@pytest.fixture(autouse=True)
def no_sigpipe():
    raised = []
    previous = signal.signal(signal.SIGPIPE, lambda *_: raised.append(True))
    try:
        yield
        assert signal.SIGPIPE not in signal.pthread_sigmask(signal.SIG_BLOCK, ())
    finally:
        signal.signal(signal.SIGPIPE, previous)
    assert not raised


@contextlib.contextmanager
def channels(kind, directory):
    socks = [sock if kind == "tls" else make_connection(sock, None, False) for sock in connected(kind, directory)]
    near, far = (DataChannel(sock, 0, ChannelSettings(CHUNK, SpinWaiter(False))) for sock in socks)
    with contextlib.closing(near), contextlib.closing(far):
        yield near, far
    for resource in near.resources.values():
        resource.close()


@pytest.mark.parametrize("kind", ["shm", "tcp", "tls"])
@pytest.mark.parametrize("what", ["frame", "chunk", "zero-copy chunk"])
def test_a_send(kind, what, tmp_path):
    with channels(kind, tmp_path) as (near, _):
        near.sock.shutdown(socket.SHUT_WR)  # the first write after this fails as later ones to a closed peer do
        with pytest.raises(ChannelClosed):
            if what == "frame":
                near.send_frame(b"late")
            else:
                near.send_view(DATA, 0, CHUNK, zero_copy=what != "chunk")


@requires("shm")
@pytest.mark.parametrize("accepted", [False, True])
def test_an_ack(accepted, tmp_path):
    with channels("shm", tmp_path) as (near, far):
        if accepted:
            open_shm(near, far)
        near.send_view(DATA, 0, CHUNK)
        near.close()
        place = bytearray(b"x" * CHUNK)
        far.receive_into(BufferView.over(place), 0, CHUNK)
        assert place == bytes(CHUNK)
