"""What the collectives send between hosts, by the counters of real network interfaces."""

from pathlib import Path

import numpy as np
import pytest

import rpcdist
from rpcdist.testing import Ranks
from tests import hosts
from tests.collectives.support import assert_same, data, fold

pytestmark = [
    pytest.mark.slow,
    pytest.mark.once,
    pytest.mark.skipif(bool(hosts.obstacle()), reason=str(hosts.obstacle())),
]

NBYTES = 16 << 20


def bytes_sent():
    lines = Path("/proc/thread-self/net/dev").read_text().splitlines()
    return next(int(line.partition(":")[2].split()[8]) for line in lines if "eth0:" in line)


def shares_leaving():
    """Return, for each operation, the multiple of its result that left this host."""
    g = rpcdist.world()
    inputs = [data(rank, NBYTES // 4, np.float32) for rank in range(g.size)]
    parts = [each[: len(each) // g.size] for each in inputs]
    shares = {}
    for name, call, expected in [
        ("all_reduce", lambda: g.all_reduce(inputs[g.rank]), fold("sum", inputs)),
        ("broadcast", lambda: g.broadcast(inputs[g.rank], 1), inputs[1]),
        ("all_gatherv", lambda: g.all_gatherv(parts[g.rank])[0], np.concatenate(parts)),
    ]:
        g.barrier()
        before = bytes_sent()
        g.barrier()
        result = call()
        g.barrier()
        shares[name] = (bytes_sent() - before) / expected.nbytes
        assert_same(result, expected)
    return shares


def most_leaving(host_of):
    with (
        hosts.Hosts(max(host_of) + 1) as network,
        Ranks(len(host_of), env={"MASTER_ADDR": network.addresses[0]}, join=False) as ranks,
    ):
        ranks.run(hosts.move_in, [network.names[host] for host in host_of])
        ranks.run(lambda: bool(rpcdist.init_rpc()))
        shares = ranks.run(shares_leaving, timeout=100)
        ranks.run(rpcdist.shutdown)
    return {name: max(shares[rank][name] for rank in range(len(host_of))) for name in shares[0]}


def test_data_crosses_between_two_hosts_once():
    most = most_leaving([0] * 4 + [1] * 4)
    assert 1 <= most["all_reduce"] <= 1.1 and 1 <= most["broadcast"] <= 1.1 and 0.5 <= most["all_gatherv"] <= 0.55


@pytest.mark.parametrize("sizes", [(4, 4, 4), (3, 1, 4, 2)], ids=["even", "uneven"])
def test_a_reduction_leaves_one_of_many_hosts_at_most_twice(sizes):
    most = most_leaving([host for host, size in enumerate(sizes) for _ in range(size)])
    assert 1 <= most["all_reduce"] < 2.2 and 1 <= most["broadcast"] <= 1.1 and most["all_gatherv"] < 1


def test_ranks_may_be_dealt_out_in_turn():
    most = most_leaving([0, 1] * 3)
    assert 1 <= most["broadcast"] <= 1.1 and 0.5 <= most["all_gatherv"] <= 0.55
