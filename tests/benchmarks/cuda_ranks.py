"""The CUDA benchmark's work in the process of one rank: the tensors, each library at its best, timing and checks."""

import time
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed import rpc

import rpcdist
from tests.benchmarks import timing

_ROW = 512


@dataclass(frozen=True)
class Payload:
    title: str
    sizes: tuple[int, ...]  # the bytes of each tensor, a multiple of 2 KiB
    repeats: int


def patterns(payload, device, factor=1):
    """float32 tensors whose values differ by place and by tensor, and whose sums are exact."""
    columns = torch.arange(_ROW, device=device)
    tensors = []
    for number, nbytes in enumerate(payload.sizes):
        rows = torch.arange(nbytes // 4 // _ROW, device=device) % 1021 * _ROW + number + 1
        tensors.append(((rows * factor).float()[:, None] + (columns * factor).float()).flatten())
    return tensors


def finish(device):
    if device != "cpu":
        torch.cuda.synchronize(device)


def check(tensors, place, expected):
    for tensor, answer in zip(tensors, expected, strict=True):
        assert tensor.device == torch.device(place), f"a tensor is on {tensor.device}, not on {place}"
        assert torch.equal(tensor.to(answer.device), answer), "a tensor has wrong values"


def timed(payload, action, prepare=lambda: None):
    """The seconds of each repeat, after a warm-up."""
    times = []
    for _ in range(payload.repeats + max(1, payload.repeats // 5)):
        prepare()
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return times[-payload.repeats :]


class Ours:
    def start(self, device, tcp):
        rpcdist.init_rpc()

    def stop(self):
        rpcdist.shutdown()

    def call(self, function, *args):
        return rpcdist.rpc_sync(1, function, args)

    def barrier(self):
        rpcdist.world().barrier()

    def all_reduce(self, tensors):
        group = rpcdist.world()
        for tensor in tensors:
            group.all_reduce(tensor, out=tensor)

    def broadcast(self, tensors):
        group = rpcdist.world()
        for tensor in tensors:
            group.broadcast(tensor, out=tensor)


class TorchRpc:
    def start(self, device, tcp):
        rank = timing.rank()
        # Only these private options keep TensorPipe from using shared memory and CUDA IPC on one host.
        paths = {"_transports": ["uv"], "_channels": ["basic"] + ["cuda_basic"] * (device != "cpu")} if tcp else {}
        options = rpc.TensorPipeRpcBackendOptions(**paths)
        if device != "cpu":
            options.set_device_map(f"worker{1 - rank}", {device: device})
        rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2, rpc_backend_options=options)

    def stop(self):
        rpc.shutdown()

    def call(self, function, *args):
        return rpc.rpc_sync(1, function, args)


class Gloo:
    def start(self, device, tcp):
        dist.init_process_group("gloo")

    def stop(self):
        dist.destroy_process_group()

    def barrier(self):
        dist.barrier()

    def all_reduce(self, tensors):
        for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
            work.wait()

    def broadcast(self, tensors):
        for work in [dist.broadcast(tensor, 0, async_op=True) for tensor in tensors]:
            work.wait()


def _tensors_of(argument):
    return list(argument.values()) if isinstance(argument, dict) else [argument]


def last_element(argument):
    """Reading it waits for the stream on which the tensors arrive."""
    return _tensors_of(argument)[-1][-1].item()


def check_argument(argument, payload, device, place):
    check(_tensors_of(argument), place, patterns(payload, device))


def time_call(library, payload, device, place):
    """Send tensors that are on `place`. They are made and checked on `device`, where that is quick."""
    tensors = [tensor.to(place) for tensor in patterns(payload, device)]
    argument = tensors[0] if len(tensors) == 1 else {f"tensor{i}": tensor for i, tensor in enumerate(tensors)}
    expected = last_element(argument)

    def call():
        assert library.call(last_element, argument) == expected

    times = timed(payload, call)
    library.call(check_argument, argument, payload, device, place)
    return times


def time_collective(library, work, payload, device, place):
    """Each repeat starts at a barrier, from this rank's own values, and ends when its result is on the device."""
    sources = patterns(payload, device, timing.rank() + 1)
    tensors = [torch.empty_like(source, device=place) for source in sources]
    operation = getattr(library, work)

    def refill():
        torch._foreach_copy_(tensors, sources)
        finish(device)
        library.barrier()

    times = timed(payload, lambda: (operation(tensors), finish(place)), refill)
    library.barrier()  # the check must not take the GPU from a rank that is still being timed
    check(tensors, place, patterns(payload, device, 1 + 2 if work == "all_reduce" else 1))
    return times


def time_copy(payload, device, *, to_host):
    """One copy of all the payload's bytes, within the device or to pinned host memory."""
    source = torch.cat(patterns(payload, device))
    pinned = to_host and device != "cpu"
    target = torch.empty(source.shape, device="cpu" if to_host else device, pin_memory=pinned)
    times = timed(payload, lambda: (target.copy_(source, non_blocking=True), finish(device)))
    check([target], target.device, [source])
    return times
