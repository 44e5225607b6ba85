"""A job on this host, started from a script, a prompt or a notebook."""

import atexit
import codecs
import contextlib
import itertools
import math
import os
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from types import TracebackType
from typing import Self

from rpcdist._api import current
from rpcdist._api.calls import rpc_async
from rpcdist._api.lifecycle import init_rpc, leave, serve, shutdown
from rpcdist._base.config import MAX_WORLD_SIZE, load_config, token_for_local_job
from rpcdist._base.durations import Duration, to_seconds
from rpcdist._base.errors import ConfigError, RendezvousError, RpcdistError, WorkerLostError
from rpcdist._base.members import LEFT
from rpcdist._launch.environment import LOOPBACK, hold_port, inherited, overridden, placement
from rpcdist._launch.log_forwarding import STDERR, STDOUT, LogForwarder
from rpcdist._launch.processes import Processes, describe_exit, python_calling

_POLL_SECONDS = 0.005
_EXIT_SECONDS = 5.0  # for workers to run their exit handlers, once the job is over


class LocalCluster:
    """A job of `n` ranks on this host: this process is rank 0, and `n - 1` new ones serve its calls.

    The job is running once this returns, and ends with `close` or the `with` block. The workers never outlive
    this process, and Ctrl-C does not reach them. What they print appears on `sys.stdout` and `sys.stderr`, marked
    with their rank. They do not run the script, which therefore needs no `__main__` guard: its functions and
    classes travel by value. Use the cluster object from one thread at a time.

    Args:
        n: The number of ranks, this process included.
        env: Variables for the workers, on top of this process's; None unsets one. rpcdist's own settings among
            them hold for rank 0 too.
        rpc_timeout: The default time limit of a call, on every rank.
        join_timeout: How long to wait for the workers to start.
    """

    def __init__(
        self,
        n: int,
        *,
        env: Mapping[str, object] | None = None,
        rpc_timeout: Duration = 60.0,
        join_timeout: Duration = 300.0,
    ) -> None:
        _check_size(n)
        if current.find() is not None:
            raise RpcdistError(
                "This process is already in a job: close the earlier LocalCluster, or call rpcdist.shutdown(), first."
            )
        _close_all()  # one that was ended by shutdown() still has its pipes
        self._cleanup = contextlib.ExitStack()
        try:
            self._start(n, env or {}, rpc_timeout, join_timeout)
        except BaseException:
            self._cleanup.close()
            raise

    @property
    def address(self) -> str:
        """The coordinator's `host:port`, for `rpcdist status`."""
        return f"{LOOPBACK}:{self._port}"

    @property
    def pids(self) -> list[int]:
        """The process ids, by rank, of the lost and the retired too."""
        return [os.getpid(), *(child.pid for _, child in sorted(self._children.items()))]

    def scale(self, n: int) -> None:
        """Start or retire workers until `n` are live, this process included. Those that came last leave first.

        A new worker is a newcomer: it has a rank that was never used, and is not in `world()`.
        """
        _check_size(n)
        if current.find() is not self._worker:
            raise RpcdistError("This LocalCluster is closed.")
        while (count := len(live := self._worker.peers.live())) != n:
            if count < n:
                self._grow(n - count)
            elif own := [rank for rank in live if rank in self._children]:
                self._retire(own[-(count - n) :])
            else:
                raise RpcdistError(f"The cluster cannot shrink to {n}: it did not start the other {count - 1} workers.")

    def close(self, graceful: bool = True, timeout: Duration = None) -> None:
        """Shut down as `rpcdist.shutdown` does, and end the workers, even if that fails or is interrupted.

        It may be repeated. With `graceful=False` it kills them without waiting for calls in flight.
        """
        to_seconds(timeout, 0.0)  # a bad argument must not cost the cluster
        if self not in _open:
            return
        with self._cleanup:
            if graceful:
                if current.find() is self._worker:
                    shutdown(timeout=timeout)
                self._let_workers_exit()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close(graceful=error is None or (isinstance(error, SystemExit) and not error.code))

    def __repr__(self) -> str:
        kept = {rank: child for rank, child in self._children.items() if self._worker.peers.lost.get(rank) != LEFT}
        ranks = f"{len(kept) + 1} rank{'s' * bool(kept)}"
        if current.find() is not self._worker:
            return f"<rpcdist.LocalCluster of {ranks}, closed>"
        live = self._worker.peers.live()
        lost = [
            f"worker{rank} {'is lost' if child.poll() is None else describe_exit(child.returncode)}"
            for rank, child in kept.items()
            if rank not in live or child.poll() is not None
        ]
        return f"<rpcdist.LocalCluster of {ranks} at {self.address}: {', '.join(lost) or 'all live'}>"

    def _start(self, n: int, env: Mapping[str, object], rpc_timeout: Duration, join_timeout: Duration) -> None:
        self._port: int = self._cleanup.enter_context(hold_port()).getsockname()[1]
        environ = overridden(inherited(n) | {"PYTHONIOENCODING": "utf-8:backslashreplace"}, env)
        environ |= token_for_local_job(environ)
        config = load_config(
            rpc_timeout=rpc_timeout, join_timeout=join_timeout, environ=environ | placement(self._port, 0, n)
        )
        self._environ = environ
        self._processes = self._cleanup.enter_context(contextlib.closing(Processes()))
        self._children: dict[int, subprocess.Popen[bytes]] = {}  # by rank
        one_ended = threading.Event()
        self._forwarder = LogForwarder(_Console().show, lambda rank: one_ended.set())
        # Stop forwarding before rank 0 leaves, to hide the warnings about that from workers about to be killed.
        self._cleanup.callback(self._leave)
        self._cleanup.callback(self._forwarder.close)
        self._command = python_calling(__name__, "_serve", str(config.rpc_timeout), str(config.join_timeout))
        for rank in range(1, n):
            self._children[rank] = self._spawn(rank, placement(self._port, rank, n))
        self._forwarder.start()
        try:
            self._worker = current.join(config, None, one_ended)
        except RendezvousError:
            if not one_ended.is_set():
                raise
            raise self._start_failure() from None
        self._port = self._worker.embedded_port or self._port  # the first may have been left to torch
        _open.append(self)
        self._drain_after_each_cell()

    def _spawn(self, rank: int, place: dict[str, str]) -> "subprocess.Popen[bytes]":
        pipe = subprocess.PIPE
        child = self._processes.start(self._command, self._environ | place, stdout=pipe, stderr=pipe)
        self._forwarder.add(rank, child.stdout, child.stderr)
        return child

    def _grow(self, count: int) -> None:
        peers, config = self._worker.peers, self._worker.config
        unused = (rank for rank in itertools.count() if rank not in peers.members)
        starting = []
        try:
            for wish in list(itertools.islice(unused, count)):
                place = placement(self._port, wish, config.world_size) | {"RPCDIST_ELASTIC": "1"}
                starting.append(self._spawn(wish, place))
            for child in starting[:]:  # each gives up by itself, after the join timeout
                while (rank := self._rank_of(child)) is None:
                    if (status := child.poll()) is not None:
                        raise RendezvousError(f"A new worker {describe_exit(status)}. See its output above.")
                    time.sleep(_POLL_SECONDS)
                self._children[rank] = child
                starting.remove(child)
                peers.ping(rank, math.inf)  # it answers once every worker knows of it
        finally:
            for child in starting:
                child.kill()

    def _rank_of(self, child: "subprocess.Popen[bytes]") -> int | None:
        """It is the rank that the child asked for, unless a worker from elsewhere took that first."""
        peers = self._worker.peers
        return next((r for r in peers.live() if peers.members[r].pid == child.pid and r not in self._children), None)

    def _retire(self, ranks: list[int]) -> None:
        for call in [rpc_async(rank, leave, timeout=math.inf) for rank in ranks]:
            with contextlib.suppress(WorkerLostError):
                call.wait()
        for rank in ranks:
            while not self._worker.peers.unreachable(rank):  # it may have refused the call, since it was leaving
                time.sleep(_POLL_SECONDS)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._children[rank].wait(_EXIT_SECONDS)

    def _start_failure(self) -> RendezvousError:
        deadline = time.monotonic() + _EXIT_SECONDS
        while time.monotonic() < deadline:  # a process closes its pipes a moment before it has a status
            for rank, child in self._children.items():
                if (status := child.poll()) is not None:
                    return RendezvousError(
                        f"The cluster did not start: worker{rank} {describe_exit(status)}. See its output above.",
                        missing=[rank],
                    )
            time.sleep(0.01)
        return RendezvousError("The cluster did not start: a worker closed its standard output.")

    def _drain_after_each_cell(self) -> None:
        """Without this, what a worker printed last could appear under the next cell."""
        ipython = sys.modules.get("IPython")
        if (shell := ipython and ipython.get_ipython()) is not None:
            shell.events.register("post_execute", self._forwarder.drain)
            self._cleanup.callback(shell.events.unregister, "post_execute", self._forwarder.drain)

    def _let_workers_exit(self) -> None:
        live = self._worker.peers.live()
        deadline = time.monotonic() + _EXIT_SECONDS
        for rank, child in self._children.items():
            if rank in live:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(max(0.0, deadline - time.monotonic()))

    def _leave(self) -> None:
        if self in _open:
            _open.remove(self)
            current.leave(self._worker, "its cluster was closed")


def _check_size(n: object) -> None:
    if isinstance(n, bool) or not isinstance(n, int) or not 1 <= n <= MAX_WORLD_SIZE:
        raise ConfigError(f"n must be a number of ranks from 1 to {MAX_WORLD_SIZE}, not {n!r}.", variables=["n"])


class _Console:
    """Writes to `sys.stdout` and `sys.stderr`, whatever they are by then. One thread at a time may touch it."""

    def __init__(self) -> None:
        self._decoders = {stream: codecs.getincrementaldecoder("utf-8")("replace") for stream in (STDOUT, STDERR)}

    def show(self, rank: int, stream: int, data: bytes) -> None:
        file = sys.stdout if stream == STDOUT else sys.stderr
        encoding = getattr(file, "encoding", None) or "utf-8"
        text = self._decoders[stream].decode(data).encode(encoding, "replace").decode(encoding)
        # With nowhere to write, the pipes must still be emptied, or the workers would block.
        with contextlib.suppress(AttributeError, OSError, ValueError):
            file.write(text)
            file.flush()


def _serve(rpc_timeout: str, join_timeout: str) -> None:
    """The program of each worker."""
    init_rpc(rpc_timeout=float(rpc_timeout), join_timeout=float(join_timeout))
    serve()


_open: list[LocalCluster] = []  # at most one; this keeps a cluster alive when the user drops their reference


@atexit.register
def _close_all() -> None:
    for cluster in _open[:]:
        cluster.close(graceful=current.find() is None)


os.register_at_fork(after_in_child=_open.clear)
