"""A job on three hosts, one of which is then cut off."""

import threading

import numpy as np
import psutil
import pytest
import trustme

import rpcdist
from rpcdist.testing import Ranks
from tests import hosts
from tests.transport.certificates import issue

pytestmark = pytest.mark.slow

ARRAY = np.arange(1_000_000)
state = {}


@pytest.fixture
def network():
    if reason := hosts.obstacle():
        pytest.skip(reason)
    with hosts.Hosts(3) as network:
        yield network


def work_together(group):
    for peer in group.ranks:
        assert np.array_equal(rpcdist.rpc_sync(peer, np.negative, (ARRAY,)), -ARRAY)
        assert np.array_equal(rpcdist.remote(peer, np.add, (ARRAY, peer)).to_here(), ARRAY + peer)
    assert np.array_equal(group.all_reduce(ARRAY * group.ranks[group.rank]), ARRAY * sum(group.ranks))
    assert np.array_equal(group.broadcast(ARRAY if group.rank == 1 else None, root=1), ARRAY)


def join_and_work():
    rpcdist.init_rpc()
    work_together(rpcdist.world())
    return {c.raddr.ip.removeprefix("::ffff:") for c in psutil.Process().net_connections("tcp") if c.raddr}


def start_waiting_for(victim):
    state["call"] = rpcdist.rpc_async(victim, lambda: threading.Event().wait(), timeout=float("inf"))


def carry_on_without(victim):
    world = rpcdist.world()
    waits = [lambda: world.all_reduce(ARRAY), state["call"].wait, lambda: rpcdist.rpc_sync(victim, len, (ARRAY,))]
    for wait in waits:
        with pytest.raises(rpcdist.WorkerLostError, match=f"worker{victim}") as caught:
            wait()
        assert caught.value.worker.id == victim
    group = world.shrink()
    assert sorted({*group.ranks, victim}) == [0, 1, 2] and group.size == 2
    work_together(group)


def find_nobody_left():
    with pytest.raises(rpcdist.WorkerLostError):
        rpcdist.world().barrier()
    with pytest.raises(rpcdist.WorkerLostError):
        rpcdist.rpc_sync(1, abs, (1,))


@pytest.mark.parametrize(("victim", "tls"), [(2, False), (0, False), (0, True)])
def test_the_others_name_a_host_that_is_cut_off_and_finish(network, tmp_path, victim, tls):
    env = {"MASTER_ADDR": network.addresses[0], "RPCDIST_PEER_TIMEOUT": 3}
    if tls:
        authority = trustme.CA()
        env |= issue(authority, authority, tmp_path)
    survivors = [rank for rank in range(3) if rank != victim]
    with Ranks(3, env=env, join=False) as ranks:
        ranks.run(hosts.move_in, network.names)
        for rank, reached in enumerate(ranks.run(join_and_work)):
            assert reached | {network.addresses[rank]} == set(network.addresses)
        ranks.run(start_waiting_for, victim, on=survivors)
        network.cut_off(victim)
        ranks.run(carry_on_without, victim, on=survivors)
        network.reconnect(victim)
        ranks.run(find_nobody_left, on=[victim])
        ranks.run(rpcdist.shutdown)
