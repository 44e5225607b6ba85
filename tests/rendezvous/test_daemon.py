import signal
import subprocess
import sys

import pytest

from .processes import DAEMON, PATIENCE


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
    log = daemon.communicate(timeout=PATIENCE)[1].decode()
    assert daemon.returncode == 0
    assert log.count("Job 'first' finished") == log.count("Job 'second' finished") == 2
    assert all(" INFO " in line for line in log.splitlines())


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_job_outlives_it(cluster, threads, number, status):
    daemon, address = cluster.daemon()
    workers = threads.start(3, {"RPCDIST_COORDINATOR": address})
    daemon.send_signal(number)
    assert daemon.wait(PATIENCE) == status
    workers[1].session.accuse(2, "its link broke")
    for worker in workers[:2]:
        assert worker.expect("lost") == (2, "its link broke")
    threads.shut_down(*workers)
    assert workers[0].events == workers[1].events == []


def test_a_taken_port_is_named(cluster):
    _, address = cluster.daemon()
    command = [sys.executable, "-c", DAEMON, "--bind", address]
    second = subprocess.run(command, env=cluster.environ, capture_output=True, text=True, timeout=PATIENCE)
    assert f"RendezvousError: Cannot listen on {address}: Address already in use" in second.stderr
