"""Workers that start and shut down at any time, each on its own."""

import pytest

import rpcdist
from rpcdist.testing import requires
from tests.elastic.support import pool

pytestmark = [requires("torch"), pytest.mark.slow]


def start(name, rank):
    from rpcdist.torch import rpc

    rpc.init_rpc(name, rank=rank)
    return rpc.get_worker_info().id


def add_on(name):
    import torch

    from rpcdist.torch import rpc

    return rpc.rpc_sync(name, torch.add, (torch.ones(1), 2)).item(), rpc.remote(name, abs, (-1,)).to_here()


def stop():
    from rpcdist.torch import rpc

    rpc.shutdown()


def test_workers_come_and_go_without_a_world_size():
    with pool(3) as ranks:
        assert ranks.run(start, "first", 0, on=[0]) + ranks.run(start, "fifth", 5, on=[1]) == [0, 5]
        assert ranks.run(add_on, "fifth", on=[0]) == ranks.run(add_on, "first", on=[1]) == [(3, 1)]
        ranks.run(stop, on=[0])
        assert ranks.run(start, "second", 1, on=[2]) + ranks.run(start, "first", 0, on=[0]) == [1, 2]
        assert ranks.run(add_on, "first") == [(3, 1)] * 3
        ranks.run(stop, on=[1])

        def finds_it_gone():
            with pytest.raises(rpcdist.WorkerLostError, match="it left"):
                add_on("fifth")

        ranks.run(finds_it_gone, on=[0, 2])
        ranks.run(stop, on=[2])
        ranks.run(stop, on=[0])
