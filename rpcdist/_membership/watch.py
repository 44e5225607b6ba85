"""Following the coordinator's stream and, when the coordinator goes, replacing it.

The lowest live rank embeds a successor and announces it. The others watch that rank, so that they move on to
the next if it is dead too. Until a successor answers, each worker judges its own accusations, and brings the
resulting losses along.

A host that goes silent takes many of the lowest ranks with it. So that they do not cost a timeout each, a worker
that has waited a while tells the others that it stands by, and those that do not are passed over together.
"""

import itertools
import logging
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from rpcdist._base.config import Address
from rpcdist._base.sockets import from_here, resolve
from rpcdist._coordinator.client.client import CoordinatorClient
from rpcdist._coordinator.protocol.errors import UnknownMember
from rpcdist._coordinator.protocol.failover_notice import send_notice
from rpcdist._coordinator.server.server import failover_timeout
from rpcdist._coordinator.state.job import Job
from rpcdist._coordinator.v1 import coordinator_pb2 as pb
from rpcdist._membership.bootstrap.discovery import JoinResult
from rpcdist._membership.connection import CALL_FAILURES, CoordinatorConnection
from rpcdist._membership.events import EventQueue
from rpcdist._membership.proto_convert import write_status
from rpcdist._membership.view import View

_log = logging.getLogger("rpcdist.rendezvous")

_SHORTEST_SECOND_CHANCE = 0.5
_LONGEST_SECOND_CHANCE = 2.0


@dataclass(frozen=True, slots=True)
class _Coordinator:
    address: Address
    instance: bytes
    host: int | None  # None for a daemon


@dataclass(slots=True)
class _Election:
    """One wait for a successor, whoever the heir turns out to be."""

    timeout: float
    due: float  # when to stand by and, after that, when to give up on those that have not
    stood_by: bool = False


class Watcher:
    """The only source of losses. Belongs to the thread that runs it."""

    def __init__(
        self, connection: CoordinatorConnection, view: View, events: EventQueue, roster: pb.Roster, listening: str
    ) -> None:
        self._connection = connection
        self._config = connection.config
        self._view = view
        self._events = events
        self._roster = roster
        self._listening = listening
        self._answered = b"", 0

    def run(self, joined: JoinResult) -> None:
        client, host = joined.client, 0 if joined.client.embedded else None
        coordinator: _Coordinator | None = _Coordinator(client.address, client.instance, host)
        try:
            self._follow(client, itertools.chain([joined.start], joined.updates), host)
            while coordinator is not None:
                self._resume_while_it_answers(coordinator)
                coordinator = self._replace(coordinator)
        except Exception as error:
            # Without this thread no loss would ever be heard of, and waits would hang.
            _log.exception("%s can no longer follow its job", self._config.name)
            self._lose(self._config.rank, f"it could no longer follow its job ({error!r})")
        finally:
            self._connection.disconnect()

    def _follow(self, client: CoordinatorClient, updates: Iterator[pb.JobUpdate], host: int | None) -> bool:
        """Read a stream for as long as it is of use. Returns whether it brought anything."""
        view, heard = self._view, False
        try:
            for update in updates:
                heard = True
                for loss in update.losses:
                    self._lose(loss.rank, loss.reason)
                with view.changed:
                    view.apply(client, update)
                    view.changed.notify_all()
                    if view.over or host in view.lost:
                        break
                self._answer_roll_call(client, update.roll_call)
        except UnknownMember:
            self._lose(self._config.rank, "its job ended while it was out of touch with the coordinator")
        except CALL_FAILURES as error:
            _log.debug("The stream from the coordinator at %s ended: %s", client.address, str(error))
            if host is not None and not view.ended:
                send_notice(client.address, self._config.token, client.instance, self._config.rank)
        with view.changed:
            view.client = None
            view.changed.notify_all()
        self._connection.disconnect()
        return heard

    def _answer_roll_call(self, client: CoordinatorClient, number: int) -> None:
        if not number or self._answered == (client.instance, number):
            return
        self._answered = client.instance, number
        collective_statuses = map(write_status, self._events.collective_statuses())
        answer = pb.AnswerRollCallRequest(seat=self._connection.seat, roll_call=number, standings=collective_statuses)
        with self._view.changed:
            self._view.answer = answer
            self._view.changed.notify_all()

    def _resume_while_it_answers(self, coordinator: _Coordinator) -> None:
        # A broken stream may be this worker's own doing. If it was frozen, it now learns that it was dropped.
        seconds = min(max(self._config.peer_timeout / 10, _SHORTEST_SECOND_CHANCE), _LONGEST_SECOND_CHANCE)
        while self._resume(coordinator, seconds):
            pass

    def _resume(self, coordinator: _Coordinator, probe_seconds: float) -> bool:
        view = self._view
        with view.changed:
            if view.ended or coordinator.host in view.lost:
                return False
            losses = [pb.Loss(rank=rank, reason=reason) for rank, reason in view.lost.items()]
        try:
            client = self._connection.connect(coordinator.address, probe_seconds, coordinator.instance)
        except CALL_FAILURES:
            return False
        updates = client.follow(pb.ResumeRequest(seat=self._connection.seat, losses=losses))
        return self._follow(client, updates, coordinator.host)

    def _replace(self, gone: _Coordinator) -> _Coordinator | None:
        """The successor, or None once this worker needs none."""
        view = self._view
        self._connection.disconnect()
        with view.changed:
            if view.ended:
                return None
        if gone.host is None:
            _log.warning("The coordinator at %s is gone. The job goes on with one of its own.", gone.address)
        else:
            self._lose(gone.host, "its process ended, or the coordinator in it stopped answering")
        timeout = failover_timeout(self._config.peer_timeout)
        election = _Election(timeout, due=time.monotonic() + timeout / 4)
        while True:
            self._fail_suspects()
            with view.changed:
                if view.ended:
                    return None
                candidate = next(rank for rank in range(self._config.world_size) if rank not in view.lost)
            successor = (
                self._take_over() if candidate == self._config.rank else self._await_successor(candidate, election)
            )
            if successor is not None:
                coordinator = _Coordinator(self._address_of(candidate, successor.port), successor.instance, candidate)
                self._resume(coordinator, self._config.peer_timeout)
                return coordinator

    def _address_of(self, candidate: int, port: int) -> Address:
        if candidate == self._config.rank:
            return from_here(Address(self._listening, port))
        written = Address(self._roster.members[candidate].endpoint.host, port)
        try:
            return resolve(written)[0]
        except OSError:
            return written  # dialling it fails, and so the heir counts as lost

    def _take_over(self) -> pb.Successor | None:
        rank = self._config.rank
        job = Job.inherited(self._config.job, self._config.backend, self._roster, rank)
        with self._view.changed:
            for lost, reason in self._view.lost.items():
                job.remove(lost, reason)
        others = [other for other in job.members if other != rank and job.is_live(other)]
        try:
            server = self._connection.embed(Address(self._listening, 0), job)
        except (OSError, *CALL_FAILURES) as error:
            self._lose(rank, f"it could not start a coordinator in place of the one that went ({error})")
            return None
        _log.info("%s now hosts the coordinator, at %s", self._config.name, server.address)
        successor = pb.Successor(port=server.address.port, instance=server.instance)
        self._events.announce(pb.PeerNote(successor=successor).SerializeToString())
        for other in others:  # one that died along with the coordinator will never come
            self._events.watch(other)
        return successor

    def _await_successor(self, candidate: int, election: _Election) -> pb.Successor | None:
        view, began = self._view, time.monotonic()
        self._events.watch(candidate)
        while True:
            self._fail_suspects()
            if not election.stood_by and time.monotonic() >= election.due:
                self._events.announce(pb.PeerNote(standby=True).SerializeToString())
                election.stood_by, election.due = True, time.monotonic() + election.timeout * 3 / 4
            with view.changed:
                if view.ended or candidate in view.lost:
                    return None
                if candidate in view.successors:
                    return view.successors[candidate]
                deadline = election.due
                if election.stood_by and candidate in view.standing_by:  # it may still be waiting for a lower rank
                    deadline = max(deadline, began) + election.timeout
                if (left := deadline - time.monotonic()) <= 0 and election.stood_by:
                    break
                if not view.suspects:
                    view.changed.wait(min(left, threading.TIMEOUT_MAX))
        self._lose(candidate, "it did not take over from the coordinator that went")
        return None

    def _fail_suspects(self) -> None:
        with self._view.changed:
            suspects = dict(self._view.suspects)
        for rank, reason in suspects.items():
            self._lose(rank, reason)

    def _lose(self, rank: int, reason: str) -> None:
        view = self._view
        with view.changed:
            # After a close, the loss of this worker is merely the echo of its own departure.
            news = view.lose(rank, reason) and not view.closed
            view.changed.notify_all()
        if news:
            self._events.lost(rank, reason)
