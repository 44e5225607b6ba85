"""Copies between a GPU and host memory, which is all that the transport can read and write.

Each copy runs on the current stream, after the work that is queued there, and is complete when it returns.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from rpcdist._base.errors import PayloadTooLargeError, RpcdistError
from rpcdist._wire.buffers.torch_views import address_of, is_dense

T = TypeVar("T")

# From this size on numpy asks the kernel for huge pages. torch does not, and so takes a fault for each 4 KiB.
_HUGE_PAGES_BYTES = 4 << 20


def host_like(tensor: Any) -> Any:
    """An unfilled CPU tensor with the dtype, the shape and the order in memory of a dense one."""
    torch = sys.modules["torch"]
    if tensor.nbytes < _HUGE_PAGES_BYTES:
        return torch.empty_like(tensor, device="cpu")
    memory = torch.from_numpy(np.empty(tensor.nbytes, np.uint8)).view(tensor.dtype)
    return memory.as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride())


def to_host(tensor: Any) -> Any:
    if tensor.is_cpu:
        return tensor
    tensor = tensor.detach()
    if not (tensor.is_cuda and type(tensor) is sys.modules["torch"].Tensor and is_dense(tensor) and tensor.numel()):
        return tensor.cpu()
    address_of(tensor)  # a kernel that reads freed storage would ruin the process's CUDA context
    return host_like(tensor).copy_(tensor)


def to_device(tensor: Any, device: str) -> Any:
    with _explained(tensor, device):
        return tensor.to(device)


@contextlib.contextmanager
def _explained(tensor: Any, device: object) -> Iterator[None]:
    try:
        yield
    except sys.modules["torch"].cuda.OutOfMemoryError as error:
        raise PayloadTooLargeError(
            f"A tensor of shape {tuple(tensor.shape)} cannot be put on {device} here, for want of memory. Free some, "
            f"or send the tensor in parts or as tensor.cpu(). {error}",
            nbytes=tensor.nbytes if is_dense(tensor) else None,
        ) from error
    except (AssertionError, RuntimeError) as error:  # a build without CUDA raises the former
        raise RpcdistError(
            f"A tensor cannot be put on {device} here ({error}). Send tensor.cpu(), or name a device that this worker "
            "has: with a device map in a call, with out= in a collective."
        ) from error


@contextlib.contextmanager
def _current(stream: Any) -> Iterator[None]:
    """Make `stream` the current one of its device in this thread."""
    cuda = sys.modules["torch"].cuda
    if cuda.current_stream(stream.device) == stream:
        yield
        return
    # On its own, `cuda.stream` ends by selecting the thread's former device, which creates a CUDA context there.
    # For a new thread that is device 0. `cuda.device` goes back without creating one.
    with cuda.device(stream.device), cuda.stream(stream):
        yield


class StagingBuffer:
    """Host memory to receive into, in the place of a tensor on a GPU. One thread at a time may touch it."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor
        self._stream = sys.modules["torch"].cuda.current_stream(tensor.device)  # `upload` may run on another thread
        self.host = host_like(tensor.detach())

    def wait_for_stream(self) -> None:
        """Do the waiting of `upload`, which is as long as the user's kernels run."""
        self._stream.synchronize()

    def upload(self) -> Any:
        """Fill the tensor, and return it."""
        torch, tensor = sys.modules["torch"], self._tensor
        # Unseen by autograd and allowed for any tensor, like a write to the memory of one on the CPU.
        with _current(self._stream), torch.inference_mode(), _explained(tensor, tensor.device):
            tensor.data.copy_(self.host)
        return tensor


def on_this_stream(job: Callable[[int], T]) -> Callable[[int], T]:
    """`job` for another thread, whose own streams would not wait for the kernels that this one has launched."""
    cuda = sys.modules.get("torch.cuda")
    if cuda is None or not getattr(cuda, "is_initialized", bool)():  # another thread may be importing it
        return job
    # A thread has a current stream on each device, and the job's tensors need not be on the current device.
    # The default streams, whose handle is 0, are shared by all threads.
    streams = [stream for stream in map(cuda.current_stream, range(cuda.device_count())) if stream.cuda_stream]
    if not streams:
        return job

    def run(number: int) -> T:
        with contextlib.ExitStack() as stack:
            for stream in streams:
                stack.enter_context(_current(stream))
            return job(number)

    return run
