"""Remote references with torch's signatures, which take part in autograd."""

import math
from functools import partial
from typing import Any, TypeVar

import torch

import rpcdist
from rpcdist._api.rref import _Proxy
from rpcdist._runtime import promise
from rpcdist._runtime.blocking import forbid_on_handler_loop
from rpcdist.torch import autograd
from rpcdist.torch._errors import as_torch_raises
from rpcdist.torch.rpc._futures import Future
from rpcdist.torch.rpc._routing import UNSET, escorted, seconds

T = TypeVar("T")


class RRef(rpcdist.RRef[T]):
    """A reference to a value that lives on one worker, its owner. `RRef(value)` wraps a local object.

    A `timeout` is in seconds: 0 is no limit, and the default is the job's `rpc_timeout`.
    """

    __slots__ = ("_asked",)

    def __init__(self, value: T, type_hint: object = None) -> None:
        if type_hint is not None:
            raise rpcdist.RpcdistError("type_hint is only for TorchScript, which rpcdist does not support.")
        super().__init__(value)

    def to_here(self, timeout: Any = UNSET) -> T:
        """A copy of the value, once it exists; on the owner, the value itself."""
        if self.is_owner():
            return super().to_here(seconds(timeout))
        forbid_on_handler_loop("RRef.to_here()", "rref")
        value: T = self._call_value(None, (), None, timeout)
        return value

    def confirmed_by_owner(self) -> bool:
        """Whether the value, or the error in its place, is known to exist: `remote`'s arguments may then change."""
        handle = self._handle
        if handle.ready or self.is_owner():
            return True
        if not hasattr(self, "_asked"):  # unasked, the owner tells only the creator, and only of success
            asked = self._asked = self._worker().client.start(handle.owner, _nothing, (), None, math.inf, handle)
            promise.listen(asked, partial(promise.mark_retrieved, asked))
        return self._asked.done()

    def backward(self, dist_autograd_ctx_id: int | None = -1, retain_graph: bool = False) -> None:
        """Run a backward pass from the value, a scalar tensor: across workers in a context, else on the owner alone."""
        if dist_autograd_ctx_id is None or dist_autograd_ctx_id == -1:
            if not self.is_owner():
                raise rpcdist.RpcdistError(
                    f"Only the owner, {self.owner()}, can run a local backward pass: pass an autograd context's id."
                )
            _root(self.local_value()).backward(retain_graph=retain_graph)
        else:
            forbid_on_handler_loop("RRef.backward()", "asyncio.to_thread(rref.backward, context_id)")
            handle, args = self._handle, (dist_autograd_ctx_id, retain_graph)
            self._worker().client.call(handle.owner, _backward_from, args, None, None, handle)

    def rpc_sync(self, timeout: Any = UNSET) -> Any:
        """A proxy whose methods run on the value, at its owner, and return the result."""

        def call(method: str, args: Any, kwargs: Any) -> Any:
            forbid_on_handler_loop("A method of rref.rpc_sync()", "rref.rpc_async().method(...)")
            return self._call_value(method, args, kwargs, timeout)

        return _Proxy(call)

    def rpc_async(self, timeout: Any = UNSET) -> Any:
        """A proxy whose methods run on the value, at its owner, and return a future."""
        return _Proxy(lambda method, args, kwargs: Future(self._start(method, args, kwargs, seconds(timeout))))

    def remote(self, timeout: Any = UNSET) -> Any:
        """A proxy whose methods run on the value, at its owner, and return an RRef to the result."""

        def call(method: str, args: Any, kwargs: Any) -> RRef[Any]:
            client, owner = self._worker().client, self._handle.owner
            func = escorted(owner, method, on_value=True, replies=False)
            return RRef._around(client.create(owner, func, args, kwargs, seconds(timeout), self._handle))

        return _Proxy(call)

    def __reduce__(self) -> Any:
        raise rpcdist.RpcdistError(
            "An RRef can be pickled only as part of a call or its result. To store the value, pickle rref.to_here()."
        )

    def _call_value(self, method: str | None, args: Any, kwargs: Any, timeout: Any) -> Any:
        client, owner = self._worker().client, self._handle.owner
        func = escorted(owner, method, on_value=True)
        try:
            return client.call(owner, func, args, kwargs, seconds(timeout), self._handle)
        except Exception as error:
            raise as_torch_raises(error)  # noqa: B904

    def _start(self, method: str | None, args: Any, kwargs: Any, timeout: Any) -> rpcdist.Future[T]:
        return super()._start(escorted(self._handle.owner, method, on_value=True), args, kwargs, timeout)


def _nothing(value: object) -> None:
    pass


def _root(value: object) -> Any:
    if not isinstance(value, torch.Tensor):
        raise rpcdist.RpcdistError(f"backward() needs an RRef to a tensor, not to {type(value).__name__}.")
    return value


def _backward_from(value: object, context_id: int, retain_graph: bool) -> None:
    autograd.backward(context_id, [_root(value)], retain_graph)
