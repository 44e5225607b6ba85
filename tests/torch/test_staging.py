"""The parts of staging that need no GPU. CPU tensors play those on one."""

from unittest import mock

import pytest
import torch

import rpcdist
from rpcdist._collectives.buffers import arrays, out_buffer
from rpcdist._wire.buffers.cuda_staging import StagingBuffer, host_like, to_device
from rpcdist._wire.buffers.torch_views import is_permuted
from tests.torch.gpus import assert_identical, check_out, noise, operations


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.complex64], ids=str)
@pytest.mark.parametrize("side", [2, 1200])
def test_host_memory_has_the_order_of_the_tensor_and_no_gaps(dtype, side):
    images = torch.empty(2, 3, side, side, dtype=dtype, device="meta")
    for tensor in (images, images.mT, images.to(memory_format=torch.channels_last), images[..., ::2]):
        host = host_like(tensor)
        assert host.is_cpu and (host.dtype, host.shape) == (dtype, tensor.shape)
        assert host.stride() == tensor.clone().stride()
        assert host.untyped_storage().nbytes() == tensor.nbytes


def test_only_an_order_that_an_array_cannot_keep_counts_as_permuted():
    images = torch.empty(2, 3, 4, 5)
    assert is_permuted(images.mT) and is_permuted(images.to(memory_format=torch.channels_last))
    kept = images, images.permute(3, 2, 1, 0), images[..., ::2], images[0, 0, 0, 0], images[:0].mT
    assert not any(map(is_permuted, kept))


def test_every_operation_fills_its_out_from_a_staging_buffer(ranks):
    def check():
        g = rpcdist.world()
        with (
            mock.patch.object(out_buffer, "is_on_gpu", torch.is_tensor),
            mock.patch("torch.cuda.current_stream"),
            mock.patch("torch.cuda.stream"),
            mock.patch.object(arrays, "apart_from", lambda x, out: x.clone()),  # a send from a GPU copies first
            mock.patch.object(StagingBuffer, "upload", autospec=True, side_effect=StagingBuffer.upload) as upload,
        ):
            for rows in (0, 6, 30_000):
                inputs = [noise(4, rows, seed=rank, device="cpu").T for rank in range(3)]
                x = inputs[g.rank]
                for call, expected in operations(g, inputs):
                    upload.reset_mock()
                    shape = x.shape if expected is None else expected.shape
                    check_out(call, x, torch.zeros(*shape, 2)[..., 1], expected)
                    assert upload.call_count == (expected is not None)
                    if g.all_reduce(shape == x.shape, "and"):
                        both = x.clone()
                        check_out(call, both, both, expected)
            images = noise(2, 3, 4, 5, seed=g.rank, device="cpu").to(memory_format=torch.channels_last)
            assert g.broadcast(out=images) is images and torch.equal(images, noise(2, 3, 4, 5, device="cpu"))
            weight = torch.nn.Parameter(torch.full((3,), float(g.rank)))
            loss = weight.square().sum()
            assert g.broadcast(root=2, out=weight) is weight and weight.tolist() == [2, 2, 2]
            loss.backward()  # autograd has not seen the write
            with torch.inference_mode():
                x = torch.ones(3)
            assert_identical(g.aio.all_reduce(x, out=x).wait(), torch.full((3,), 3.0))

    ranks.run(check)


def test_a_result_for_a_device_that_is_not_there_says_what_to_do():
    with pytest.raises(rpcdist.RpcdistError, match=r"cannot be put on cuda:99 here(?s:.*)with out= in a collective"):
        arrays.give(torch.ones(3).numpy(), arrays.ON_GPU + 99)


def test_a_full_device_is_a_payload_too_large():
    with (
        mock.patch.object(torch.Tensor, "to", side_effect=torch.OutOfMemoryError("CUDA out of memory")),
        pytest.raises(rpcdist.PayloadTooLargeError, match="on cuda:0 here, for want of memory") as caught,
    ):
        to_device(torch.ones(3), "cuda:0")
    assert caught.value.nbytes == 12
