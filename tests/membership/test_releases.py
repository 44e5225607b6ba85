"""Daemons and workers of this release and of the first one, whose code comes from git's history."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from rpcdist._base.version import WORKER_PROTOCOL_VERSION

from .processes import TIMEOUT

FIRST_RELEASE = "b9f1666"
NEW = Path(__file__).parents[2]

PRELUDE = """
import os, sys, rpcdist
assert rpcdist.__file__.startswith(os.environ["PYTHONPATH"]), rpcdist.__file__
"""
JOIN = "rpcdist.init_rpc()"


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    try:
        archive = subprocess.run(["git", "archive", FIRST_RELEASE, "rpcdist"], cwd=NEW, capture_output=True, check=True)
    except (FileNotFoundError, subprocess.CalledProcessError):
        pytest.skip(f"needs git, and a clone whose history has commit {FIRST_RELEASE}")
    root = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=root, check=True)
    return root


@pytest.fixture
def python(cluster):
    """Starts Python on one release's code."""
    with contextlib.ExitStack() as stack:

        def start(release, *arguments, **variables):
            environ = {**cluster.environ, "PYTHONPATH": str(release), **variables}
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            child = subprocess.Popen([sys.executable, *arguments], cwd=release, env=environ, text=True, **pipes)
            stack.enter_context(child)
            stack.callback(child.kill)
            return child

        yield start


def worker(python, release, rank, size, code, **variables):
    return python(release, "-c", PRELUDE + code, RANK=str(rank), WORLD_SIZE=str(size), **variables)


def daemon(python, release):
    child = python(release, "-m", "rpcdist", "coordinator", "--bind", "127.0.0.1:0")
    return child, {"RPCDIST_COORDINATOR": child.stdout.readline().split()[-1]}


def wait_for_log(child, text):
    assert any(text in line for line in child.stderr), text


def test_this_daemon_serves_a_job_of_the_first_release(python, old):
    code = """
rpcdist.init_rpc()
world, store = rpcdist.world(), rpcdist.store()
store.set(f"key{world.rank}", f"value{world.rank}")
print(store.get(f"key{(world.rank + 1) % 3}").decode(), world.all_reduce(world.rank), flush=True)
if world.rank == 2:
    sys.stdin.read()
try:
    world.barrier()
except rpcdist.WorkerLostError as error:
    print(error.worker.id)
rpcdist.shutdown()
"""
    coordinator, where = daemon(python, NEW)
    *survivors, victim = workers = [worker(python, old, rank, 3, code, **where) for rank in range(3)]
    assert [w.stdout.readline() for w in workers] == ["value1 3\n", "value2 3\n", "value0 3\n"]
    for release in (old, NEW):
        watcher = python(release, "-m", "rpcdist", "status", "--json", "--watch", "0.1", **where)
        jobs = (json.loads(line)["jobs"][0] for line in watcher.stdout)
        job = next(job for job in jobs if [wait["waiting"] for wait in job["waits"]] == [[0, 1]])
        watcher.kill()
        assert [member["pid"] for member in job["members"]] == [w.pid for w in workers]
        assert (job["waits"][0]["waiting_for"], job["store"]["keys"]) == ([2], 3)
    victim.kill()
    for survivor in survivors:
        assert survivor.communicate(timeout=TIMEOUT) == ("2\n", "") and survivor.returncode == 0
    wait_for_log(coordinator, "Job 'default' finished")


@pytest.mark.parametrize("latecomer_is_old", [True, False])
def test_a_worker_of_another_version_is_refused_before_the_job_is_full(python, old, latecomer_is_old):
    releases = [(old, 1), (NEW, WORKER_PROTOCOL_VERSION)]
    (first, first_version), (late, late_version) = reversed(releases) if latecomer_is_old else releases
    coordinator, where = daemon(python, NEW)
    waiting = worker(python, first, 0, 3, JOIN, **where)
    wait_for_log(coordinator, "has 1 of 3 workers")
    error = worker(python, late, 1, 3, JOIN, **where).communicate(timeout=TIMEOUT)[1].splitlines()[-1]
    assert "RendezvousError" in error and f"version {late_version}, but worker0" in error
    assert f"speaks version {first_version}." in error
    assert waiting.poll() is None


def test_a_new_worker_leaves_a_job_that_an_old_coordinator_let_it_into(python, old):
    host = worker(python, old, 0, 2, JOIN + "; rpcdist.world().barrier()")
    newcomer = worker(python, NEW, 1, 2, JOIN)
    for child, kind in ((newcomer, "RendezvousError"), (host, "WorkerLostError")):
        error = child.communicate(timeout=TIMEOUT)[1].splitlines()[-1]
        assert kind in error and f"version {WORKER_PROTOCOL_VERSION}, but" in error and "speaks version 1." in error


def test_under_an_old_daemon_a_job_runs_and_says_what_it_lacks(python, old):
    code = """
from rpcdist._collectives import watchdog
watchdog.WARN_SECONDS = watchdog._ANSWER_SECONDS = 0.1
rpcdist.init_rpc()
sys.stdin.readline() if rpcdist.world().rank else None
print(rpcdist.world().all_reduce(1))
rpcdist.shutdown()
"""
    _, where = daemon(python, old)
    first, second = (worker(python, NEW, rank, 2, code, **where) for rank in range(2))
    for occasion in ("has joined", "in all_reduce"):
        warning = first.stderr.readline()
        assert occasion in warning and "older release" in warning and "shutdown() will not raise" in warning
    assert second.communicate("\n", TIMEOUT)[0] == first.communicate(timeout=TIMEOUT)[0] == "2\n"
    assert first.returncode == second.returncode == 0
