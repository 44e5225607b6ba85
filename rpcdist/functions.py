"""Decorators for the functions that workers call on each other."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from rpcdist._rpc.codec import ASYNC_EXECUTION as _MARK

__all__ = ["async_execution"]

_P = ParamSpec("_P")
_R = TypeVar("_R")


def async_execution(fn: Callable[_P, _R]) -> Callable[_P, _R]:
    """Mark a function that returns a future. The reply is that future's result, and no thread waits for it.

    The future may be from rpcdist, concurrent.futures, asyncio or torch, and many calls may share one. Put
    `@staticmethod` or `@classmethod` above this decorator.
    """
    if isinstance(fn, staticmethod | classmethod):
        raise TypeError(f"Put @{type(fn).__name__} above @async_execution, not below it.")

    @functools.wraps(fn)
    def marked(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return fn(*args, **kwargs)

    setattr(marked, _MARK, True)
    return marked
