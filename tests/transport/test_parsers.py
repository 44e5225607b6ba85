"""Whatever bytes arrive, the parsers give frames or a clean refusal, in bounded memory."""

import asyncio
import contextlib
import socket
import tracemalloc
from dataclasses import replace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from rpcdist import AuthenticationError, RpcdistError
from rpcdist._base.version import WORKER_PROTOCOL_VERSION
from rpcdist._transport.busy_poll import LoopSpinner, SpinWaiter
from rpcdist._transport.connect import handshake
from rpcdist._transport.connect.handshake import DATA, MAX_HANDSHAKE_BYTES, Credentials, Dialing, Listening
from rpcdist._transport.control_channel import ControlChannel
from rpcdist._transport.data.channel import ChannelClosed, ChannelSettings, DataChannel
from rpcdist._wire.frames import pack, with_bin_header, with_length

LISTENER = Credentials(b"secret", "job", b"generation", 0)
DIALER = replace(LISTENER, rank=1)

scalars = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.binary(max_size=40) | st.text(max_size=20)
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=5).map(tuple), max_leaves=12)
huge_claims = st.sampled_from(
    [b"\xdd\x7f\xff\xff\xff", b"\xdf\x3f\xff\xff\xff", b"\xc6\x7f\xff\xff\x00", b"\x91" * 500]
)
garbage = st.lists(st.binary(max_size=60) | values.map(pack) | huge_claims, max_size=4).map(b"".join)


@contextlib.contextmanager
def in_bounded_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def dialing(credentials=DIALER, peer=0):
    return Dialing(credentials, peer, DATA, "worker0")


def test_two_holders_of_the_token_accept_each_other_without_sending_it():
    listening, dialer = Listening(LISTENER), dialing()
    hello = dialer.hello(listening.greeting())
    peer, purpose, auth_result = listening.authenticate(hello)
    dialer.check(auth_result)
    assert (peer, purpose) == (1, DATA)
    assert b"secret" not in listening.greeting() + hello + auth_result
    assert "secret" not in repr(LISTENER)


@pytest.mark.parametrize("change", [{"token": b"other"}, {"job": "other"}, {"generation": b"other"}, {"rank": 2}])
def test_a_listener_that_differs_in_any_fact_refuses(change):
    listening, dialer = Listening(replace(LISTENER, **change)), dialing()
    assert listening.authenticate(dialer.hello(listening.greeting())) is None
    with pytest.raises(AuthenticationError, match="RPCDIST_TOKEN"):
        dialer.check(Listening.REFUSAL)


def test_the_mac_covers_the_protocol_version(monkeypatch):
    listening = Listening(LISTENER)
    hello = dialing().hello(listening.greeting())
    monkeypatch.setattr(handshake, "WORKER_PROTOCOL_VERSION", 99)
    assert listening.authenticate(hello) is None


def test_a_recorded_hello_is_worth_nothing_later():
    hello = dialing().hello(Listening(LISTENER).greeting())
    assert Listening(LISTENER).authenticate(hello) is None


def test_another_protocol_version_is_refused_naming_both():
    with pytest.raises(RpcdistError, match=f"version 99, and this worker {WORKER_PROTOCOL_VERSION}"):
        dialing().hello(pack(("rpcdist worker", 99, b"challenge")))


@given(garbage | st.tuples(st.integers(-5, 2**63), st.binary(), st.binary(), st.binary()).map(pack))
def test_a_handshake_refuses_garbage(data):
    data = data[:MAX_HANDSHAKE_BYTES]
    with in_bounded_memory():
        assert Listening(LISTENER).authenticate(data) is None
        with pytest.raises(RpcdistError, match="not an rpcdist worker"):
            dialing().hello(data)
        dialer = dialing()
        dialer.hello(Listening(LISTENER).greeting())
        with pytest.raises(AuthenticationError):
            dialer.check(data)


@given(st.data())
def test_a_hello_with_any_bit_changed_is_refused(data):
    listening = Listening(LISTENER)
    hello = bytearray(dialing().hello(listening.greeting()))
    hello[data.draw(st.integers(0, len(hello) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert listening.authenticate(bytes(hello)) is None


@given(st.lists(st.binary(max_size=40), max_size=4), garbage)
@example([], b"\xff" * 8)
def test_a_data_channel_gives_the_whole_frames_and_then_closes(frames, rest):
    near, far = socket.socketpair()
    with near, far, in_bounded_memory():
        far.sendall(b"".join(map(with_length, frames)) + rest)
        far.close()
        channel = DataChannel(near, 1, ChannelSettings(1024, SpinWaiter(False)))
        seen = []
        with pytest.raises(ChannelClosed):
            while True:
                seen.append(bytes(channel.receive_frame(MAX_HANDSHAKE_BYTES)))
    assert seen[: len(frames)] == frames


@given(st.lists(values, max_size=4), garbage | garbage.map(with_bin_header))
def test_a_control_channel_gives_the_whole_frames_and_then_breaks(frames, rest):
    near, far = socket.socketpair()
    near.setblocking(False)
    seen, breaks = [], []
    with far, contextlib.closing(asyncio.SelectorEventLoop()) as loop, in_bounded_memory():
        control = ControlChannel(loop, seen.append, lambda: breaks.append(True), LoopSpinner(loop, False))
        control.attach(near)
        for byte in b"".join(with_bin_header(pack(frame)) for frame in frames):
            far.send(bytes([byte]))
            control.read_rest()
        assert (seen, breaks) == (frames, [])
        far.sendall(rest)
        far.close()
        control.read_rest()
        control.close()
    assert breaks == [True]
