"""The pool of `examples/clusters/pool.yaml`, with processes on this host in place of pods."""

import contextlib
import os
import signal
import sys
import time

import pytest
import yaml

import rpcdist
from rpcdist._launch.environment import hold_port
from tests.collectives.support import eventually
from tests.elastic.support import come, pool, state
from tests.programs import ROOT, started


def pods(address, token_file):
    """Yield a function that starts a pod, for each Deployment."""
    here = {"0.0.0.0:29500": address, "pool-coordinator:29500": address, "/secret/token": str(token_file)}
    for resource in yaml.safe_load_all((ROOT / "examples/clusters/pool.yaml").read_text()):
        if resource["kind"] == "Deployment":
            (container,) = resource["spec"]["template"]["spec"]["containers"]
            command = [here.get(word, word) for word in container["command"]]
            env = os.environ | {variable["name"]: here[variable["value"]] for variable in container["env"]}
            yield lambda command=command, env=env: started(sys.executable, "-m", *command, env=env)


def connect_once_it_runs():
    while True:
        try:
            state["agent"] = rpcdist.connect()
            return
        except rpcdist.RendezvousError as error:
            assert "has no job 'default'" in str(error)


def ranks_by_pid(count):
    eventually(lambda: len(rpcdist.workers()) == count)
    return {pid: rank for rank, pid in rpcdist.run_on_all(os.getpid).items()}


def stop_in_a_call(rank):
    return rpcdist.rpc_sync(rank, lambda: os.kill(os.getpid(), signal.SIGTERM) or time.sleep(0.5) or "done")


@pytest.mark.slow
def test_a_pool_scales_outlives_its_daemon_and_ends_with_its_driver(tmp_path):
    (tmp_path / "token").write_text("secret")
    with contextlib.ExitStack() as stack:
        address = f"127.0.0.1:{stack.enter_context(hold_port()).getsockname()[1]}"
        daemon, worker = (lambda pod=pod: stack.enter_context(pod()) for pod in pods(address, tmp_path / "token"))
        first_daemon, a, b = daemon(), worker(), worker()
        user = stack.enter_context(pool(1, RPCDIST_TOKEN="secret", RPCDIST_COORDINATOR=address))
        user.run(connect_once_it_runs)
        assert user.run(ranks_by_pid, 2)[0].keys() == {a.pid, b.pid}

        first_daemon.kill()
        first_daemon.wait()
        user.run(eventually, lambda: state["agent"].address != address)
        daemon()
        c = worker()
        (rank_of,) = user.run(ranks_by_pid, 3)
        assert user.run(stop_in_a_call, rank_of[a.pid]) == ["done"]
        assert a.wait(30) == 0
        user.run(rpcdist.shutdown)

        assert come(user, 0) == (3, "worker3")
        assert user.run(ranks_by_pid, 3)[0].keys() == {b.pid, c.pid, user.pids[0]}
        user.run(rpcdist.shutdown)
        assert (b.wait(30), c.wait(30)) == (0, 0)
