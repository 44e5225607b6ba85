"""Tensors go in and tensors come out. The answers are torch's own."""

import pytest

import rpcdist
from rpcdist.testing import requires
from tests.collectives.support import CHUNK, ranks_over

pytestmark = requires("torch")


@pytest.fixture(scope="module")
def ranks():
    with ranks_over("shm", 3, RPCDIST_CHUNK_BYTES=CHUNK) as ranks:
        yield ranks


def assert_equal(got, expected):
    import torch

    assert (type(got), got.dtype) == (torch.Tensor, expected.dtype)
    assert torch.equal(got, expected)


@pytest.mark.parametrize(
    "name", ["float32", "float16", pytest.param("bfloat16", marks=requires("bf16")), "complex64", "int64", "uint8"]
)
def test_reductions_and_rows(ranks, name):
    def check():
        import torch

        g, dtype = rpcdist.world(), getattr(torch, name)
        wide = torch.float32 if name.endswith("float16") else dtype
        for rows in (3, CHUNK):
            inputs = [(50 * torch.rand(4, rows, generator=torch.manual_seed(r))).to(dtype).T for r in range(3)]
            x = inputs[g.rank]
            sums = [sum(each.to(wide) for each in inputs[:count]).to(dtype) for count in (1, 2, 3)]
            for call, expected in [
                (lambda out: g.all_reduce(x, out=out), sums[2]),
                (lambda out: g.scan(x, out=out), sums[g.rank]),
                (lambda out: g.reduce_scatter(x, out=out), sums[2].tensor_split(3)[g.rank]),
                (lambda out: g.broadcast(None if g.rank else x, out=out), inputs[0]),
                (lambda out: g.sendrecv(x, (g.rank + 1) % 3, (g.rank - 1) % 3, out=out), inputs[g.rank - 1]),
                (lambda out: g.all_gatherv(x, out=out)[0], torch.cat(inputs)),
                (lambda out: g.scatterv(None if g.rank else x, out=out), inputs[0].tensor_split(3)[g.rank]),
                (
                    lambda out: g.all_to_allv(x, None, out=out)[0],
                    torch.cat([each.tensor_split(3)[g.rank] for each in inputs]),
                ),
            ]:
                assert_equal(call(None), expected)
                out = torch.zeros_like(expected)
                assert call(out) is out
                assert_equal(out, expected)
            with g.intergroup([0], [1, 2]) as inter:  # its root has no x to take the kind from
                reduced = inter.reduce(x if g.rank else None)
            if g.rank == 0:
                assert_equal(reduced, (inputs[1].to(wide) + inputs[2].to(wide)).to(dtype))
            assert g.all_reduce(x, out=x) is x
            assert_equal(x, sums[2])

    ranks.run(check)


def test_parameters_scalars_and_lazy_views(ranks):
    def check():
        import torch

        g = rpcdist.world()
        weight = torch.nn.Parameter(torch.arange(300.0) * (g.rank + 1))
        assert_equal(g.all_reduce(weight, "mean"), torch.arange(300.0) * 2)
        copy = g.broadcast(weight, 1)
        assert type(copy) is torch.nn.Parameter and copy.requires_grad
        assert g.broadcast(weight, 2, out=weight) is weight and weight.requires_grad
        assert_equal(weight.detach(), torch.arange(300.0) * 3)
        assert_equal(g.all_reduce(torch.tensor(g.rank), "mean"), torch.tensor(1.0, dtype=torch.float64))
        assert_equal(g.all_reduce(torch.tensor([g.rank == 1, False]), "or"), torch.tensor([True, False]))
        assert_equal(g.all_reduce(torch.tensor([1 + 2j]).conj()), torch.tensor([3 - 6j]))
        assert_equal(g.all_reduce(torch.empty(0, 2)), torch.empty(0, 2))
        for x, text in [(torch.eye(2).to_sparse(), "not dense"), (torch.empty(2, device="meta"), "use a CPU tensor")]:
            with pytest.raises(rpcdist.CollectiveMismatchError, match=text):
                g.all_reduce(x)

    ranks.run(check)
