"""The signature and meaning of each operation, declared once for its blocking and its awaitable form."""

from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import Any, Generic, TypeVar

from rpcdist._base.durations import Duration
from rpcdist._collectives import forming, objects, reductions, rows
from rpcdist._collectives.membership import Membership
from rpcdist._collectives.operation import Operation
from rpcdist._collectives.progress import ProgressArgument
from rpcdist._runtime.future import Future

R = TypeVar("R")
Op = str | Callable[[Any, Any], Any]
Algorithm = Callable[..., Any]


class Operations(Generic[R]):
    """What groups and intergroups share. `R` is the result itself, or in the `aio` form a Future of it.

    Every operation takes `timeout` (default: no limit) and `progress` (True for a bar, or a function of the
    bytes done and the bytes in all). A timeout or a cancellation of a collective breaks the group.
    """

    _membership: Membership

    def _run(self, algorithm: Algorithm, timeout: Duration, progress: ProgressArgument, *arguments: Any) -> R:
        raise NotImplementedError

    def _group_of(self, membership: Membership) -> Any:
        raise NotImplementedError

    def _follow(self, name: str, start: Callable[[], Future[Any]]) -> R:
        raise NotImplementedError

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
        return self._follow("shrink", lambda: self._membership.shrink(timeout, progress, self._group_of))

    def _making(self, algorithm: Algorithm) -> Algorithm:
        @wraps(algorithm)
        def make(op: Operation, *arguments: Any) -> Any:
            made = algorithm(op, *arguments)
            return made and self._group_of(self._membership.child(*made))

        return make


class GroupOperations(Operations[R]):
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
        def start() -> Future[Any]:
            proposed = self._membership.propose(*rank_lists)
            op = proposed.operation(algorithm, (), timeout, progress)

            def confirm(number: int) -> Any:
                try:
                    op.run(number)
                except BaseException:
                    proposed.close()
                    raise
                return self._group_of(proposed)

            return op.team.submit(confirm, op.deadline)

        return self._follow(algorithm.__name__, start)


class InterGroupOperations(Operations[R]):
    def merge(self, *, timeout: Duration = None, progress: ProgressArgument = None) -> R:
        """A Group of both sides: the left one first."""
        return self._run(self._making(forming.merge), timeout, progress)
