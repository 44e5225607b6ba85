"""Finding a job whose coordinator is no longer the one that it met at."""

import os
import signal

import pytest

import rpcdist
from tests import hosts
from tests.collectives.support import eventually
from tests.elastic.support import come, daemon, found, join, kill, pool, state, worker_ranks


def visit(address=None):
    with rpcdist.connect(address, join_timeout=30):
        return worker_ranks()


@pytest.mark.parametrize("way", ["address", "file"])
@pytest.mark.slow
def test_newcomers_and_a_restarted_rank_0_find_each_successor(way, tmp_path):
    url = f"file://{tmp_path}/job" if way == "file" else None
    with pool(5) as ranks:
        found(ranks, 2, init_method=url)
        kill(ranks, 0)
        assert come(ranks, 2, rank=0, init_method=url) == (2, "worker2")
        kill(ranks, 1)
        assert come(ranks, 3, init_method=url) == (3, "worker3")
        ranks.run(eventually, lambda: worker_ranks() == [2, 3], on=[2, 3])
        assert ranks.run(visit, url, on=[4]) == [[2, 3]]
        ranks.run(rpcdist.shutdown)
    assert [path.name for path in tmp_path.iterdir()] == (["job.rpcdist"] if url else [])  # the killed rank 0's


@pytest.mark.parametrize("way", ["address", "file"])
@pytest.mark.slow
def test_the_next_run_of_a_plain_job_starts_beside_the_survivors_of_the_last(way, tmp_path):
    url = f"file://{tmp_path}/job" if way == "file" else None
    with pool(3) as ranks:
        found(ranks, 2, init_method=url)
        kill(ranks, 0)
        ranks.run(eventually, lambda: worker_ranks() == [1] and state["agent"].address, on=[1])
        assert ranks.run(lambda: join(rank=0, world_size=1, init_method=url), on=[2]) == [(0, "worker0")]
        assert ranks.run(worker_ranks) == [None, [1], [0]]
        ranks.run(rpcdist.shutdown)


@pytest.mark.slow
def test_a_daemon_that_has_come_back_sends_newcomers_on():
    with daemon("secret") as (first, address), pool(4, RPCDIST_TOKEN="secret", RPCDIST_COORDINATOR=address) as ranks:
        assert [come(ranks, 0), come(ranks, 1)] == [(0, "worker0"), (1, "worker1")]
        first.kill()
        ranks.run(eventually, lambda: state["agent"].address != address, on=[0, 1])
        os.kill(ranks.pids[0], signal.SIGSTOP)  # so that the daemon is up before the job can call it
        try:
            with daemon("secret", address):
                os.kill(ranks.pids[0], signal.SIGCONT)
                assert come(ranks, 2) == (2, "worker2")
                kill(ranks, 0)
                assert ranks.run(visit, on=[3]) == [[1, 2]]
                ranks.run(rpcdist.shutdown)
                assert come(ranks, 3) == (0, "worker0")
                ranks.run(rpcdist.shutdown)
        finally:
            first.wait()


@pytest.mark.slow
@pytest.mark.skipif(bool(hosts.obstacle()), reason=str(hosts.obstacle()))
def test_a_rank_0_that_is_started_again_finds_the_job_on_another_host():
    with hosts.Hosts(2) as network, pool(4, MASTER_ADDR=network.addresses[0], RPCDIST_INTERFACE=None) as ranks:
        pids = ranks.pids

        def move_in():
            os.environ["RANK"] = str(pids.index(os.getpid()) % 2)
            hosts.move_in(names)
            del os.environ["RANK"]

        names = network.names
        ranks.run(move_in)
        assert [come(ranks, 0, rank=0), come(ranks, 1)] == [(0, "worker0"), (1, "worker1")]
        kill(ranks, 0)
        assert come(ranks, 2, rank=0) == (2, "worker2")
        assert come(ranks, 3) == (3, "worker3")
        assert ranks.run(worker_ranks, on=[3]) == [[1, 2, 3]]
        ranks.run(rpcdist.shutdown)
