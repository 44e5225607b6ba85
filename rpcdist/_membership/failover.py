"""Elects a new coordinator when the old one is gone.

The candidate, which is the live worker that has been in the job longest, embeds a coordinator and announces it. The
others monitor the candidate, and move on to the next if it is dead too.

Until a new coordinator answers, each worker declares its own suspects
lost, and reports those losses when it resumes.

A host that goes silent may take many of the lowest ranks with it. So that they do not cost one timeout each, a worker
that has waited a while announces that it is on standby, and all candidates that are not are skipped together.

Both announcements name the coordinator that is gone. If it has only stalled, the workers that are still with it pass
them on, and it steps down.

A client only follows: it is never a candidate, and announces nothing.
"""

import itertools
import logging
import threading
import time
from dataclasses import dataclass
from typing import NamedTuple

from rpcdist._base.config import Address
from rpcdist._base.sockets import from_here, is_shortage, resolve
from rpcdist._coordinator.protocol.limits import failover_timeout
from rpcdist._coordinator.state.job import Job
from rpcdist._coordinator.v1 import coordinator_pb2 as pb
from rpcdist._membership.connection import CoordinatorConnection
from rpcdist._membership.events import EventQueue
from rpcdist._membership.signpost import Home, post_signs
from rpcdist._membership.view import View

_log = logging.getLogger("rpcdist.rendezvous")


class Coordinator(NamedTuple):
    address: Address
    instance: bytes
    rank: int | None  # the rank that embeds it, or None for a daemon


@dataclass(slots=True)
class _Election:
    """The timers of one election, which may go through several candidates."""

    gone: bytes  # the old coordinator's instance
    timeout: float
    due: float  # when to announce standby and, after that, when to give up on candidates that have not
    on_standby: bool = False


class Failover:
    """Belongs to the watcher's thread."""

    def __init__(
        self, connection: CoordinatorConnection, view: View, events: EventQueue, listening: str, home: Home
    ) -> None:
        self._connection = connection
        self._config = connection.config
        self._view = view
        self._events = events
        self._home = home
        self._listening = listening

    def elect(self, gone: Coordinator) -> Coordinator | None:
        """Return the new coordinator, or None if this worker has left the job."""
        view = self._view
        self._connection.disconnect()
        with view.changed:
            if view.ended:
                return None
        if gone.rank is None:
            _log.warning("The coordinator at %s is gone. The job goes on with one of its own.", gone.address)
        else:
            view.give_up_on(gone.rank, "its process ended, or the coordinator in it stopped answering")
        timeout = failover_timeout(self._config.peer_timeout)
        election = _Election(gone.instance, timeout, due=time.monotonic() + timeout / 4)
        while True:
            self._fail_suspects()
            if (candidate := view.candidate()) is None:
                return None
            mine = candidate == self._config.rank
            if successor := self._take_over(election) if mine else self._await_successor(candidate, election):
                return Coordinator(self._address_of(candidate, successor.port), successor.instance, candidate)

    def _address_of(self, candidate: int, port: int) -> Address:
        if candidate == self._config.rank:
            return from_here(Address(self._listening, port))
        written = Address(self._view.members[candidate].endpoint.host, port)
        try:
            return resolve(written)[0]
        except OSError:
            return written  # connecting to it fails, so the candidate counts as lost

    def _take_over(self, election: _Election) -> pb.Successor | None:
        rank = self._config.rank
        with self._view.changed:
            job = Job.inherited(self._config.job, self._config.backend, self._view.inheritance(), rank)
        others = [other for other in job.live() if other != rank]
        deadline = time.monotonic() + election.timeout / 2  # the others wait twice as long
        for attempt in itertools.count():
            try:
                server = self._connection.embed(Address(self._listening, 0), job)
                break
            except Exception as error:
                if is_shortage(error) and time.monotonic() < deadline and not self._connection.pause():
                    if not attempt:
                        _log.warning("%s cannot start a coordinator yet: %s", self._config.name, str(error))
                    continue
                self._view.lose(rank, f"it could not start a coordinator in place of the one that went ({error})")
                return None
        _log.info("%s now hosts the coordinator, at %s", self._config.name, server.address)
        successor = pb.Successor(port=server.address.port, instance=server.instance)
        self._events.announce(pb.PeerNote(successor=successor, gone=election.gone).SerializeToString())
        for other in others:  # a worker that died with the coordinator will never resume
            self._events.watch(other)
        post_signs(self._connection, self._home, job, self._view.members[rank].endpoint.host)
        return successor

    def _await_successor(self, candidate: int, election: _Election) -> pb.Successor | None:
        view, began = self._view, time.monotonic()
        self._events.watch(candidate)
        while True:
            self._fail_suspects()
            if not election.on_standby and time.monotonic() >= election.due:
                if not self._config.client:
                    self._events.announce(pb.PeerNote(standby=True, gone=election.gone).SerializeToString())
                election.on_standby, election.due = True, time.monotonic() + election.timeout * 3 / 4
            with view.changed:
                if view.ended or view.is_gone(candidate):
                    return None
                if candidate in view.successors:
                    return view.successors[candidate]
                deadline = election.due
                if election.on_standby and candidate in view.on_standby:  # it may still wait for a lower rank
                    deadline = max(deadline, began) + election.timeout
                if (left := deadline - time.monotonic()) <= 0 and election.on_standby:
                    break
                if not view.suspects:
                    view.changed.wait(min(left, threading.TIMEOUT_MAX))
        view.give_up_on(candidate, "it did not take over from the coordinator that went")
        return None

    def _fail_suspects(self) -> None:
        with self._view.changed:
            suspects = dict(self._view.suspects)
        for rank, reason in suspects.items():
            self._view.give_up_on(rank, reason)
