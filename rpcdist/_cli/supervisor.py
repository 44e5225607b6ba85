"""Supervises the ranks of `rpcdist run`: decides when to end them, and which failure to report as the job's."""

import contextlib
import math
import os
import re
import select
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from rpcdist._base.errors import RpcdistError
from rpcdist._cli.restarts import Restarts
from rpcdist._launch.log_forwarding import STDERR, LogForwarder
from rpcdist._launch.processes import Processes, describe_exit

_SETTLE_SECONDS = 1.0  # lets other failing ranks print their errors before they are ended
_CAUSE_SECONDS = 5.0  # for the rank whose loss made others fail to exit too
_FORWARDED = (signal.SIGUSR1, signal.SIGUSR2)  # schedulers use these to warn of preemption

# A failing rank tells its peers before it exits, so a peer that then raises can exit before it.
_CONSEQUENCE = re.compile(rb"^\[rank \d+\] [ |]*rpcdist\.(WorkerLostError|GroupBrokenError): ", re.MULTILINE)


def supervise(
    command: Sequence[str],
    environs: Sequence[Mapping[str, str]],
    keep_going: bool,
    grace: float,
    restarts: Restarts | None = None,
) -> int:
    """Run the command once in each environment, and return the job's exit status. Only for the main thread.

    `grace` is the time between asking the ranks to end and killing them.
    """

    def start(rank: int) -> "subprocess.Popen[bytes]":
        environ = {**environs[rank], **(restarts.environ(rank) if restarts else {})}
        try:
            child = processes.start(command, environ, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        except OSError as error:
            raise RpcdistError(f"Cannot start rank {rank}: {error.strerror}. Try fewer ranks.") from None
        supervisor.forwarder.add(rank, child.stdout, child.stderr)
        return child

    supervisor = _Supervisor(start, keep_going, restarts)
    with contextlib.closing(supervisor.forwarder), _signals() as wait, contextlib.closing(Processes()) as processes:
        running = {rank: start(rank) for rank in range(len(environs))}
        supervisor.forwarder.start()
        wait_for_stop = partial(_wait_for_stop, wait, processes)
        supervisor.watch(running, wait_for_stop)
        supervisor.stop(processes, wait_for_stop, grace)
    return supervisor.conclude()


class _Supervisor:
    """Only the main thread may touch it, except for `_show`, which the log forwarder calls."""

    def __init__(
        self, start: Callable[[int], "subprocess.Popen[bytes]"], keep_going: bool, restarts: Restarts | None
    ) -> None:
        self.forwarder = LogForwarder(self._show)
        self._start = start
        self._keep_going = keep_going
        self._restarts = restarts
        self._failures: dict[int, int] = {}  # statuses by rank, in the order seen
        self._replaced: dict[int, int] = {}  # the same, of ranks that were started again
        self._reported: set[int] = set()
        self._saw_loss: set[int] = set()  # ranks that printed the error for a lost peer
        self._signal: int | None = None  # the signal that told this process to stop
        self._cut_short: list[int] = []
        self._unwritable: OSError | None = None

    def watch(self, running: dict[int, "subprocess.Popen[bytes]"], wait: Callable[[float], int | None]) -> None:
        failed_at = math.inf
        while running and self._signal is None:
            # If every failure so far was caused by a lost peer, wait longer: that peer is about to exit.
            delay = _SETTLE_SECONDS if self._failures.keys() - self._saw_loss else _CAUSE_SECONDS
            if (left := failed_at + delay - time.monotonic()) <= 0:
                break
            self._signal = wait(min(left, _SETTLE_SECONDS) if self._failures else left)
            ended = {rank: status for rank, child in running.items() if (status := child.poll()) is not None}
            for rank in ended:
                del running[rank]
            for rank, status in ended.items():
                if status:
                    self._on_failure(rank, status, running)
            if self._failures and not self._keep_going:
                failed_at = min(failed_at, time.monotonic())
            if running and self._restarts and self._restarts.are_stranded(running):
                if not self._restarts.has_finished:
                    stranded = {rank: status for rank, status in self._replaced.items() if rank in running}
                    self._failures = stranded | self._failures
                break
        self._cut_short = list(running)

    def _on_failure(self, rank: int, status: int, running: dict[int, "subprocess.Popen[bytes]"]) -> None:
        restarts, goes_on = self._restarts, self._signal is None and (self._keep_going or not self._failures)
        if restarts and restarts.came_too_late(rank):
            self._say(rank, status, " The job had ended before this replacement could take part.")
        elif restarts and goes_on and restarts.take(rank, running):
            self._say(rank, status, f" Starting it again ({restarts.used} of {restarts.most}).")
            self._replaced[rank] = status
            self._saw_loss.discard(rank)
            running[rank] = self._start(rank)
        else:
            self._failures[rank] = status
            if self._keep_going:
                self._report(rank)

    def stop(self, processes: Processes, wait: Callable[[float], int | None], grace: float) -> None:
        if self._cut_short:
            processes.signal(signal.SIGINT if self._signal == signal.SIGINT else signal.SIGTERM)
            processes.signal(signal.SIGCONT)
        deadline = time.monotonic() + grace
        while any(child.poll() is None for child in processes.children) and (left := deadline - time.monotonic()) > 0:
            if wait(left) in (signal.SIGINT, signal.SIGTERM):  # a second signal kills them now
                break

    def conclude(self) -> int:
        if self._unwritable is not None and not isinstance(self._unwritable, BrokenPipeError):
            raise RpcdistError(f"Cannot write the ranks' output ({self._unwritable.strerror}), so they were ended.")
        if not self._failures:
            stopped_by = signal.SIGPIPE if self._unwritable else self._signal
            return 128 + stopped_by if stopped_by else 0
        rank = min(self._failures, key=lambda rank: rank in self._saw_loss)
        if rank not in self._reported:
            self._report(rank, f" Ended the {len(self._cut_short)} still running." if self._cut_short else "")
        status = self._failures[rank]
        return status if status > 0 else 128 - status

    def _report(self, rank: int, more: str = "") -> None:
        self._reported.add(rank)
        self._say(rank, self._failures[rank], more)

    def _say(self, rank: int, status: int, more: str) -> None:
        self.forwarder.drain()  # the rank's last words come first
        self._write(STDERR, f"rpcdist run: rank {rank} {describe_exit(status)}.{more}\n".encode())

    def _show(self, rank: int, stream: int, text: bytes) -> None:
        if stream == STDERR and _CONSEQUENCE.search(text):
            self._saw_loss.add(rank)
        self._write(stream, text)

    def _write(self, stream: int, text: bytes) -> None:
        rest = memoryview(text)
        while rest:
            try:
                rest = rest[os.write(stream, rest) :]
            except BlockingIOError:  # another program made the terminal non-blocking
                select.select([], [stream], [])
            except OSError as error:
                if self._unwritable is None:
                    self._unwritable = error
                    os.kill(os.getpid(), signal.SIGPIPE)  # a stop signal while ranks run, and ignored afterwards
                return


def _wait_for_stop(wait: Callable[[float], bytes], processes: Processes, seconds: float) -> int | None:
    """Wait for signals, pass the warnings on to the ranks, and return any that means stop."""
    stop = None
    for number in wait(seconds):
        if number in _FORWARDED:
            for child in processes.children:  # not their descendants, which would die of it
                child.send_signal(number)
        elif number != signal.SIGCHLD:
            stop = stop or number
    return stop


@contextlib.contextmanager
def _signals() -> Iterator[Callable[[float], bytes]]:
    """Gives a function that waits up to some seconds for signals, and returns their numbers."""
    numbers = [signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, signal.SIGPIPE, *_FORWARDED]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)

    def wait(seconds: float) -> bytes:
        waiter.settimeout(None if seconds > 1e9 else seconds)
        try:
            return waiter.recv(4096)
        except TimeoutError:
            return b""

    waiter, waker = socket.socketpair()
    with waiter, waker, contextlib.ExitStack() as restore:
        waker.setblocking(False)
        restore.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False))
        for number in numbers:
            restore.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        yield wait
