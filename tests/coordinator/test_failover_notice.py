"""A host that wakes must tell whether its members died or went on without it."""

import contextlib
import select
import socket

import psutil
import pytest

from rpcdist._base.config import Access, Address
from rpcdist._coordinator.client.client import CoordinatorClient
from rpcdist._coordinator.protocol.failover_notice import NoticeReceiver, send_notice
from rpcdist._coordinator.server.server import CoordinatorServer
from rpcdist._coordinator.state.job import Job
from rpcdist._coordinator.v1 import coordinator_pb2 as pb

from .requests import joiner


@pytest.mark.parametrize(
    ("size", "lost", "notices", "dropped"),
    [(2, [], [1], True), (2, [], [0], False), (3, [], [1], False), (4, [], [1, 2], True), (4, [1], [1, 2], False)],
)
def test_only_most_of_the_live_members_drop_the_host(size, lost, notices, dropped):
    job = Job("job", joiner(0, size), embedded=True)
    for rank in range(1, size):
        job.admit(joiner(rank, size))
    for rank in lost:
        job.remove(rank, "it died")
    job.record_failovers(notices)
    assert job.is_live(0) != dropped


def test_a_notice_needs_the_token_and_the_instance():
    with contextlib.closing(NoticeReceiver(Address("127.0.0.1", 0), b"token", b"this")) as receiver:
        address = Address(*receiver._sock.getsockname())
        with socket.socket(type=socket.SOCK_DGRAM) as unauthenticated:
            for junk in (b"", bytes(36), bytes(9000)):
                unauthenticated.sendto(junk, (address.host, address.port))
        send_notice(address, b"wrong", b"this", 1)
        send_notice(address, b"token", b"earlier", 2)
        send_notice(address, b"token", b"this", 3)
        senders = []
        while not senders and select.select([receiver._sock], [], [], 30)[0]:
            senders += receiver.senders()
        assert senders == [3]


@pytest.mark.parametrize("resumes", [False, True])
def test_a_notice_is_void_once_its_sender_is_back(resumes):
    access, request = Access(token=b"token", peer_timeout=30), joiner(1, 2)
    seat = request.member.seat
    server = CoordinatorServer(Address("127.0.0.1", 0), access, Job("job", joiner(0, 2), embedded=True))
    with contextlib.closing(server), contextlib.closing(CoordinatorClient(server.address, access)) as client:
        assert (server.address.host, server.address.port) in [c.laddr for c in psutil.Process().net_connections("udp")]
        client.hello()
        client.authenticate("job", access.token)
        streams = [client.follow(request)]
        next(streams[0])
        send_notice(server.address, access.token, server.instance, 1)  # as if only its end saw the stream break
        if resumes:
            streams.append(client.follow(pb.ResumeRequest(seat=seat)))
            next(streams[1])
        client.send(pb.BeginShutdownRequest(seat=seat))
        assert [loss.rank for loss in server.jobs()[0].losses] == ([] if resumes else [0])
