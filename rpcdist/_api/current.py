"""The worker that this process is, from `init_rpc` to `shutdown`."""

import asyncio
import atexit
import os
import sys
import threading
from typing import TYPE_CHECKING

from rpcdist._api.group import Group
from rpcdist._base.config import Config
from rpcdist._base.errors import RpcdistError
from rpcdist._membership.peer_table import FORKED
from rpcdist._runtime import blocking
from rpcdist._worker.worker import Worker

if TYPE_CHECKING:
    from rpcdist._membership.bootstrap.address_stores import AddressStore

_worker: Worker | None = None
_joining = threading.Lock()


def find() -> Worker | None:
    return _worker


def get() -> Worker:
    if _worker is not None:
        return _worker
    blocking.forbid_after_fork()
    raise RpcdistError("rpcdist is not initialized: call rpcdist.init_rpc() first.")


def require_free() -> None:
    """Raise unless this process may join a job. Call it before reading settings, whose errors would mislead."""
    if blocking.fork_refusal:
        raise RpcdistError("A fork of a worker cannot join a job: start the process with the 'spawn' method.")
    if _worker is not None:
        raise RpcdistError(f"This process is already {_worker.config.name}: call rpcdist.shutdown() first.")


def join(
    config: Config,
    loop: asyncio.AbstractEventLoop | None,
    cancelled: threading.Event,
    address_store: "AddressStore | None" = None,
) -> Worker:
    global _worker
    if not _joining.acquire(blocking=False):
        raise RpcdistError("init_rpc is already running in this process.")
    try:
        require_free()
        worker = _worker = Worker(config, loop, cancelled, Group, address_store)
        try:
            worker.start()  # only now, since the first handler may already use the current worker
        except BaseException as error:
            leave(worker, failed_with(error))
            raise
        return worker
    finally:
        _joining.release()


def leave(worker: Worker, reason: str) -> None:
    global _worker
    try:
        worker.close(reason)
    finally:
        if _worker is worker:
            _worker = None


def failed_with(error: BaseException) -> str:
    return f"it failed with {type(error).__name__}" + (f": {error}" if str(error) else "")


@atexit.register
def _leave_at_exit() -> None:
    if _worker is not None:
        error = getattr(sys, "last_value", None)
        leave(_worker, failed_with(error) if error else "it exited without calling shutdown()")


def _detach_after_fork() -> None:
    global _worker
    if _worker is not None:
        _worker.after_fork()
        blocking.fork_refusal = FORKED
        _worker = None


os.register_at_fork(after_in_child=_detach_after_fork)
