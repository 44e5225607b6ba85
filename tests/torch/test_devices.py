"""Device maps. Without a GPU, torch's meta device plays the other device: tensors can move to it, though not back."""

import contextlib

import pytest
import torch

import rpcdist
from rpcdist.torch import rpc
from rpcdist.torch.nn import RemoteModule
from rpcdist.torch.rpc._call_context import Reply
from tests.torch.programs import same


@pytest.fixture
def solo_job(tmp_path):
    """A job of this process alone, whose calls to itself follow the given map."""

    @contextlib.contextmanager
    def job(device_map, to="me", **settings):
        options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{tmp_path}/job", **settings)
        options.set_device_map(to, device_map)
        rpc.init_rpc("me", rank=0, world_size=1, rpc_backend_options=options)
        try:
            yield
        finally:
            rpc.shutdown()

    return job


def devices(*tensors):
    return [str(tensor.device) for tensor in tensors]


def test_arguments_follow_the_map_and_only_in_that_job(solo_job, tmp_path):
    tensors = torch.ones(1), torch.ones(9999), torch.nn.Parameter(torch.ones(1))
    with solo_job({"cpu": "meta"}):
        assert rpc.rpc_sync("me", devices, tensors) == ["meta"] * 3
        assert rpc.remote("me", devices, tensors).to_here() == ["meta"] * 3
        assert rpc.RRef(devices).rpc_async()(*tensors).wait() == ["meta"] * 3
        assert devices(rpc.rpc_sync("me", torch.ones, (1,))) == ["cpu"]
    with rpcdist.init_rpc("me", rank=0, world_size=1, init_method=f"file://{tmp_path}/job"):
        assert rpc.rpc_sync("me", devices, tensors) == ["cpu"] * 3


def test_results_follow_the_map_backwards(solo_job):
    with solo_job({"meta": "cpu"}):
        assert devices(rpc.rpc_sync("me", torch.ones, (1,)), rpc.RRef(torch.ones(1)).rpc_sync().neg()) == ["meta"] * 2


def test_a_device_that_the_map_leaves_out_is_an_error_unless_it_is_the_cpu():
    zero, one, cpu = map(torch.device, ("cuda:0", "cuda:1", "cpu"))
    mapped = Reply(None, {zero: one}, None)
    assert (mapped.device_for(zero), mapped.device_for(cpu), Reply(None, None, None).device_for(one)) == (one, cpu, one)
    with pytest.raises(RuntimeError, match=r"on cuda:1, but the device map of this call covers only cuda:0"):
        mapped.device_for(one)


def test_a_device_that_the_callee_lacks_is_an_error(solo_job):
    with solo_job({"cpu": "cuda:99"}), pytest.raises(RuntimeError, match="cannot be put on cuda:99"):
        rpc.rpc_sync("me", same, (torch.ones(1),))


@pytest.mark.parametrize(
    ("device_map", "settings", "text"),
    [
        ({99: 0}, {}, "name cuda:99, but this worker sees"),
        ({"cuda": 0}, {}, "needs an index"),
        ({"meta": "cpu"}, {"devices": ["cpu"]}, "not among devices"),
        ({}, {"devices": ["cpu", "cpu:0"]}, "names a device twice"),
        ({"cpu": "meta"}, {"to": "nobody"}, r"not in the job: \['nobody'\]"),
    ],
)
def test_bad_maps_leave_no_job(solo_job, device_map, settings, text):
    with pytest.raises(ValueError, match=text), solo_job(device_map, **settings):
        pass
    assert not rpcdist.is_initialized()


def test_a_remote_module_moves_its_inputs_to_its_device(solo_job):
    with solo_job({"meta": "cuda:99"}):
        module = RemoteModule("me/meta", torch.nn.Linear, (2, 3))
        for result in (module(torch.ones(4, 2)), module.forward_async(input=torch.ones(4, 2)).wait()):
            assert result.is_meta and result.shape == (4, 3)
