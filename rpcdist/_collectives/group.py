"""The public face of collectives: groups and intergroups, blocking and awaitable. `verbs.py` has the operations."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

from rpcdist._base.durations import Duration
from rpcdist._collectives.membership import Membership
from rpcdist._collectives.progress import ProgressArgument
from rpcdist._collectives.sides import Sides
from rpcdist._collectives.teams import derive_id
from rpcdist._collectives.verbs import Algorithm, GroupOperations, InterGroupOperations, Operations
from rpcdist._runtime.blocking import forbid_on_handler_loop, on_handler_loop
from rpcdist._runtime.future import Future


class _Awaitable(Operations[Future[Any]]):
    """Any thread may touch it."""

    def __init__(self, group: "_Face") -> None:
        self._group = group
        self._membership = group._membership

    def _group_of(self, membership: Membership) -> "_Face":
        return self._group._group_of(membership)

    def _run(self, algorithm: Algorithm, timeout: Duration, progress: ProgressArgument, *arguments: Any) -> Future[Any]:
        op = self._membership.operation(algorithm, arguments, timeout, progress)
        return op.team.submit(op.run, op.deadline)

    def _follow(self, name: str, start: Callable[[], Future[Any]]) -> Future[Any]:
        return start()


class _AwaitableGroup(_Awaitable, GroupOperations[Future[Any]]):
    """A group's operations, each returning a Future. Leave the arrays alone until it is done."""


class _AwaitableInterGroup(_Awaitable, InterGroupOperations[Future[Any]]):
    """An intergroup's operations, each returning a Future. Leave the arrays alone until it is done."""


class _Face(Operations[Any]):
    """Any thread may use a group, but the members must call its collectives in the same order."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership

    @property
    def rank(self) -> int:
        """This worker's place in the group; in an intergroup, on its own side."""
        return self._membership.sides.local.index(self._membership.me)

    @property
    def size(self) -> int:
        """The number of members; in an intergroup, of this worker's side."""
        return len(self._membership.sides.local)

    @property
    def ranks(self) -> list[int]:
        """The members' world ranks; in an intergroup, those of this worker's side."""
        return list(self._membership.sides.local)

    def close(self) -> None:
        """Free the group's connections once the collectives called so far are done. Does not wait."""
        self._membership.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("A group cannot be pickled: each worker has its own, from rpcdist.world() and its methods.")

    def _run(self, algorithm: Algorithm, timeout: Duration, progress: ProgressArgument, *arguments: Any) -> Any:
        if on_handler_loop():
            _forbid(algorithm.__name__)
        op = self._membership.operation(algorithm, arguments, timeout, progress)
        return op.team.call(op.run, op.deadline)

    def _follow(self, name: str, start: Callable[[], Future[Any]]) -> Any:
        _forbid(name)
        return start()._wait_or_cancel()

    def _group_of(self, membership: Membership) -> "_Face":
        if membership is self._membership:
            return self
        return Group(membership) if len(membership.sides.each) == 1 else InterGroup(membership)


def _forbid(name: str) -> None:
    forbid_on_handler_loop(f"group.{name}()", f"group.aio.{name}(...)")


class Group(_Face, GroupOperations[Any]):
    """Workers that run collectives together. Get one from `rpcdist.world()`, or from another group."""

    @cached_property
    def aio(self) -> _AwaitableGroup:
        """The same operations, each returning a Future."""
        return _AwaitableGroup(self)

    def __repr__(self) -> str:
        return f"<rpcdist.Group: rank {self.rank} of {self.size}, world ranks {self.ranks}>"


class InterGroup(_Face, InterGroupOperations[Any]):
    """Two sides, with data going from one to the other, as in an MPI intercommunicator.

    `root`, `to` and `source` are ranks of the group that made it. Lists follow the other side's order.
    """

    def __init__(self, membership: Membership) -> None:
        super().__init__(membership)
        side = membership.sides.local
        #: This worker's own side, as a Group.
        self.local = Group(membership.child(derive_id(membership.id, side), Sides.plain(side)))

    @property
    def remote_size(self) -> int:
        """The number of members on the other side."""
        return len(self._membership.sides.remote)

    @cached_property
    def aio(self) -> _AwaitableInterGroup:
        """The same operations, each returning a Future."""
        return _AwaitableInterGroup(self)

    def close(self) -> None:
        """Close the intergroup and its `local` group."""
        super().close()
        self.local.close()

    def __repr__(self) -> str:
        remote = list(self._membership.sides.remote)
        return f"<rpcdist.InterGroup: rank {self.rank} of world ranks {self.ranks}, facing {remote}>"
