"""Keeps the groups that `regroup` has made, and asks the coordinator for the next."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from rpcdist._base.errors import RpcdistError
from rpcdist._collectives.comm.agreement import abstain
from rpcdist._collectives.comm.group_state import GroupState
from rpcdist._collectives.comm.ranks import GroupRanks
from rpcdist._collectives.comm.registry import CommunicatorRegistry
from rpcdist._collectives.point_to_point.operations import PointToPoint
from rpcdist._membership.events import NamedGroup
from rpcdist._runtime import promise
from rpcdist._runtime.future import Future

T = TypeVar("T")


class GroupRequest(Future[T]):
    """A future of the next group. Any thread may touch it."""

    __slots__ = ("made",)

    def __init__(self) -> None:
        super().__init__()
        self.made: NamedGroup | None = None  # set before it is done


class Regrouper:
    """Any thread may touch it. Only the thread that follows the coordinator changes its groups."""

    def __init__(
        self, registry: CommunicatorRegistry, point_to_point: PointToPoint, make_group: Callable[[GroupState], Any]
    ) -> None:
        self._registry = registry
        self._point_to_point = point_to_point
        self._make_group = make_group
        self._coordinator = registry.deps.coordinator
        self._regrouping = self._coordinator.session.regrouping
        self._regrouping.on_unwanted = self._on_unwanted
        self._me = registry.deps.worker_transport.peers.rank
        self._latest: dict[str, tuple[GroupState, Any]] = {}  # each with its public group

    def unchanged(self, name: str, min_size: int) -> Any:
        """Return the group of this name, unless this member knows of a reason to make another."""
        if (latest := self._latest.get(name)) is None or name in self._regrouping.wanted:
            return None
        ranks = latest[0].ranks.local
        return None if len(ranks) < min_size and ranks[0] == self._me else latest[1]

    def start(self, future: GroupRequest[Any], name: str, min_size: int, seconds: float, deadline: float) -> None:
        """Ask for the next group. Call this out of Ctrl-C's reach."""

        def done(made: NamedGroup | str) -> bool:
            if isinstance(made, str):
                return promise.complete(future, promise.failure(RpcdistError(made)))
            future.made = made
            return not future.done() and promise.complete(future, self._adopt(made)[1])

        def ask() -> None:
            if not future.done() and (refusal := self._regrouping.ask(name, min_size, done)):
                done(refusal)

        if latest := self._latest.get(name):
            abstain(latest[0].comm, "called regroup()")
        promise.listen(future, partial(self._coordinator.change, partial(self._regrouping.withdraw, name, done)))
        self._coordinator.start(future, "regroup", ask, partial(self._obstacle, name), seconds, deadline)

    def give_up(self, name: str, future: GroupRequest[Any] | None) -> None:
        """The caller of `regroup` gets no group, though the others may have it. Call this out of Ctrl-C's reach."""
        if future is None:
            if latest := self._latest.get(name):
                abstain(latest[0].comm, "gave up in regroup()")
        elif not future.cancel() and future.made:
            self._on_unwanted(future.made)

    def _obstacle(self, name: str) -> str:
        latest = self._regrouping.latest(name)
        if latest and latest.lacking and not latest.awaited:
            return f"the group {name!r} needs {latest.lacking} more for its min_size"
        awaited = [rank for rank in latest.awaited if rank != self._me] if latest else []
        if not awaited and name in self._latest:  # the group's barrier may have used up the time for asking who is late
            return f"not every member of the group {name!r} has called it, or the coordinator is slow to answer"
        return self._coordinator.not_arrived(awaited)

    def _adopt(self, made: NamedGroup) -> tuple[GroupState, Any]:
        old = self._latest.get(made.name)
        if old and old[0].epoch == made.epoch:
            return old
        state = GroupState(self._registry, self._point_to_point, made.id, GroupRanks.plain(made.ranks))
        state.epoch, state.comm.remedy = made.epoch, "regroup()"
        state.on_close = partial(self._coordinator.change, partial(self._regrouping.resign, made.name, made.epoch))
        self._latest[made.name] = new = state, self._make_group(state)
        if old:
            old[0].close()
        return new

    def _on_unwanted(self, made: NamedGroup) -> None:
        """If this worker is in the group, it gave up just as that was made, and the others must not wait for it."""
        if self._me in made.ranks:
            state = self._adopt(made)[0]
            abstain(state.comm, "gave up in regroup()")
            if not made.was_member:
                state.close()
        elif old := self._latest.pop(made.name, None):
            old[0].close()
