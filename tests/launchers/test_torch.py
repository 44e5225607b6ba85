"""Sharing MASTER_PORT with torchrun's agent, and with init_process_group."""

import sys

import pytest

from rpcdist.testing import requires

pytestmark = [requires("torch"), pytest.mark.slow]

TORCHRUN = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"


def test_torchrun_with_a_restart_and_a_second_init(launches):
    by = *TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--max-restarts=1"
    launches.start("join", "crash", "leave", "join", "leave", by=by)
    seen = launches.finish(2)
    assert [facts["restarts"] for facts in seen] == ["1", "1"]
    assert {host for facts in seen for host, _ in facts["listening"]} == {"127.0.0.1"}


def test_torchrun_on_two_nodes_with_a_process_group(launches, port):
    for node in range(2):
        by = *TORCHRUN, "--nnodes=2", f"--node-rank={node}", "--master-addr=127.0.0.1", f"--master-port={port}"
        launches.start("import", "join", "gloo", "leave", "ungloo", by=by)
    assert [facts["gloo"] for facts in launches.finish(4)] == [10] * 4


@pytest.mark.parametrize("order", ["gloo join leave join", "join gloo leave join"])
@pytest.mark.parametrize("method", ["env://", "file://{}/meet"])
def test_a_process_group_in_the_same_place(launches, port, tmp_path, order, method):
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "INIT_METHOD": method.format(tmp_path)}
    for rank in range(2):
        steps = "import", *order.split(), "leave", "ungloo"
        launches.start(*steps, RANK=rank, WORLD_SIZE=2, RPCDIST_INTERFACE="lo", **place)
    assert [facts["gloo"] for facts in launches.finish(2)] == [3, 3]
