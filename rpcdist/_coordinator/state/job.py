"""One run of a job, as its coordinator sees it. No socket or clock is touched here.

A newcomer joins in two *changes*, each of which every worker acknowledges. As an *applicant* it only holds a rank, so
that no later coordinator gives that out again. Then it is a member, whom the workers may call. Once all know that, it
is *admitted*: it gets the roster.

With a quorum, a worker that would be lost is first *doomed*, and is lost once a majority has acknowledged that. A
worker never goes on with one that it has heard to be doomed, so two coordinators cannot both have a majority.
A newcomer that reaches a successor without a roster is *unproven*: the old coordinator may never have counted it, so
the successor needs a majority without it too.
"""

import math
import secrets
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple, Self

from rpcdist._base.config import HOW_TO_JOIN
from rpcdist._base.members import is_client
from rpcdist._coordinator.protocol.errors import Refused, Unavailable
from rpcdist._coordinator.protocol.formatting import name_process, printable
from rpcdist._coordinator.protocol.quorum import is_quorum
from rpcdist._coordinator.state import admission
from rpcdist._coordinator.state.kv_store import KeyValueStore
from rpcdist._coordinator.state.named_groups import NamedGroups
from rpcdist._coordinator.state.polls import Polls
from rpcdist._coordinator.state.seating import Seating
from rpcdist._coordinator.state.termination import TerminationDetector
from rpcdist._coordinator.v1 import coordinator_pb2 as pb

_MAX_REFUSALS = 32  # a worker that is restarted in a loop must not fill the others' logs
_ENOUGH_NOTICES = 64  # a socket's buffer holds few more failover notices than this


class Cursor(NamedTuple):
    """How much of a job's history a stream has carried."""

    losses: int = 0
    refusals: int = 0
    newcomers: int = 0


class Job:
    """Admits its first members, starts, and then gains and loses members until it is over.

    One thread at a time: whoever builds it, then the coordinator's loop.
    """

    def __init__(self, name: str, first_member: pb.JoinRequest, *, embedded: bool, is_inherited: bool = False) -> None:
        """Admit the first member at once, so that no other joiner can take its rank or set another world size."""
        self.name = name
        self.world_size = first_member.world_size or 1
        self.backend = first_member.backend
        self.quorum = first_member.quorum
        self.embedder = first_member.member.seat.rank if embedded else None  # the rank that runs the coordinator
        self.is_inherited = is_inherited
        self.members: dict[int, pb.Member] = {}  # by seniority, the lost too
        self.roster: pb.Roster | None = None  # set by the start
        self.newcomers: list[pb.Member] = []
        self.losses: list[pb.Loss] = []
        self.refusals: list[str] = []
        self.change = 0
        self._admissions = 0  # how many newcomers this coordinator has admitted
        self.over = False  # finished, emptied, without a quorum or left by its embedder; nothing changes after that
        self.quorum_lost = False
        self.moved = False  # whether its members were sent away from this daemon, to elect a coordinator
        self.had_program = False  # whether a worker that did more than serve has shut down or is lost
        self.is_elastic = False  # whether an elastic worker has ever been a member
        self._workers: dict[int, None] = {}  # those that are not lost, by seniority
        self._clients: set[int] = set()
        self.termination = TerminationDetector()
        self.store = KeyValueStore()
        self.polls = Polls(self._workers)
        self.groups = NamedGroups(self._workers)
        self._seating = Seating()
        self._movable: dict[bytes, pb.JoinRequest] = {}  # before the start: those that did not ask for their rank
        self._applicants: dict[int, int] = {}  # by rank: the change that announced it
        self._unadmitted: dict[int, int] = {}  # by rank: the change that made it a member
        self._acknowledged: dict[int, int] = {}  # by worker: the latest change
        self._doomed: dict[int, str] = {}
        self._doomed_in = 0  # the change that announced the last of them
        self._unheard: set[int] = set()  # after a failover: the workers that have not resumed here
        self._unproven: set[int] = set()  # those of them that have come without a roster, and must wait
        self._withdrawn: set[int] = set()
        self._leaving: set[int] = set()
        self._serving: set[int] = set()
        self._failed_over: set[int] = set()
        if not is_inherited:
            self.admit(first_member)

    @classmethod
    def inherited(cls, name: str, backend: str, known: pb.JobUpdate, embedder: int) -> Self:
        """Return a running job whose coordinator the rank `embedder` takes over. `known` is all that it has heard."""
        members = [*known.roster.members, *known.newcomers, *known.applicants]
        own = next(member for member in members if member.seat.rank == embedder)
        size, quorum = len(known.roster.members), known.roster.quorum
        settings = pb.JoinRequest(member=own, world_size=size, backend=backend, quorum=quorum)
        job = cls(name, settings, embedded=True, is_inherited=True)
        job.roster, job.had_program, job._serving = known.roster, known.had_program, set(known.serving)
        for member in members:
            job._seating.add(member)
            job._enter(member)
        job.newcomers = members[job.world_size :]
        job._unheard = job._workers.keys() - {embedder}
        job.groups.adopt(known.groups)
        for loss in known.losses:
            job._lose(loss.rank, loss.reason, counts_as_program=False)
        for member in known.applicants:  # some workers may know it as a member, but it cannot have been admitted
            job._lose(member.seat.rank, "the coordinator went while it was joining", counts_as_program=False)
        for loss in known.doomed:
            job.remove(loss.rank, loss.reason)
        return job

    @property
    def finished(self) -> bool:
        return self.termination.verdict == pb.VERDICT_DONE

    def is_live(self, rank: int) -> bool:
        return (rank in self._workers or rank in self._clients) and rank not in self._doomed

    def live(self) -> list[int]:
        """Return the ranks that have a roster or wait for the start, clients too."""
        return sorted((self._workers.keys() | self._clients) - self._doomed.keys() - self._unadmitted.keys())

    def holds(self, seat: pb.Seat) -> bool:
        return self.rank_of(seat) == seat.rank

    def rank_of(self, seat: pb.Seat) -> int | None:
        """A joiner does not know its rank for sure until it has the roster."""
        member = self._seating.by_id.get(seat.worker_id)
        return None if member is None else member.seat.rank

    def rank_named(self, name: str) -> int | None:
        member = self._seating.by_name.get(name)
        return None if member is None else member.seat.rank

    def is_admitted(self, rank: int) -> bool:
        """Return whether it may have the roster. One that is lost, and can take another rank, applies again instead."""
        if self.roster is None or rank not in self.members or rank in self._unadmitted:
            return False
        return self.is_live(rank) or not admission.is_flexible(self.members[rank])

    # Joining

    def admit(self, request: pb.JoinRequest) -> None:
        member, rank = request.member, request.member.seat.rank
        is_flexible, has_started = admission.is_flexible(member), self.roster is not None
        admission.check(request)
        if self.over:
            raise Unavailable("it is closing")
        if (held := self.rank_of(member.seat)) is not None:
            if not is_flexible or self.is_live(held) or held in self._applicants:
                self._take_back(held)
                return
            if held in self._doomed:
                raise Unavailable("its earlier attempt is not yet lost")
        if has_started and not is_flexible and rank in self.members and not self.is_live(rank):
            raise Unavailable(
                f"job {self.name!r} still runs there, and has lost its earlier rank {rank}. {HOW_TO_JOIN}"
            )
        if conflict := self._conflict(request):
            refusal = f"{name_process(member)} cannot join job {self.name!r}: {conflict}"
            if not has_started and not member.client and len(self.refusals) < _MAX_REFUSALS:
                self.refusals.append(refusal)
            raise Refused(refusal)
        if not has_started:
            self._found(request)
        elif self.termination.number:
            raise Unavailable(f"job {self.name!r} is shutting down")
        else:
            self.change += 1
            self._applicants[self._seating.seat(request).seat.rank] = self.change
            self._settle()

    def acknowledge(self, rank: int, change: int) -> None:
        if rank in self._workers:
            self._acknowledged[rank] = max(self._acknowledged.get(rank, 0), min(change, self.change))
            self._settle()

    def _take_back(self, rank: int) -> None:
        """Take a member that has yet to get its roster. It has heard nothing that this coordinator must know."""
        if self.quorum and rank in self._unheard and any(member.seat.rank == rank for member in self.newcomers):
            self._unproven.add(rank)
            proven = self._voters() - self._unproven
            if not is_quorum(proven - self._unheard - self._doomed.keys(), proven):
                self._settle()
                raise Unavailable("it has just taken the job over, and waits for a majority of the workers")
            self._unproven.clear()
        self._unheard.discard(rank)
        self._settle()

    def _found(self, request: pb.JoinRequest) -> None:
        if request.member.client:
            raise Unavailable(f"job {self.name!r} has not started")
        # Whoever has the rank or the name only by default makes way.
        rivals = (None if request.any_rank else request.member.seat.rank), self.rank_named(request.member.name)
        moved = [self._unseat(rank) for rank in set(rivals) if rank is not None and self._is_movable(rank)]
        for each in (request, *moved):
            assert each is not None
            member = self._seating.seat(each)
            if each.any_rank or member.seat.rank != each.member.seat.rank:
                self._movable[member.seat.worker_id] = each
            self._enter(member)
            self._withdrawn.discard(member.seat.rank)
        if len(self.members) == self.world_size:
            self.members = dict(sorted(self.members.items()))
            self._workers.clear()
            self._workers.update(dict.fromkeys(self.members))
            self._movable.clear()
            self.roster = pb.Roster(
                generation=secrets.token_bytes(16), members=self.members.values(), quorum=self.quorum
            )

    def _is_movable(self, rank: int) -> bool:
        return rank in self.members and self.members[rank].seat.worker_id in self._movable

    def _unseat(self, rank: int) -> pb.JoinRequest | None:
        member = self.members.pop(rank)
        del self._workers[rank]
        self._seating.free(member)
        return self._movable.pop(member.seat.worker_id, None)

    def _enter(self, member: pb.Member) -> None:
        self.members[member.seat.rank] = member
        self.is_elastic |= member.elastic
        if member.client:
            self._clients.add(member.seat.rank)
        else:
            self._workers[member.seat.rank] = None

    def _conflict(self, request: pb.JoinRequest) -> str | None:
        member, first = request.member, next(iter(self.members.values()), None)
        if first is None:
            return None
        has_started = self.roster is not None
        settings = pb.JoinRequest(member=first, world_size=self.world_size, backend=self.backend, quorum=self.quorum)
        if conflict := admission.conflict(request, settings, has_started):
            return conflict
        if not admission.is_flexible(member):
            holder = self.members.get(member.seat.rank)
            if holder and not self._is_movable(member.seat.rank):
                return (
                    f"its rank is taken by {name_process(holder)}. Give each worker its own RANK, and each job "
                    f"its own port or, at a daemon, its own RPCDIST_JOB.{f' {HOW_TO_JOIN}.' * has_started}"
                )
            if has_started:
                return f"it has started with other ranks. {HOW_TO_JOIN}."
        if holder := self._seating.by_name.get(member.name):
            if request.replaces or holder.seat.rank in self._doomed:
                raise Unavailable(f"{name_process(holder)} has its name, and is not lost yet")
            asked = self._movable.get(holder.seat.worker_id)
            if asked is None or asked.member.name:
                return f"its name is taken by {name_process(holder)}. Give each worker its own name."
        return None

    # Losing

    def remove(self, rank: int, reason: str, *, is_certain: bool = False) -> None:
        """Free the rank of one that has yet to get in, or else declare the member lost.

        A loss `is_certain` if the member has said so itself, or it has counted elsewhere. That needs no quorum.
        """
        if self.over:
            return
        if rank in self._applicants:
            del self._applicants[rank]
            self._seating.free(self._seating.by_rank[rank])
        elif rank not in self._workers and rank not in self._clients:
            return
        elif self.roster is None:
            self._unseat(rank)
            self._withdrawn.add(rank)
            self.over = rank == self.embedder or not self.members
        elif is_certain or not self.quorum or rank == self.embedder or rank in self._unadmitted or is_client(rank):
            self._lose(rank, reason, counts_as_program=rank not in self._unadmitted)
        elif rank not in self._doomed:
            self._doomed[rank] = printable(reason)
            self._doomed_in = self.change = self.change + 1
        self._settle()

    def adopt_loss(self, reporter: int, suspect: int, reason: str, *, is_certain: bool = True) -> None:
        """Remove a member that another has given up on, or that other one if it was the embedder."""
        if not self._works(reporter) or reporter == suspect:
            return
        if suspect == self.embedder:  # it is alive, or this code would not run
            self.remove(reporter, f"it was cut off from rank {suspect}, which hosts the coordinator ({reason})")
        elif suspect in self.members:
            self.remove(suspect, reason, is_certain=is_certain)

    def record_failovers(self, ranks: Iterable[int]) -> None:
        """Record workers that gave up on this coordinator. If most have, the embedder is the one that is lost."""
        self._failed_over = {
            rank for rank in (*self._failed_over, *ranks) if rank != self.embedder and self._works(rank)
        }
        others = len(self._workers) - 1
        if self.embedder is not None and len(self._failed_over) >= min(others // 2 + 1, _ENOUGH_NOTICES):
            self.remove(self.embedder, "it stopped answering, and the others went on without it")

    def resume(self, request: pb.ResumeRequest) -> None:
        """Apply what a resuming member reports. It has acted on that, so it cannot be undone."""
        rank = request.seat.rank
        self._failed_over.discard(rank)
        # A member that reports the embedder is removed itself. Do that first, so that its other reports are ignored.
        reports = [(loss, True) for loss in request.losses] + [(loss, False) for loss in request.doomed]
        reports.sort(key=lambda report: report[0].rank != self.embedder)
        self.had_program |= request.had_program
        for loss, is_certain in reports:
            self.adopt_loss(rank, loss.rank, loss.reason, is_certain=is_certain)
        if self._works(rank):
            self.groups.adopt(request.groups)
        self._unheard.discard(rank)
        self._settle()

    def _lose(self, rank: int, reason: str, counts_as_program: bool = True) -> None:
        member = self.members[rank]
        if counts_as_program and not (member.client or member.only_serves or rank in self._serving):
            self.had_program = True
        self.losses.append(pb.Loss(rank=rank, reason=printable(reason)))
        self._seating.free_name(member)
        self._clients.discard(rank)
        self._unheard.discard(rank)
        for table in (self._workers, self._doomed, self._unadmitted, self._acknowledged, self.termination.reports):
            table.pop(rank, None)
        # When the embedder is lost, the survivors fail over. Their leaving this coordinator must not count as a loss.
        self.over = rank == self.embedder or not self._workers.keys() - self._unadmitted.keys()

    # Running

    def vote(self, request: pb.VoteRequest) -> None:
        if self._works(request.seat.rank):
            self.polls.vote(request)
            self._settle()

    def regroup(self, request: pb.RegroupRequest) -> None:
        if self._works(request.seat.rank):
            self.groups.ask(request)
            self._settle()

    def begin_shutdown(self, rank: int, serving: bool) -> None:
        if self._works(rank):
            (self._serving if serving else self._leaving).add(rank)
            self.had_program |= not serving

    def report_round(self, rank: int, round_number: int, calls: int, busy: bool) -> None:
        if self._works(rank) and round_number == self.termination.number:
            self.termination.reports[rank] = calls, busy
            self._settle()

    def _works(self, rank: int) -> bool:
        return self.roster is not None and not self.over and rank in self._workers and rank not in self._doomed

    def _settle(self) -> None:
        """Take every step that the latest change has made possible."""
        if self._doomed and not self.over:
            self._count_quorum()
        if self.over or self.roster is None:
            return
        if self._applicants or self._unadmitted:
            self._advance_newcomers()
        self.polls.advance()
        if not self._unheard:
            self.groups.advance()
        if not self._applicants:
            self.termination.close_if_complete(len(self._workers))
            self.over = self.finished

    def _voters(self) -> set[int]:
        return self._workers.keys() - self._unadmitted.keys()

    def _count_quorum(self) -> None:
        voters = self._voters()
        others = voters - self._doomed.keys()
        if is_quorum([rank for rank in others if self._acknowledged.get(rank, 0) >= self._doomed_in], voters):
            for rank, reason in list(self._doomed.items()):
                self._lose(rank, reason)
        elif not is_quorum(others - self._unproven, voters - self._unproven):
            self.over = self.quorum_lost = True

    def _advance_newcomers(self) -> None:
        known = min((self._acknowledged.get(rank, 0) for rank in self._voters()), default=math.inf)
        for rank in [rank for rank, change in self._applicants.items() if change <= known]:
            del self._applicants[rank]
            self._unadmitted[rank] = self.change = self.change + 1
            self._enter(member := self._seating.by_rank[rank])
            self.newcomers.append(member)
        for rank in [rank for rank, change in self._unadmitted.items() if change <= known]:
            del self._unadmitted[rank]
            self._admissions += 1

    # Describing

    def cursor(self) -> Cursor:
        return Cursor(len(self.losses), len(self.refusals), len(self.newcomers))

    def milestones(self) -> tuple[object, ...]:
        """Return something that differs after each change that the members must hear of at once."""
        news = self.change, self._admissions, self.termination.number, self.polls.news, self.groups.news
        return self.roster is None, self.over, self.had_program, self.cursor(), news

    def update(self, cursor: Cursor, with_roster: bool) -> pb.JobUpdate:
        update = self.state()
        update.losses.extend(self.losses[cursor.losses :])
        update.refusals.extend(self.refusals[cursor.refusals :])
        update.newcomers.extend(self.newcomers[cursor.newcomers :])
        if with_roster and self.roster is not None:
            update.roster.CopyFrom(self.roster)
            update.inherited = self.is_inherited
            if self.embedder is not None:
                update.embedder = self.embedder
        return update

    def behind(self) -> list[int]:
        return sorted(rank for rank in self._voters() if self._acknowledged.get(rank, 0) < self.change)

    def state(self) -> pb.JobUpdate:
        """Return the part of an update that is the same for every member."""
        if self.roster is None:
            free = (rank for rank in range(self.world_size) if rank not in self.members)
            absent = list(islice(free, self.world_size - len(self.members)))
            missing = [rank for rank in absent if rank not in self._withdrawn]
            return pb.JobUpdate(missing=missing, withdrawn=sorted(self._withdrawn.intersection(absent)))
        awaited = self._workers.keys() - self.termination.reports.keys()
        update = pb.JobUpdate(
            leaving=sorted(self._leaving),
            awaited=sorted(awaited),
            round=self.termination.number,
            verdict=self.termination.verdict,
            quorum_lost=self.quorum_lost,
            had_program=self.had_program,
            ending=self.had_program and len(awaited) < len(self._workers) and self._only_newcomers_wait(awaited),
            polls=self.polls.state(),
            groups=self.groups.state(),
        )
        if self._clients or (self.is_elastic and not self.had_program):
            update.serving.extend(sorted(self._serving & self._workers.keys()))
        if self._applicants or self._unadmitted or self._doomed:
            update.change = self.change
            update.behind.extend(self.behind())
            update.applicants.extend(self._seating.by_rank[rank] for rank in self._applicants)
            update.doomed.extend(pb.Loss(rank=rank, reason=reason) for rank, reason in self._doomed.items())
        return update

    def _only_newcomers_wait(self, awaited: set[int]) -> bool:
        assert self.roster is not None
        if not awaited or not self.newcomers or not awaited <= self.groups.entrants():
            return False
        return awaited.isdisjoint(member.seat.rank for member in self.roster.members)

    def status(self) -> pb.JobStatus:
        state = self.state()
        return pb.JobStatus(
            name=self.name,
            world_size=self.world_size,
            backend=self.backend,
            started=self.roster is not None,
            members=[
                member for rank, member in sorted(self.members.items()) if rank in self._clients or not member.client
            ],
            losses=[loss for loss in self.losses if not is_client(loss.rank)],
            refusals=self.refusals,
            missing=state.missing,
            withdrawn=state.withdrawn,
            leaving=state.leaving,
            serving=sorted(self._serving - self._leaving),
            store_keys=len(self.store.values),
            store_bytes=self.store.nbytes,
        )
