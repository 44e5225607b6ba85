"""Running functions on several ranks, and reporting what went wrong on each."""

import contextlib
import math
import pickle
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import pytest

from rpcdist._base.durations import Duration, to_seconds
from rpcdist._launch.processes import describe_exit
from rpcdist.testing import _channel, _rank
from rpcdist.testing._startup import RankProcess, StartError, start

_GRACE_SECONDS = 3.0  # for the other ranks, once one has failed
_LIFECYCLE_SECONDS = 60.0

_Outcome = tuple[str, Any]  # "returned", "skipped", "raised" or "died", and the value or text


class RanksFailed(AssertionError):
    """A rank raised, died or took too long. `failures` says what happened, by rank."""

    def __init__(self, message: str, failures: Mapping[int, str] | None = None) -> None:
        super().__init__(message)
        self.failures = dict(failures or {})


class Ranks:
    """`n` real processes, steered over sockets of their own. Use it in `with`, from one thread at a time.

    Args:
        n: The number of ranks.
        env: Variables for the ranks, on top of this process's. None unsets one.
        backend: With "mpi", the ranks are started by mpirun.
        join: Whether each rank calls `init_rpc` at the start, and at the end shuts down and is checked for
            leftover threads. Otherwise only its environment is set.
    """

    def __init__(
        self, n: int, *, env: Mapping[str, object] | None = None, backend: str = "native", join: bool = True
    ) -> None:
        if not isinstance(n, int) or n < 1:
            raise ValueError(f"n must be a number of ranks, 1 or more, not {n!r}")
        self._n, self._env, self._backend, self._join = n, dict(env or {}), backend.lower(), join
        self._members: list[RankProcess] = []
        self._cleanup = contextlib.ExitStack()
        self._unusable: str | None = "are not started: use `with Ranks(n) as ranks`"

    @property
    def pids(self) -> list[int]:
        """The process ids, by rank."""
        return [member.pid for member in self._members]

    def __enter__(self) -> Self:
        __tracebackhide__ = True
        try:
            self._members, self._processes, self._mpirun_log = start(
                self._n, self._env, self._backend == "mpi", self._cleanup
            )
            self._unusable = None
            if self._join:
                self.run(_rank.init_rpc, self._backend, timeout=_LIFECYCLE_SECONDS)
        except BaseException as error:
            self._kill("did not start")
            if isinstance(error, StartError):
                raise RanksFailed(str(error)) from None
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        __tracebackhide__ = True
        try:
            if self._unusable is None:
                if error is None:
                    self._finish()
                self._show_output()
        finally:
            self._kill("have ended")

    def run(
        self,
        fn: Callable[..., Any],
        /,
        *args: Any,
        timeout: Duration = 60,
        on: Iterable[int] | None = None,
        dying: Iterable[int] = (),
    ) -> list[Any]:
        """Call `fn(*args)` on the main thread of every rank, or of those in `on`, and list the results.

        The ranks in `dying` must die or be stopped, in this run or before it. Their result is None, also in
        later runs. Raises RanksFailed; if a rank is then still busy, all are killed.
        """
        __tracebackhide__ = True
        if self._unusable:
            raise RanksFailed(f"These ranks {self._unusable}.")
        seconds = to_seconds(timeout, 60.0)
        chosen = list(range(self._n) if on is None else on)
        doomed = set(dying)
        if len(set(chosen)) != len(chosen) or not {*chosen, *doomed} <= set(range(self._n)):
            raise ValueError(f"`on` and `dying` take ranks from 0 to {self._n - 1}, each once")
        call = _channel.dumps((fn, args))
        asked = [self._members[rank] for rank in chosen if not self._members[rank].gone]
        try:
            outcomes, late = self._exchange(asked, call, doomed, seconds)
        except BaseException:
            self._show_output()
            self._kill("were killed when an earlier run was interrupted")
            raise
        failures = {rank: text for rank, (kind, text) in outcomes.items() if kind in ("raised", "died")}
        skips = [text for kind, text in outcomes.values() if kind == "skipped"]
        if late and not skips:
            waited = "after another rank had failed" if failures else f"after {seconds:g} s"
            for rank in late:
                failures[rank] = f"{'was to die, but was alive' if rank in doomed else 'was still running'} {waited}"
            self._dump_stacks()
        report = self._report(_name_of(fn), failures) if failures else None
        if late:
            self._kill("were killed, since some were still busy when an earlier run failed")
        if report:
            raise report
        if skips:
            pytest.skip(skips[0])
        self._show_output()
        return [None if self._members[rank].gone else outcomes[rank][1] for rank in chosen]

    def _exchange(
        self, asked: list[RankProcess], call: bytes, doomed: set[int], seconds: float
    ) -> tuple[dict[int, _Outcome], list[int]]:
        """Send the call. Returns each rank's outcome, in the order they came, and the ranks that are not done."""
        deadline = time.monotonic() + seconds
        outcomes: dict[int, _Outcome] = {}
        busy = {member.rank for member in asked}
        to_die = [self._members[rank] for rank in doomed]

        def limit(member: RankProcess) -> None:
            member.control.settimeout(None if deadline == math.inf else max(0.1, deadline - time.monotonic()))

        with selectors.DefaultSelector() as selector:
            for member in asked:
                selector.register(member.control, selectors.EVENT_READ, member)
                limit(member)
                with contextlib.suppress(OSError):  # a dead or stopped rank shows up below
                    _channel.send(member.control, pickle.dumps((member.rank in doomed, call)))
            while True:
                for member in to_die:
                    if not member.gone and (member.has_ended() or member.is_stopped()):
                        member.gone = True
                        busy.discard(member.rank)
                late = busy | {member.rank for member in to_die if not member.gone}
                if not late or time.monotonic() >= deadline:
                    return outcomes, sorted(late)
                for key, _ in selector.select(0.02):
                    member = key.data
                    selector.unregister(member.control)
                    limit(member)
                    try:
                        outcome = pickle.loads(_channel.receive(member.control))
                    except TimeoutError:
                        continue
                    except EOFError:
                        if member.rank in doomed:
                            continue
                        outcome = "died", member.describe_end()
                        member.gone = True
                    outcomes[member.rank] = outcome
                    busy.discard(member.rank)
                    if outcome[0] != "returned":
                        deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)

    def _finish(self) -> None:
        __tracebackhide__ = True
        for member in self._members:
            if member.gone or member.is_stopped():
                member.signal(signal.SIGKILL)
                member.gone = True
            elif member.process is not None and member.process.poll() == -signal.SIGKILL:
                member.gone = True  # the test killed it, so it did not crash
        if self._join:
            self.run(_rank.shutdown, timeout=_LIFECYCLE_SECONDS)
        live = [member for member in self._members if not member.gone]
        for member in live:
            with contextlib.suppress(OSError):
                _channel.send(member.control, b"")
        deadline = time.monotonic() + _LIFECYCLE_SECONDS
        failures = {}
        for member in live:
            process = member.process or self._processes.children[0]
            try:
                status = process.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                failures[member.rank] = f"had not exited after {_LIFECYCLE_SECONDS:g} s"
                continue
            # mpirun fails whenever one of its ranks has died, as expected or not.
            if status not in (0, -signal.SIGKILL) and (member.process or len(live) == self._n):
                failures[member.rank] = describe_exit(status)
        if failures:
            self._dump_stacks()
            raise self._report("Exiting", failures)

    def _dump_stacks(self) -> None:
        """Have each rank add its stacks to its output. That needs no GIL, but gives no sign when it is done."""
        running = [member for member in self._members if not member.has_ended() and not member.is_stopped()]

        def sizes() -> list[int]:
            return [member.log_size() for member in running]

        before = last = sizes()
        for member in running:
            member.signal(_rank.STACKS_SIGNAL)
        for _ in range(50):
            time.sleep(0.1)
            previous, last = last, sizes()
            if last == previous and all(now > then for now, then in zip(last, before, strict=True)):
                break

    def _report(self, what: str, failures: dict[int, str]) -> RanksFailed:
        lines = [f"{what} failed on rank{'s' * (len(failures) > 1)} {', '.join(map(str, sorted(failures)))}."]
        for rank in [*failures, *(rank for rank in range(self._n) if rank not in failures)]:
            member = self._members[rank]
            if rank in failures:
                stopped = " (its process is stopped)" if member.is_stopped() else ""
                lines.append(f"\n--- rank {rank}{stopped} ---\n{failures[rank].rstrip()}")
            if output := member.new_output().rstrip():
                lines.append(f"\n--- output of rank {rank} ---\n{output}")
        if output := self._mpirun_log.read().decode(errors="replace").rstrip():
            lines.append(f"\n--- output of mpirun ---\n{output}")
        return RanksFailed("\n".join(lines), failures)

    def _show_output(self) -> None:
        for member in self._members:
            for line in member.new_output().splitlines():
                sys.stdout.write(f"[rank {member.rank}] {line}\n")

    def _kill(self, reason: str) -> None:
        self._unusable = self._unusable or reason
        self._cleanup.close()


def run_ranks(
    n: int, fn: Callable[..., Any], /, *args: Any, timeout: Duration = 60, dying: Iterable[int] = (), **options: Any
) -> list[Any]:
    """Start `Ranks(n, **options)`, call `fn(*args)` on each, end them, and list the results by rank."""
    __tracebackhide__ = True
    with Ranks(n, **options) as ranks:
        return ranks.run(fn, *args, timeout=timeout, dying=dying)


def _name_of(fn: Any) -> str:
    fn = getattr(fn, "func", fn)
    return str(getattr(fn, "__name__", fn))
