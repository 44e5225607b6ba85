"""Calls that need more than the core gives: those in an autograd context, and those with a device map.

Such a call's function travels inside a `Request`, and its result inside a `Reply`. Both see the tensors that are
pickled after them, so they can join them to the graph and choose their devices.
"""

import asyncio
import inspect
from types import CoroutineType
from typing import Any, TypeAlias

import torch

import rpcdist
from rpcdist._rpc.codec import name_of, replies_with_future
from rpcdist._wire.buffers.torch_views import TensorHook
from rpcdist.torch._autograd.contexts import Context, active, contexts
from rpcdist.torch._autograd.send_recv import add_send_node

DeviceMap: TypeAlias = dict[Any, Any]  # of torch.device


class _Escort(TensorHook):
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


class Request(_Escort):
    """Arrives as a function that runs `func` in the context.

    With `on_value`, that function takes an RRef's value first, and `func` is a method's name, or None for the value.
    """

    def __init__(
        self, context: Context | None, devices: DeviceMap | None, func: Any, on_value: bool, replies: bool
    ) -> None:
        super().__init__(context, devices)
        self.__qualname__ = name_of(func)  # for errors
        self._arrives_with = context and context.id, self.is_tracking(), devices, func, on_value, replies

    def __reduce__(self) -> Any:
        return _Handler, self._arrives_with


class Reply(_Escort):
    """Arrives as its value."""

    def __init__(self, context: Context | None, devices: DeviceMap | None, value: Any) -> None:
        super().__init__(context, devices)
        self._value = value

    def __reduce__(self) -> Any:
        return _itself, (self._value,)


def _itself(value: Any) -> Any:
    return value


class _Handler:
    def __init__(
        self, context_id: int | None, tracked: bool, devices: DeviceMap | None, func: Any, on_value: bool, replies: bool
    ) -> None:
        self.__qualname__ = name_of(func)
        self._context = None if context_id is None else contexts().enter(context_id)
        self._reply_context = self._context if tracked else None  # no gradient may enter a call made under no_grad
        self._devices_back = {there: here for here, there in devices.items()} if devices else None
        self._func = func
        self._on_value = on_value
        self._replies = replies

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        func = self._func
        if self._on_value:
            if func is None:
                return self._wrap(args[0])
            func, args = getattr(args[0], func), args[1:]
        token = active.set(self._context)
        try:
            result = func(*args, **kwargs)
        finally:
            active.reset(token)
        if type(result) is CoroutineType or replies_with_future(func):
            return self._follow(result)
        return self._wrap(result)

    def _wrap(self, result: Any) -> Any:
        return Reply(self._reply_context, self._devices_back, result) if self._replies else result

    async def _follow(self, pending: Any) -> Any:
        active.set(self._context)  # in this task alone
        if asyncio.isfuture(pending):
            return self._wrap(await asyncio.shield(pending))
        if not hasattr(pending, "add_done_callback"):
            if inspect.isawaitable(pending):
                return self._wrap(await pending)
            raise TypeError(
                f"{self.__qualname__} is marked async_execution, but returned {type(pending).__name__}, not a future."
            )
        # Not awaited itself, since that would cancel it with this call, and other calls may share it.
        done: rpcdist.Future[None] = rpcdist.Future()
        pending.add_done_callback(lambda _: done.set_result(None))
        await done
        if isinstance(pending, torch._C.Future):  # unlike `value`, this waits for the CUDA streams that made it
            return self._wrap(pending.wait())
        return self._wrap(pending.result() if hasattr(pending, "result") else pending.value())
