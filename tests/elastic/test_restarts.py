"""`rpcdist run --restarts`."""

import re
import textwrap

import pytest

from tests.programs import RPCDIST, finished

PRELUDE = """
import os, signal, sys, time
import rpcdist
rank, restart = int(os.environ["RANK"]), int(os.environ["RPCDIST_RESTART"])
def die():
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def run(tmp_path):
    def run(program, n, restarts, status=0):
        (tmp_path / "job.py").write_text(PRELUDE + textwrap.dedent(program))
        return finished(*RPCDIST, "run", "-n", n, "--restarts", restarts, tmp_path / "job.py", status=status)

    return run


DIE_IN_TURN = """
with rpcdist.init_rpc() as agent:
    group, step = None, 0
    while step < 30:
        previous, group = group, rpcdist.regroup(min_size=2)
        try:
            if group is not previous:
                step = group.broadcast(step)
            if not restart and step == 10 * (rank + 1):
                die()
            ok = group.barrier() is None
        except (rpcdist.WorkerLostError, rpcdist.GroupBrokenError):
            ok = False
        step += group.agree(ok)
    print(agent.name, agent.rank, group.ranks)
"""


def test_a_job_that_has_replaced_every_rank_succeeds(run):
    outcome = run(DIE_IN_TURN, 2, 2)
    assert sorted(outcome.stdout.splitlines()) == ["[rank 0] worker0 2 [2, 3]", "[rank 1] worker1 3 [2, 3]"]
    assert outcome.stderr.splitlines() == [
        f"rpcdist run: rank {rank} was killed by SIGKILL. Starting it again ({rank + 1} of 2)." for rank in (0, 1)
    ]


@pytest.mark.slow
def test_a_failure_past_the_limit_ends_the_job(run):
    assert run(DIE_IN_TURN, 2, 1, status=137).stderr.endswith(
        "rank 1 was killed by SIGKILL. Ended the 1 still running.\n"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "restarts"),
    [
        ("rank or sys.exit(3); rpcdist.init_rpc()", 0),
        ("rpcdist.init_rpc(); rpcdist.shutdown(); rank or time.sleep(1); sys.exit(3 * rank)", 0),
        ("restart and time.sleep(60); rpcdist.init_rpc(); rpcdist.world().barrier(); time.sleep(rank); sys.exit(3)", 1),
    ],
    ids=["before it starts", "after it has finished", "when all have failed"],
)
def test_no_rank_is_left_waiting_for_a_job_that_is_not_there(run, program, restarts):
    assert len(re.findall("Starting it again", run(program, 2, 5, status=3).stderr)) == restarts


@pytest.mark.slow
@pytest.mark.parametrize("joins", [False, True])
def test_a_job_that_finishes_before_the_replacement_can_take_part_succeeds(run, joins):
    program = f"""
    if restart and not {joins}:
        time.sleep(60)
    with rpcdist.init_rpc():
        group = rpcdist.regroup(min_size=2)
        if rank:
            group.recv(0)
            die()
        group.send(None, 1)
        while [worker.id for worker in rpcdist.workers()] != ([0, 2] if {joins} else [0]):
            time.sleep(0.01)
    """
    assert "Starting it again (2" not in run(program, 2, 5).stderr


@pytest.mark.slow
def test_a_job_that_finishes_while_one_replacement_waits_and_another_is_busy_succeeds(run):
    program = """
    def await_workers(names):
        while sorted(worker.name for worker in rpcdist.workers() if worker.id > 2) != names:
            time.sleep(0.01)

    with rpcdist.init_rpc():
        if not restart:
            group = rpcdist.regroup(min_size=3)
            if rank:
                group.recv(0)
                die()
            group.send(None, 1)
            group.send(None, 2)
            await_workers(["worker1", "worker2"])
            rpcdist.store().set("done", "")
        else:
            rpcdist.store().wait("done")
            if rank == 2:
                await_workers(["worker2"])
            rpcdist.regroup()
    """
    assert run(program, 3, 2).stderr.count("The job had ended before this replacement could take part") == 2


@pytest.mark.slow
def test_a_replacement_is_not_excused_by_the_loss_that_its_predecessor_saw(run):
    program = """
    rpcdist.init_rpc()
    if not rank:
        rpcdist.store().set("started", "")
        rpcdist.store().wait("replaced")
        rpcdist.rpc_sync("worker1", time.sleep, (60,))
    rpcdist.store().wait("started")
    if not restart:
        sys.exit("rpcdist.WorkerLostError: of another")
    rpcdist.store().set("replaced", "")
    rpcdist.shutdown(graceful=False)
    time.sleep(1.5)
    os._exit(3)
    """
    assert run(program, 2, 1, status=3).stderr.endswith("rank 1 exited with status 3.\n")
