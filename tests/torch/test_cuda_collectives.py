"""CUDA tensors in reductions, v-forms and `out`. The answers are those of torch in one process."""

import pytest
import torch

import rpcdist
from rpcdist.testing import requires, run_ranks
from tests.collectives.support import ThroughAio, assert_works
from tests.torch.gpus import (
    GPU,
    SECOND_GPU,
    assert_identical,
    check_out,
    late,
    memory_capped,
    noise,
    operations,
    requires_two_gpus,
    side_stream,
    stall,
)

pytestmark = requires("cuda")


@pytest.mark.parametrize("rows", [0, 6, 300_000])
@pytest.mark.parametrize("name", ["float32", "float16", pytest.param("bfloat16", marks=requires("bf16")), "int64"])
def test_every_operation_with_every_out(ranks, name, rows):
    def check():
        g = rpcdist.world()
        inputs = [(50 * noise(4, rows, seed=rank)).to(getattr(torch, name)).T for rank in range(3)]
        x = inputs[g.rank]
        for call, expected in operations(g, inputs):
            got = call(x, None)
            assert got is None if expected is None else assert_identical(got, expected) is None
            shape = x.shape if expected is None else expected.shape
            check_out(call, x, x.new_zeros(shape), expected)
            check_out(call, x, x.new_zeros(shape, device="cpu"), expected)
            check_out(call, x.cpu(), x.new_zeros((*shape, 2))[..., 1], expected)
            if g.all_reduce(shape == x.shape, "and"):
                both = x.clone()
                check_out(call, both, both, expected)
        assert_identical(x, (50 * noise(4, rows, seed=g.rank)).to(x.dtype).T)

    ranks.run(check)


@pytest.mark.parametrize("aio", [False, True])
def test_operations_wait_for_the_stream_of_their_caller(ranks, aio):
    def check():
        g = ThroughAio(rpcdist.world()) if aio else rpcdist.world()
        inputs = [noise(6, 4, seed=rank) for rank in range(3)]
        for call, expected in operations(g, inputs):
            with side_stream():
                got = call(late(inputs[g.rank]), None)
                assert got is None if expected is None else assert_identical(got, expected) is None
                x = inputs[g.rank].cpu()
                out = late(torch.ones_like(inputs[0] if expected is None else expected))
                call(x, out)
                assert_identical(out, torch.ones_like(out) if expected is None else expected)

    ranks.run(check)


def test_a_blocking_operation_that_is_queued_waits_for_the_stream_too(ranks):
    def check():
        g, x = rpcdist.world(), noise(100)
        with side_stream():
            copy = late(x)
            stall()
            first = g.aio.barrier()
            assert_identical(g.all_reduce(copy, "min"), x)
        first.wait()

    ranks.run(check)


@requires_two_gpus
def test_an_operation_waits_for_the_stream_of_a_device_that_is_not_current(ranks):
    def check():
        g, x = rpcdist.world(), noise(100, seed=7, device=SECOND_GPU)
        with torch.cuda.device(SECOND_GPU), side_stream():
            copy = late(x)
            with torch.cuda.device(GPU):
                assert_identical(g.aio.all_reduce(copy, "min").wait(), x)

    ranks.run(check)


@requires_two_gpus
def test_a_rank_on_the_second_gpu_makes_no_context_on_the_first():
    def check():
        torch.cuda.set_device(SECOND_GPU)
        g, x = rpcdist.world(), torch.ones(100, device=SECOND_GPU)
        with side_stream():
            g.aio.all_reduce(x, out=x).wait()
            receiving = g.aio.recv(1 - g.rank, out=x)
            g.send(torch.full((100,), 5.0), 1 - g.rank)
            assert receiving.wait().tolist() == [5] * 100
        return torch._C._cuda_hasPrimaryContext(0)

    assert run_ranks(2, check) == [False, False]


def test_each_rank_gets_its_reduction_on_the_device_of_its_x(ranks):
    def check():
        g = rpcdist.world()
        for n in (3, 1 << 20):
            inputs = [noise(n, seed=rank, device=GPU if g.rank == 1 else "cpu") for rank in range(3)]
            assert_identical(g.all_reduce(inputs[g.rank]), sum(inputs))
            assert_identical(g.all_gatherv(inputs[g.rank])[0], torch.cat(inputs))
            assert [part.is_cuda for part in g.all_gather(inputs[g.rank])] == [False, True, False]
            x = inputs[g.rank]
            assert_identical(g.broadcast(x, 1, out=x if g.rank == 1 else None), noise(n, seed=1))
            with g.intergroup([0], [1, 2]) as inter:  # its root has no x to take the device from
                reduced = inter.reduce(x if g.rank else None, out=x if g.rank else None)
            if g.rank == 0:
                assert_identical(reduced, (inputs[1] + inputs[2]).to(GPU))

    ranks.run(check)


def test_a_channels_last_broadcast_with_out_reaches_the_gpu_of_a_rank_without(ranks):
    def check():
        g, x = rpcdist.world(), noise(2, 3, 4, 5).to(memory_format=torch.channels_last)
        for out in (x, torch.zeros_like(x)):
            got = g.broadcast(x, out=None if g.rank == 1 else out)
            assert got.is_cuda and torch.equal(got, noise(2, 3, 4, 5))

    ranks.run(check)


def test_parameters_scalars_and_inference_tensors_as_out(ranks):
    def check():
        g = rpcdist.world()
        weight = torch.nn.Parameter(noise(300, seed=g.rank))
        loss = weight.square().sum()
        assert g.broadcast(root=2, out=weight) is weight
        assert_identical(weight, torch.nn.Parameter(noise(300, seed=2)))
        loss.backward()  # as on the CPU, autograd has not seen the write
        assert g.all_reduce(loss, "max", out=loss) is loss
        assert_identical(loss.detach(), max(noise(300, seed=rank).square().sum() for rank in range(3)))
        with torch.inference_mode():
            x = torch.ones(3, device=GPU)
        assert g.aio.all_reduce(x, out=x).wait().tolist() == [3, 3, 3]

    ranks.run(check)


def test_a_bad_out_raises_everywhere_and_stays_as_it_was(ranks):
    def check():
        g, x = rpcdist.world(), noise(4, 4)
        for bad, text in [
            (noise(4, 5), "but the result is float32 of shape"),
            (x.double(), "out is float64"),
            (noise(4).expand(4, 4), "memory of its own for each element"),
            (x.to_sparse(), "must be dense"),
        ]:
            before = bad.clone()
            for operation in (g.all_reduce, g.broadcast):
                with pytest.raises(rpcdist.CollectiveMismatchError, match=text):
                    operation(x, out=bad if g.rank == 1 else None)
            g.reduce(x, out=bad if g.rank else None)
            g.send(x, g.rank)
            with pytest.raises(ValueError, match=text):
                g.recv(g.rank, out=bad)
            assert_identical(g.recv(g.rank), x)
            assert_identical(bad, before)
        assert_works(g)

    ranks.run(check)


def test_a_rank_without_gpu_memory_fails_alone(ranks):
    def check():
        g, x = rpcdist.world(), noise(1 << 25)
        calls = [lambda: g.all_reduce(x, "max"), lambda: g.broadcast(x), lambda: g.broadcast([x])[0]]
        if g.rank == 1:
            with memory_capped():
                for call in calls:
                    with pytest.raises(rpcdist.PayloadTooLargeError, match="on cuda:0 here, for want of memory"):
                        call()
                g.all_reduce(x, out=x)
        else:
            assert all(torch.equal(call(), x) for call in calls)
            g.all_reduce(x, out=x)
        assert torch.equal(x, sum([noise(1 << 25)] * 3))
        assert_works(g)

    ranks.run(check)
