"""One worker's place in one group: it runs the group's operations, and makes the groups that come from it."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from rpcdist._base.durations import Duration, to_seconds
from rpcdist._base.errors import CollectiveMismatchError, GroupBrokenError, WorkerLostError
from rpcdist._collectives.buffers import arrays
from rpcdist._collectives.comm import constructors
from rpcdist._collectives.comm.communicator import Communicator
from rpcdist._collectives.comm.operation import Operation
from rpcdist._collectives.comm.ranks import GroupRanks, whole_number
from rpcdist._collectives.comm.registry import CommunicatorRegistry
from rpcdist._collectives.point_to_point import Address, PointToPoint
from rpcdist._collectives.progress_bar import Progress, ProgressArgument
from rpcdist._runtime import promise
from rpcdist._runtime.future import Future
from rpcdist._runtime.pools import operation_pool

T = TypeVar("T")


class GroupState:
    """Any thread may touch it.

    `id` names the group for good, while a repair replaces its `comm`. A group and those shrunk from it share
    a `lineage`, so that members who saw the same losses in different orders still make the same team.
    """

    def __init__(
        self,
        registry: CommunicatorRegistry,
        messages: PointToPoint,
        group_id: bytes,
        sides: GroupRanks,
        lineage: bytes | None = None,
        comm: Communicator | None = None,
    ) -> None:
        self.id = group_id
        self.sides = sides
        self.comm = comm or registry.open(group_id, sides.members)
        self.me = self.comm.peers.rank
        self._registry = registry
        self._messages = messages
        self._lineage = lineage or group_id

    def child(self, group_id: bytes, sides: GroupRanks) -> "GroupState":
        return GroupState(self._registry, self._messages, group_id, sides)

    def operation(
        self,
        algorithm: Callable[..., Any],
        arguments: tuple[Any, ...],
        timeout: Duration,
        progress: ProgressArgument,
    ) -> Operation:
        self._refuse_fork()
        try:
            seconds = to_seconds(timeout, math.inf)
        except (TypeError, ValueError) as error:
            return _refusal(self.comm, self.sides, algorithm.__name__, error)
        return Operation(self.comm, self.sides, algorithm, arguments, seconds, progress)

    def close(self) -> None:
        if not self.comm.peers.forked:
            self._registry.close(self.comm)
            self._messages.close(self.id)

    def _refuse_fork(self) -> None:
        """Call before taking any lock: a forked child lacks the thread that may have held it."""
        if self.comm.peers.forked:
            raise self.comm.peers.error(self.me)

    # Point to point

    def send(self, x: Any, to: Any, tag: Any, timeout: Duration, progress: ProgressArgument) -> Future[None]:
        address, seconds = self.address(to, "to", tag), to_seconds(timeout, math.inf)
        return self._messages.send(address, x, seconds, Progress(progress, "send") if progress else None)

    def recv(self, source: Any, tag: Any, out: Any, timeout: Duration, progress: ProgressArgument) -> Future[Any]:
        address, seconds = self.address(source, "source", tag), to_seconds(timeout, math.inf)
        if out is not None:
            arrays.take_out(out)
        return self._messages.recv(address, out, seconds, Progress(progress, "recv") if progress else None)

    def sendrecv(
        self, x: Any, to: Any, source: Any, tag: Any, out: Any, timeout: Duration, progress: ProgressArgument
    ) -> Future[Any]:
        # The receiving half's arguments are checked before anything is sent.
        address, seconds = self.address(source, "source", tag), to_seconds(timeout, math.inf)
        shown = Progress(progress, "recv") if progress else None
        if out is not None:
            x = arrays.apart_from(x, arrays.take_out(out))
        return _both(self.send(x, to, tag, timeout, None), self._messages.recv(address, out, seconds, shown))

    def address(self, peer: Any, argument: str, tag: Any) -> Address:
        self._refuse_fork()
        rank = self.sides.resolve(peer, argument)
        if rank not in self.sides.remote:
            raise ValueError(f"{argument}={peer} is on this side of the intergroup; use its .local group")
        if not -(2**63) <= (tag := whole_number(tag, "tag")) < 2**63:
            raise ValueError(f"tag must fit in 64 bits, and {tag} does not")
        return Address(self.id, rank, tag)

    # New groups

    def propose(self, *rank_lists: Iterable[Any]) -> "GroupState":
        """This member's end of a subgroup, or with two lists of an intergroup, before the others have agreed."""
        self._require_open()
        each = [tuple(self.sides.resolve(rank, "rank") for rank in ranks) for ranks in rank_lists]
        members = sorted(rank for side in each for rank in side)
        if not all(each) or len(set(members)) < len(members):
            raise ValueError("Each list of ranks needs at least one, and no rank may appear twice.")
        if self.me not in members:
            raise ValueError(f"Only the new group's members call this, and {self.comm.peers.infos[self.me]} is none.")
        sides = (
            GroupRanks.plain(each[0]) if len(each) == 1 else GroupRanks.two(each[0], each[1], self.me, self.sides.named)
        )
        # The id ignores the order, so that members who disagree on it meet, and find out.
        return self.child(self._registry.next_id(self._lineage, "part", members), sides)

    def shrink(self, timeout: Duration, progress: ProgressArgument, wrap: Callable[["GroupState"], T]) -> Future[T]:
        """A future of this membership, repaired, if nobody was lost; else of a new one."""
        self._require_open()
        deadline: float | Exception
        try:
            deadline = monotonic() + to_seconds(timeout, math.inf)
        except (TypeError, ValueError) as error:
            deadline = error
        spent = self.comm
        # Else a member that went on to another collective would wait there for good.
        spent.revoke(spent.called, f"{spent.peers.infos[self.me]} called shrink()")
        future: Future[T] = Future()
        operation_pool.submit(
            partial(promise.complete_with, future, lambda: wrap(self._shrink(deadline, progress, future)))
        )
        return future

    def _shrink(self, deadline: float | Exception, progress: ProgressArgument, future: Future[Any]) -> "GroupState":
        """`deadline` is the error, if the timeout was a bad argument."""
        peers = self.comm.peers
        while True:
            lost = peers.lost
            sides = self.sides.rearranged(lambda side: tuple(r for r in side if r not in lost), self.me)  # noqa: B023
            if sides is None or peers.unreachable(self.me):
                raise self.comm.error("shrink")
            is_repair = sides.each == self.sides.each
            comm = self._registry.open(self._registry.next_id(self._lineage, "shrink", sides.members), sides.members)
            given_up = comm.broken_from == 0  # by a member whose own shrink timed out, and that may try again
            promise.listen(future, partial(_abandon_if_cancelled, future, comm))
            if isinstance(deadline, Exception):
                op = _refusal(comm, sides, "shrink", deadline)
            else:
                seconds = max(0.0, deadline - monotonic())
                op = Operation(comm, sides, constructors.shrink, (self.id if is_repair else None,), seconds, progress)
            try:
                group_id = comm.call(op.run, op.deadline)
            except BaseException as error:
                if is_repair and isinstance(error, CollectiveMismatchError):
                    self._replace_comm(comm)  # all have met, and a bad argument leaves a group usable
                    raise
                self._registry.close(comm)
                again = isinstance(error, WorkerLostError) or (given_up and isinstance(error, GroupBrokenError))
                if again and not future.done():
                    continue
                raise
            if not is_repair:
                return GroupState(self._registry, self._messages, group_id, sides, self._lineage, comm)
            self._replace_comm(comm)
            return self

    def _replace_comm(self, comm: Communicator) -> None:
        spent, self.comm = self.comm, comm
        self._registry.close(spent)

    def _require_open(self) -> None:
        self._refuse_fork()
        if self.comm.closed:
            raise GroupBrokenError("The group is closed.")


def _abandon_if_cancelled(future: Future[Any], comm: Communicator) -> None:
    if future.cancelled():
        comm.revoke(0, f"{comm.peers.infos[comm.peers.rank]} cancelled shrink()")


def _refusal(comm: Communicator, sides: GroupRanks, name: str, error: Exception) -> Operation:
    """An operation that only tells the other members of a bad argument."""

    def refuse(op: Operation) -> None:
        raise error

    refuse.__name__ = name
    return Operation(comm, sides, refuse, (), math.inf, None)


def _both(sending: Future[None], receiving: Future[Any]) -> Future[Any]:
    """The received value, once the send is done too. A failure of either gives up the other."""
    both: Future[Any] = Future()

    def conclude(ended: Future[Any], other: Future[Any]) -> None:
        if promise.has_failed(ended):
            other.cancel()
        if other.done():
            if promise.has_failed(sending):
                promise.mark_retrieved(receiving)
            promise.complete(both, promise.outcome_of(sending if promise.has_failed(sending) else receiving))

    def abort() -> None:
        sending.cancel()
        receiving.cancel()

    promise.on_cancel(both, abort)
    promise.listen(sending, lambda: conclude(sending, receiving))
    promise.listen(receiving, lambda: conclude(receiving, sending))
    return both
