"""The public face of the job's key-value store. Its data is in `_coordinator/state/kv_store.py`."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from rpcdist._api import current
from rpcdist._api.rref import RRef
from rpcdist._base.durations import Duration, to_seconds
from rpcdist._base.errors import RpcdistError
from rpcdist._membership.peer_table import FORKED
from rpcdist._runtime import promise
from rpcdist._runtime.blocking import forbid_on_handler_loop
from rpcdist._runtime.future import Future, start_later
from rpcdist._runtime.interrupts import is_interrupting
from rpcdist._worker.worker import Worker

if TYPE_CHECKING:
    from rpcdist._membership.store_client import StoreClient

T = TypeVar("T")


def _checked(value: T) -> T:
    if isinstance(value, RRef):
        raise TypeError(
            "The store keeps only bytes and text, and an RRef cannot be encoded, since rpcdist counts its copies. "
            "Pass the RRef in a call or a collective, or store its value."
        )
    return value


def _start(ask: Callable[..., Future[T]], *args: Any) -> Future[T]:
    if is_interrupting():
        return start_later(partial(ask, *args))
    return ask(*args)


class AioStore:
    """The methods of `Store`, each returning a Future. Operations that are in flight together have no order.

    Cancelling one ends its wait, but a change that was already sent may still be made.
    """

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._default_timeout = worker.config.rpc_timeout

    @property
    def _calls(self) -> "StoreClient":
        if self._worker.peers.forked:
            raise RpcdistError(FORKED)
        return self._worker.store

    def set(self, key: str, value: bytes | str) -> Future[None]:
        """See `Store.set`."""
        return _start(self._calls.set, key, _checked(value))

    def get(self, key: str, timeout: Duration = None) -> Future[bytes]:
        """See `Store.get`."""
        return _start(self._calls.get, key, to_seconds(timeout, self._default_timeout))

    def add(self, key: str, n: int) -> Future[int]:
        """See `Store.add`."""
        return _start(self._calls.add, key, n)

    def compare_set(self, key: str, expected: bytes | str | None, value: bytes | str) -> Future[bool]:
        """See `Store.compare_set`."""
        return _start(self._calls.compare_set, key, _checked(expected), _checked(value))

    def wait(self, keys: Iterable[str], timeout: Duration = None) -> Future[None]:
        """See `Store.wait`."""
        listed = keys if isinstance(keys, str) else list(keys)
        return _start(self._calls.wait, listed, to_seconds(timeout, self._default_timeout))

    def delete(self, key: str) -> Future[bool]:
        """See `Store.delete`."""
        return _start(self._calls.delete, key)

    def keys(self, prefix: str = "") -> Future[list[str]]:
        """See `Store.keys`."""
        return _start(self._calls.keys, prefix)


class Store:
    """Keys and small values that a job's workers share, as `rpcdist.store()` returns it. Any thread may use it.

    Each operation is atomic. The contents are in the coordinator's memory, and once that coordinator is gone,
    every operation raises. `aio` has the same methods, returning Futures.
    """

    def __init__(self, aio: AioStore) -> None:
        self.aio = aio

    def set(self, key: str, value: bytes | str) -> None:
        """Give the key a value of at most 1 MiB. A str is kept as UTF-8."""
        promise.wait_or_cancel(self._blocking("set").set(key, value))

    def get(self, key: str, timeout: Duration = None) -> bytes:
        """The key's value, once it has one. Raises RpcTimeoutError after `timeout`, by default `rpc_timeout`."""
        return promise.wait_or_cancel(self._blocking("get").get(key, timeout))

    def add(self, key: str, n: int) -> int:
        """Add to a counter, which starts at 0 and is kept as decimal text, and return the sum."""
        return promise.wait_or_cancel(self._blocking("add").add(key, n))

    def compare_set(self, key: str, expected: bytes | str | None, value: bytes | str) -> bool:
        """Set the key only if its value is `expected` or, for None, if it has none. Returns whether it was set."""
        return promise.wait_or_cancel(self._blocking("compare_set").compare_set(key, expected, value))

    def wait(self, keys: Iterable[str], timeout: Duration = None) -> None:
        """Wait until each key has been set. Raises RpcTimeoutError after `timeout`, by default `rpc_timeout`."""
        promise.wait_or_cancel(self._blocking("wait").wait(keys, timeout))

    def delete(self, key: str) -> bool:
        """Remove the key. Returns whether it was there."""
        return promise.wait_or_cancel(self._blocking("delete").delete(key))

    def keys(self, prefix: str = "") -> list[str]:
        """The keys that start with `prefix`, sorted."""
        return promise.wait_or_cancel(self._blocking("keys").keys(prefix))

    def __repr__(self) -> str:
        return f"<rpcdist.Store of job {self.aio._worker.config.job!r}>"

    def __reduce__(self) -> str:
        raise TypeError("A Store cannot be pickled: call rpcdist.store() on the worker that needs it.")

    def _blocking(self, method: str) -> AioStore:
        forbid_on_handler_loop(f"Store.{method}()", f"store.aio.{method}()")
        return self.aio


def store() -> Store:
    """The job's key-value store."""
    return Store(AioStore(current.get()))
