"""One run of a job, as its coordinator sees it. No socket or clock is touched here."""

import secrets
from collections.abc import Iterable
from typing import Self

from rpcdist._base.config import MAX_WORLD_SIZE, name_problem
from rpcdist._coordinator.protocol.errors import Refused, Unavailable
from rpcdist._coordinator.protocol.formatting import name_process, printable
from rpcdist._coordinator.state.kv_store import KeyValueStore
from rpcdist._coordinator.state.termination import TerminationDetector
from rpcdist._coordinator.v1 import coordinator_pb2 as pb

_MAX_REFUSALS = 32  # a worker that is restarted in a loop must not fill the others' logs
_ENOUGH_NOTICES = 64  # a socket's buffer holds few more failover notices than this


class Job:
    """Admits its members, starts, and from then on only loses members until it is over.

    One thread at a time: whoever builds it, then the coordinator's loop.
    """

    def __init__(self, name: str, first_member: pb.JoinRequest, *, embedded: bool) -> None:
        """Admit the first member at once, so that no other joiner can take its rank or set another world size."""
        self.name = name
        self.world_size = first_member.world_size
        self.backend = first_member.backend
        self.embedder = first_member.member.seat.rank if embedded else None  # the rank that runs the coordinator
        self.members: dict[int, pb.Member] = {}
        self.roster: pb.Roster | None = None  # set by the start
        self.losses: list[pb.Loss] = []
        self.refusals: list[str] = []
        self.termination = TerminationDetector()
        self.store = KeyValueStore()
        self.over = False  # finished, emptied or left by its embedder; nothing changes after that
        self.moved = False  # whether its members were sent away from this daemon, to elect a coordinator
        self._ranks_by_name: dict[str, int] = {}
        self._withdrawn: set[int] = set()
        self._lost: set[int] = set()
        self._leaving: set[int] = set()
        self._serving: set[int] = set()
        self._failed_over: set[int] = set()
        self.admit(first_member)

    @classmethod
    def inherited(cls, name: str, backend: str, roster: pb.Roster, embedder: int) -> Self:
        """Return a running job whose coordinator the rank `embedder` takes over."""
        first_member = pb.JoinRequest(member=roster.members[embedder], world_size=len(roster.members), backend=backend)
        job = cls(name, first_member, embedded=True)
        job.members = dict(enumerate(roster.members))
        job.roster = roster
        return job

    @property
    def finished(self) -> bool:
        return self.termination.verdict == pb.VERDICT_DONE

    def is_live(self, rank: int) -> bool:
        return rank in self.members and rank not in self._lost

    def live(self) -> list[int]:
        return sorted(self.members.keys() - self._lost)

    def holds(self, seat: pb.Seat) -> bool:
        return seat.rank in self.members and self.members[seat.rank].seat == seat

    def admit(self, request: pb.JoinRequest) -> None:
        member, rank = request.member, request.member.seat.rank
        _check(request)
        if self.over:
            raise Unavailable("it is closing")
        if self.holds(member.seat):
            return
        if rank in self._lost:
            raise Unavailable(f"job {self.name!r} still runs there, and has lost its earlier rank {rank}")
        if conflict := self._conflict(request):
            refusal = f"{name_process(member)} cannot join job {self.name!r}: {conflict}"
            if self.roster is None and len(self.refusals) < _MAX_REFUSALS:
                self.refusals.append(refusal)
            raise Refused(refusal)
        self.members[rank] = member
        self._ranks_by_name[member.name] = rank
        self._withdrawn.discard(rank)
        if len(self.members) == self.world_size:
            members = [self.members[rank] for rank in range(self.world_size)]
            self.roster = pb.Roster(generation=secrets.token_bytes(16), members=members)

    def remove(self, rank: int, reason: str) -> None:
        """Before the start, free the rank. After it, declare the member lost."""
        if self.over or not self.is_live(rank):
            return
        if self.roster is None:
            del self._ranks_by_name[self.members.pop(rank).name]
            self._withdrawn.add(rank)
        else:
            self._lost.add(rank)
            self.losses.append(pb.Loss(rank=rank, reason=printable(reason)))
            self.termination.reports.pop(rank, None)
        # When the embedder is lost, the survivors fail over. Their leaving this coordinator must not count as a loss.
        self.over = rank == self.embedder or len(self._lost) == len(self.members)
        self._close_round()

    def adopt_loss(self, reporter: int, suspect: int, reason: str) -> None:
        """Remove a member that another has declared lost, or that other one if it was the embedder."""
        if self.roster is None or reporter == suspect or not (self.is_live(reporter) and self.is_live(suspect)):
            return
        if suspect == self.embedder:  # it is alive, or this code would not run
            self.remove(reporter, f"it was cut off from rank {suspect}, which hosts the coordinator ({reason})")
        else:
            self.remove(suspect, reason)

    def record_failovers(self, ranks: Iterable[int]) -> None:
        """Record members that gave up on this coordinator. If most have, the embedder is the one that is lost."""
        self._failed_over = {
            rank for rank in (*self._failed_over, *ranks) if rank != self.embedder and self._runs_with(rank)
        }
        others = len(self.members) - len(self._lost) - 1
        if self.embedder is not None and len(self._failed_over) >= min(others // 2 + 1, _ENOUGH_NOTICES):
            self.remove(self.embedder, "it stopped answering, and the others went on without it")

    def adopt_losses(self, rank: int, losses: Iterable[pb.Loss]) -> None:
        """Apply the losses that a resuming member reports. It has acted on them, so they cannot be undone."""
        self._failed_over.discard(rank)
        # A member that reports the embedder is removed itself. Do that first, so that its other reports are ignored.
        for loss in sorted(losses, key=lambda loss: loss.rank != self.embedder):
            self.adopt_loss(rank, loss.rank, loss.reason)

    def begin_shutdown(self, rank: int, serving: bool) -> None:
        if self._runs_with(rank):
            (self._serving if serving else self._leaving).add(rank)

    def report_round(self, rank: int, round_number: int, calls: int, busy: bool) -> None:
        if self._runs_with(rank) and round_number == self.termination.number:
            self.termination.reports[rank] = calls, busy
            self._close_round()

    def state(self) -> pb.JobUpdate:
        """Return the part of an update that is the same for every member."""
        if self.roster is None:
            missing = set(range(self.world_size)).difference(self.members, self._withdrawn)
            return pb.JobUpdate(missing=sorted(missing), withdrawn=sorted(self._withdrawn))
        return pb.JobUpdate(
            leaving=sorted(self._leaving),
            awaited=sorted(self.members.keys() - self._lost - self.termination.reports.keys()),
            round=self.termination.number,
            verdict=self.termination.verdict,
        )

    def status(self) -> pb.JobStatus:
        state = self.state()
        return pb.JobStatus(
            name=self.name,
            world_size=self.world_size,
            backend=self.backend,
            started=self.roster is not None,
            members=[member for _, member in sorted(self.members.items())],
            losses=self.losses,
            refusals=self.refusals,
            missing=state.missing,
            withdrawn=state.withdrawn,
            leaving=state.leaving,
            serving=sorted(self._serving - self._leaving),
            store_keys=len(self.store.values),
            store_bytes=self.store.nbytes,
        )

    def _runs_with(self, rank: int) -> bool:
        return self.roster is not None and not self.over and self.is_live(rank)

    def _close_round(self) -> None:
        if not self.over:
            self.termination.close_if_complete(len(self.members) - len(self._lost))
            self.over = self.finished

    def _conflict(self, request: pb.JoinRequest) -> str | None:
        member, first = request.member, next(iter(self.members.values()), None)
        if first is None:
            return None
        if conflict := version_conflict(member, first):
            return conflict
        if request.world_size != self.world_size:
            return (
                f"it has WORLD_SIZE {request.world_size}, but {name_process(first)} has {self.world_size}. "
                "Give every worker the same WORLD_SIZE."
            )
        if request.backend != self.backend:
            return (
                f"it has backend {request.backend!r}, but {name_process(first)} has {self.backend!r}. "
                "Give every worker the same backend."
            )
        if holder := self.members.get(member.seat.rank):
            return (
                f"its rank is taken by {name_process(holder)}. Give each worker its own RANK, and each job "
                "its own port or, at a daemon, its own RPCDIST_JOB."
            )
        if member.name in self._ranks_by_name:
            holder = self.members[self._ranks_by_name[member.name]]
            return f"its name is taken by {name_process(holder)}. Give each worker its own name."
        return None


def version_conflict(member: pb.Member, other: pb.Member) -> str | None:
    """Return why `member` cannot be in a job with `other`, if their worker protocols differ."""
    mine, theirs = member.worker_protocol_version or 1, other.worker_protocol_version or 1
    if mine == theirs:
        return None
    return (
        f"it speaks worker protocol version {mine}, but {name_process(other)} speaks version {theirs}. "
        "Install the same release of rpcdist for every worker."
    )


def _check(request: pb.JoinRequest) -> None:
    member = request.member
    for what, text in (
        ("worker name", member.name),
        ("host name", member.hostname),
        ("address", member.endpoint.host),
        ("backend", request.backend),
    ):
        if problem := name_problem(text):
            raise Refused(f"The {what} '{printable(text, 80)}' {problem}: choose a short, printable one.")
    if not member.seat.rank < request.world_size <= MAX_WORLD_SIZE:
        raise Refused(f"There is no rank {member.seat.rank} in a job of WORLD_SIZE {request.world_size}.")
    if not member.seat.worker_id or not member.chunk_bytes:
        raise Refused(f"{name_process(member)} gave no worker id or no chunk size.")
