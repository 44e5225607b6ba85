"""CUDA tensors in calls, between processes that share one GPU. The answers are those of torch in one process."""

import os
import subprocess
import sys
import warnings

import pytest
import torch

import rpcdist
from rpcdist.testing import Ranks, requires, run_ranks
from rpcdist.torch import autograd, rpc
from rpcdist.torch.nn import RemoteModule
from rpcdist.torch.optim import DistributedOptimizer
from tests.torch.gpus import GPU, assert_identical, late, memory_capped, noise, side_stream
from tests.torch.programs import same

pytestmark = requires("cuda")

KINDS = {
    "contiguous": lambda n: noise(n, n),
    "strided": lambda n: noise(2 * n, 3 * n)[1::2, ::3],
    "transposed": lambda n: noise(n, n + 1).T,
    "channels-last": lambda n: noise(2, 3, n, n).to(memory_format=torch.channels_last),
    "expanded": lambda n: noise(n).expand(n, n),
    "conjugated": lambda n: torch.view_as_complex(noise(n, n, 2)).conj(),
    "negated": lambda n: torch.view_as_complex(noise(n, n, 2)).conj().imag,
    "empty": lambda n: noise(n, 0),
    "0-d": lambda n: noise(n)[1],
    "bool": lambda n: noise(n, n) > 0,
    "float16": lambda n: noise(n, n).half(),
    "bfloat16": lambda n: noise(n, n).bfloat16(),
    "float8": lambda n: noise(n, n).to(torch.float8_e5m2),
    "coo": lambda n: noise(n, n).relu().to_sparse(),
    "csr": lambda n: noise(n, n).relu().to_sparse_csr(),
    "parameter": lambda n: torch.nn.Parameter(noise(n, n)),
    "computed": lambda n: noise(n, n).requires_grad_() * 2,
}


def make(kind, n):
    with warnings.catch_warnings(action="ignore"):
        return KINDS[kind](n)


def verify(kind, n, got):
    assert_identical(got, make(kind, n))


@pytest.mark.parametrize("kind", KINDS)
def test_arguments_results_and_values(on_rank0, kind):
    def check():
        for n in (3, 200, 2100):  # in the stream, beside it, and in huge pages
            sent = make(kind, n)
            rpcdist.rpc_sync(1, verify, (kind, n, sent))
            verify(kind, n, rpcdist.rpc_async(1, make, (kind, n)).wait())
            verify(kind, n, rpcdist.remote(1, same, (sent,)).to_here())
            got = rpcdist.rpc_sync(1, same, ({"twice": [sent, (sent,)], "host": torch.ones(1)},))
            verify(kind, n, got["twice"][0])
            assert got["twice"][1][0] is got["twice"][0] and got["host"].is_cpu
            if kind in ("transposed", "channels-last"):
                assert got["twice"][0].stride() == sent.stride()

    on_rank0(check)


@pytest.mark.parametrize("kind", KINDS)
def test_object_collectives(ranks, kind):
    def check():
        g = rpcdist.world()
        for n in (3, 1100):
            x = make(kind, n)
            for got in [
                g.broadcast(None if g.rank else x),
                g.scatter([x] * 3),
                g.sendrecv(x, (g.rank + 1) % 3, (g.rank - 1) % 3),
                *(g.gather(x) or ()),
                *g.all_gather(x),
                *g.all_to_all([x] * 3),
                g.all_gather({"x": x})[1]["x"],
            ]:
                verify(kind, n, got)
                if kind in ("transposed", "channels-last"):
                    assert got.stride() == x.stride()

    ranks.run(check)


def model():
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(50, 50), torch.nn.BatchNorm1d(50), torch.nn.Linear(50, 50))
    layers[2].weight = layers[0].weight
    return layers.to(GPU)


def test_a_whole_module(on_rank0):
    def check():
        x = noise(4, 50)
        got = rpcdist.rpc_sync(1, same, (model(),))
        assert got[2].weight is got[0].weight
        assert_identical(got(x), model()(x))
        assert_identical(rpcdist.rpc_sync(1, model(), (x,)), model()(x))
        state = rpcdist.remote(1, model).rpc_sync().state_dict()
        torch.testing.assert_close(state, model().state_dict(), rtol=0, atol=0)

    on_rank0(check)


def test_the_default_device_does_not_change_a_tensor(on_rank0):
    def check():
        sent = [torch.ones(3), torch.ones(3 << 20), noise(3), noise(3 << 20)]
        with torch.device(GPU), torch.inference_mode():
            got = rpcdist.rpc_sync(1, same, (sent,))
        torch.testing.assert_close(got, sent, rtol=0, atol=0)
        assert not any(tensor.is_inference() for tensor in got)

    on_rank0(check)


def test_a_tensor_whose_storage_was_freed_is_refused(on_rank0):
    def check():
        freed = noise(100, 100)[::2]
        freed.untyped_storage().resize_(0)
        with pytest.raises(TypeError, match="its storage was freed"):
            rpcdist.rpc_sync(1, same, (freed,))
        torch.cuda.synchronize()

    on_rank0(check)


@rpc.functions.async_execution
def late_in_a_future(seed):
    future = torch.futures.Future(devices=[GPU])
    with side_stream():
        future.set_result(late(noise(1000, seed=seed)))
    return future


def test_tensors_that_are_still_being_computed(on_rank0):
    def check():
        # Each has values of its own, since memory that is used again could hold the right ones by chance.
        assert_identical(rpcdist.rpc_sync(1, same, (late(noise(1000, seed=1)),)), noise(1000, seed=1))
        assert_identical(rpcdist.rpc_sync(1, lambda: late(noise(1000, seed=2))), noise(1000, seed=2))
        with side_stream():
            future = rpcdist.rpc_async(1, same, (late(noise(1000, seed=3)),))
        assert_identical(future.wait(), noise(1000, seed=3))
        assert_identical(rpc.rpc_sync(1, late_in_a_future, (4,)), noise(1000, seed=4))
        with autograd.context():
            assert_identical(rpc.rpc_sync(1, late_in_a_future, (5,)), noise(1000, seed=5))

    on_rank0(check)


def test_a_callee_or_caller_without_gpu_memory_carries_on(ranks):
    def check():
        g = rpcdist.world()
        if g.rank == 1:
            with memory_capped():
                g.barrier()
                with pytest.raises(rpcdist.PayloadTooLargeError, match="cannot be put on cuda:0 here, for want of"):
                    rpcdist.rpc_sync(0, noise, (1 << 25,))
                g.barrier()
        else:
            g.barrier()
            with pytest.raises(rpcdist.PayloadTooLargeError, match="for want of memory") as caught:
                rpcdist.rpc_sync(1, same, (noise(1 << 25),))
            assert caught.value.nbytes == 1 << 27
            g.barrier()
        g.barrier()
        assert_identical(rpcdist.rpc_sync(1, same, (noise(1 << 25),)), noise(1 << 25))

    ranks.run(check)


def test_a_worker_that_sees_no_gpu_carries_on():
    def check():
        if os.environ["RANK"] == "1":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        with rpcdist.init_rpc():
            g = rpcdist.world()
            for n in (3, 1 << 20):
                x = None if g.rank else noise(n)
                if g.rank == 0:
                    for call in (rpcdist.rpc_sync, lambda *args: rpcdist.remote(*args).to_here()):
                        with pytest.raises(rpcdist.RpcdistError, match="cannot be put on cuda:0 here"):
                            call(1, same, (x,))
                    assert_identical(rpcdist.rpc_sync(1, same, (x.cpu(),)), x.cpu())
                    g.broadcast(x), g.broadcast([x]), g.scatterv(x), g.send(x, 1)
                else:
                    for receive in (g.broadcast, g.broadcast, g.scatterv, lambda: g.recv(0)):
                        with pytest.raises(rpcdist.RpcdistError, match=r"cannot be put on cuda:0 here.*tensor\.cpu"):
                            receive()
                assert_identical(g.broadcast(x, out=torch.empty(n)), noise(n, device="cpu"))

    run_ranks(2, check, join=False)


def network(seed, device):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()).to(device)


def train_across_workers(device_map, here, result_device):
    """Three stages, of which the second is on worker1's GPU, beside the same model in one process."""
    rank = int(os.environ["RANK"])
    options = rpc.TensorPipeRpcBackendOptions(device_maps={"worker1": device_map} if device_map and not rank else None)
    rpc.init_rpc(f"worker{rank}", rpc_backend_options=options)
    if rank == 0:
        first, second, third = network(1, here), RemoteModule("worker1/cuda:0", network, (2, "cpu")), network(3, here)
        local = [network(1, here), network(2, GPU), network(3, here)]
        references = [*map(rpc.RRef, first.parameters()), *second.remote_parameters()]
        references += map(rpc.RRef, third.parameters())
        parameters = [parameter for stage in local for parameter in stage.parameters()]
        optimizer, plain = DistributedOptimizer(torch.optim.Adam, references, 0.1), torch.optim.Adam(parameters, 0.1)
        for step in range(3):
            x = noise(4, 8, seed=step, device=here)
            with autograd.context() as context_id:
                middle = second(first(x))
                assert str(middle.device) == result_device
                autograd.backward(context_id, [third(middle.to(here)).square().sum()])
                gradient = autograd.get_gradients(context_id)[first[0].weight]
                optimizer.step(context_id)
            plain.zero_grad()
            local[2](local[1](local[0](x).to(GPU)).to(here)).square().sum().backward()
            plain.step()
            torch.testing.assert_close(gradient, parameters[0].grad)
        for reference, parameter in zip(references, parameters, strict=True):
            torch.testing.assert_close(reference.to_here().cpu(), parameter.cpu())
    rpc.shutdown()


def test_training_with_and_without_device_maps():
    with Ranks(2, join=False) as ranks:
        ranks.run(train_across_workers, {"cpu": GPU}, "cpu", "cpu")
        ranks.run(train_across_workers, {0: 0}, GPU, GPU)
        ranks.run(train_across_workers, None, GPU, "cpu")


def looked_up(table, rows):
    return torch.nn.functional.embedding(rows, table, sparse=True)


def test_gradients_through_several_workers_and_streams(on_rank0):
    def relay(x):
        return rpc.rpc_sync(2, torch.sin, (x.cpu(),)).to(GPU) * x

    def check():
        x, table, rows = noise(1100, 1100).requires_grad_(), torch.nn.Parameter(noise(9, 4)), torch.tensor([1, 1, 5])
        expected = torch.autograd.grad(
            (x.cpu().sin().to(GPU) * x).sum() + looked_up(table, rows.to(GPU)).sum(), [x, table]
        )
        torch.cuda.synchronize()
        for stream in (torch.cuda.stream(None), side_stream()):
            with stream, autograd.context() as context_id:
                loss = rpc.rpc_sync(1, relay, (x,)).sum() + rpc.rpc_sync(2, looked_up, (table, rows.to(GPU))).sum()
                autograd.backward(context_id, [loss])
                gradients = autograd.get_gradients(context_id)
                torch.testing.assert_close(gradients[x], expected[0])
                torch.testing.assert_close(gradients[table].to_dense(), expected[1].to_dense())

    on_rank0(check)


def has_context():
    return torch.cuda.is_initialized() or torch._C._cuda_hasPrimaryContext(0)


def test_a_worker_that_gets_no_cuda_tensor_makes_no_context():
    def check():
        g = rpcdist.world()
        x = noise(1 << 20, device="cpu" if g.rank else GPU)
        g.all_reduce(x), g.aio.all_reduce(x, out=x).wait(), g.all_gatherv(x), g.broadcast(out=x)
        if g.rank == 0:
            module = RemoteModule("worker1/cpu", torch.nn.Linear, (2, 2))
            optimizer = DistributedOptimizer(torch.optim.SGD, module.remote_parameters(), lr=0.1)
            with autograd.context() as context_id:
                autograd.backward(context_id, [module(noise(2).requires_grad_().cpu()).to(GPU).sum()])
                optimizer.step(context_id)
        g.barrier()
        return has_context()

    assert run_ranks(2, check) == [True, False]


def test_a_cluster_and_a_fork_after_cuda_has_started():
    program = """if True:
        import os, torch, rpcdist
        x = torch.arange(1e5, device="cuda")
        with rpcdist.LocalCluster(2):
            assert torch.equal(rpcdist.rpc_sync(1, torch.neg, (x,)), -x)
            batches = torch.utils.data.DataLoader(range(4), num_workers=2, multiprocessing_context="fork")
            assert [int(batch) for batch in batches] == [0, 1, 2, 3]
            assert torch.equal(rpcdist.rpc_sync(1, torch.neg, (x,)), -x)
    """
    subprocess.run([sys.executable, "-c", program], check=True, timeout=100)


@pytest.mark.big(gib=12)
def test_past_2_gib():
    def ramp():
        return torch.arange((1 << 29) + 3, dtype=torch.int32, device=GPU)

    def check():
        g, x = rpcdist.world(), ramp()
        if g.rank == 0:
            assert rpcdist.rpc_sync(1, lambda got: torch.equal(got, ramp()), (x,))
            assert torch.equal(rpcdist.rpc_sync(1, ramp), x)
        assert torch.equal(g.all_reduce(x, out=x), 2 * ramp())

    run_ranks(2, check, timeout=110)
