"""Futures that are real torch futures, since `torch.futures.wait_all` takes no others, and can be awaited too."""

import copy
import logging
import math
import traceback
from collections.abc import Callable, Generator
from functools import partial
from typing import Any

import torch

import rpcdist
from rpcdist._runtime import promise
from rpcdist._runtime.future import refuse_asyncio_wait
from rpcdist._runtime.pools import callback_pool
from rpcdist._wire.serialize.exceptions import serialize_exception
from rpcdist.torch._autograd.contexts import Context, active
from rpcdist.torch._errors import as_torch_raises

logger = logging.getLogger("rpcdist")

_Native = torch._C.Future
_NO_DEVICES: list[Any] = []


class Future(torch.futures.Future):  # type: ignore[misc]
    """Any thread may touch it.

    Its methods ask the core's future. The state of torch's C++ object, which only torch's own functions read, is
    filled in by a thread that waits anyway, or else in the background, since that means unpickling.
    """

    __slots__ = ("_source", "_unfilled", "_has_waiter", "_retrieved", "_failure")

    def __init__(self, source: rpcdist.Future[Any]) -> None:
        _Native.__init__(self, _NO_DEVICES)
        self._source = source
        self._unfilled = True  # whoever deletes it fills the native state
        self._has_waiter = False
        self._retrieved = False
        self._failure: _Failure | None = None
        promise.listen(source, self._on_done)

    def done(self) -> bool:
        return self._source.done()

    def wait(self) -> Any:
        if not self._source.done():
            self._has_waiter = True
            try:
                promise.block(self._source, math.inf)
            except BaseException:  # Ctrl-C
                self._has_waiter = False
                promise.listen(self._source, self._on_done)
                raise
        try:
            return self.value()
        finally:
            del self  # the traceback would otherwise close a cycle

    def value(self) -> Any:
        try:
            if self._source.done():
                self._mark_retrieved()
                self._fill()
            return self._source.value()
        except Exception as error:
            raise as_torch_raises(error)  # noqa: B904
        finally:
            del self

    def __await__(self) -> Generator[Any, None, Any]:
        self._mark_retrieved()
        return self._source.__await__()

    def then(self, callback: Callable[["Future"], Any]) -> "Future":
        return Future(self._source.then(partial(self._chain, callback, active.get())))

    def add_done_callback(self, callback: Callable[["Future"], object]) -> None:
        refuse_asyncio_wait(callback)
        self._source.add_done_callback(partial(self._call_back, callback, active.get()))

    def set_result(self, result: Any) -> None:
        self._source.set_result(result)

    def set_exception(self, result: Exception) -> None:
        self._source.set_exception(result)

    def __reduce__(self) -> Any:
        return self._source.__reduce__()

    def _call_back(self, callback: Callable[["Future"], Any], context: Context | None, source: object) -> Any:
        token = active.set(context)
        try:
            return callback(self)
        finally:
            active.reset(token)

    def _chain(self, callback: Callable[["Future"], Any], context: Context | None, source: object) -> Any:
        try:
            return self._call_back(callback, context, source)
        except Exception as error:  # torch's `then` does not keep the class either
            raise rpcdist.RpcdistError(f"The callback of then() raised {type(error).__name__}: {error}") from error

    def _mark_retrieved(self) -> None:
        self._retrieved = True
        if self._failure is not None:
            self._failure.retrieved = True

    def _on_done(self) -> None:
        if not self._has_waiter:
            callback_pool.submit(self._fill)

    def _fill(self) -> None:
        try:
            del self._unfilled
        except AttributeError:
            return
        try:
            result = self._source.value()
        except BaseException as error:
            result = self._failure = _Failure(error)
            if self._retrieved:
                result.retrieved = True
            self._set_unwrap_func(_Failure.throw)
        _Native.set_result(self, result)


class _Failure:
    """What the native state holds after a failure. Like the core's, it is logged if nobody retrieves it.

    The garbage collector cannot see into a torch future. So this never holds an exception that has been raised,
    whose traceback would keep the future, and all else in those frames, for good.
    """

    def __init__(self, error: BaseException) -> None:
        self._error = _fresh_copy(error)
        self.retrieved = False

    def throw(self) -> None:
        self.retrieved = True
        raise as_torch_raises(_fresh_copy(self._error))

    def __del__(self) -> None:
        if not self.retrieved:
            text = "".join(traceback.format_exception_only(self._error)).rstrip()
            logger.error("Nobody waited for a future that failed: %s", text)


def _fresh_copy(error: BaseException) -> BaseException:
    try:
        fresh: BaseException | None = copy.copy(serialize_exception(error))
    except Exception:
        fresh = None
    if fresh is None:
        return error
    if error.__cause__ is not None:
        object.__setattr__(fresh, "__cause__", error.__cause__)
    return fresh
