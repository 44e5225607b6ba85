import contextlib
import math
import secrets
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest

from rpcdist._base.members import Endpoint, Member, Roster, WorkerInfo
from rpcdist._membership.peer_table import PeerTable
from rpcdist._transport.connect import dialer
from rpcdist._transport.connect.dialer import Dialer
from rpcdist._transport.connect.handshake import DATA, Credentials, Listening
from rpcdist._transport.data.channel import ChannelClosed, ChannelTimeout
from rpcdist._wire.frames import with_length
from rpcdist.testing import requires

CREDENTIALS = Credentials(b"token", "job", b"", 0)
ENDINGS = pytest.mark.parametrize(
    ("lost", "seconds", "error"), [({}, 0.02, ChannelTimeout), ({1: "frozen"}, 20, ChannelClosed)]
)


def peers_at(endpoint):
    members = tuple(Member(WorkerInfo(f"worker{rank}", rank), endpoint, "here", 0, b"", 0) for rank in range(2))
    return PeerTable(Roster(b"", members, 1024), 0, pytest.fail)


def dial(peers, seconds):
    return Dialer(peers, CREDENTIALS, None, math.inf).dial(1, DATA, time.monotonic() + seconds)


@pytest.fixture
def peers():
    """Rank 1 accepts nothing, and its backlog is full, as that of a frozen worker gets."""
    name = f"rpcdist-test-{secrets.token_hex(8)}"
    with contextlib.ExitStack() as stack:
        stack.enter_context(socket.create_server(f"\0{name}", family=socket.AF_UNIX, backlog=0))
        with contextlib.suppress(BlockingIOError):
            while True:
                sock = stack.enter_context(socket.socket(socket.AF_UNIX))
                sock.setblocking(False)
                sock.connect(f"\0{name}")
        yield peers_at(Endpoint("127.0.0.1", 0, name, "here"))


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(30)
        yield server


@requires("shm")
@ENDINGS
def test_the_wait_for_room_in_a_backlog_ends_at_the_deadline_or_with_the_peer(peers, lost, seconds, error, monkeypatch):
    monkeypatch.setattr(dialer, "time", mock.Mock(monotonic=time.monotonic, sleep=lambda _: peers.mark_lost(lost)))
    with pytest.raises(error):
        dial(peers, seconds)


@ENDINGS
def test_the_wait_for_a_greeting_ends_at_the_deadline_or_with_the_peer(server, lost, seconds, error):
    peers = peers_at(Endpoint(*server.getsockname(), "", "here"))
    with ThreadPoolExecutor(1) as pool:
        dialing = pool.submit(dial, peers, seconds)
        with server.accept()[0] as sock:
            peers.mark_lost(lost)
            with pytest.raises(error):
                dialing.result()
            assert sock.recv(1) == b""


def test_what_follows_the_handshake_stays_on_the_socket(server):
    listening = Listening(replace(CREDENTIALS, rank=1))
    with ThreadPoolExecutor(1) as pool:
        dialing = pool.submit(dial, peers_at(Endpoint(*server.getsockname(), "", "here")), 30)
        with server.accept()[0] as sock:
            sock.sendall(with_length(listening.greeting()))
            _, _, auth_result = listening.authenticate(sock.recv(512)[8:])
            sock.sendall(with_length(auth_result) + b"next")
            with dialing.result() as dialed:
                assert dialed.recv(512) == b"next"
