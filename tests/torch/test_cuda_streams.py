"""Streams and contexts on a host with several GPUs. torch's own context managers run on a stand-in for CUDA."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

from rpcdist._wire.buffers.cuda_staging import StagingBuffer, on_this_stream

GPUS = 3


@dataclass(frozen=True)
class Stream:
    index: int
    cuda_stream: int = 0

    @property
    def device(self):
        return torch.device("cuda", self.index)


class Cuda(threading.local):
    """Each thread has its own current device and streams. CPU tensors play those on device 1."""

    def __init__(self, contexts):
        self.contexts = contexts
        self.device = 0
        self.streams = [Stream(index) for index in range(GPUS)]

    def current_stream(self, device=None):
        if isinstance(device, torch.device):
            device = 1 if device.type == "cpu" else device.index
        return self.streams[self.device if device is None else device]

    def set_stream(self, stream):
        self.exchange_device(stream.index)
        self.streams[stream.index] = stream

    def exchange_device(self, index):
        """Since CUDA 12, selecting a device creates its context."""
        if index != self.device:
            self.contexts.add(index)
        return self.maybe_exchange_device(index)

    def maybe_exchange_device(self, index):
        former, self.device = self.device, index
        return former


@pytest.fixture
def cuda():
    stand_in = Cuda(contexts=set())
    with mock.patch.multiple(
        torch.cuda,
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: GPUS,
        current_device=lambda: stand_in.device,
        current_stream=stand_in.current_stream,
        set_stream=stand_in.set_stream,
        _exchange_device=stand_in.exchange_device,
        _maybe_exchange_device=stand_in.maybe_exchange_device,
    ):
        yield stand_in


@pytest.fixture
def in_thread():
    with ThreadPoolExecutor(1) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()


def test_a_job_gets_its_callers_stream_on_every_device(cuda, in_thread):
    cuda.set_stream(Stream(1, 11))
    cuda.set_stream(Stream(2, 22))
    cuda.maybe_exchange_device(0)
    job = on_this_stream(lambda number: (number, list(cuda.streams)))
    assert in_thread(job, 7) == (7, [Stream(0), Stream(1, 11), Stream(2, 22)])


def test_a_job_that_fails_leaves_its_thread_as_it_was(cuda, in_thread):
    cuda.set_stream(Stream(1, 11))
    cuda.set_stream(Stream(2, 22))
    with pytest.raises(ZeroDivisionError):
        in_thread(on_this_stream(lambda number: 1 / number), 0)
    assert in_thread(lambda: (cuda.device, cuda.streams)) == (0, [Stream(0), Stream(1), Stream(2)])


def test_a_job_on_default_streams_is_not_wrapped(cuda):
    assert on_this_stream(abs) is abs


def test_a_job_makes_no_context_on_device_0(cuda, in_thread):
    cuda.set_stream(Stream(1, 11))
    assert in_thread(on_this_stream(lambda _: cuda.current_stream(1)), 0) == Stream(1, 11)
    assert cuda.contexts == {1}


@pytest.mark.parametrize("stream", [Stream(1), Stream(1, 11)], ids=["default", "side"])
def test_an_upload_uses_its_callers_stream_and_makes_no_context_on_device_0(cuda, in_thread, stream):
    cuda.set_stream(stream)
    buffer, used = StagingBuffer(torch.zeros(3)), []
    with mock.patch.object(torch.Tensor, "copy_", lambda *_: used.append(cuda.current_stream(1))):
        in_thread(buffer.upload)
    assert used == [stream]
    assert cuda.contexts == {1}
