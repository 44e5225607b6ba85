"""RPCDIST_QUORUM=majority."""

import os
import threading

import pytest

import rpcdist
from rpcdist import QuorumLostError, WorkerLostError
from rpcdist.testing import Ranks
from tests import hosts
from tests.collectives.support import assert_works, eventually
from tests.elastic.support import come, found, kill, pool, state, worker_ranks


def start_waits():
    rpcdist.init_rpc()
    group = state["group"] = rpcdist.regroup(min_size=int(os.environ["WORLD_SIZE"]))
    assert_works(group)
    forever = threading.Event
    state["waits"] = [
        rpcdist.rpc_async(group.rank, lambda: forever().wait(), timeout=float("inf")),
        rpcdist.world().aio.recv(group.rank),
    ]


def go_on(expected):
    with pytest.raises(WorkerLostError):
        state["group"].barrier()
    eventually(lambda: worker_ranks() == expected)
    assert state["group"].agree(True) is False
    assert_works(group := rpcdist.regroup())
    assert group.ranks == expected
    for future in state["waits"]:
        assert future.cancel()


def stop():
    group = state["group"]
    waits = [group.barrier, *(future.wait for future in state["waits"]), rpcdist.regroup, lambda: group.agree(True)]
    for wait in [*waits, lambda: rpcdist.rpc_sync(0, int), rpcdist.store().keys, rpcdist.shutdown]:
        with pytest.raises(QuorumLostError, match="too few"):
            wait()


@pytest.mark.slow
@pytest.mark.skipif(bool(hosts.obstacle()), reason=str(hosts.obstacle()))
@pytest.mark.parametrize(
    ("host_of", "winners"),
    [([0, 0, 0, 1, 1], [0, 1, 2]), ([0, 0, 1, 1, 1], [2, 3, 4]), ([0, 1, 1, 0], [0, 3])],
    ids=["3:2", "3:2 with the coordinator among the 2", "2:2"],
)
def test_exactly_one_side_of_a_partition_goes_on(host_of, winners):
    with hosts.Hosts(2) as network:
        env = {"MASTER_ADDR": network.addresses[0], "RPCDIST_PEER_TIMEOUT": 3, "RPCDIST_QUORUM": "majority"}
        with Ranks(len(host_of), env=env, join=False) as ranks:
            ranks.run(hosts.move_in, [network.names[host] for host in host_of])
            ranks.run(start_waits)
            network.cut_off(1)
            ranks.run(lambda: go_on(winners) if int(os.environ["RANK"]) in winners else stop())
            network.reconnect(1)
            ranks.run(rpcdist.shutdown, False)


@pytest.mark.slow
def test_a_leave_costs_no_quorum_but_the_death_of_the_lower_of_two_does():
    def stopped():
        with pytest.raises(QuorumLostError):
            rpcdist.serve()

    with pool(4, RPCDIST_QUORUM="majority") as ranks:
        found(ranks, 2)
        ranks.run(rpcdist.leave, on=[0])
        assert [come(ranks, index)[0] for index in (0, 2, 3)] == [2, 3, 4]
        for index, left in ((1, [2, 3, 4]), (3, [2, 3])):
            kill(ranks, index)
            ranks.run(eventually, lambda left=left: worker_ranks() == left, on=[0, 2])
        kill(ranks, 0)
        ranks.run(stopped, on=[2])
