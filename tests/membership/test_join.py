import os
import signal
import socket
import sys
import threading
import time
from concurrent.futures import FIRST_COMPLETED, wait
from types import SimpleNamespace

import pytest

from rpcdist._base import sockets
from rpcdist._base.config import Address, load_config
from rpcdist._base.errors import AuthenticationError, RendezvousError
from rpcdist._base.members import Endpoint, WorkerInfo
from rpcdist._coordinator.client.port_probe import probe
from rpcdist._coordinator.protocol.errors import Unreachable
from rpcdist._membership import connection
from rpcdist._membership.bootstrap import discovery
from rpcdist._membership.bootstrap.join import join
from rpcdist._membership.bootstrap.torch_store import torch_may_want_port
from rpcdist.testing import requires

from .processes import Inbox
from .worker import shut_down


def seated(log, count, size):
    while not log.expect("INFO")[0].startswith(f"Job 'default' has {count} of {size} workers"):
        pass


def test_all_get_the_same_roster(threads):
    localhost = {"MASTER_ADDR": "localhost"}
    joins = [
        threads.join(1, 2, {**localhost, "RPCDIST_CHUNK_BYTES": "7"}, name="ps"),
        threads.join(0, 2, localhost),
    ]
    roster, same = (join.result().roster for join in joins)
    assert roster == same
    assert [member.info for member in roster.members] == [WorkerInfo("worker0", 0), WorkerInfo("ps", 1)]
    member = roster.members[1]
    assert member.endpoint == Endpoint("127.0.0.1", threads.listeners[1].getsockname()[1], "", "machine")
    assert (member.pid, member.script, roster.chunk_bytes) == (os.getpid(), b"script", 7)


@requires("ipv6")
def test_ipv6(threads):
    workers = threads.start(2, {"MASTER_ADDR": "[::1]"})
    assert workers[0].session.roster.members[1].endpoint.host == "::1"
    threads.shut_down(*workers)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"rank": 0, "size": 3, "name": "late"}, "rank is taken by worker0"),
        ({"rank": 1, "size": 3, "name": "late"}, "rank is taken by worker1"),
        ({"rank": 2, "size": 3, "name": "worker1"}, "name is taken by worker1"),
        ({"rank": 2, "size": 4}, "WORLD_SIZE 4, but worker0 .* has 3"),
        (
            {"rank": 2, "size": 3, "backend": "mpi", "environ": {"PMI_RANK": "2", "PMI_SIZE": "3"}},
            "backend 'mpi', but worker0 .* has 'native'",
        ),
    ],
)
def test_a_latecomer_that_conflicts_is_refused_and_the_rest_go_on(threads, log, arguments, complaint):
    waiting = [threads.join(0, 3), threads.join(1, 3)]
    seated(log, 2, 3)
    with pytest.raises(RendezvousError, match=complaint) as caught:
        threads.join(**arguments).result()
    for _ in waiting:
        log.expect("WARNING", str(caught.value))
    assert len({join.result().roster for join in [*waiting, threads.join(2, 3)]}) == 1


def test_a_duplicate_is_told_both_hosts_and_pids(cluster):
    host, first = cluster.start(2)
    (second,) = cluster.spawn(1)
    second.send("join", {"rank": 1, "world_size": 2})
    (message,) = second.expect("error", "RendezvousError")
    for worker in (first, second):
        assert f"pid {worker.popen.pid} on {socket.gethostname()}" in message
    assert host.all("lost") == []


@pytest.mark.slow
def test_missing_ranks_are_logged_and_named(threads, log):
    threads.join(0, 5)
    seated(log, 1, 5)
    with pytest.raises(RendezvousError, match="ranks 2-4 did not come") as caught:
        threads.join(1, 5, join_timeout=1).result()
    assert caught.value.missing == (2, 3, 4)
    assert "ranks 2-4 did not come" in log.expect("WARNING")[0]
    with pytest.raises(RendezvousError, match="ranks 3, 4 did not come; rank 1 came and left"):
        threads.join(2, 5, join_timeout=1).result()


def test_a_missing_rank_0_is_named(threads):
    with pytest.raises(RendezvousError, match=r"rank 0.*nothing listens") as caught:
        threads.join(1, 2, join_timeout=0.3).result()
    assert caught.value.missing == (0,)


def test_rank_0_may_come_last_and_its_name_resolve_late(threads, monkeypatch):
    lookups, known = Inbox(), threading.Event()

    def resolve(address):
        lookups.put("lookup")
        if not known.is_set():
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [Address("127.0.0.1", address.port)]

    monkeypatch.setattr(discovery, "resolve", resolve)
    early = threads.join(1, 2, {"MASTER_ADDR": "node0"})
    for _ in range(10):
        lookups.expect("lookup")
    known.set()
    began = time.monotonic()
    threads.join(0, 2).result()
    early.result()
    assert time.monotonic() - began < 1


@pytest.mark.parametrize("rank", [0, 1])
def test_a_port_held_by_a_web_server(threads, port, rank):
    with socket.create_server(("127.0.0.1", port)) as listener:
        joining = threads.join(rank, 2)
        with listener.accept()[0] as connection:
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            with pytest.raises(RendezvousError, match=f"{port} is held by another program"):
                joining.result()


def test_a_port_held_by_a_silent_program(threads, port, monkeypatch):
    monkeypatch.setattr(discovery, "_PROBE_SECONDS", 0.05)
    monkeypatch.setattr(discovery, "_PORT_TIMEOUT", 0.1)
    with socket.create_server(("127.0.0.1", port)):
        for joining in (threads.join(0, 2), threads.join(1, 2, join_timeout=1)):
            with pytest.raises(RendezvousError, match="held by another program"):
                joining.result()


def test_unauthenticated_peers_at_an_embedded_coordinator(threads, log):
    host = threads.join(0, 2)
    seated(log, 1, 2)
    for rank in (0, 1):
        with pytest.raises(RendezvousError, match=r"job 'default'.*job 'other'"):
            threads.join(rank, 2, {"RPCDIST_JOB": "other"}).result()
    with pytest.raises(AuthenticationError, match="same token"):
        threads.join(1, 2, token="wrong").result()
    assert not host.done()


def test_the_successor_of_a_lost_worker_waits_for_the_next_run(threads):
    host, leaver = threads.start(2)
    leaver.session.close("it restarts")
    with pytest.raises(RendezvousError, match="still runs there"):
        threads.join(1, 2, join_timeout=0.5).result()
    restarted = threads.join(1, 2)
    threads.shut_down(host)
    assert threads.join(0, 2).result().roster == restarted.result().roster != host.session.roster


def test_the_port_is_free_for_torch_once_any_worker_has_joined(threads, port, monkeypatch):
    monkeypatch.setattr(discovery, "torch_may_want_port", lambda: True)
    for _ in range(2):
        joins = [threads.join(rank, 3) for rank in range(3)]
        wait(joins, return_when=FIRST_COMPLETED)
        sockets.check_bindable(Address("127.0.0.1", port))
        sessions = [joining.result() for joining in joins]
        assert sessions[2].store.add("key", 1).wait() == 1
        list(threads.pool.map(shut_down, sessions))


@pytest.mark.parametrize("rank", [0, 1])
def test_a_latecomer_is_refused_after_the_port_has_gone_to_torch(threads, monkeypatch, rank):
    monkeypatch.setattr(discovery, "torch_may_want_port", lambda: True)
    threads.start(2)
    with pytest.raises(RendezvousError, match="its rank is taken"):
        threads.join(rank, 2).result()


def test_rank_0_says_that_it_listens_only_on_loopback(threads):
    with pytest.raises(RendezvousError, match=r"rank 1 did not come.*only on loopback.*RPCDIST_INTERFACE"):
        threads.join(0, 2, join_timeout=0.5).result()


def test_without_udp_a_latecomer_is_told_that_the_port_may_have_gone_to_torch(threads, monkeypatch):
    monkeypatch.setattr(discovery, "ask_where", lambda address, token, as_newcomer: None)
    for module in ("discovery", "join"):
        monkeypatch.setattr(f"rpcdist._membership.bootstrap.{module}.torch_may_want_port", lambda: True)
    threads.start(2)
    with pytest.raises(RendezvousError, match="started with another rank 1"):
        threads.join(1, 2, join_timeout=0.5).result()


def test_the_other_port_is_named_if_only_master_port_is_open(threads, log, port, monkeypatch):
    def firewall(address, *arguments):
        if address.port != port:
            raise Unreachable("nothing listens there")
        return probe(address, *arguments)

    monkeypatch.setattr(discovery, "torch_may_want_port", lambda: True)
    threads.join(0, 2)
    seated(log, 1, 2)
    monkeypatch.setattr(connection, "probe", firewall)
    with pytest.raises(RendezvousError, match=r"goes on at port \d+.*RPCDIST_PORT_RANGE"):
        threads.join(1, 2, join_timeout=1).result()


@pytest.mark.parametrize(("available", "initialized", "wanted"), [(1, 0, True), (1, 1, False), (0, 0, False)])
def test_the_port_is_kept_unless_a_process_group_may_follow(monkeypatch, available, initialized, wanted):
    distributed = SimpleNamespace(is_available=lambda: bool(available), is_initialized=lambda: bool(initialized))
    monkeypatch.setitem(sys.modules, "torch.distributed", distributed)
    assert torch_may_want_port() == wanted


def test_cancelling_frees_the_port(threads, log, port):
    joining = threads.join(0, 2)
    seated(log, 1, 2)
    threads.cancelled.set()
    with pytest.raises(RendezvousError, match="cancelled"):
        joining.result()
    sockets.check_bindable(Address("127.0.0.1", port))


@pytest.mark.parametrize("rank", [0, 1])
def test_a_failure_to_listen_is_raised(threads, rank):
    def listen(host):
        raise OSError("no descriptors left")

    if rank:
        threads.join(0, 2)
    config = load_config(rank=rank, world_size=2, environ=threads.environ)
    with pytest.raises(RendezvousError, match="no descriptors left"):
        join(config, listen=listen, script=b"", cancelled=threading.Event())


def test_ctrl_c_frees_the_port(cluster, threads, port):
    (host,) = cluster.spawn(0)
    host.send("join", {"rank": 0, "world_size": 2})
    with pytest.raises(RendezvousError, match="WORLD_SIZE"):  # so the coordinator is up
        threads.join(1, 3).result()
    host.popen.send_signal(signal.SIGINT)
    host.expect("error", "KeyboardInterrupt")
    sockets.check_bindable(Address("127.0.0.1", port))
    assert not [name for name in host.call("threads") if name.startswith("rpcdist")]
