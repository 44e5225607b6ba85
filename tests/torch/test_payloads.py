"""Tensors as payloads: first through the pickler alone, then between ranks."""

import resource
import subprocess
import sys
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rpcdist
from rpcdist import _speedups
from rpcdist._wire.payload import loads
from rpcdist._wire.serialize.pickler import dumps
from rpcdist._wire.serialize.simple import choose_dumps, choose_loads
from rpcdist.testing import run_ranks

DTYPES = sorted(
    {value for value in vars(torch).values() if isinstance(value, torch.dtype) and "q" not in str(value)}, key=str
)

both_picklers = pytest.mark.parametrize("dumps", [dumps, choose_dumps(_speedups.load())], ids=["general", "simple"])


def copied(obj, dumps=dumps):
    return choose_loads(_speedups.load())(dumps(obj, True).eager(), ())


def bits(tensor):
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8).tolist()


def same(obj):
    return obj


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@both_picklers
def test_every_dtype_keeps_its_bits(dtype, dumps):
    for count in (6, 1500):
        noise = torch.randint(2 if dtype is torch.bool else 256, (count * dtype.itemsize,), dtype=torch.uint8)
        sent = noise.view(dtype).view(3, -1)
        got = copied(sent, dumps)
        assert (got.dtype, got.shape, bits(got)) == (dtype, sent.shape, noise.tolist())


@st.composite
def views(draw):
    shape = draw(st.lists(st.integers(0, 12), max_size=4))
    dtype = draw(st.sampled_from([torch.int64, torch.bfloat16, torch.complex64]))
    tensor = torch.arange(torch.Size(shape).numel()).to(dtype).reshape(shape) * (1j if dtype.is_complex else 1)
    tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
    if draw(st.booleans()):
        tensor = tensor[tuple(slice(draw(st.integers(0, 2)), None, draw(st.integers(1, 3))) for _ in shape)]
    if draw(st.booleans()):
        tensor = tensor.expand(2, *tensor.shape)
    if dtype.is_complex:
        tensor = draw(st.sampled_from([tensor, tensor.conj(), tensor.conj().imag]))
    return tensor


@both_picklers
@given(views())
def test_a_view_arrives_as_a_tensor_of_its_own_and_only_its_elements_travel(dumps, view):
    payload = dumps(view, True)
    got = loads(payload.eager())
    assert got.dtype == view.dtype and torch.equal(got, view)
    assert payload.nbytes < view.nbytes + 200
    assert got._base is None and got.untyped_storage().nbytes() == view.nbytes
    before = view.clone()
    got += 1
    assert torch.equal(view, before)


@pytest.mark.parametrize("side", [2, 16])
def test_the_order_in_memory_is_kept(side):
    images = torch.rand(2, 3, side, side)
    for sent in (images.to(memory_format=torch.channels_last), images.mT):
        got = copied(sent)
        assert got.stride() == sent.stride() and torch.equal(got, sent)


def test_a_large_tensor_is_not_copied_and_stays_resizable():
    tensor = torch.zeros(100, 100)
    payload = dumps([tensor, tensor[::2, ::2], torch.nn.Parameter(tensor)], True)
    tensor += 1
    assert [bool(got.all()) for got in loads(payload.eager())] == [True] * 3
    tensor.resize_(20_000)


@both_picklers
def test_replacing_data_does_not_pull_the_memory_from_under_a_payload(dumps):
    tensor = torch.ones(1 << 20)
    payload = dumps(tensor, True)
    tensor.data = torch.zeros(1)
    assert loads(payload.eager()).sum() == 1 << 20


@pytest.mark.parametrize("count", [4, 4000])
@both_picklers
def test_a_tensor_whose_storage_was_freed_is_refused(count, dumps):
    tensor = torch.ones(count)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="its storage was freed"):
        dumps(tensor, True)


def test_the_modes_of_the_thread_do_not_change_a_tensor():
    sent = [torch.ones(3), torch.ones(3000), torch.eye(3).to_sparse()]
    with torch.device("meta"), torch.inference_mode():
        got = copied(sent)
    torch.testing.assert_close(got, sent)
    assert not any(tensor.is_inference() for tensor in got)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_sparse(layout):
    blocks = (2, 2) if layout.startswith("b") else None
    sent = torch.eye(600).to_sparse(layout=getattr(torch, f"sparse_{layout}"), blocksize=blocks).requires_grad_()
    payload = dumps(sent, True)
    got = loads(payload.eager())
    assert got.layout == sent.layout and got.requires_grad and torch.equal(got.to_dense(), torch.eye(600))
    assert payload.nbytes < 20_000


def test_a_sparse_parameter():
    got = copied(torch.nn.Parameter(torch.eye(3).to_sparse()))
    assert type(got) is torch.nn.Parameter and got.requires_grad and torch.equal(got.to_dense(), torch.eye(3))


def test_sparse_stays_coalesced_or_not():
    sent = torch.sparse_coo_tensor([[1, 1, 0]], [1.0, 2.0, 4.0], (3,), check_invariants=True)
    assert not copied(sent).is_coalesced() and copied(sent)._values().tolist() == [1, 2, 4]
    assert copied(sent.coalesce()).is_coalesced()


def test_kinds_that_torch_pickles_itself():
    with warnings.catch_warnings(action="ignore"):
        quantized = torch.quantize_per_tensor(torch.rand(100_000), 0.1, 3, torch.quint8)[:5]
        nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
        assert dumps(quantized, True).nbytes < 2000 and torch.equal(copied(quantized), quantized)
        assert [part.tolist() for part in copied(nested).unbind()] == [[1, 1], [1, 1, 1]]
    assert copied(torch.empty(2, 3, device="meta")).is_meta
    assert isinstance(copied(torch.nn.LazyLinear(2)).weight, torch.nn.UninitializedParameter)


class Tagged(torch.Tensor):
    pass


class TaggedParameter(torch.nn.Parameter):
    pass


@pytest.mark.parametrize("count", [3, 3000])
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("kind", [torch.Tensor, torch.nn.Parameter, Tagged, TaggedParameter])
def test_class_attributes_and_requires_grad(kind, requires_grad, count):
    sent = torch.Tensor._make_subclass(kind, torch.rand(count), requires_grad)
    sent.tag, sent.me = "mine", sent
    got = copied(sent)
    assert (type(got), got.requires_grad, got.is_leaf, got.tag) == (kind, requires_grad, True, "mine")
    assert got.me is got and torch.equal(got, sent)


def test_a_computed_tensor_arrives_as_a_leaf():
    got = copied(torch.ones(2, requires_grad=True) * 3)
    assert got.is_leaf and got.requires_grad and got.tolist() == [3, 3]


def test_one_tensor_twice_arrives_as_one_even_as_a_key():
    small, large = torch.ones(2), torch.ones(5000)
    payload = dumps((small, large, {small: "small", large: "large"}), True)
    small, large, names = loads(payload.eager())
    assert (names[small], names[large]) == ("small", "large") and payload.nbytes < 21_000


def model():
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(200, 200), torch.nn.BatchNorm1d(200), torch.nn.Linear(200, 200))
    layers[2].weight = layers[0].weight
    return layers


def test_modules_and_state_dicts_in_calls_and_rrefs(on_rank0):
    def check():
        sent, x = model(), torch.rand(4, 200)
        got = rpcdist.rpc_sync(1, same, (sent,))
        assert got[2].weight is got[0].weight and torch.equal(got(x), sent(x))
        state = rpcdist.remote(1, model).rpc_async().state_dict().wait()
        torch.testing.assert_close(state, model().state_dict(), rtol=0, atol=0)
        assert state._metadata == sent.state_dict()._metadata
        strided = torch.rand(900, 900).bfloat16()[1::2, ::3]
        assert torch.equal(rpcdist.remote(2, same, (strided,)).to_here(), strided)

    on_rank0(check)


def test_object_collectives(ranks):
    def check():
        world = rpcdist.world()

        def load(rank):
            dense = torch.full((300, 300), float(rank))
            return [torch.nn.Parameter(dense), dense.to(torch.float8_e5m2).T, dense[:3].to_sparse()]

        for index in range(3):
            mine, everyones = load(world.rank)[index], [load(rank)[index] for rank in range(3)]
            got = [world.broadcast(mine, root=1), *world.all_gather(mine), *world.all_to_all([mine] * 3)]
            for tensor, expected in zip(got, [everyones[1], *everyones, *everyones], strict=True):
                assert (type(tensor), tensor.dtype, tensor.layout) == (type(mine), mine.dtype, mine.layout)
                assert torch.equal(tensor.to_dense().float(), expected.to_dense().float())

    ranks.run(check)


def bfloat16_without_ml_dtypes():
    sys.modules["ml_dtypes"] = None
    sent = torch.arange(50_000).bfloat16()
    for tensor in (sent[:3], sent, sent[::2]):
        assert torch.equal(rpcdist.rpc_sync(0, same, (tensor,)), tensor)
        assert torch.equal(rpcdist.world().all_gather(tensor)[0], tensor)


@pytest.mark.slow
def test_bfloat16_needs_no_ml_dtypes():
    run_ranks(1, bfloat16_without_ml_dtypes)


def test_importing_rpcdist_and_calling_does_not_import_torch():
    program = """if True:
        import sys, numpy, rpcdist
        with rpcdist.LocalCluster(1):
            rpcdist.rpc_sync(0, repr, ([numpy.ones(3), range(3)],))
        sys.exit("torch" in sys.modules)
    """
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure(tensor):
    return tensor.shape, tensor[-1, -1].item(), sum(int(row.count_nonzero()) for row in tensor), peak()


@pytest.mark.big(gib=6)
def test_past_2_gib_with_no_extra_copy():
    def check():
        rpcdist.world().barrier()
        if rpcdist.world().rank == 0:
            sent = torch.ones(33_000, 33_001, dtype=torch.bfloat16)[:, 1:]
            sent[-1, -1] = 7
            here, there = peak(), rpcdist.rpc_sync(1, peak)
            *facts, after = rpcdist.rpc_sync(1, measure, (sent,), timeout=100)
            assert facts == [sent.shape, 7, sent.numel()]
            assert peak() - here < 64 << 20 and after - there < sent.nbytes + (64 << 20)

    run_ranks(2, check, timeout=110)
