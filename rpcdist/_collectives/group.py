"""The public face of collectives. Each operation is declared once, for its blocking and its awaitable form."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, wraps
from typing import Any, Generic, Self, TypeVar

from rpcdist._base.durations import Duration
from rpcdist._collectives import forming, objects, reductions, rows
from rpcdist._collectives.membership import Membership
from rpcdist._collectives.operation import Operation
from rpcdist._collectives.progress import ProgressArgument
from rpcdist._collectives.sides import Sides
from rpcdist._collectives.teams import derive_id
from rpcdist._runtime.blocking import forbid_on_handler_loop, on_handler_loop
from rpcdist._runtime.future import Future, in_background

R = TypeVar("R")
Op = str | Callable[[Any, Any], Any]
Algorithm = Callable[..., Any]


class _Operations(Generic[R]):
    """What groups and intergroups share. `R` is the result itself, or in the `aio` form a Future of it.

    Every operation takes `timeout` (default: no limit) and `progress` (True for a bar, or a function of the
    bytes done and the bytes in all). A timeout or a cancellation of a collective breaks the group.
    """

    def __init__(self, group: "_Face") -> None:
        self._group = group
        self._membership: Membership = group._membership

    def _run(
        self,
        algorithm: Algorithm,
        timeout: Duration,
        progress: ProgressArgument,
        *arguments: Any,
        on: Membership | None = None,
    ) -> R:
        raise NotImplementedError

    def _follow(self, name: str, start: Callable[[], Future[Any]]) -> R:
        raise NotImplementedError

    def _check_thread(self, name: str) -> None:
        """Raise if the operation must not be called on this thread."""

    def barrier(self, *, timeout: Duration = None, progress: ProgressArgument = None) -> R:
        """Wait until every member has called it."""
        return self._run(objects.barrier, timeout, progress)

    def broadcast(
        self,
        x: Any = None,
        root: int = 0,
        *,
        out: Any = None,
        timeout: Duration = None,
        progress: ProgressArgument = None,
    ) -> R:
        """The root's `x`, on every member. The others need not know its type or size."""
        return self._run(objects.broadcast, timeout, progress, x, root, out)

    def gather(self, x: Any, root: int = 0, *, timeout: Duration = None, progress: ProgressArgument = None) -> R:
        """A list of every member's `x` on the root, and None elsewhere."""
        return self._run(objects.gather, timeout, progress, x, root)

    def all_gather(self, x: Any, *, timeout: Duration = None, progress: ProgressArgument = None) -> R:
        """A list of every member's `x`."""
        return self._run(objects.all_gather, timeout, progress, x)

    def scatter(
        self,
        parts: Sequence[Any] | None = None,
        root: int = 0,
        *,
        out: Any = None,
        timeout: Duration = None,
        progress: ProgressArgument = None,
    ) -> R:
        """This member's item of the root's `parts`."""
        return self._run(objects.scatter, timeout, progress, parts, root, out)

    def all_to_all(self, parts: Sequence[Any], *, timeout: Duration = None, progress: ProgressArgument = None) -> R:
        """Send `parts[i]` to member i. Returns a list of what each member sent to this one."""
        return self._run(objects.all_to_all, timeout, progress, parts)

    def send(self, x: Any, to: int, tag: int = 0, *, timeout: Duration = None, progress: ProgressArgument = None) -> R:
        """Send any object to one member. From 64 KiB on, it waits for the `recv`."""
        return self._follow("send", lambda: self._membership.send(x, to, tag, timeout, progress))

    def recv(
        self,
        source: int,
        tag: int = 0,
        *,
        out: Any = None,
        timeout: Duration = None,
        progress: ProgressArgument = None,
    ) -> R:
        """The oldest message from `source` with this tag. One that times out or is cancelled takes nothing."""
        return self._follow("recv", lambda: self._membership.recv(source, tag, out, timeout, progress))

    def sendrecv(
        self,
        x: Any,
        to: int,
        source: int,
        tag: int = 0,
        *,
        out: Any = None,
        timeout: Duration = None,
        progress: ProgressArgument = None,
    ) -> R:
        """`send` and `recv` at once, so that a ring of them cannot deadlock."""
        return self._follow("sendrecv", lambda: self._membership.sendrecv(x, to, source, tag, out, timeout, progress))

    def reduce(
        self,
        x: Any,
        op: Op = "sum",
        root: int = 0,
        *,
        out: Any = None,
        timeout: Duration = None,
        progress: ProgressArgument = None,
    ) -> R:
        """The members' `x` combined by `op` on the root, and None elsewhere."""
        return self._run(reductions.reduce, timeout, progress, x, op, root, out)

    def all_reduce(
        self,
        x: Any,
        op: Op = "sum",
        *,
        out: Any = None,
        timeout: Duration = None,
        progress: ProgressArgument = None,
    ) -> R:
        """The members' `x` combined by `op`, element by element in rank order. `out=x` works in place.

        `op` is sum, prod, min, max, mean, and, or, xor, or an element-wise function of two arrays.
        """
        return self._run(reductions.all_reduce, timeout, progress, x, op, out)

    def reduce_scatter(
        self,
        x: Any,
        op: Op = "sum",
        *,
        counts: Sequence[int] | None = None,
        out: Any = None,
        timeout: Duration = None,
        progress: ProgressArgument = None,
    ) -> R:
        """This member's `counts[rank]` rows of the reduction."""
        return self._run(reductions.reduce_scatter, timeout, progress, x, op, counts, out)

    def gatherv(
        self,
        x: Any,
        root: int = 0,
        *,
        out: Any = None,
        timeout: Duration = None,
        progress: ProgressArgument = None,
    ) -> R:
        """On the root, (the members' rows joined, how many each gave); None elsewhere."""
        return self._run(rows.gatherv, timeout, progress, x, root, out)

    def all_gatherv(self, x: Any, *, out: Any = None, timeout: Duration = None, progress: ProgressArgument = None) -> R:
        """(The members' rows joined, how many each gave)."""
        return self._run(rows.all_gatherv, timeout, progress, x, out)

    def scatterv(
        self,
        x: Any = None,
        counts: Sequence[int] | None = None,
        root: int = 0,
        *,
        out: Any = None,
        timeout: Duration = None,
        progress: ProgressArgument = None,
    ) -> R:
        """This member's `counts[rank]` rows of the root's `x`. Without counts, it splits as `array_split` does."""
        return self._run(rows.scatterv, timeout, progress, x, counts, root, out)

    def all_to_allv(
        self,
        x: Any,
        counts: Sequence[int] | None,
        *,
        out: Any = None,
        timeout: Duration = None,
        progress: ProgressArgument = None,
    ) -> R:
        """Send the next `counts[i]` rows to member i. Returns (the rows received, how many from each)."""
        return self._run(rows.all_to_allv, timeout, progress, x, counts, out)

    def split(
        self,
        color: int | str | None,
        key: int | None = None,
        *,
        timeout: Duration = None,
        progress: ProgressArgument = None,
    ) -> R:
        """A group of the members that passed this color, ordered by key and then rank. None for no color."""
        return self._run(self._making(forming.split), timeout, progress, color, key)

    def shrink(self, *, timeout: Duration = None, progress: ProgressArgument = None) -> R:
        """A working group of the live members, who all call it. If nobody was lost, this group, repaired."""
        return self._follow("shrink", lambda: in_background(self._group._shrink, timeout))

    def _making(self, algorithm: Algorithm) -> Algorithm:
        @wraps(algorithm)
        def make(op: Operation, *arguments: Any) -> Any:
            made = algorithm(op, *arguments)
            return made and _face_of(self._membership.child(*made))

        return make


class _GroupOperations(_Operations[R]):
    def scan(
        self,
        x: Any,
        op: Op = "sum",
        *,
        out: Any = None,
        timeout: Duration = None,
        progress: ProgressArgument = None,
    ) -> R:
        """The reduction over ranks 0 to this one."""
        return self._run(reductions.scan, timeout, progress, x, op, out)

    def exscan(
        self,
        x: Any,
        op: Op = "sum",
        *,
        out: Any = None,
        timeout: Duration = None,
        progress: ProgressArgument = None,
    ) -> R:
        """The reduction over the ranks before this one; None on rank 0."""
        return self._run(reductions.exscan, timeout, progress, x, op, out)

    def subgroup(self, ranks: Iterable[int], *, timeout: Duration = None, progress: ProgressArgument = None) -> R:
        """A group of these ranks, in this order. Only they call it."""
        return self._propose(forming.subgroup, timeout, progress, ranks)

    def intergroup(
        self,
        left_ranks: Iterable[int],
        right_ranks: Iterable[int],
        *,
        timeout: Duration = None,
        progress: ProgressArgument = None,
    ) -> R:
        """An InterGroup of two sets of ranks. Only they call it."""
        return self._propose(forming.intergroup, timeout, progress, left_ranks, right_ranks)

    def _propose(
        self, algorithm: Algorithm, timeout: Duration, progress: ProgressArgument, *rank_lists: Iterable[int]
    ) -> R:
        self._check_thread(algorithm.__name__)
        proposed = self._membership.propose(*rank_lists)

        @wraps(algorithm)
        def confirm(op: Operation) -> Any:
            try:
                algorithm(op)
            except BaseException:
                proposed.close()
                raise
            return _face_of(proposed)

        return self._run(confirm, timeout, progress, on=proposed)


class _InterGroupOperations(_Operations[R]):
    def merge(self, *, timeout: Duration = None, progress: ProgressArgument = None) -> R:
        """A Group of both sides: the left one first."""
        return self._run(self._making(forming.merge), timeout, progress)


class _Awaitable(_Operations[Future[Any]]):
    def _run(
        self,
        algorithm: Algorithm,
        timeout: Duration,
        progress: ProgressArgument,
        *arguments: Any,
        on: Membership | None = None,
    ) -> Future[Any]:
        op = (on or self._membership).operation(algorithm, arguments, timeout, progress)
        return op.team.submit(op.run, op.deadline)

    def _follow(self, name: str, start: Callable[[], Future[Any]]) -> Future[Any]:
        return start()


class _AwaitableGroup(_Awaitable, _GroupOperations[Future[Any]]):
    """A group's operations, each returning a Future. Leave the arrays alone until it is done."""


class _AwaitableInterGroup(_Awaitable, _InterGroupOperations[Future[Any]]):
    """An intergroup's operations, each returning a Future. Leave the arrays alone until it is done."""


class _Face(_Operations[Any]):
    """Any thread may use a group, but the members must call its collectives in the same order."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        super().__init__(self)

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

    def _run(
        self,
        algorithm: Algorithm,
        timeout: Duration,
        progress: ProgressArgument,
        *arguments: Any,
        on: Membership | None = None,
    ) -> Any:
        self._check_thread(algorithm.__name__)
        op = (on or self._membership).operation(algorithm, arguments, timeout, progress)
        return op.team.call(op.run, op.deadline)

    def _follow(self, name: str, start: Callable[[], Future[Any]]) -> Any:
        self._check_thread(name)
        return start()._wait_or_cancel()

    def _check_thread(self, name: str) -> None:
        if on_handler_loop():
            forbid_on_handler_loop(f"group.{name}()", f"group.aio.{name}(...)")

    def _shrink(self, timeout: Duration) -> "_Face":
        shrunk = self._membership.shrink(timeout)
        return self if shrunk is self._membership else _face_of(shrunk)


class Group(_Face, _GroupOperations[Any]):
    """Workers that run collectives together. Get one from `rpcdist.world()`, or from another group."""

    @cached_property
    def aio(self) -> _AwaitableGroup:
        """The same operations, each returning a Future."""
        return _AwaitableGroup(self)

    def __repr__(self) -> str:
        return f"<rpcdist.Group: rank {self.rank} of {self.size}, world ranks {self.ranks}>"


class InterGroup(_Face, _InterGroupOperations[Any]):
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


def _face_of(membership: Membership) -> _Face:
    return Group(membership) if len(membership.sides.each) == 1 else InterGroup(membership)
