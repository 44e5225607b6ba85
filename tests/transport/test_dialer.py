import contextlib
import math
import secrets
import socket
import time

import pytest

from rpcdist._base.members import Endpoint, Member, Roster, WorkerInfo
from rpcdist._membership.peer_table import PeerTable
from rpcdist._transport.busy_poll import SpinWaiter
from rpcdist._transport.connect.dialer import Dialer
from rpcdist._transport.connect.handshake import DATA, Credentials
from rpcdist._transport.data.channel import ChannelClosed, ChannelSettings, ChannelTimeout, DataChannel
from rpcdist.testing import requires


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
        endpoint = Endpoint("127.0.0.1", 0, name, "here")
        members = tuple(Member(WorkerInfo(f"worker{rank}", rank), endpoint, "here", 0, b"", 0) for rank in range(2))
        yield PeerTable(Roster(b"", members, 1024), 0, pytest.fail)


@requires("shm")
@pytest.mark.parametrize(("lost", "seconds", "error"), [({}, 0.02, ChannelTimeout), ({1: "frozen"}, 20, ChannelClosed)])
def test_the_wait_for_room_in_a_backlog_ends_at_the_deadline_or_with_the_peer(peers, lost, seconds, error):
    def wrap(sock, peer):
        peers.mark_lost(lost)
        return DataChannel(sock, peer, ChannelSettings(1024, SpinWaiter(False)))

    dialer = Dialer(peers, Credentials(b"token", "job", b"", 0), None, math.inf)
    with pytest.raises(error):
        dialer.dial(1, DATA, time.monotonic() + seconds, wrap, DataChannel.close)
