"""Stands in for `torch.distributed.rpc.functions`."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from rpcdist import functions as _core
from rpcdist.torch.rpc._routing import checked as _checked

__all__ = ["async_execution"]

_P = ParamSpec("_P")
_R = TypeVar("_R")


def async_execution(fn: Callable[_P, _R]) -> Callable[_P, _R]:
    """Mark a function that returns a future, such as a torch one. The reply is that future's result."""
    return _core.async_execution(fn if isinstance(fn, classmethod) else _checked(fn))
