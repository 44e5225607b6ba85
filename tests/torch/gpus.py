"""What the tests of CUDA tensors share."""

import contextlib
import gc

import pytest
import torch

import rpcdist

GPU = "cuda:0"
SECOND_GPU = "cuda:1"

requires_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="requires cuda: two GPUs")


def noise(*shape, seed=0, device=GPU):
    """The same values in every process, and on every device."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu").to(device)


def assert_identical(got, expected):
    facts = [(type(t), t.device, t.dtype, t.layout, t.shape, t.requires_grad) for t in (got, expected)]
    assert facts[0] == facts[1]
    got, expected = (t.detach().to_dense().to(torch.complex128) for t in (got, expected))
    assert torch.equal(got, expected)


def stall():
    """Keep the current stream busy for about a tenth of a second."""
    torch.cuda._sleep(200_000_000)


def late(tensor):
    """A copy that is all zeros until the current stream gets to it."""
    copy = torch.zeros_like(tensor)
    torch.cuda.synchronize()
    stall()
    return copy.copy_(tensor)


@contextlib.contextmanager
def side_stream():
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        yield


@contextlib.contextmanager
def memory_capped():
    """This process can get 32 MiB more of the GPU's memory."""
    gc.collect()
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + (32 << 20)
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def operations(g, inputs):
    """Each operation that takes `out`, as a function of `x` and `out`, with this rank's result."""
    me = g.rank
    wide = torch.float32 if inputs[0].dtype in (torch.float16, torch.bfloat16) else inputs[0].dtype
    sums = [None, *(sum(each.to(wide) for each in inputs[:count]).to(inputs[0].dtype) for count in (1, 2, 3))]

    def rows(result):
        return result and result[0]

    def passed_on(x, out):
        sending = rpcdist.world().aio.send(x.clone(), (me + 1) % 3)  # x may be the out too
        received = g.recv((me - 1) % 3, out=out)
        sending.wait()
        return received

    return [
        (lambda x, out: g.all_reduce(x, out=out), sums[3]),
        (lambda x, out: g.reduce(x, root=1, out=out), sums[3] if me == 1 else None),
        (lambda x, out: g.scan(x, out=out), sums[me + 1]),
        (lambda x, out: g.exscan(x, out=out), sums[me]),
        (lambda x, out: g.reduce_scatter(x, out=out), sums[3].tensor_split(3)[me]),
        (lambda x, out: g.broadcast(x, 2, out=out), inputs[2]),
        (lambda x, out: g.scatter(x.tensor_split(3), out=out), inputs[0].tensor_split(3)[me]),
        (lambda x, out: g.sendrecv(x, (me + 1) % 3, (me - 1) % 3, out=out), inputs[me - 1]),
        (passed_on, inputs[me - 1]),
        (lambda x, out: rows(g.gatherv(x, out=out)), None if me else torch.cat(inputs)),
        (lambda x, out: rows(g.all_gatherv(x, out=out)), torch.cat(inputs)),
        (lambda x, out: g.scatterv(x, out=out), inputs[0].tensor_split(3)[me]),
        (lambda x, out: rows(g.all_to_allv(x, None, out=out)), torch.cat([e.tensor_split(3)[me] for e in inputs])),
    ]


def check_out(call, x, out, expected):
    before = out.clone()
    assert call(x, out) is (None if expected is None else out)
    assert_identical(out, before if expected is None else expected.to(out.device))
