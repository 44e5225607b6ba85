"""Calls with torch's signatures. A `timeout` is in seconds: 0 is no limit, and the default is the job's."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from rpcdist import functions
from rpcdist._api import current
from rpcdist._runtime.blocking import forbid_on_handler_loop
from rpcdist.torch._errors import as_torch_raises
from rpcdist.torch.rpc._futures import Future
from rpcdist.torch.rpc._routing import UNSET, call_context, checked, rank_of, seconds
from rpcdist.torch.rpc._rref import RRef

P = ParamSpec("P")
R = TypeVar("R")


def rpc_sync(to: Any, func: Callable[..., Any], args: Any = None, kwargs: Any = None, timeout: float = UNSET) -> Any:
    """Run `func(*args, **kwargs)` on the worker `to`, and return its result or raise its exception."""
    forbid_on_handler_loop("rpc_sync()", "rpc_async(...)")
    worker = current.get()
    rank = rank_of(worker, to)
    try:
        return worker.client.call(rank, checked(func), args, kwargs, seconds(timeout), None, call_context(rank))
    except Exception as error:
        raise as_torch_raises(error)  # noqa: B904


def rpc_async(
    to: Any, func: Callable[..., Any], args: Any = None, kwargs: Any = None, timeout: float = UNSET
) -> Future:
    """Like `rpc_sync`, but returns a `torch.futures.Future` at once, which can also be awaited.

    Leave the tensors among the arguments unchanged until it is done.
    """
    worker = current.get()
    rank = rank_of(worker, to)
    return Future(worker.client.start(rank, checked(func), args, kwargs, seconds(timeout), None, call_context(rank)))


def remote(
    to: Any, func: Callable[..., Any], args: Any = None, kwargs: Any = None, timeout: float = UNSET
) -> RRef[Any]:
    """Like `rpc_async`, but the result stays on `to`, and a reference to it is returned at once.

    Leave the tensors among the arguments unchanged until `confirmed_by_owner()` is true.
    """
    worker = current.get()
    rank = rank_of(worker, to)
    func, attached = checked(func), call_context(rank)
    return RRef._around(worker.client.start(rank, func, args, kwargs, seconds(timeout), None, attached, creates=True))


def async_execution(fn: Callable[P, R]) -> Callable[P, R]:
    """Mark a function that returns a future, such as a torch one. The reply is that future's result."""
    return functions.async_execution(fn if isinstance(fn, classmethod) else checked(fn))
