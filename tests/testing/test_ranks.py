import asyncio
import os
import signal
import sys
import threading

import psutil
import pytest

import rpcdist
from rpcdist.testing import Ranks, RanksFailed, _rank, _ranks, requires, run_ranks

SEEN = []


def rank():
    return int(os.environ["RANK"])


def forever():
    threading.Event().wait()


@pytest.fixture(scope="module")
def ranks():
    with Ranks(3, env={"GREETING": "hello"}) as ranks:
        yield ranks


def test_results_are_listed_by_rank(ranks):
    assert ranks.run(os.getpid) == ranks.pids
    assert ranks.run(lambda k: rpcdist.world().all_reduce(rank() * k), 10) == [30, 30, 30]
    assert ranks.run(rank, on=[2, 0]) == [2, 0]
    assert ranks.run(os.getenv, "GREETING") == ["hello"] * 3


def test_closures_carry_their_cells_and_see_the_globals_of_the_rank(ranks):
    offset = 5
    ranks.run(lambda: SEEN.append(rank() + offset))
    assert ranks.run(lambda: SEEN) == [[5], [6], [7]]
    assert SEEN == []


def test_coroutines_share_one_loop(ranks):
    async def loop_id():
        assert await rpcdist.rpc_async(0, rank) == 0
        return id(asyncio.get_running_loop())

    assert ranks.run(loop_id) == ranks.run(loop_id)


def fail_unless_zero():
    print("checking", rank())
    assert rank() * 7 == 0


def test_a_failure_shows_values_and_output_and_leaves_the_ranks_usable(ranks):
    with pytest.raises(RanksFailed, match="fail_unless_zero failed on ranks 1, 2") as caught:
        ranks.run(fail_unless_zero)
    assert "assert (2 * 7) == 0" in caught.value.failures[2]
    assert "--- output of rank 1 ---\nchecking 1" in str(caught.value)
    assert ranks.run(rank) == [0, 1, 2]


def test_output_is_passed_on(ranks, capsys):
    ranks.run(print, "hi", on=[1])
    assert capsys.readouterr().out == "[rank 1] hi\n"


def test_an_unpicklable_result_and_an_exit_are_failures(ranks):
    with pytest.raises(RanksFailed, match="cannot pickle"):
        ranks.run(threading.Lock)
    with pytest.raises(RanksFailed, match="SystemExit: 3"):
        ranks.run(sys.exit, 3)


@pytest.mark.parametrize("options", [{"on": [3]}, {"on": [0, 0]}, {"dying": [-1]}])
def test_bad_ranks_are_refused(ranks, options):
    with pytest.raises(ValueError, match="from 0 to 2"):
        ranks.run(rank, **options)


def test_a_failure_does_not_wait_for_the_timeout(monkeypatch):
    monkeypatch.setattr(_ranks, "_GRACE_SECONDS", 0.5)
    with Ranks(2, join=False) as ranks:
        ranks.run(rank)
        with pytest.raises(RanksFailed, match=r"(?s)ZeroDivisionError.*after another rank had failed.*in forever"):
            ranks.run(lambda: 1 / rank() and forever(), timeout=3600)
        assert not any(map(psutil.pid_exists, ranks.pids))
        with pytest.raises(RanksFailed, match="were killed"):
            ranks.run(rank)


def test_a_timeout_shows_stacks_and_stopped_ranks():
    with Ranks(2, join=False) as ranks:
        ranks.run(rank)
        os.kill(ranks.pids[1], signal.SIGSTOP)
        with pytest.raises(RanksFailed, match=r"(?s)after 1 s.*in forever.*rank 1 \(its process is stopped\)"):
            ranks.run(forever, timeout=1)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_dying_ranks_give_none_from_then_on(number):
    with Ranks(2) as ranks:
        assert ranks.run(lambda: signal.raise_signal(number) if rank() else "alive", dying=[1]) == ["alive", None]
        assert ranks.run(rank) == [0, None]


def test_an_unexpected_death_is_a_failure():
    with pytest.raises(RanksFailed, match="exited with status 9"):
        run_ranks(1, os._exit, 9, join=False)


def test_a_rank_that_should_die_and_lives_is_a_failure():
    with pytest.raises(RanksFailed, match="was to die, but was alive"):
        run_ranks(1, rank, dying=[0], timeout=0.5, join=False)


def test_a_rank_that_cannot_start_is_reported():
    with pytest.raises(RanksFailed, match=r"(?s)did not start.*PYTHONHASHSEED"):
        run_ranks(2, rank, env={"PYTHONHASHSEED": "no"})


def test_a_leftover_thread_is_a_failure():
    def leave_a_thread():
        _rank._THREAD_SECONDS = 0.5
        threading.Thread(target=forever, name="rpcdist-stray", daemon=True).start()

    with pytest.raises(RanksFailed, match=r"still running after shutdown: .*rpcdist-stray"):
        run_ranks(1, leave_a_thread)


@requires("mpi")
@pytest.mark.slow
def test_mpirun_starts_the_ranks_with_no_variables():
    def look():
        from mpi4py import MPI

        return MPI.COMM_WORLD.allreduce(MPI.COMM_WORLD.rank), {"MASTER_ADDR", "RANK", "WORLD_SIZE"} & {*os.environ}

    with Ranks(3, backend="mpi", join=False) as ranks:
        assert ranks.run(look) == [(3, set())] * 3
        assert ranks.run(os.getpid) == ranks.pids


@pytest.mark.ranks(1, 2)
async def test_the_marker_runs_the_test_on_ranks(tmp_path):
    world = rpcdist.world()
    (tmp_path / str(world.rank)).touch()
    await world.aio.barrier()
    assert len(list(tmp_path.iterdir())) == world.size
