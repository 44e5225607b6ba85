import contextlib
import logging
import queue
import resource
import socket

import psutil
import pytest

from rpcdist._base.config import Access, Address
from rpcdist._base.errors import AuthenticationError
from rpcdist._base.version import COORDINATOR_PROTOCOL_VERSION
from rpcdist._coordinator.client import client as client_module
from rpcdist._coordinator.client.client import CoordinatorClient
from rpcdist._coordinator.protocol import auth
from rpcdist._coordinator.protocol.errors import Refused, Unavailable, UnknownMember
from rpcdist._coordinator.server import membership_service
from rpcdist._coordinator.server.server import CoordinatorServer
from rpcdist._coordinator.v1 import coordinator_pb2 as pb

from .requests import joiner

TOKEN = b"the right token"
ACCESS = Access(token=TOKEN, peer_timeout=30)


@pytest.fixture
def server():
    with contextlib.closing(CoordinatorServer(Address("127.0.0.1", 0), ACCESS)) as server:
        yield server


@pytest.fixture
def connect(server):
    with contextlib.ExitStack() as stack:

        def connect(job=None, token=TOKEN):
            client = stack.enter_context(contextlib.closing(CoordinatorClient(server.address, ACCESS)))
            client.hello()
            if job is not None:
                client.authenticate(job, token)
            return client

        yield connect


def test_a_wrong_token_is_refused_with_the_fix_and_a_bounded_log(connect, caplog):
    client = connect()
    for _ in range(20):
        with pytest.raises(AuthenticationError, match="RPCDIST_TOKEN"):
            client.authenticate("job", b"the wrong token")
    assert [record.levelno for record in caplog.records] == [logging.WARNING] * 5
    assert "right token" not in caplog.text


def test_every_other_method_needs_the_credential(connect):
    request = joiner(0, 1)
    updates = connect("job").follow(request)
    next(updates)
    unauthenticated, seat = connect(), request.member.seat
    for opening in (request, pb.ResumeRequest(seat=seat)):
        with pytest.raises(AuthenticationError):
            next(unauthenticated.follow(opening))
    for report in (
        pb.AccuseRequest,
        pb.BeginShutdownRequest,
        pb.ReportRoundRequest,
        pb.DepartRequest,
        pb.AnswerRollCallRequest,
        pb.FindStragglersRequest,
    ):
        with pytest.raises(AuthenticationError):
            unauthenticated.send(report(seat=seat))
    with pytest.raises(AuthenticationError):
        unauthenticated.status("", 30)
    answers = queue.SimpleQueue()
    for method in pb.DESCRIPTOR.services_by_name["Store"].methods:
        for client, refusal in ((unauthenticated, AuthenticationError), (connect("another job"), UnknownMember)):
            client.call_async(getattr(pb, method.input_type.name)(seat=seat), 30, answers.put)
            assert isinstance(answers.get(), refusal)
    with pytest.raises(UnknownMember):
        connect("another job").send(pb.DepartRequest(seat=seat))


def test_the_coordinator_must_prove_itself_too(connect, monkeypatch):
    monkeypatch.setattr(auth, "coordinator_mac", lambda *_: b"a guess")
    with pytest.raises(AuthenticationError, match="could not prove"):
        connect("job")


def test_challenges_and_credentials_hold_only_where_they_were_issued(monkeypatch):
    issuer, other = auth.Issuer(TOKEN), auth.Issuer(TOKEN)
    request = pb.AuthenticateRequest(job="job", coordinator_challenge=issuer.challenge())
    request.proof = auth.client_mac(TOKEN, issuer.instance, request)
    credential = issuer.authenticate(request).credential
    assert issuer.job_of(credential) == "job"
    with pytest.raises(AuthenticationError):
        other.job_of(credential)
    with pytest.raises(AuthenticationError):
        issuer.job_of(credential + b"2")
    with pytest.raises(Unavailable):
        other.authenticate(request)
    monkeypatch.setattr(auth, "_CHALLENGE_SECONDS", -1)
    with pytest.raises(Unavailable):
        issuer.authenticate(request)


def test_each_end_refuses_another_protocol_version(connect, monkeypatch):
    client = connect()
    monkeypatch.setattr(client_module, "COORDINATOR_PROTOCOL_VERSION", 99)
    with pytest.raises(Refused, match=f"version {COORDINATOR_PROTOCOL_VERSION}.*version 99"):
        client.authenticate("job", TOKEN)
    monkeypatch.undo()
    monkeypatch.setattr(membership_service, "COORDINATOR_PROTOCOL_VERSION", 99)
    with pytest.raises(Refused, match=f"version 99.*version {COORDINATOR_PROTOCOL_VERSION}"):
        connect()


def test_a_job_name_with_control_characters_is_refused(connect):
    with pytest.raises(Refused, match="control character"):
        connect("job\x1b[2J")


def test_a_stream_that_ends_before_the_start_frees_its_rank(connect):
    stayer = connect("job").follow(joiner(0, 3))
    assert next(stayer).missing == [1, 2]
    leaver = connect("job")
    updates = leaver.follow(joiner(1, 3))
    assert next(updates).missing == [2]
    leaver.close()
    next(update for update in stayer if update.withdrawn == [1])
    assert next(connect("job").follow(joiner(1, 3))).withdrawn == []


def test_junk_and_idle_connections_do_not_disturb_it(server, connect, capfd, caplog):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
        before = psutil.Process().memory_info().rss
        for junk in (b"PRI * HT", b"GET / HTTP/1.1\r\n\r\n", bytes(range(256)), *[b""] * 1000):
            sock = stack.enter_context(socket.create_connection(("127.0.0.1", server.address.port)))
            sock.sendall(junk)
        assert next(connect("job").follow(joiner(0, 1))).HasField("roster")
        assert psutil.Process().memory_info().rss - before < 128 << 20
    assert capfd.readouterr().err == caplog.text == ""


def test_it_listens_on_loopback_only_and_alone(server):
    listening = [c.laddr for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN]
    hosts = {host.removeprefix("::ffff:") for host, port in listening if port == server.address.port}
    assert hosts == {"127.0.0.1"}
    with pytest.raises(OSError, match="in use"):
        CoordinatorServer(server.address, ACCESS)
