"""A team: the order of its operations, what arrives for it, and how it breaks."""

import math
import threading
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any, TypeVar

from rpcdist._base.errors import GroupBrokenError, RpcdistError
from rpcdist._collectives.comm import argument_check
from rpcdist._collectives.comm.dependencies import Dependencies
from rpcdist._collectives.transports.base import CollectiveTransport
from rpcdist._collectives.watchdog import CollectiveStatus
from rpcdist._runtime import promise
from rpcdist._runtime.blocking import wait_until
from rpcdist._runtime.future import Future
from rpcdist._runtime.pools import operation_pool
from rpcdist._runtime.promise import Failure, failure
from rpcdist._runtime.timers import unless_done
from rpcdist._transport.data.channel import ChannelClosed, ChannelTimeout, DataChannel
from rpcdist._wire import frame_types

T = TypeVar("T")

# How long a closed lane may precede the message that explains it, before its peer is accused.
_EXPLANATION_SECONDS = 5.0


class Communicator:
    """Any thread may touch it. It exists from the first message that names it, which may precede `open`.

    Operations are numbered as they are called. A job gets its number, and runs alone.
    """

    transport: CollectiveTransport

    def __init__(self, comm_id: bytes, deps: Dependencies) -> None:
        self.id = comm_id
        self.deps = deps
        self.peers = deps.worker_transport.peers
        self.members: tuple[int, ...] = ()
        self.called = 0
        self.running: int | None = None  # the number of the operation whose turn it is
        self.latest = (-1, "", 0.0)  # the last operation to start: its number, its name, and when it was called
        self.broken_from: float = math.inf
        self.reason = ""
        self._all_know = False  # whether every member knows that it is broken
        self.closed = False
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._queue: deque[tuple[int, Callable[[], None]]] = deque()
        self._accepted: dict[int, Any] = {}
        self._handles: dict[tuple[int, int], list[Any]] = {}  # by operation and origin

    def open(self, members: tuple[int, ...]) -> None:
        self.steps = argument_check.steps(members, self.peers.rank)
        self.partners = {rank for step in self.steps for rank in (step.to, step.source)}
        index = members.index(self.peers.rank)
        self.rotated = members[index:] + members[:index]
        self.same_script = all(self.peers.same_script[rank] for rank in members)
        # The agreement round gives every member every entry, so what rides along shrinks as the team grows.
        # It needs no vote on memory, so it must fit every member's limit, even as the float64 mean of bytes.
        fits = min(self.peers.members[rank].max_message_bytes for rank in members) // (8 * len(members))
        self.eager_bytes = min(self.deps.worker_transport.chunk_bytes, max(256, (256 << 10) // len(members)), fits)
        self.transport = self.deps.open_transport(self.id, members, self.await_accepted)
        self.members = members
        if any(map(self.peers.unreachable, members)):
            self.mark_broken(0, "")

    def status(self) -> CollectiveStatus:
        number, name, since = self.latest
        if number != self.running:
            return CollectiveStatus(self.id, self.members, self.called)
        return CollectiveStatus(self.id, self.members, self.called, name, number, monotonic() - since)

    # Taking turns

    def call(self, job: Callable[[int], T], deadline: float) -> T:
        number = None
        try:  # around the taking and the passing of the turn too, since Ctrl-C can strike there
            with self._lock:
                if self.running is None:
                    number = self.running = self.called
                    self.called += 1
            if number is None:
                return promise.wait_or_cancel(self.submit(job, deadline))
            self.deps.watchdog.notice()
            result = job(number)
            self._start_next()
            return result
        except BaseException:
            if number is not None and self.running == number:
                if self.latest[0] != number:  # it has its number, but never began
                    self.revoke(number, f"a collective was interrupted on {self.peers.infos[self.peers.rank]}")
                self._start_next()
            raise

    def submit(self, job: Callable[[int], T], deadline: float) -> Future[T]:
        future: Future[T] = Future()
        ended = threading.Event()
        begun = threading.Lock()
        cancelled = first = False

        def run() -> None:
            if not begun.acquire(blocking=False):
                return
            try:
                outcome: Any = job(number)
            except BaseException as error:
                outcome = failure(error)
            self._start_next()
            ended.set()
            if (cancelled or not promise.complete(future, outcome)) and isinstance(outcome, Failure):
                outcome.unretrieved = None  # whoever cancels does not want to hear of it

        def give_up(reason: str) -> None:
            # What this member has finished is spared: a slower one can still finish it too.
            running = self.running
            self.revoke(number if running is None else min(running, number), reason)

        def abort() -> None:
            nonlocal cancelled
            cancelled = True
            give_up(f"{self.peers.infos[self.peers.rank]} cancelled a collective")
            ended.wait(1.0)  # it ends at its next piece; after that, the user may reuse the arrays

        def expire() -> None:
            if self.running is not None and self.running < number:  # a running job minds its own deadline
                give_up(f"a queued collective timed out on {self.peers.infos[self.peers.rank]}")

        promise.on_cancel(future, abort)
        try:
            with self._lock:
                number = self.called
                self.called += 1
                first = self.running is None
                if first:
                    self.running = number
                else:
                    self._queue.append((number, run))
            if first:
                operation_pool.submit(run)
        except BaseException:  # after Ctrl-C, a job that has the turn must still run, and only once
            if first:
                operation_pool.submit(run)
            raise
        self.deps.watchdog.notice()
        if not first and deadline < math.inf:
            unless_done(self.deps.worker_transport.loop, future, deadline - monotonic(), expire)
        return future

    def _start_next(self) -> None:
        with self._lock:
            if self._handles:
                self._handles = {key: held for key, held in self._handles.items() if key[0] != self.running}
            self.running, run = self._queue.popleft() if self._queue else (None, None)
            if self.broken_from <= (self.called if self.running is None else self.running):
                self._release()
        if run is not None:
            operation_pool.submit(run)

    # What peers send ahead

    def on_accepted(self, peer: int, what: Any) -> None:
        with self._changed:
            self._accepted[peer] = what
            self._changed.notify_all()
            if self.running is None and self.broken_from <= self.called:
                self._release()

    def await_accepted(self, peer: int, deadline: float) -> Any:
        return self._await(lambda: self._accepted.pop(peer, None), peer, deadline)

    def receive_handles(self, number: int, origin: int, handles: list[Any]) -> None:
        with self._changed:
            if (self.called if self.running is None else self.running) <= number < self.broken_from:
                self._handles[number, origin] = handles
                self._changed.notify_all()

    def await_handles(self, number: int, origin: int, deadline: float) -> Any:
        return self._await(lambda: self._handles.pop((number, origin), None), origin, deadline)

    def _await(self, take: Callable[[], Any], peer: int, deadline: float) -> Any:
        with self._changed:
            while (taken := take()) is None:
                if self._running_is_broken():
                    raise ChannelClosed(peer)
                if not wait_until(self._changed, deadline):
                    raise ChannelTimeout
            return taken

    # Breaking

    def mark_broken(self, number: int, reason: str, all_know: bool = True) -> None:
        """Operations from `number` on cannot finish. The reason of the earliest is kept."""
        with self._changed:
            if number < self.broken_from:
                self.broken_from, self.reason = number, reason
            self._all_know |= all_know
            self._changed.notify_all()
            if self._running_is_broken():
                self.transport.abort()
            elif self.running is None and self.broken_from <= self.called:
                self._release()

    def revoke(self, number: int, reason: str) -> None:
        """Break the team from here, and tell the other members, unless they know."""
        if number >= self.broken_from:
            reason = self.reason
        if not self._all_know or number < self.broken_from:
            self._post_revoke(self.members, number, reason)
        self.mark_broken(number, reason)

    def explain(self, peer: int, deadline: float) -> None:
        """Wait to learn why the lane to `peer` closed. If nothing says, the connection itself failed."""
        with self._changed:
            limit = min(deadline, monotonic() + _EXPLANATION_SECONDS)
            while not self._running_is_broken() and wait_until(self._changed, limit):
                pass
            if self._running_is_broken() or limit == deadline:
                return
        self.peers.report_and_await_failure(peer, deadline)

    def error(self, name: str) -> RpcdistError:
        for rank in self.members:
            if self.peers.unreachable(rank) and not self.closed:
                return self.peers.error(rank)
        advice = "" if self.closed else " To go on, call shrink() on every member."
        return GroupBrokenError(f"{name} cannot finish, since {self.reason}.{advice}")

    def close(self, then: Callable[[], object]) -> None:
        """Let the operations called so far finish, refuse later ones, and call `then` once the lanes are gone."""
        with self._lock:
            number, self.closed = self.called, True
            self._after_release = then
        reason = f"{self.peers.infos[self.peers.rank]} closed the group"
        # The others need to know only if they go on, and then these partners tell them.
        self._post_revoke(tuple(self.partners), number, reason, to_all=False)
        self.mark_broken(number, reason, all_know=False)

    def _post_revoke(self, ranks: tuple[int, ...], number: int, reason: str, to_all: bool = True) -> None:
        for rank in ranks:
            if rank != self.peers.rank:
                self.deps.worker_transport.post(rank, (frame_types.REVOKE, self.id, number, reason, to_all))

    def _running_is_broken(self) -> bool:
        return self.running is not None and self.running >= self.broken_from

    def _release(self) -> None:
        """With the lock held, while no job uses the carrier and none will."""
        if self.members:
            self.transport.close()
        self._handles.clear()
        while self._accepted:
            if isinstance(channel := self._accepted.popitem()[1], DataChannel):
                self.deps.worker_transport.channels.discard(channel)
        if self.closed:
            self._after_release()
