"""The table of a job's workers, and of those that are lost."""

import itertools
import math
import operator
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any, overload

from rpcdist._base.errors import RpcdistError, WorkerLostError
from rpcdist._base.members import Roster, WorkerInfo
from rpcdist._runtime.blocking import wait_until

FORKED = "This process is a fork of a worker, and cannot use its parent's job."

_RECENT_SECONDS = 10.0  # how long a failure is given as the likely cause of a broken data channel


class PeerTable:
    """Any thread may read it. Only the I/O thread marks a worker lost.

    `report_suspect` tells the coordinator that a connection broke. Its decision comes back through `mark_lost`.
    """

    send_ping: Callable[[int, int], None]  # takes a rank and a number, which comes back through `mark_answered`

    def __init__(self, roster: Roster, rank: int, report_suspect: Callable[[int, str], None]) -> None:
        self.members = roster.members
        self.rank = rank
        self.infos = [member.info for member in self.members]
        self.lost: dict[int, str] = {}  # replaced, never changed, so that a reader may iterate over it
        self.closed = False
        self.forked = False
        self.report_suspect = report_suspect
        me = self.members[rank]
        self.same_script = [m is me or (bool(me.script) and m.script == me.script) for m in self.members]
        self._ranks: dict[Any, int] = {info.name: info.id for info in self.infos}
        self._changed = threading.Condition()
        self._pings = itertools.count(1)
        self._answers: dict[int, tuple[int, str]] = {}  # by rank: the highest ping answered, and its `recent_failure`
        self._failures: dict[int, tuple[float, str]] = {}  # by rank: when a data channel last failed here, and why

    def resolve(self, worker: Any) -> int:
        """The rank of a worker given by name, rank or WorkerInfo."""
        if type(worker) is int:
            rank = worker
        elif isinstance(worker, str):
            rank = self._ranks.get(worker, -1)
        elif isinstance(worker, WorkerInfo):
            rank = worker.id if self._ranks.get(worker.name) == worker.id else -1
        elif hasattr(worker, "__index__") and not isinstance(worker, bool):
            rank = operator.index(worker)
        else:
            raise TypeError(f"A worker is given by its name, rank or WorkerInfo, not by {worker!r}")
        if not 0 <= rank < len(self.infos):
            known = ", ".join(map(str, self.infos[:8])) + (", ..." if len(self.infos) > 8 else "")
            raise ValueError(f"This job has no worker {worker!r}. It has {len(self.infos)}: {known}")
        return rank

    def is_local(self, rank: int) -> bool:
        """Whether the worker seems to share this host's Unix sockets. Both ends get the same answer."""
        mine, theirs = self.members[self.rank].endpoint, self.members[rank].endpoint
        return bool(mine.unix_name and theirs.unix_name) and mine.machine == theirs.machine

    def host_of(self, rank: int) -> str:
        """Return a name that is equal for workers whose traffic to each other needs no network."""
        member = self.members[rank]
        return member.endpoint.machine or member.hostname

    def allow_zero_copy(self, ranks: tuple[int, ...]) -> bool:
        """Whether all these workers have direct copies on."""
        return all(self.members[rank].direct_copy for rank in ranks)

    def live(self) -> list[int]:
        return [rank for rank in range(len(self.infos)) if rank not in self.lost]

    def unreachable(self, rank: int) -> bool:
        return self.closed or rank in self.lost

    def error(self, rank: int) -> RpcdistError:
        """Return the exception to raise for an unreachable rank."""
        if self.forked:
            return RpcdistError(FORKED)
        lost = self.lost
        if self.rank in lost:
            return WorkerLostError(self.infos[self.rank], f"this worker was dropped from the job: {lost[self.rank]}")
        if rank in lost:
            return WorkerLostError(self.infos[rank], lost[rank])
        return RpcdistError(f"{self.infos[self.rank]} has shut down.")

    @overload
    def report_and_await_failure(self, rank: int) -> RpcdistError: ...

    @overload
    def report_and_await_failure(self, rank: int, deadline: float) -> RpcdistError | None: ...

    def report_and_await_failure(self, rank: int, deadline: float = math.inf) -> RpcdistError | None:
        """After a data channel broke, wait for the error to raise. Returns None at the deadline.

        A dead worker cannot answer a ping: its control channel breaks or cannot be dialed, which reports it as a
        suspect. If the worker answers, the error is for the one operation.
        """
        if self.ping(rank, deadline):
            causes = "\n".join(filter(None, (self.recent_failure(rank), self._answers[rank][1])))
            return RpcdistError(f"A connection to {self.infos[rank]} broke, but it is alive.\n{causes}".strip())
        return self.error(rank) if self.unreachable(rank) else None

    def ping(self, rank: int, deadline: float) -> bool:
        """Return whether the worker answers on its control channel, before it is lost and by the deadline."""
        number = next(self._pings)
        if not self.unreachable(rank):
            self.send_ping(rank, number)
        with self._changed:
            while not self.unreachable(rank):
                if self._answers.get(rank, (0, ""))[0] >= number:
                    return True
                if not wait_until(self._changed, deadline):
                    break
        return False

    def note_failure(self, rank: int, cause: str) -> None:
        """Record why a data channel to the worker failed at this end, before closing it. Any thread may call this."""
        self._failures[rank] = monotonic(), cause

    def recent_failure(self, rank: int) -> str:
        when, cause = self._failures.get(rank, (-math.inf, ""))
        return f"Recent failure on {self.infos[self.rank]}: {cause}" if monotonic() - when < _RECENT_SECONDS else ""

    def mark_answered(self, rank: int, number: int, failure: str) -> None:
        with self._changed:
            self._answers[rank] = max(self._answers.get(rank, (0, "")), (number, failure))
            self._changed.notify_all()

    def mark_lost(self, reasons: dict[int, str]) -> None:
        with self._changed:
            self.lost = reasons | self.lost
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self.closed = True
            self._changed.notify_all()
