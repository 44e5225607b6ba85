"""Living beside torch.distributed's process groups and DistributedDataParallel."""

import contextlib
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from rpcdist._launch.environment import hold_port
from rpcdist.testing import Ranks
from rpcdist.torch import autograd, rpc
from rpcdist.torch.nn import RemoteModule
from tests.programs import finished
from tests.torch.programs import Scaler, gradients_at_owners, ramp, use

pytestmark = pytest.mark.slow

SETTINGS = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def processes():
    with Ranks(3, join=False, env=SETTINGS) as ranks:
        ranks.run(use, "rpcdist.torch")
        yield ranks


def join(url, order, group_size):
    rank = int(os.environ["RANK"])
    for step in order:
        if step == "rpc":
            options = rpc.TensorPipeRpcBackendOptions(init_method=url)
            rpc.init_rpc(f"worker{rank}", rank=rank, world_size=3, rpc_backend_options=options)
        elif rank < group_size:
            dist.init_process_group("gloo", init_method=url, rank=rank, world_size=group_size)


def use_both():
    total = torch.ones(1)
    if dist.is_initialized():
        dist.all_reduce(total)
    return total.item(), rpc.rpc_sync(2, rpc.get_worker_info).name


def leave():
    rpc.shutdown()
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.mark.parametrize("group_size", [3, 2])
@pytest.mark.parametrize("order", [("rpc", "group"), ("group", "rpc")], ids="-".join)
@pytest.mark.parametrize("scheme", ["env", "tcp", "file"])
def test_one_port_or_file_serves_both_in_either_order(processes, tmp_path, scheme, order, group_size):
    with hold_port() as held:
        urls = {"env": "env://", "tcp": f"tcp://127.0.0.1:{held.getsockname()[1]}", "file": f"file://{tmp_path}/job"}
        processes.run(join, urls[scheme], order, group_size)
        assert processes.run(use_both) == [(group_size if rank < group_size else 1, "worker2") for rank in range(3)]
        processes.run(leave)


def test_jobs_follow_each_other_on_one_port(processes):
    def thrice():
        for _ in range(3):
            join("env://", ["rpc"], 0)
            assert use_both() == (1, "worker2")
            rpc.shutdown()

    processes.run(thrice)


@pytest.mark.parametrize("entry", ["__call__", "forward"])
def test_ddp_averages_the_gradients_of_a_distributed_backward_pass(processes, tmp_path, entry):
    def loss(front, back, rank, step):
        hidden, _ = front(ramp(4, 2) * (rank + step + 1))
        for layer in back:
            hidden, _ = layer(hidden)
        return hidden.square().sum()

    def layers():
        made = torch.nn.ModuleList(Scaler(2, scale) for scale in (1.0, 2.0, 3.0, 4.0))
        made[0].scale.register_hook(lambda gradient: gradient * 10)
        return made

    def check():
        join(f"file://{tmp_path}/job", ["rpc", "group"], 2)
        if dist.is_initialized():
            front, back = RemoteModule("worker2", Scaler, (2,)), layers()
            replicas = [getattr(DistributedDataParallel(layer), entry) for layer in back]
            for step in range(3):  # DDP regroups its buckets after the first
                plain_front, plain_back = Scaler(2), layers()
                losses = [loss(plain_front, plain_back, rank, step) for rank in range(2)]
                own = torch.autograd.grad(losses[dist.get_rank()], plain_front.parameters(), retain_graph=True)
                averaged = torch.autograd.grad(sum(losses) / 2, plain_back.parameters())
                with autograd.context() as context_id:
                    autograd.backward(context_id, [loss(front, replicas, dist.get_rank(), step)])
                    found = autograd.get_gradients(context_id)
                    torch.testing.assert_close([found[p] for p in back.parameters()], averaged)
                    torch.testing.assert_close(gradients_at_owners(context_id, front.remote_parameters()), own)
                assert all(parameter.grad is None for parameter in back.parameters())
        leave()
        assert not torch.nn.modules.module._global_forward_pre_hooks

    processes.run(check)


def test_ddp_averages_what_added_up_under_no_sync(processes, tmp_path):
    def loss(module, rank, batch):
        return module(ramp(4, 2) * (rank + 2 * batch + 1))[0].square().sum()

    def check():
        join(f"file://{tmp_path}/job", ["rpc", "group"], 2)
        if dist.is_initialized():
            replica, plain = DistributedDataParallel(Scaler(2)), Scaler(2)
            (sum(loss(plain, rank, batch) for rank in range(2) for batch in range(3)) / 2).backward()
            with autograd.context() as context_id:
                for batch, mode in enumerate([replica.no_sync(), contextlib.nullcontext(), contextlib.nullcontext()]):
                    with mode:
                        autograd.backward(context_id, [loss(replica, dist.get_rank(), batch)])
                found = autograd.get_gradients(context_id)
            torch.testing.assert_close([found[p] for p in replica.parameters()], [p.grad for p in plain.parameters()])
        leave()

    processes.run(check)


def test_under_torchrun(tmp_path):
    (tmp_path / "job.py").write_text(
        """
import os, torch.distributed as dist
from rpcdist.torch import rpc
rpc.init_rpc("worker" + os.environ["RANK"])
dist.init_process_group("gloo")
dist.barrier()
os.write(1, f"asked {rpc.rpc_sync(1 - dist.get_rank(), rpc.get_worker_info).name}\\n".encode())
rpc.shutdown()
dist.destroy_process_group()
"""
    )
    with hold_port() as held:
        place = "--master-addr", "127.0.0.1", "--master-port", held.getsockname()[1], "--nproc-per-node", 2
        command = sys.executable, "-m", "torch.distributed.run", *place, tmp_path / "job.py"
        outcome = finished(*command, env=os.environ | SETTINGS)
    assert sorted(outcome.stdout.splitlines()) == ["asked worker0", "asked worker1"]
