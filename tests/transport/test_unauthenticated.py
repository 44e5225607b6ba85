"""What a worker's own port does with unauthenticated peers."""

import contextlib
import logging
import operator
import os
import pickle
import resource
import socket
import ssl
from dataclasses import replace

import numpy as np
import psutil
import pytest
import trustme

import rpcdist
from rpcdist._api import current
from rpcdist._transport.connect.handshake import DATA, Credentials, Dialing, Listening
from rpcdist._wire.frames import pack, with_length
from rpcdist.testing import Ranks
from tests.transport.certificates import issue

AUTHORITY = trustme.CA()
warnings = []


def record_warnings():
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("rpcdist").addHandler(handler)


def address():
    endpoint = current.get().peers.members[1].endpoint
    return endpoint.host, endpoint.port


def job_works():
    world = rpcdist.world()
    array = np.arange(300_000)
    assert rpcdist.rpc_sync(1 - world.rank, operator.add, (2, 3)) == 5
    assert np.array_equal(rpcdist.rpc_async(1 - world.rank, np.negative, (array,)).wait(), -array)
    assert rpcdist.wait_all([rpcdist.rpc_async(1 - world.rank, len, (bytes(n),)) for n in range(0, 60_000, 100)]) == [
        *range(0, 60_000, 100)
    ]
    assert np.array_equal(world.all_reduce(array), 2 * array)
    assert len(warnings) <= 1


@pytest.fixture(scope="module")
def plain():
    with Ranks(2, env={"RPCDIST_TRANSPORT": "tcp"}) as ranks:
        ranks.run(record_warnings)
        yield ranks


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    with Ranks(
        2, env={"RPCDIST_TRANSPORT": "tcp", **issue(AUTHORITY, AUTHORITY, tmp_path_factory.mktemp("tls"))}
    ) as ranks:
        ranks.run(record_warnings)
        yield ranks


@pytest.fixture
def either(request, plain, secured):
    return {"plain": plain, "tls": secured}[request.param]


def connect(ranks):
    return socket.create_connection(ranks.run(address, on=[0])[0], timeout=30)


def read_to_end(sock):
    data = b""
    with contextlib.suppress(ConnectionError, ssl.SSLError):
        while chunk := sock.recv(4096):
            data += chunk
    return data


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_worker_with_a_loopback_master_listens_on_loopback_only(plain):
    for pid in plain.pids:
        hosts = {c.laddr.ip for c in psutil.Process(pid).net_connections("tcp") if c.status == "LISTEN"}
        assert {host.removeprefix("::ffff:") for host in hosts} == {"127.0.0.1"}


@pytest.mark.parametrize("either", ["plain", "tls"], indirect=True)
def test_garbage_is_dropped_and_nothing_is_unpickled(either, tmp_path):
    trap = pickle.dumps(Trap(tmp_path / "sprung"))
    call = with_length(pack((20, 1, None, trap, None)))
    for data in (b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", b"\xff" * 100_000, trap, call, with_length(b"") + call):
        with connect(either) as sock:
            with contextlib.suppress(ConnectionError):
                sock.sendall(data)
            assert len(read_to_end(sock)) < 100
    either.run(job_works)
    assert not (tmp_path / "sprung").exists()


def test_only_the_right_token_is_let_in(plain):
    right = Credentials(*plain.run(lambda: tuple(vars(current.get()._transport._credentials).values()), on=[0])[0])
    results = []
    for credentials in (right, replace(right, token=b"a guess")):
        with connect(plain) as sock:
            sock.sendall(with_length(Dialing(credentials, 1, DATA, "worker1").hello(sock.recv(512)[8:])))
            results.append(sock.recv(512)[8:])
    assert [result == Listening.REFUSAL for result in results] == [False, True]
    plain.run(job_works)


@pytest.mark.parametrize("either", ["plain", "tls"], indirect=True)
def test_a_thousand_idle_and_half_sent_handshakes_cost_bounded_resources(either):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))
    worker = psutil.Process(either.pids[1])
    target = either.run(address, on=[0])[0]
    threads, descriptors, memory = worker.num_threads(), worker.num_fds(), worker.memory_info().rss
    with contextlib.ExitStack() as stack:
        socks = [stack.enter_context(socket.create_connection(target, timeout=30)) for _ in range(1000)]
        for sock in socks[600::2]:
            sock.sendall(b"\x16\x03")
        read_to_end(socks[400])  # pushed out by later ones
        assert worker.num_threads() <= threads
        assert worker.num_fds() < descriptors + 600
        assert worker.memory_info().rss < memory + (64 << 20)
        either.run(job_works)


def greeting_over_tls(ranks, authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    AUTHORITY.configure_trust(context)
    if authority:
        authority.issue_cert("visitor.invalid").configure_cert(context)
    with connect(ranks) as sock, context.wrap_socket(sock) as tls:
        return tls.recv(512)


def test_tls_greets_only_a_certificate_of_the_trusted_authority(secured):
    assert b"rpcdist worker" in greeting_over_tls(secured, AUTHORITY)
    for authority in (None, trustme.CA()):
        with pytest.raises((ssl.SSLError, ConnectionError)):
            greeting_over_tls(secured, authority)
    secured.run(job_works)


@pytest.mark.parametrize("signer_is_foreign", [True, False])
def test_a_dialer_names_a_certificate_problem_at_either_end(secured, tmp_path, signer_is_foreign):
    foreign = trustme.CA()
    files = issue(*((foreign, AUTHORITY) if signer_is_foreign else (AUTHORITY, foreign)), tmp_path)

    def dial():
        from rpcdist._base.config import Tls
        from rpcdist._transport.connect.dialer import Dialer
        from rpcdist._transport.connect.tls import TlsContexts

        transport = current.get()._transport
        dialer = Dialer(transport.peers, transport._credentials, TlsContexts(Tls(*files.values())), 30)
        with pytest.raises(rpcdist.AuthenticationError, match=r"TLS with worker1.*RPCDIST_TLS_CA"):
            dialer.dial(1, DATA, float("inf"))

    secured.run(dial, on=[0])
    secured.run(job_works)
