"""What one worker knows about its running job, and what it has to tell the coordinator. No socket is touched here."""

import enum
import threading
from collections.abc import Callable, Iterator

from rpcdist._base.members import JOB_ENDED, QUORUM_LOST, Member, Roster, is_client
from rpcdist._coordinator.client.client import CoordinatorClient, Request
from rpcdist._coordinator.protocol.quorum import is_quorum
from rpcdist._coordinator.v1 import coordinator_pb2 as pb
from rpcdist._membership.ballots import Ballots
from rpcdist._membership.events import EventQueue
from rpcdist._membership.proto_convert import as_seen_from, read_member
from rpcdist._membership.regrouping import Regrouping


class RoundResult(enum.Enum):
    """The outcome of a shutdown round."""

    AGAIN = pb.VERDICT_AGAIN  # calls were started, or a worker was lost, since the previous round
    ORPHANS = pb.VERDICT_ORPHANS  # nothing changed, but handlers still run somewhere
    DONE = pb.VERDICT_DONE


class View:
    """Shared by all of the session's threads. Hold `changed` to touch it, and notify after a change."""

    def __init__(self, seat: pb.Seat, client: CoordinatorClient, start: pb.JobUpdate, events: EventQueue) -> None:
        """`start` is the update with the roster. What it says of others is in `roster`, and leads to no event."""
        self.changed = threading.Condition()
        self.rank = seat.rank
        self._seat = seat
        self._events = events

        # These come from the coordinator.
        self.client: CoordinatorClient | None = None  # None while there is no stream
        self.embedder: int | None = None  # the rank that runs the coordinator, or None for a daemon
        self.members: dict[int, Member] = {}  # the lost too
        self.workers: dict[int, None] = {}  # those that are not lost, by seniority
        self.lost = {loss.rank: loss.reason for loss in start.losses if loss.rank != self.rank}
        self.leaving: frozenset[int] = frozenset()
        self.awaited: list[int] = []
        self.round = 0
        self.round_result = RoundResult.AGAIN
        self.had_program = False
        self.is_ending = False  # whether every worker is in shutdown, or serves and waits for no program
        self.on_ending: Callable[[], object] = bool  # called the first time that it is
        self.has_quorum_rule = start.roster.quorum
        self._instance = b""
        self._first = pb.Roster(generation=start.roster.generation, quorum=start.roster.quorum)
        self._first.members.extend(as_seen_from(member, client.address.host) for member in start.roster.members)
        self._newcomers: list[bytes] = []  # serialized, which takes far less memory
        self._applicants: list[pb.Member] = []
        self._serving_ranks: set[int] = set()
        self._change = 0  # to acknowledge

        # The outbox sends these. Each is kept until it has taken effect, since a new coordinator needs it too.
        self.suspects: dict[int, str] = {}
        self.failed_over: dict[int, bytes] = {}  # by rank, the coordinator instance that it last gave up on
        self.serving: bool | None = None  # None until shutdown begins
        self.round_report: tuple[int, bool] | None = None
        self.answer: pb.AnswerRollCallRequest | None = None

        self.doomed: dict[int, str] = {}  # given up on, here or by a coordinator, but not yet lost at one
        self.successors: dict[int, pb.Successor] = {}  # by the rank that announced it
        self.on_standby: set[int] = set()  # the ranks that announced standby since the last failover
        self.closed = False

        first = tuple(map(self._enter, self._first.members))
        self.ballots = Ballots(self.rank)
        self.regrouping = Regrouping(self.rank, is_newcomer=self.rank not in self.members)
        self.roster = Roster(
            generation=start.roster.generation,
            members=first,
            chunk_bytes=min(member.chunk_bytes for member in start.roster.members),
            newcomers=tuple(self._take_newcomers(client, start)),
            lost=dict(self.lost),
        )
        self.hear(client, start, start.embedder if start.HasField("embedder") else None)

    @property
    def over(self) -> bool:
        """Whether the job has finished, or goes on without this worker."""
        return self.round_result is RoundResult.DONE or self.rank in self.lost

    @property
    def ended(self) -> bool:
        return self.over or self.closed

    # The watcher's thread calls these, without holding `changed`.

    def hear(self, client: CoordinatorClient, update: pb.JobUpdate, embedder: int | None) -> None:
        """The worker is told of a change before the view is, so the outbox cannot acknowledge it too soon."""
        for member in self._take_newcomers(client, update):
            self._events.joined(member)
        if update.applicants or self._applicants:
            self._events.applying(list(map(read_member, update.applicants)))
        if update.quorum_lost:
            self.lose(self.rank, QUORUM_LOST)
        for loss in update.losses:
            self.lose(loss.rank, loss.reason)
        if is_client(self.rank) and (update.verdict == pb.VERDICT_DONE or not self.workers):
            self.lose(self.rank, JOB_ENDED)
        with self.changed:
            self._apply(client, update)
            self.embedder = embedder
            calls = self.ballots.hear(update.polls) + self.regrouping.hear(update.groups, update.ending, self.leaving)
            if self.is_ending:
                calls.append(self.on_ending)
                self.on_ending = bool
            self.changed.notify_all()
        for call in calls:
            call()

    def lose(self, rank: int, reason: str) -> None:
        """Record a loss and, if it is new, tell the worker."""
        with self.changed:
            # After a close, the loss of this worker only echoes its own departure.
            is_news = rank not in self.lost and not self.closed
            self.lost.setdefault(rank, reason)
            for table in (self.suspects, self.workers, self.failed_over, self.successors):
                table.pop(rank, None)
            self.changed.notify_all()
        if is_news:
            self._events.lost(rank, reason)

    def give_up_on(self, rank: int, reason: str) -> None:
        """Do without a member, while there is no coordinator to ask.

        That is a loss at once, except where this worker's word is not enough: with a quorum, and in a client.
        """
        with self.changed:
            if rank in self.lost:
                return
            self.doomed.setdefault(rank, reason)
            self.suspects.pop(rank, None)
        if not (self.has_quorum_rule or is_client(self.rank)):
            self.lose(rank, reason)

    def candidate(self) -> int | None:
        """Return the worker that is to embed the next coordinator. None means that this one is out of the job."""
        with self.changed:
            others = [rank for rank in self.workers if rank not in self.doomed]
            reason = self.doomed.get(self.rank, "" if others else f"{JOB_ENDED}, or is out of reach")
            if self.has_quorum_rule and not is_client(self.rank) and not is_quorum(others, self.workers):
                reason = QUORUM_LOST
        if reason and not self.ended:
            self.lose(self.rank, reason)
        return None if self.ended else others[0]

    # Hold `changed` for the rest.

    def is_gone(self, rank: int | None) -> bool:
        return rank in self.lost or rank in self.doomed

    def inheritance(self) -> pb.JobUpdate:
        """Return all that a coordinator in this process would have to start from."""
        own = () if self.has_quorum_rule else self.doomed  # the losses that no coordinator has counted
        return pb.JobUpdate(
            roster=self._first,
            newcomers=map(pb.Member.FromString, self._newcomers),
            applicants=self._applicants,
            losses=_losses({rank: reason for rank, reason in self.lost.items() if rank not in own}),
            doomed=_losses(self.doomed),
            had_program=self.had_program,
            serving=self._serving_ranks,
            groups=self.regrouping.known(),
        )

    def resume_request(self) -> pb.ResumeRequest:
        if is_client(self.rank):
            return pb.ResumeRequest(seat=self._seat)
        # Departed clients are left out: there may be too many for one request, and a successor drops them itself.
        return pb.ResumeRequest(
            seat=self._seat,
            losses=_losses({rank: reason for rank, reason in self.lost.items() if not is_client(rank)}),
            doomed=_losses(self.doomed),
            groups=self.regrouping.known(),
            had_program=self.had_program,
        )

    def requests(self) -> Iterator[Request]:
        """Yield all that the current coordinator has to be told, whether or not it has been."""
        seat = self._seat
        for rank, reason in self.suspects.items():
            yield pb.AccuseRequest(seat=seat, loss=pb.Loss(rank=rank, reason=reason))
        for rank, instance in self.failed_over.items():
            if instance == self._instance and not self.is_gone(rank) and not is_client(self.rank):
                loss = pb.Loss(rank=rank, reason="it lost touch with the coordinator")
                yield pb.AccuseRequest(seat=seat, loss=loss, failed_over=True)
                break  # the outcome is that this rank is lost, or that the coordinator steps down
        if self._change:
            yield pb.AcknowledgeRequest(seat=seat, change=self._change)
        yield from self.ballots.requests(seat)
        yield from self.regrouping.requests(seat)
        if self.serving is not None:
            yield pb.BeginShutdownRequest(seat=seat, serving=self.serving)
        if self.round_report is not None:
            calls, busy = self.round_report
            yield pb.ReportRoundRequest(seat=seat, round=self.round, calls=calls, busy=busy)
        if self.answer is not None:
            yield self.answer

    def _take_newcomers(self, client: CoordinatorClient, update: pb.JobUpdate) -> Iterator[Member]:
        for member in update.newcomers:
            if member.seat.rank not in self.members:
                seen = as_seen_from(member, client.address.host)
                with self.changed:
                    self._newcomers.append(seen.SerializeToString())
                    entered = self._enter(seen)
                yield entered

    def _enter(self, member: pb.Member) -> Member:
        rank = member.seat.rank
        self.members[rank] = read_member(member)
        if not member.client and rank not in self.lost:
            self.workers[rank] = None
        return self.members[rank]

    def _apply(self, client: CoordinatorClient, update: pb.JobUpdate) -> None:
        self.client = client
        if client.instance != self._instance:
            # A new coordinator counts rounds afresh, since the last result may have reached only some workers.
            self._instance, self.round, self.answer = client.instance, 0, None
            self.on_standby.clear()
            if is_client(self.rank):
                self.doomed.clear()
        if update.round > self.round:
            self.round, self.round_result, self.round_report = update.round, RoundResult(update.verdict), None
        self.leaving = self.leaving.union(update.leaving)
        self.awaited = list(update.awaited)
        self.had_program |= update.had_program
        self._serving_ranks.update(update.serving)
        self.is_ending = all(rank in self.leaving or rank in self._serving_ranks for rank in self.workers) and (
            self.had_program or not any(self.members[rank].elastic for rank in self.workers)
        )
        self._applicants = [as_seen_from(member, client.address.host) for member in update.applicants]
        self._change = update.change if self.rank in update.behind else 0
        self.doomed.update((loss.rank, loss.reason) for loss in update.doomed)
        for loss in update.losses:
            self.doomed.pop(loss.rank, None)


def _losses(reasons: dict[int, str]) -> list[pb.Loss]:
    return [pb.Loss(rank=rank, reason=reason) for rank, reason in reasons.items()]
