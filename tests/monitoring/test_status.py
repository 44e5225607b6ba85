import json
import os
import re
import signal
import socket
import subprocess
import sys
import time

import pytest

import rpcdist
from rpcdist.testing import Ranks, requires
from tests.membership.processes import TIMEOUT, TOKEN
from tests.membership.test_join import seated


def jobs(command, *arguments, **variables):
    status, output = command("status", "--json", *arguments, **variables)
    assert status == 0, output
    return json.loads(output)["jobs"]


@pytest.mark.slow
def test_who_waits_in_which_collective_for_whom(command):
    def stall():
        world = rpcdist.world()
        pair = world.subgroup([1, 2]) if world.rank else None
        if world.rank < 2:
            rpcdist.stalled = [world.aio.all_reduce(1), *([pair.aio.barrier()] if pair else [])]
        rpcdist.pair = pair
        return os.environ["MASTER_PORT"]

    def arrive():
        rpcdist.pair.barrier()
        rpcdist.world().all_reduce(1)

    with Ranks(3, env={"RPCDIST_TOKEN": TOKEN}) as ranks:
        where = "--coordinator", f"127.0.0.1:{ranks.run(stall)[0]}"
        time.sleep(1)  # shorter waits are left out
        (job,) = jobs(command, *where)
        assert [(m["host"], m["pid"]) for m in job["members"]] == [(socket.gethostname(), pid) for pid in ranks.pids]
        assert sorted((w["operation"], w["group"], w["waiting"], w["waiting_for"]) for w in job["waits"]) == [
            ("all_reduce", [0, 1, 2], [0, 1], [2]),
            ("barrier", [1, 2], [1], [2]),
        ]
        os.kill(ranks.pids[2], signal.SIGSTOP)
        _, text = command("status", *where)
        os.kill(ranks.pids[2], signal.SIGCONT)
        assert "ranks 0, 1 in all_reduce, for rank 2" in text
        assert "rank 1 in barrier of the group of ranks 1, 2, for rank 2" in text
        assert re.search(rf"worker2 .* {ranks.pids[2]} .* silent", text)
        ranks.run(arrive, on=[2])
        ranks.run(lambda: rpcdist.wait_all(rpcdist.stalled), on=[0, 1])
        assert jobs(command, *where)[0]["waits"] == []


def test_who_is_missing_and_who_was_refused(command, threads, log):
    threads.join(0, 5, name="<b>ps</b>")
    seated(log, 1, 5)
    with pytest.raises(rpcdist.RendezvousError):
        threads.join(1, 4).result()
    (job,) = jobs(command, **threads.environ)
    assert (job["state"], job["missing"]) == ("forming", [1, 2, 3, 4])
    _, text = command("status", **threads.environ)
    assert all(part in text for part in ("<b>ps</b>", "ranks 1-4 did not come", "it has WORLD_SIZE 4"))


@requires("shm")
def test_who_is_lost_and_why_also_after_the_coordinator_moved(command, threads):
    name = f"job of {os.getpid()}"
    host, *others = threads.start(3, {"RPCDIST_JOB": name})
    host.session.close("it failed with \x1b[2J")
    others[1].session.begin_shutdown(serving=True)
    for round_ in [threads.pool.submit(w.session.join_round, 0, False, 1e99, threads.cancelled) for w in others]:
        round_.result()
    (job,) = jobs(command, **threads.environ)
    assert [(m["state"], m["reason"]) for m in job["members"]] == [
        ("lost", r"it failed with \x1b[2J"),
        ("running", None),
        ("serving", None),
    ]


def test_watching_a_daemon(command, cluster, threads):
    _, address = cluster.daemon()
    assert command("status", RPCDIST_COORDINATOR=address) == (0, "No jobs.\n")
    arguments = "status", "--coordinator", address, "--json", "--watch", "0.05"
    with subprocess.Popen(
        [sys.executable, "-m", "rpcdist", *arguments], env=cluster.environ, stdout=subprocess.PIPE
    ) as watcher:
        try:
            assert json.loads(watcher.stdout.readline())["jobs"] == []
            for name in "ab":
                threads.start(1, {"RPCDIST_COORDINATOR": address, "RPCDIST_JOB": name})
            assert any([job["name"] for job in json.loads(line)["jobs"]] == ["a", "b"] for line in watcher.stdout)
        finally:
            watcher.terminate()
            watcher.communicate(timeout=TIMEOUT)
    assert [job["name"] for job in jobs(command, "--job", "b", RPCDIST_COORDINATOR=address)] == ["b"]
    for arguments, variables, complaint in [
        (["--job", "c"], {}, "no job 'c'"),
        ([], {"RPCDIST_TOKEN": "wrong"}, "same token"),
        (["--coordinator", f"127.0.0.1:{threads.environ['MASTER_PORT']}"], {}, "nothing listens"),
        (["--coordinator", "node1"], {}, "has no port"),
    ]:
        status, text = command("status", *arguments, RPCDIST_COORDINATOR=address, **variables)
        assert status != 0 and complaint in text
