"""A module that lives on another worker."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Self

import torch
from torch.utils._pytree import tree_map_only

from rpcdist.torch import rpc
from rpcdist.torch.rpc._routing import device_map_for

# The methods of nn.Module that would act on the empty local shell, and so do nothing without saying so.
_LOCAL_ONLY = (
    *("register_buffer", "register_parameter", "add_module", "apply", "state_dict", "load_state_dict"),
    *("register_backward_hook", "register_forward_pre_hook", "register_forward_hook"),
    *("cuda", "ipu", "xpu", "cpu", "type", "float", "double", "half", "bfloat16", "to", "share_memory"),
    *("parameters", "named_parameters", "buffers", "named_buffers", "requires_grad_", "zero_grad"),
    *("children", "named_children", "modules", "named_modules"),
)


class RemoteModule(torch.nn.Module):  # type: ignore[misc]
    """Builds `module_cls(*args, **kwargs)` on a worker, and runs its `forward` there. Gradients flow back.

    `remote_device` is "name/device" or "rank:1/device", and the device is "cpu" if left out. A RemoteModule can
    be passed in calls. The module is built in the background: if that fails, each use raises the error.
    """

    def __init__(
        self,
        remote_device: str,
        module_cls: Callable[..., Any],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self._place(remote_device)
        self.module_rref = rpc.remote(self.on, _build, (module_cls, args or (), kwargs or {}, self.device))

    @staticmethod
    def init_from_module_rref(remote_device: str, module_rref: rpc.RRef[Any]) -> "RemoteModule":
        """A RemoteModule for a module that exists already, on the worker and device that `remote_device` names."""
        module = RemoteModule.__new__(RemoteModule)
        module._place(remote_device)
        if rpc.get_worker_info(module.on) != module_rref.owner():
            raise ValueError(f"remote_device is {remote_device!r}, but the module is on {module_rref.owner()}.")
        module.module_rref = rpc.RRef._around(module_rref._handle)  # calls on the core's RRef would skip autograd
        return module

    def _place(self, remote_device: str) -> None:
        torch.nn.Module.__init__(self)
        self.on, self.device = _parse(remote_device)
        rpc.get_worker_info(self.on)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the module's `forward` on its worker."""
        if self.device == "cpu":
            return self.module_rref.rpc_sync().forward(*args, **kwargs)
        return rpc.rpc_sync(self.on, _forward_on_device, self._call_on_device(args, kwargs))

    def forward_async(self, *args: Any, **kwargs: Any) -> Any:
        """Like `forward`, but returns a future at once."""
        if self.device == "cpu":
            return self.module_rref.rpc_async().forward(*args, **kwargs)
        return rpc.rpc_async(self.on, _forward_on_device, self._call_on_device(args, kwargs))

    def _call_on_device(self, args: Any, kwargs: Any) -> tuple[Any, ...]:
        return self.module_rref, self.device, bool(device_map_for(self.module_rref.owner().id)), args, kwargs

    def remote_parameters(self, recurse: bool = True) -> list[rpc.RRef[Any]]:
        """References to the module's parameters, as DistributedOptimizer takes them."""
        rrefs: list[rpc.RRef[Any]] = rpc.rpc_sync(self.on, _parameters_of, (self.module_rref, recurse))
        return rrefs

    def get_module_rref(self) -> rpc.RRef[Any]:
        """The reference to the module."""
        return self.module_rref

    def train(self, mode: bool = True) -> Self:
        """Set the mode of the module on its worker."""
        rpc.rpc_sync(self.on, _train, (self.module_rref, mode))
        self.training = mode
        return self

    def __deepcopy__(self, memo: object) -> NoReturn:
        raise RuntimeError(
            f"A copy of a RemoteModule would share its parameters on {self.on!r}. Make another RemoteModule instead."
        )

    def extra_repr(self) -> str:
        """The worker and device, for `repr`."""
        return f"on={self.on!r}, device={self.device!r}"


def _refusal(name: str) -> Callable[..., NoReturn]:
    advice = "remote_parameters()" if "parameters" in name else f"get_module_rref().rpc_sync().{name}(...)"

    def refuse(self: RemoteModule, /, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(f"A RemoteModule has no {name}(), since the module is on {self.on!r}. Use {advice}.")

    refuse.__name__ = name
    return refuse


for _name in _LOCAL_ONLY:
    setattr(RemoteModule, _name, _refusal(_name))


def _parse(remote_device: str) -> tuple[str | int, str]:
    if not isinstance(remote_device, str):
        raise TypeError(f"remote_device must be a string such as 'worker1/cpu', not {remote_device!r}")
    worker, slash, device = remote_device.partition("/")
    rank = worker.removeprefix("rank:")
    if not worker or "/" in device or (rank != worker and not rank.isdecimal()):
        raise ValueError(f"remote_device must look like 'worker1/cpu' or 'rank:1/cuda:0', not {remote_device!r}")
    return worker if rank == worker else int(rank), str(torch.device(device)) if slash else "cpu"


def _build(module_cls: Callable[..., Any], args: Any, kwargs: Any, device: str) -> Any:
    module = module_cls(*args, **kwargs)
    if not isinstance(module, torch.nn.Module):
        raise ValueError(f"module_cls must make an nn.Module, but it made {type(module).__name__}.")
    return module.to(device)


def _forward_on_device(module: rpc.RRef[Any], device: str, mapped: bool, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), (args, kwargs))
    result = module.local_value().forward(*args, **kwargs)
    return result if mapped else tree_map_only(torch.Tensor, torch.Tensor.cpu, result)


def _parameters_of(module: rpc.RRef[Any], recurse: bool) -> list[rpc.RRef[Any]]:
    return [rpc.RRef(parameter) for parameter in module.local_value().parameters(recurse)]


def _train(module: rpc.RRef[Any], mode: bool) -> None:
    module.local_value().train(mode)
