"""A communicator runs the collectives of a set of workers in one order, until it is revoked or closed."""

import math
import threading
from collections.abc import Callable, Iterable
from threading import get_ident
from time import monotonic
from typing import Any, TypeVar

from rpcdist._base.errors import CollectiveMismatchError, GroupBrokenError, RpcdistError
from rpcdist._collectives.comm.dependencies import Dependencies
from rpcdist._collectives.schedules import check
from rpcdist._collectives.schedules.topology import Topology
from rpcdist._collectives.transports.base import CollectiveTransport
from rpcdist._collectives.watchdog import CollectiveStatus
from rpcdist._membership.votes import Votes
from rpcdist._runtime import promise
from rpcdist._runtime.blocking import new_latch, wait_latch
from rpcdist._runtime.future import Future
from rpcdist._runtime.interrupts import defer, is_interrupting, restartable
from rpcdist._runtime.pools import operation_pool
from rpcdist._runtime.promise import Failure, failure
from rpcdist._runtime.thread_pool import GuardedTask
from rpcdist._runtime.timers import unless_done
from rpcdist._transport.data.channel import ChannelClosed, ChannelTimeout, DataChannel
from rpcdist._wire import frame_types

T = TypeVar("T")

# A closed channel may precede the REVOKE that explains it by this long. After that, its peer is reported as a suspect.
_EXPLANATION_SECONDS = 5.0

_MOST_TOLD_DIRECTLY = 16  # of a revocation, since each needs a control channel


class Communicator:
    """Any thread may touch it. It exists from the first message that names it, which may precede `open`.

    Collectives run one at a time, in the order of their sequence numbers. A `job` runs one, and is passed its number.
    """

    # With 30 attributes or more, CPython is slow to read those of a class without slots.
    __slots__ = (
        "id", "deps", "_watchdog", "peers", "max_message_bytes", "members", "next_seq", "running", "latest",
        "broken_from", "reason", "_all_know", "closed", "is_cancelled", "is_proposed", "is_deadlocked", "futures",
        "runner", "_jobs", "_turn_lock", "_lock", "_changed", "_accepted", "_handles", "topology", "check", "partners",
        "same_script", "eager_bytes", "transport", "engine", "votes", "remedy", "_after_release",
    )  # fmt: skip

    transport: CollectiveTransport

    def __init__(self, comm_id: bytes, deps: Dependencies) -> None:
        self.id = comm_id
        self.deps = deps
        self._watchdog = deps.watchdog
        self.peers = deps.worker_transport.peers
        self.max_message_bytes = self.peers.members[self.peers.rank].max_message_bytes
        self.members: tuple[int, ...] = ()
        self.partners: set[int] = set()  # in the argument check
        self.next_seq = 0  # also how many collectives have been called
        self.running: int | None = None  # the sequence number of the collective whose turn it is
        self.latest = (-1, "", 0.0)  # the sequence number, name and call time of the last collective to start
        self.broken_from: float = math.inf  # the first sequence number that cannot finish
        self.reason = ""
        self.remedy = "shrink()"  # what an error advises once it is broken
        self._all_know = False  # whether every member knows that it is broken
        self.closed = False
        self.is_cancelled = False  # whether this member has cancelled a collective
        self.is_proposed = False  # whether its first collective is the `subgroup` or `intergroup` that makes its group
        self.is_deadlocked = False  # whether that one was given up, since its members wait in others
        self.futures: dict[int, Future[Any]] = {}  # by sequence number: of the collectives that `submit` took
        self.runner: int | None = None  # the thread that runs the collective whose turn it is
        self.engine: Any = None  # see engines.py
        self.votes = Votes()
        self._jobs: dict[int, GuardedTask] = {}  # of those futures
        self._turn_lock = threading.RLock()  # only around assignments, so that interrupting code may take it
        self._lock = threading.Lock()
        self._changed = new_latch()  # the running job waits on it
        self._accepted: dict[int, Any] = {}  # by peer: the channel that it dialed, or its MPI address, until taken
        self._handles: dict[tuple[int, int], list[Any]] = {}  # RRefs that have arrived, by sequence number and sender

    def open(self, members: tuple[int, ...]) -> None:
        self.topology = Topology(members, {rank: self.peers.host_of(rank) for rank in members})
        self.check = check.schedule(self.topology, self.peers.rank)
        self.partners = self.check.partners(self.peers.rank)
        self.same_script = all(self.peers.same_script[rank] for rank in members)
        # The argument check gives every member all eager data, so the limit shrinks as the group grows. Eager data
        # gets no ready round, so it must fit every member's limit, even as the float64 mean of bytes.
        fits = min(self.peers.members[rank].max_message_bytes for rank in members) // (8 * len(members))
        self.eager_bytes = min(self.deps.worker_transport.chunk_bytes, max(256, (256 << 10) // len(members)), fits)
        self.transport = self.deps.open_transport(self.id, members, self.await_accepted)
        self.members = members
        if any(map(self.peers.unreachable, members)):
            self.mark_broken(0, "")

    def status(self) -> CollectiveStatus:
        seq, name, since = self.latest
        if seq != self.running:
            return CollectiveStatus(self.id, self.members, self.next_seq)
        return CollectiveStatus(self.id, self.members, self.next_seq, name, seq, monotonic() - since)

    # Running collectives in order

    def call(self, job: Callable[[int], T], deadline: float) -> T:
        """Run `job` on this thread, or queue it and wait if another is running."""
        seq = queued = None
        me = get_ident()
        try:
            with self._turn_lock:
                if self.running is None:
                    seq = self.running = self.next_seq
                    self.next_seq += 1
                    self.runner = me
            if seq is None:
                self.refuse_nested_wait()
                return (queued := self.submit(job, deadline)).wait()
            return self.use_turn(job, seq)
        except BaseException:
            if queued is not None:
                queued.cancel()
                del queued  # the traceback would otherwise close a cycle that keeps the callers' frames alive
            elif seq is not None:
                try:
                    self.end_failed(seq)
                except BaseException:  # the job failed by itself, and Ctrl-C came before `end_failed` had begun
                    self.end_failed(seq)
                    raise
            raise

    def use_turn(self, job: Callable[[int], T], seq: int) -> T:
        """Run `job` on this thread, which has taken the turn. If that raises, the caller must call `end_failed`."""
        if not self._watchdog.is_ticking:
            self._watchdog.notice()
        result = job(seq)
        self._pass_turn(seq)
        return result

    def refuse_nested_wait(self) -> None:
        if self.runner == get_ident():
            raise RpcdistError(
                f"This would wait for the group's {self.latest[1] or 'collective'}, which cannot go on until the "
                "callback, finalizer or signal handler that has interrupted it returns. Use the `aio` form without "
                "waiting for it, or leave the work to another thread."
            )

    def submit(self, job: Callable[[int], T], deadline: float) -> Future[T]:
        """Even for interrupting code the job gets its number at once, so no later collective overtakes it."""
        future: _QueuedFuture[T] = _QueuedFuture(self)
        begun = threading.Lock()
        ended = new_latch()
        cancelled = False
        seq = -1

        def run_job(no_thread: BaseException | None = None) -> None:
            if not begun.acquire(blocking=False):
                return
            self.runner = get_ident()
            try:
                if no_thread:
                    self.revoke(seq, f"{self.peers.infos[self.peers.rank]} had no thread for a collective")
                    raise no_thread
                outcome: Any = job(seq)
            except BaseException as error:
                outcome = failure(error)
            del self.futures[seq], self._jobs[seq]
            self._pass_turn(seq)
            ended.release()
            if (cancelled or not promise.complete(future, outcome)) and isinstance(outcome, Failure):
                outcome.unretrieved = None  # the failure of a cancelled collective is not worth a log line

        def give_up(reason: str) -> None:
            # Collectives that this member has finished are not revoked, since a slower member can still finish them.
            running = self.running
            self.revoke(seq if running is None else min(running, seq), reason)

        def abort() -> None:
            nonlocal cancelled
            cancelled = self.is_cancelled = True
            give_up(f"{self.peers.infos[self.peers.rank]} cancelled a collective")
            if self.running == seq:  # the job ends at its next chunk; after that, the user may reuse the arrays
                wait_latch(ended, 1.0)

        def expire() -> None:
            if self.running is not None and self.running < seq:  # a running job watches its own deadline
                give_up(f"a queued collective timed out on {self.peers.infos[self.peers.rank]}")

        def start() -> None:
            self._start_job()
            self._watchdog.notice()
            if self.running != seq and deadline < math.inf:
                unless_done(self.deps.worker_transport.loop, future, deadline - monotonic(), expire)

        run = GuardedTask(run_job, run_job)
        promise.on_cancel(future, abort)
        try:
            with self._turn_lock:
                if self.running is None:  # first, since the engine's shortcut looks at this without the lock
                    self.running = self.next_seq
                seq = self.next_seq
                self.next_seq += 1
                self.futures[seq], self._jobs[seq] = future, run
            if is_interrupting():
                defer(start)
            else:
                start()
        except BaseException:
            if seq >= 0:  # nobody gets the future, so the job must only pass its turn on
                self._start_job()
                future.cancel()
            raise
        return future

    def _start_job(self) -> None:
        """Give a thread to the job whose turn it is. A job that gets two runs only once."""
        if (seq := self.running) is not None and (run := self._jobs.get(seq)):
            operation_pool.submit(run)

    @restartable
    def end_failed(self, seq: int) -> None:
        if self.latest[0] < seq:  # the job has its number, but never began
            self.revoke(seq, f"a collective was interrupted on {self.peers.infos[self.peers.rank]}")
        self._pass_turn(seq)

    def _pass_turn(self, seq: int) -> None:
        """A second call finishes what the first began."""
        with self._turn_lock:
            if self.running == seq:
                self.runner = None
                self.running = seq + 1 if seq + 1 < self.next_seq else None
        if self._handles or self.broken_from <= self.next_seq:
            with self._lock:
                self._handles = {key: held for key, held in self._handles.items() if key[0] > seq}
                if self.broken_from <= self._turn():
                    self._release()
        if self._jobs:
            self._start_job()

    def _turn(self) -> int:
        """Return the number of the collective that runs, or else of the next."""
        with self._turn_lock:
            return self.next_seq if self.running is None else self.running

    # What may arrive before the collective that needs it

    def on_accepted(self, peer: int, what: Any) -> None:
        with self._lock:
            self._accepted[peer] = what
            self._notify()
            if self.running is None and self.broken_from <= self.next_seq:
                self._release()

    def await_accepted(self, peer: int, deadline: float, held: list[Any]) -> Any:
        """What is returned is first added to `held`, whose owner must close it if it is a channel."""

        def take() -> Any:
            if peer in self._accepted:
                held.append(self._accepted[peer])
            return self._accepted.pop(peer, None)

        return self._await(take, peer, deadline)

    def receive_handles(self, seq: int, origin: int, handles: list[Any]) -> None:
        with self._lock:
            if self._turn() <= seq < self.broken_from:
                self._handles[seq, origin] = handles
                self._notify()

    def await_handles(self, seq: int, origin: int, deadline: float) -> Any:
        return self._await(lambda: self._handles.pop((seq, origin), None), origin, deadline)

    def _await(self, take: Callable[[], Any], peer: int, deadline: float) -> Any:
        while True:
            with self._lock:
                if (taken := take()) is not None:
                    return taken
                if self._running_is_broken():
                    raise ChannelClosed(peer)
            if not wait_latch(self._changed, deadline - monotonic()):
                raise ChannelTimeout

    def _notify(self) -> None:
        """Call this with the lock held. A Condition would not do, since Ctrl-C can leave its lock in either state."""
        if self._changed.locked():
            self._changed.release()

    # Revoking

    def mark_broken(self, seq: int, reason: str, all_know: bool = True) -> None:
        """Record that collectives from `seq` on cannot finish. The reason for the earliest is kept."""
        with self._lock:
            if seq < self.broken_from:
                self.broken_from, self.reason = seq, reason
            self._all_know |= all_know
            self._notify()
            if self._running_is_broken():
                self.transport.abort()
            elif self.running is None and self.broken_from <= self.next_seq:
                self._release()

    @restartable
    def revoke(self, seq: int, reason: str) -> None:
        """Fail the collectives from `seq` on, and tell the other members unless they know.

        In a large group each member tells only a few, whose registries pass the news on.
        """
        if seq >= self.broken_from:
            reason = self.reason
        members = self.members
        if not self._all_know or seq < self.broken_from:
            if len(members) <= _MOST_TOLD_DIRECTLY:
                self._post_revoke(members, seq, reason, True, ())
            else:
                told = check.neighbours(members, self.peers.rank) | self.partners
                self._post_revoke(told, seq, reason, True, members)
        self.mark_broken(seq, reason)

    def await_explanation(self, peer: int, deadline: float) -> None:
        """Wait to learn why the channel to `peer` closed. If no reason comes, the connection itself failed."""
        limit = min(deadline, monotonic() + _EXPLANATION_SECONDS)
        while not self._running_is_broken() and wait_latch(self._changed, limit - monotonic()):
            pass
        if not self._running_is_broken() and limit < deadline:
            self.peers.report_and_await_failure(peer, deadline)

    def error(self, name: str) -> RpcdistError:
        for rank in self.members:
            if self.peers.unreachable(rank) and not self.closed:
                return self.peers.error(rank)
        if self.is_deadlocked:
            return CollectiveMismatchError(f"{name} cannot finish, since {self.reason}.")
        advice = "" if self.closed else f" To go on, call {self.remedy} on every member."
        return GroupBrokenError(f"{name} cannot finish, since {self.reason}.{advice}")

    def stop_voting(self) -> None:
        """Count as a no in every `agree` that this member has not called."""
        self.votes.is_over = True
        if self.deps.coordinator.session.ballots.polls:
            self.deps.coordinator.change()

    def close(self, then: Callable[[], object]) -> None:
        """Let the collectives called so far finish, refuse later ones, and call `then` once the channels are closed."""
        with self._lock:
            seq, self.closed = self.next_seq, True
            self._after_release = then
        self.stop_voting()
        reason = f"{self.peers.infos[self.peers.rank]} closed the group"
        # The others need to know only if they go on, and then these partners tell them.
        self._post_revoke(self.partners, seq, reason, False, ())
        self.mark_broken(seq, reason, all_know=False)

    def _post_revoke(self, ranks: Iterable[int], *fields: Any) -> None:
        for rank in ranks:
            if rank != self.peers.rank:
                self.deps.worker_transport.post(rank, (frame_types.REVOKE, self.id, *fields))

    def _running_is_broken(self) -> bool:
        return (seq := self.running) is not None and seq >= self.broken_from

    def _release(self) -> None:
        """Close the channels. Call this with the lock held, once no job uses the transport and none will."""
        if self.members:
            self.transport.close()
        self._handles.clear()
        for channel in self._accepted.values():
            if isinstance(channel, DataChannel):
                self.deps.worker_transport.channels.discard(channel)
        self._accepted.clear()
        if self.closed:
            self._after_release()


class _QueuedFuture(Future[T]):
    """The future of a collective. Any thread may touch it."""

    __slots__ = ("_comm",)

    def __init__(self, comm: Communicator) -> None:
        super().__init__()
        self._comm = comm

    def _before_endless_wait(self) -> None:
        if self._comm.runner == get_ident() and self in self._comm.futures.copy().values():
            self._comm.refuse_nested_wait()
