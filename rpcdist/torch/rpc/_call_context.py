"""The interceptor that is attached to a call in an autograd context, or to one with a device map.

It is pickled ahead of the arguments, and a `Reply` ahead of the result. Both are tensor hooks, so they can add the
tensors that follow them to the graph, and choose their devices.
"""

from typing import Any, TypeAlias

import torch

import rpcdist
from rpcdist._rpc.interceptors import CallDetails, Interceptor, OnEnd
from rpcdist._wire.buffers.torch_views import TensorHook
from rpcdist.torch._autograd.contexts import Context, active, contexts
from rpcdist.torch._autograd.send_recv import add_send_node

DeviceMap: TypeAlias = dict[Any, Any]  # of torch.device


class _Hook(TensorHook):
    def __init__(self, context: Context | None, devices: DeviceMap | None) -> None:
        self.context = context
        self.devices = devices

    def device_for(self, device: Any) -> Any:
        if not self.devices:
            return device
        if device in self.devices:
            return self.devices[device]
        if device.type != "cpu":
            known = ", ".join(map(str, self.devices))
            raise rpcdist.RpcdistError(
                f"A tensor is on {device}, but the device map of this call covers only {known}. Add the device "
                "with set_device_map on the caller, or send tensor.cpu()."
            )
        return device

    def is_tracking(self) -> bool:
        return self.context is not None and torch.is_grad_enabled()

    def track(self, tensor: Any) -> Any:
        return self.context and add_send_node(self.context, contexts().peers.rank, tensor)


class CallContext(_Hook, Interceptor):
    """The caller's half, which is unpickled as the callee's."""

    def __reduce__(self) -> Any:
        return _CalleeContext, (self.context and self.context.id, self.is_tracking(), self.devices)


class Reply(_Hook):
    """A result with its hook. It is unpickled as the bare result."""

    def __init__(self, context: Context | None, devices: DeviceMap | None, value: Any) -> None:
        super().__init__(context, devices)
        self._value = value

    def __reduce__(self) -> Any:
        return _itself, (self._value,)


def _itself(value: Any) -> Any:
    return value


class _CalleeContext(Interceptor):
    """Runs the handler in the caller's autograd context. It never changes, so any thread may touch it."""

    def __init__(self, context_id: int | None, tracked: bool, devices: DeviceMap | None) -> None:
        self._context = None if context_id is None else contexts().enter(context_id)
        self._reply_context = self._context if tracked else None  # no gradient may enter a call made under no_grad
        self._devices_back = {there: here for here, there in devices.items()} if devices else None

    def intercept_server(self, call: CallDetails) -> OnEnd:
        active.set(self._context)
        return lambda result, error: Reply(self._reply_context, self._devices_back, result)
