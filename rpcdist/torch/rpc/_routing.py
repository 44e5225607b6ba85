"""Converts the arguments of torch's calls to the core's: the callee, timeout, function, context and device map."""

import math
from typing import Any

import torch

from rpcdist._api import current
from rpcdist._base.config import Config
from rpcdist._base.errors import RpcdistError
from rpcdist._worker.worker import Worker
from rpcdist.torch._autograd.contexts import active
from rpcdist.torch.rpc._call_context import CallContext, DeviceMap

UNSET = -1.0  # the timeout that stands for the job's

_device_maps: dict[str, DeviceMap] = {}  # by the callee's name
_mapped_job: Config | None = None

_profiling = torch._C._autograd._profiler_enabled
_SCRIPTS = (torch.jit.ScriptFunction, torch.ScriptMethod)


class UnknownWorkerError(RpcdistError, ValueError):
    """Torch raises RuntimeError for some of the ways to name no worker, and ValueError for the others."""

    __module__, __qualname__ = "rpcdist", "RpcdistError"  # a traceback shows these

    def __reduce__(self) -> tuple[Any, ...]:
        return _unknown_worker, self.args, vars(self)  # pickle cannot find the class under that name


def _unknown_worker(*args: Any) -> UnknownWorkerError:
    return UnknownWorkerError(*args)


def set_device_maps(job: Config, maps: dict[str, DeviceMap]) -> None:
    global _device_maps, _mapped_job
    _device_maps, _mapped_job = dict(maps), job


def device_map_for(rank: int) -> DeviceMap | None:
    worker = current.get()
    return _device_maps.get(worker.peers.infos[rank].name) if worker.requested is _mapped_job else None


def rank_of(worker: Worker, to: Any) -> int:
    try:
        return worker.peers.resolve(to)
    except (TypeError, ValueError) as error:
        raise UnknownWorkerError(*error.args) from None


def seconds(timeout: Any) -> Any:
    return None if timeout == UNSET else math.inf if timeout == 0 else timeout


def checked(func: Any) -> Any:
    if not callable(func):
        raise TypeError(f"func must be the function itself, not {func!r:.80}")
    if type(func) in _SCRIPTS:
        raise RpcdistError(
            f"{func.name} is TorchScript, which rpcdist does not send. Pass a Python function, which may call it."
        )
    return func


def call_context(rank: int) -> CallContext | None:
    """Return the interceptor to attach to a call to `rank`, if it needs one."""
    context = active.get()
    if _profiling() and torch._C._autograd._profiler_type().name == "LEGACY":
        raise RpcdistError(
            "torch's legacy profiler would expect to follow this call to the other worker, which rpcdist does not "
            "support. Profile each worker by itself with torch.profiler."
        )
    if context is not None and not context.note_callee(rank):
        context = None
    devices = device_map_for(rank) if _device_maps else None
    return CallContext(context, devices) if context or devices else None
