"""One run of a collective: the agreement, the votes, and what a failure means at each stage."""

from collections.abc import Callable, Iterable, Sequence
from time import monotonic
from typing import Any, TypeVar

from rpcdist._base.errors import PayloadTooLargeError, RpcTimeoutError
from rpcdist._collectives.comm import argument_check
from rpcdist._collectives.comm.argument_check import EXTRA, FORM, WANTS_VOTE, Entry
from rpcdist._collectives.comm.communicator import Communicator
from rpcdist._collectives.comm.ranks import GroupRanks
from rpcdist._collectives.progress_bar import Progress, ProgressArgument
from rpcdist._transport.data.channel import ChannelClosed, ChannelTimeout
from rpcdist._wire.frames import pack, unpack

T = TypeVar("T")

# A vote in favour is false. One against holds the error.
_YES, _YES_AND_WATCHING = None, False

# The stages of an operation. Plain ints, since an enum's members are slow to look up.
_PREPARING = 0  # an error is a bad argument, which the agreement round tells the others
_MOVING = 1  # an error leaves the members out of step, and breaks the team
_OVER = 2  # an error concerns this member alone


class Collective:
    """What an algorithm works with. Only the thread that runs it may touch it.

    An algorithm checks its arguments, calls `agree`, moves its data, and calls `finish`.
    """

    __slots__ = (
        *("comm", "ranks", "rank", "name", "number", "deadline", "progress", "entries", "zero_copy", "watched"),
        *("_algorithm", "_arguments", "_since", "_seconds", "_progress_argument", "_stage"),
    )

    def __init__(
        self,
        comm: Communicator,
        ranks: GroupRanks,
        algorithm: Callable[..., Any],
        arguments: tuple[Any, ...],
        seconds: float,
        progress: ProgressArgument,
    ) -> None:
        self.comm = comm
        self.ranks = ranks
        self.rank = comm.peers.rank
        self.name = algorithm.__name__
        self._since = monotonic()
        self.deadline = self._since + seconds
        self.progress: Progress | None = None
        self.zero_copy = False  # whether to send with `zero_copy` what stays as it is until `finish`
        self.watched = False  # whether any member shows its progress; known after a vote
        self._algorithm = algorithm
        self._arguments = arguments
        self._seconds = seconds
        self._progress_argument = progress
        self._stage = _PREPARING

    def run(self, number: int) -> Any:
        self.number = number
        comm = self.comm
        comm.latest = number, self.name, self._since
        if number >= comm.broken_from:
            if self._seconds and monotonic() >= self.deadline:
                raise self._timed_out()
            comm.revoke(number, "")
            raise comm.error(self.name)
        try:
            return self._attempt()
        except ChannelTimeout:
            raise self._timed_out() from None
        except ChannelClosed as closed:
            comm.explain(closed.peer, self.deadline)
            if monotonic() >= self.deadline:
                raise self._timed_out() from None
            comm.revoke(number, f"its connection to {comm.peers.infos[closed.peer]} broke")
            raise comm.error(self.name) from None
        except BaseException as error:
            if self._stage != _OVER:
                comm.revoke(number, f"{self.name} was interrupted on {comm.peers.infos[self.rank]} by {error!r}")
            raise
        finally:
            if self.progress:
                self.progress.close()

    def _attempt(self) -> Any:
        try:
            if self._progress_argument not in (None, False):
                self.progress = Progress(self._progress_argument, self.name)
            return self._algorithm(self, *self._arguments)
        except Exception as error:
            if self._stage != _PREPARING:
                raise
            self._agree((self.name, {}, None, _text(error), False, None), (), error)
            raise

    def _timed_out(self) -> RpcTimeoutError:
        me = self.comm.peers.infos[self.rank]
        self.comm.revoke(self.number, f"{self.name} timed out on {me} after {self._seconds:g} s")
        return RpcTimeoutError(
            f"{self.name} did not finish within {self._seconds:g} s, so the group is broken. To go on, call "
            "shrink() on every member.",
            timeout=self._seconds,
            function=self.name,
        )

    def agree(
        self,
        common: dict[str, Any],
        form: dict[str, Any] | None = None,
        alike: Iterable[Sequence[int]] = (),
        extra: Any = None,
        wants_vote: bool = False,
    ) -> None:
        """Raises on every member unless all passed the same `common`, and each set of `alike` the same `form`."""
        self._agree((self.name, common, form, None, wants_vote, extra), alike, None)

    def agree_packed(self, head: bytes, tail: bytes) -> list[Any]:
        """`agree` and `finish` in one, for an entry that is packed already and whose `extra` ends with `tail`.

        Returns the members' tails in the group's order. Entries that start with the same bytes need no unpacking.
        """
        packed = self._exchange(head + tail)
        size, tails = len(head), []
        for rank in self.ranks.local:
            entry = packed[rank]
            if entry[:size] != head or self.progress:
                self._judge({rank: unpack(entry) for rank, entry in packed.items()}, self.ranks.sides, None)
                self.finish()
                return [self.extra(rank)[-1] for rank in self.ranks.local]
            tails.append(entry[size:])
        self._stage = _OVER
        return tails

    def _agree(self, entry: Entry, alike: Iterable[Sequence[int]], cause: Exception | None) -> None:
        self._judge(self._all_gather(entry), alike, cause)

    def _judge(self, entries: dict[int, Entry], alike: Iterable[Sequence[int]], cause: Exception | None) -> None:
        self.entries = entries
        if fault := argument_check.find_fault(self.entries, alike, self.comm.peers.infos):
            self._stage = _OVER
            raise fault from cause

    def extra(self, rank: int) -> Any:
        return self.entries[rank][EXTRA]

    def form(self, rank: int) -> Any:
        return self.entries[rank][FORM]

    @property
    def votes(self) -> bool:
        return any(entry[WANTS_VOTE] for entry in self.entries.values())

    def prepare(self, allocate: Callable[[], T]) -> T:
        """Get the memory for the results. If that can fail on any member, all vote on it."""
        if not self.votes:
            return allocate()
        try:
            result = allocate()
        except Exception as error:
            self.vote(error)
            raise
        self.vote(None)
        return result

    def vote(self, error: Exception | None) -> None:
        """Raises on every member if any has an error."""
        too_large = isinstance(error, PayloadTooLargeError | MemoryError)
        assent = _YES_AND_WATCHING if self.progress else _YES
        votes = self._all_gather(assent if error is None else (_text(error), too_large))
        self.watched = _YES_AND_WATCHING in votes.values()
        errors = {rank: vote[0] for rank, vote in votes.items() if vote}
        if errors:
            self._stage = _OVER
            fault = argument_check.failed_vote(self.name, errors, self.comm.peers.infos)
            if any(vote and vote[1] for vote in votes.values()):
                facts = vars(error) if isinstance(error, PayloadTooLargeError) else {}
                raise PayloadTooLargeError(str(fault), **facts) from error
            raise fault from error

    def check(self) -> None:
        """Call between steps that write to `out`. A cancellation waits only so long, and not every step uses a lane."""
        if self.number >= self.comm.broken_from:
            raise ChannelClosed(self.rank)

    def expect(self, sizes: Iterable[int]) -> None:
        """Take the bytes that each member gives. Every member must pass the same."""
        if (zero_copy_from := self.comm.transport.zero_copy_from) is not None:
            self.zero_copy = max(sizes, default=0) >= zero_copy_from

    def finish(self) -> None:
        self.comm.transport.flush()
        if self.zero_copy:  # a member that gives up may change pinned memory that has yet to be read
            self.check()  # a cancellation does not wait for a thread that is held up
            for _ in range(self.comm.transport.closing_rounds):
                self._all_gather(None)
        self._stage = _OVER
        if self.progress:
            self.progress.finish(len(pack(list(self.entries.values()))))

    def _all_gather(self, mine: Any) -> dict[int, Any]:
        packed = self._exchange(pack(mine))  # an argument that cannot be packed is just a bad argument
        return {rank: mine if rank == self.rank else unpack(data) for rank, data in packed.items()}

    def _exchange(self, mine: bytes) -> dict[int, Any]:
        comm = self.comm
        self._stage = _MOVING
        transport = comm.transport
        transport.begin(comm.partners, self.deadline)
        known: dict[int, Any] = {self.rank: mine}
        for to, source, count in comm.steps:
            if count == 1:
                transport.send_frame(to, mine)
                known[source] = transport.receive_frame(source)
            else:
                transport.send_frame(to, pack(list(known.values())[:count]))
                known.update(zip(comm.rotated[len(known) :], unpack(transport.receive_frame(source)), strict=False))
        transport.flush()
        return known


def _text(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:2000]
