"""Joining a job and leaving it."""

import asyncio
import contextlib
import math
import threading
from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import Self, TypeGuard, TypeVar

from rpcdist._api import current
from rpcdist._base.config import Config, load_client_config, load_config, load_coordinator_address
from rpcdist._base.durations import Duration, to_seconds
from rpcdist._base.errors import ConfigError, RpcdistError
from rpcdist._base.members import LEFT
from rpcdist._coordinator.protocol.local_discovery import local_coordinators
from rpcdist._runtime import promise
from rpcdist._runtime.blocking import forbid_on_handler_loop
from rpcdist._runtime.future import Future
from rpcdist._runtime.interrupts import beneath, is_interrupting, shield
from rpcdist._worker.worker import Worker

T = TypeVar("T")

_SHUT_DOWN = "it shut down without waiting for the others"
_INTERRUPTED = "it shut down in a signal handler or finalizer, in the middle of an operation"

# The code of the operations that a graceful shutdown would wait for.
_OPERATIONS = (
    "rpcdist._api.group_messages.",
    "rpcdist._rpc.client.",
    "rpcdist._collectives.",
    "rpcdist._runtime.promise.block",
    "rpcdist.torch._autograd.",
)


class Agent:
    """This process's membership of a job, as `init_rpc` or `connect` returns it.

    Leaving a `with` or `async with` block shuts down: gracefully, or after an exception at once, and the
    other workers see the exception's text in their WorkerLostError.
    """

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    @property
    def name(self) -> str:
        """This worker's name."""
        return self._worker.config.name

    @property
    def rank(self) -> int:
        """This worker's rank."""
        return self._worker.config.rank

    @property
    def world_size(self) -> int:
        """The number of workers that the job started with."""
        return self._worker.config.world_size

    @property
    def address(self) -> str:
        """The `host:port` at which the job's coordinator answers now, for `connect` and for newcomers."""
        return self._worker.coordinator_address()

    def __repr__(self) -> str:
        if self._worker.config.client:
            return f"<rpcdist.Agent {self.name}: a client of job {self._worker.config.job!r}>"
        if self._worker.world is None:
            return f"<rpcdist.Agent {self.name}: rank {self.rank}, a newcomer>"
        return f"<rpcdist.Agent {self.name}: rank {self.rank} of {self.world_size}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if _is_failure(error):
            current.leave(self._worker, current.failed_with(error))
        elif current.find() is self._worker:
            shutdown()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if _is_failure(error):
            await on_thread(partial(current.leave, self._worker, current.failed_with(error)), lambda: None)
        elif current.find() is self._worker:
            await end_async(graceful=True, serving=False, timeout=None)


def _is_failure(error: BaseException | None) -> TypeGuard[BaseException]:
    return error is not None and not (isinstance(error, SystemExit) and error.code in (0, None))


def init_rpc(
    name: str | None = None,
    backend: str | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    *,
    init_method: str | None = None,
    rpc_timeout: Duration = 60.0,
    join_timeout: Duration = 300.0,
    token: str | bytes | None = None,
    elastic: bool = False,
) -> Agent:
    """Join a job, and wait until all its workers have. An argument beats the environment.

    Calls may arrive as soon as this is entered, so define the functions that others call before it.
    After Ctrl-C or an error, the port is free and it can be called again.

    Args:
        name: Unique in the job; by default `worker{rank}`.
        backend: Who carries collectives: "native" (the default) or "mpi".
        rank: By default, or with -1, from RANK or the launcher.
        world_size: By default from WORLD_SIZE or the launcher.
        init_method: "env://" (the default), "tcp://host:port" or "file:///shared/path".
        rpc_timeout: The default time limit of a call.
        join_timeout: How long to wait for the other workers. A RendezvousError then names the missing.
        token: The job's shared secret; by default from RPCDIST_TOKEN or the user's token file.
        elastic: Help to form the job if it is forming, and join it if it runs; RPCDIST_ELASTIC=1 does the same.
            `rank` is then only a wish, and `world_size`, 1 by default, is how many must come before the job starts.
    """
    current.require_free()
    config = load_config(
        name=name,
        backend=backend,
        rank=rank,
        world_size=world_size,
        init_method=init_method,
        rpc_timeout=rpc_timeout,
        join_timeout=join_timeout,
        token=token,
        elastic=elastic,
    )
    return join(config)


def connect(
    address: str | None = None,
    *,
    job: str | None = None,
    name: str | None = None,
    rpc_timeout: Duration = 60.0,
    join_timeout: Duration = 300.0,
    token: str | bytes | None = None,
) -> Agent:
    """Make this process a client of a running job, as a notebook or a web server may be.

    A client can make calls, hold references and use the store. It is not in `workers()`, `run_on_all` or any group,
    never keeps the job alive, and its end disturbs nobody. Its `shutdown()` only disconnects.

    Args:
        address: "host:port" or "file:///shared/path". By default it is that of RPCDIST_COORDINATOR, or of MASTER_ADDR
            and MASTER_PORT, or else this user's only coordinator on this host.
        job: By default RPCDIST_JOB, or else "default".
        name: Unique in the job; by default `client0`, `client1` and so on.
        rpc_timeout: The default time limit of a call.
        join_timeout: How long to wait for the coordinator, and for a job that is still forming.
        token: The job's shared secret; by default from RPCDIST_TOKEN or the user's token file.
    """
    return join(client_config(address, job, name, rpc_timeout, join_timeout, token))


def client_config(
    address: str | None,
    job: str | None,
    name: str | None,
    rpc_timeout: Duration,
    join_timeout: Duration,
    token: str | bytes | None,
) -> Config:
    current.require_free()
    if address is None and load_coordinator_address() is None and (found := local_coordinators()):
        if len(found) > 1:
            choices = ", ".join(map(str, found))
            raise ConfigError(
                f"Pass connect() one of your coordinators on this host: {choices}.", variables=["address"]
            )
        address = str(found[0])
    return load_client_config(address, job, name, rpc_timeout, join_timeout, token)


def join(config: Config) -> Agent:
    try:
        return Agent(current.join(config, None, threading.Event()))
    except BaseException as error:
        current.undo_join(config, current.failed_with(error))
        raise


def shutdown(graceful: bool = True, timeout: Duration = None) -> None:
    """Leave the job. Does nothing if there is none; `init_rpc` works again afterwards.

    A graceful shutdown keeps serving until every live worker has called it and all calls are done. If that
    takes longer than `timeout` (by default there is no limit), it leaves anyway and raises RpcTimeoutError.
    Handlers whose callers gave up get five seconds, and are then logged and abandoned.

    With `graceful=False`, or after Ctrl-C, the worker leaves at once, and the others count it as lost. So it does
    in a signal handler that has interrupted a call, a collective or a wait, which then raises.
    """
    if (worker := current.find()) is None:
        return
    if _is_under_operation():
        current.leave_under_operation(worker, _INTERRUPTED)
        return
    if graceful:
        forbid_on_handler_loop("shutdown()", "rpcdist.aio.shutdown()")
    _ending(worker, graceful, False, timeout)()


def leave(timeout: Duration = None) -> None:
    """Leave a job that goes on. Does nothing if there is none; `init_rpc` works again afterwards.

    The worker refuses new calls, and finishes those that it has made or accepted, except the one that calls this.
    Whatever still needs it then gets a WorkerLostError that says that it left. If that takes longer than `timeout` (by
    default there is no limit), it leaves anyway and raises RpcTimeoutError. After Ctrl-C, and in a signal handler that
    has interrupted a call, a collective or a wait, it leaves at once.
    """
    if (worker := current.find()) is None:
        return
    if _is_under_operation():
        current.leave_under_operation(worker, LEFT)
        return
    forbid_on_handler_loop("leave()", "rpcdist.aio.leave()")
    _leaving(worker, timeout)()


def _is_under_operation() -> bool:
    return is_interrupting() or any(name.startswith(_OPERATIONS) for name in beneath())


def serve() -> None:
    """Serve until every worker that is not in `serve` has shut down or is lost; then shut down.

    An elastic worker first waits for there to have been such a worker, so a pool can start before its driver.
    There is no time limit. After Ctrl-C the worker leaves at once, and the others count it as lost.
    """
    forbid_on_handler_loop("serve()", "rpcdist.aio.serve()")
    if worker := current.get_unless_left():
        _ending(worker, True, True, None)()


def is_initialized() -> bool:
    """Whether this process is in a job."""
    return current.find() is not None


async def end_async(graceful: bool, serving: bool, timeout: Duration) -> None:
    if worker := current.get_unless_left() if serving else current.find():
        await on_thread(_ending(worker, graceful, serving, timeout), worker.stop_waiting)


async def leave_async(timeout: Duration) -> None:
    if worker := current.find():
        await on_thread(_leaving(worker, timeout), worker.stop_waiting)


def _leaving(worker: Worker, timeout: Duration) -> Callable[[], None]:
    finish = partial(worker.finish_calls, worker.server.is_in_handler(), to_seconds(timeout, math.inf))

    def end() -> None:
        try:
            shield(finish, worker.stop_waiting)
        finally:
            current.leave(worker, LEFT)

    return end


def _ending(worker: Worker, graceful: bool, serving: bool, timeout: Duration) -> Callable[[], None]:
    if worker.config.client and serving:
        raise RpcdistError("A client cannot serve(), since it is no worker. Join with init_rpc(elastic=True) instead.")
    if worker.config.client and graceful:
        return _leaving(worker, timeout)
    seconds = to_seconds(timeout, math.inf)
    if graceful and worker.server.is_in_handler():
        raise RpcdistError(
            "A handler cannot shut down gracefully, since that waits for every call, this one too. Let the "
            "main program call it, or pass graceful=False."
        )

    def end() -> None:
        try:
            if graceful:
                shield(partial(worker.wait_for_job_end, serving, seconds), worker.stop_waiting)
            current.leave(worker, _SHUT_DOWN)
        except BaseException as error:
            current.leave(worker, current.failed_with(error))
            raise

    return end


async def on_thread(work: Callable[[], T], interrupt: Callable[[], object]) -> T:
    """Run blocking work. If the task is cancelled, interrupt the work and wait for it, so nothing is left."""
    outcome: Future[T] = Future()
    thread = threading.Thread(target=promise.complete_with, args=(outcome, work), name="rpcdist-lifecycle", daemon=True)
    thread.start()
    try:
        await promise.asyncio_signal(outcome)
    except asyncio.CancelledError:
        interrupt()
        await promise.asyncio_signal(outcome)
        with contextlib.suppress(RpcdistError):
            outcome.value()
        raise
    finally:
        if outcome.done():
            thread.join()
    return outcome.value()
