import contextlib
import os
import resource
import signal
import socket
import subprocess
import sys

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from rpcdist import RendezvousError

from .processes import TIMEOUT


def test_it_serves_many_jobs_and_reuses_their_names(cluster, threads):
    daemon, address = cluster.daemon()
    for _ in range(2):
        first = threads.start(2, {"RPCDIST_COORDINATOR": address, "RPCDIST_JOB": "first"})
        # Rank 0 adopts a daemon that it finds at the address.
        second = threads.start(3, {"MASTER_ADDR": address, "MASTER_PORT": "", "RPCDIST_JOB": "second"})
        second[0].session.close("it left")
        for worker in second[1:]:
            assert worker.expect("lost") == (0, "it left")
        threads.shut_down(*first, *second)
        assert [worker.events for worker in first + second] == [[]] * 5
    daemon.send_signal(signal.SIGINT)
    log = daemon.communicate(timeout=TIMEOUT)[1].decode()
    assert daemon.returncode == 0
    assert log.count("Job 'first' finished") == log.count("Job 'second' finished") == 2
    assert all(" INFO " in line for line in log.splitlines())


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_job_outlives_it(cluster, threads, number, status):
    daemon, address = cluster.daemon()
    workers = threads.start(3, {"RPCDIST_COORDINATOR": address})
    daemon.send_signal(number)
    assert daemon.wait(TIMEOUT) == status
    workers[2].session.close("it left")
    for worker in workers[:2]:
        assert worker.expect("lost") == (2, "it left")
    threads.shut_down(*workers)
    assert workers[0].events == workers[1].events == []


def test_past_its_limit_it_refuses_new_jobs_until_one_ends(cluster, threads):
    _, address = cluster.daemon("--max-jobs", "1")
    first = threads.start(2, {"RPCDIST_COORDINATOR": address})
    with pytest.raises(RendezvousError, match="--max-jobs"):
        threads.start(1, {"RPCDIST_COORDINATOR": address, "RPCDIST_JOB": "second"})
    threads.shut_down(*first)
    threads.shut_down(*threads.start(1, {"RPCDIST_COORDINATOR": address, "RPCDIST_JOB": "second"}))


def test_idle_connections_past_the_soft_limit_on_files_keep_no_job_out(cluster, threads):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, hard))  # for the daemon to inherit
    try:
        _, address = cluster.daemon()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    with contextlib.ExitStack() as stack:
        for _ in range(150):
            stack.enter_context(socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2]))))
        # The limit is under the 20 s after which the daemon drops silent connections.
        assert threads.join(0, 1, {"RPCDIST_COORDINATOR": address}, join_timeout=15).result().roster


def test_the_health_service_tells_when_it_stops(cluster):
    daemon, address = cluster.daemon()
    states = health_pb2.HealthCheckResponse
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        health = health_pb2_grpc.HealthStub(channel)
        assert health.Check(health_pb2.HealthCheckRequest(service="rpcdist.v1.Coordinator")).status == states.SERVING
        changes = health.Watch(health_pb2.HealthCheckRequest(), timeout=TIMEOUT)
        assert next(changes).status == states.SERVING
        daemon.terminate()
        assert next(changes).status == states.NOT_SERVING
        assert daemon.wait(TIMEOUT) == 0
    assert all(" INFO " in line for line in daemon.stderr.read().decode().splitlines())


def test_with_stdin_closed_none_of_its_sockets_takes_that_number(cluster):
    command = ["sh", "-c", 'exec "$0" -m rpcdist coordinator --bind 127.0.0.1:0 <&-', sys.executable]
    with subprocess.Popen(command, env=cluster.environ, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as daemon:
        try:
            assert b"listening" in daemon.stdout.readline()
            assert os.readlink(f"/proc/{daemon.pid}/fd/0") == os.devnull
        finally:
            daemon.terminate()
    assert daemon.returncode == 0


def test_a_taken_port_is_named(cluster):
    _, address = cluster.daemon()
    command = [sys.executable, "-m", "rpcdist", "coordinator", "--bind", address]
    second = subprocess.run(command, env=cluster.environ, capture_output=True, text=True, timeout=TIMEOUT)
    assert f"Cannot listen on {address}: Address already in use" in second.stderr
