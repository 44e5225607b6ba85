"""A host that wakes must tell whether its members died or went on without it."""

import contextlib
import select
import socket

import pytest

from rpcdist._base.config import Address
from rpcdist._coordinator.job import Job
from rpcdist._coordinator.letterbox import Letterbox, send_notice

from .requests import joiner


@pytest.mark.parametrize(
    ("size", "lost", "deserters", "dropped"),
    [(2, [], [1], True), (2, [], [0], False), (3, [], [1], False), (4, [], [1, 2], True), (4, [1], [1, 2], False)],
)
def test_only_most_of_the_live_members_drop_the_host(size, lost, deserters, dropped):
    job = Job("job", joiner(0, size), embedded=True)
    for rank in range(1, size):
        job.admit(joiner(rank, size))
    for rank in lost:
        job.remove(rank, "it died")
    job.desert(deserters)
    assert job.is_live(0) != dropped


def test_a_notice_needs_the_token_and_the_instance():
    with contextlib.closing(Letterbox(Address("127.0.0.1", 0), b"token", b"this")) as letterbox:
        address = Address(*letterbox._sock.getsockname())
        with socket.socket(type=socket.SOCK_DGRAM) as stranger:
            for junk in (b"", bytes(36), bytes(9000)):
                stranger.sendto(junk, (address.host, address.port))
        send_notice(address, b"wrong", b"this", 1)
        send_notice(address, b"token", b"earlier", 2)
        send_notice(address, b"token", b"this", 3)
        senders = []
        while not senders and select.select([letterbox._sock], [], [], 30)[0]:
            senders += letterbox.senders()
        assert senders == [3]
