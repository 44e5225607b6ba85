"""Reports about workers that are alive, and faults in the threads that follow the job."""

import errno
import itertools
import logging
import os
import queue
import resource
import signal
import subprocess
import sys

import pytest

from rpcdist._coordinator.client import port_probe
from rpcdist._coordinator.client.client import CoordinatorClient
from rpcdist._coordinator.server.server import CoordinatorServer
from rpcdist._coordinator.server.update_stream import UpdateStream
from rpcdist._coordinator.v1 import coordinator_pb2 as pb

from .processes import TIMEOUT
from .test_losses import shut_down


def only_loss(threads, workers, rank):
    reasons = {worker.expect("lost", rank)[0] for worker in workers}
    threads.shut_down(*workers)
    assert [worker.events for worker in workers] == [[]] * len(workers)
    return reasons.pop()


@pytest.mark.parametrize(("reporter", "suspects"), [(1, [2]), (1, [0]), (3, [0, 1, 2]), (0, [1, 2, 3])])
def test_a_worker_that_reports_healthy_peers_is_the_one_to_go(threads, reporter, suspects):
    workers = threads.start(4)
    for suspect in suspects:
        workers[reporter].session.report_suspect(suspect, "its channel broke")
    reason = only_loss(threads, workers, reporter)
    assert reason == f"it was cut off from rank {suspects[0]}, which is alive (its channel broke)"


def test_a_suspect_that_no_witness_can_connect_to_goes(threads):
    workers = threads.start(3)
    threads.listeners[2].close()
    workers[1].session.report_suspect(2, "it refused")
    assert only_loss(threads, workers, 2) == "it refused"


@pytest.mark.parametrize("peer_timeout", ["30", "inf"])
def test_a_worker_that_gives_up_on_a_coordinator_that_never_stalled_goes(threads, peer_timeout):
    workers = threads.start(3, {"RPCDIST_PEER_TIMEOUT": peer_timeout})
    instance = workers[0].session._connection.server.instance
    workers[2].announce(pb.PeerNote(standby=True, gone=instance).SerializeToString())
    assert only_loss(threads, workers, 2) == "it lost touch with the coordinator"


@pytest.mark.slow
def test_a_report_about_a_frozen_worker_does_not_cost_the_reporter(cluster):
    cluster.environ["RPCDIST_PEER_TIMEOUT"] = "2"
    host, reporter, frozen = cluster.start(3)
    frozen.popen.send_signal(signal.SIGSTOP)  # its kernel still accepts connections
    reporter.send("report_suspect", 2)
    assert [worker.expect("lost")[0] for worker in (host, reporter)] == [2, 2]


def fail_at_first(monkeypatch, owner, name, error, times=3):
    real, calls = getattr(owner, name), itertools.count()

    def failing(*args, **kwargs):
        if next(calls) < times:
            raise error
        return real(*args, **kwargs)

    monkeypatch.setattr(owner, name, failing)
    return lambda: next(calls) > times


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (port_probe, "socket_for", OSError(errno.EMFILE, "Too many open files")),
        (CoordinatorServer, "__init__", OSError(errno.EMFILE, "Too many open files")),
        (CoordinatorClient, "follow", RuntimeError("can't start new thread")),
        (CoordinatorClient, "send", MemoryError()),
    ],
)
def test_a_shortage_during_a_failover_costs_nobody(threads, monkeypatch, owner, name, error):
    workers = threads.start(3)
    got_past = fail_at_first(monkeypatch, owner, name, error)
    workers[0].session.close("it left")
    only_loss(threads, workers[1:], 0)
    assert got_past()


def fail_over_short_of_descriptors(cluster, rank, spare, warning):
    host, *survivors = workers = cluster.start(3)
    short = workers[rank]
    used = set(map(int, os.listdir(f"/proc/{short.popen.pid}/fd")))
    limit = 3 if spare is None else sorted(set(range(1000)) - used)[spare]
    limits = resource.prlimit(short.popen.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(short.popen.pid, resource.RLIMIT_NOFILE, (limit, limits[1]))
    host.popen.kill()
    short.send("report_suspect", 0)
    for worker in survivors:
        worker.expect("lost", 0)
    assert warning in short.expect("log")[0]
    resource.prlimit(short.popen.pid, resource.RLIMIT_NOFILE, limits)
    shut_down(*survivors)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_worker_without_descriptors_hears_that_rank_0_died_and_outlives_the_failover(side_by_side):
    # With None, it cannot even reuse those that it closes. With a few, gRPC or libuv would abort as they start.
    cases = [(2, None, "cannot reach its coordinator yet"), *((1, n, " yet: ") for n in (0, 4, 8))]
    side_by_side(fail_over_short_of_descriptors, cases)


SHORTAGE_AT_EACH_STEP = """
import itertools, resource, sys, threading, uvloop
from rpcdist._base.config import Address, load_config
from rpcdist._base.members import Endpoint
from rpcdist._base.sockets import is_shortage
from rpcdist._coordinator.protocol.errors import Shortage
from rpcdist._coordinator.state.job import Job
from rpcdist._membership.connection import CoordinatorConnection
from rpcdist._membership.proto_convert import join_request, new_member_id

uvloop.new_event_loop().close()  # as a worker's I/O thread has
config, limits = load_config(rank=0, world_size=2), resource.getrlimit(resource.RLIMIT_NOFILE)
STEPS = {"embed", "_run", "_listen", "check_bindable", "_prepare_embedded", "connect", "probe", "client_options"}

def trace(frame, event, argument):
    if frame.f_code.co_name in STEPS and "rpcdist" in frame.f_code.co_filename and next(steps) == first:
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))

threading.settrace(trace)
sys.settrace(trace)
for first in itertools.count():
    steps, seat = itertools.count(), new_member_id(config)
    connection = CoordinatorConnection(config, seat)
    job = Job("default", join_request(config, seat, Endpoint("127.0.0.1", 1, "", ""), b""), embedded=True)
    try:
        connection.connect(connection.embed(Address("127.0.0.1", 0), job).address, 30)
        break
    except Exception as error:
        assert isinstance(error, Shortage) or is_shortage(error), first
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        connection.close("it is done")
assert first == len(STEPS), first
"""


@pytest.mark.slow
def test_a_shortage_that_begins_at_any_step_of_a_takeover_is_known_for_one(cluster):
    command = [sys.executable, "-c", SHORTAGE_AT_EACH_STEP]
    result = subprocess.run(command, env=cluster.environ, capture_output=True, text=True, timeout=TIMEOUT)
    assert result.returncode == 0, result.stderr


def test_an_error_in_the_coordinators_stream_costs_nobody(threads, monkeypatch):
    workers = threads.start(3)
    # pytest would keep gRPC's record of the error, whose traceback holds the server's sockets.
    monkeypatch.setattr(logging.getLogger("grpc._cython.cygrpc"), "disabled", True)
    got_past = fail_at_first(monkeypatch, UpdateStream, "_update", MemoryError(), times=1)
    threads.shut_down(*workers)
    assert got_past() and [worker.events for worker in workers] == [[]] * 3


def test_an_error_in_a_listener_costs_nobody(threads, monkeypatch, log):
    first, second, third = threads.start(3)
    for name in ("status", "lost"):
        fail_at_first(monkeypatch, second, name, ValueError(), times=1)
    third.session.close("it left")
    assert first.expect("lost") == (2, "it left")
    found = queue.SimpleQueue()
    first.session.find_stragglers({}, TIMEOUT, found.put)
    assert found.get(timeout=TIMEOUT).silent == {1}
    threads.shut_down(first, second)
    assert first.events == [] and len(log.all("ERROR")) == 2
