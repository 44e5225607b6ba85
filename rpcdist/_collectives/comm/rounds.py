"""The small all-gathers that keep the members of a collective in step.

The *argument check* opens every collective, and carries eager data. A *ready round* tells every member if any has
failed since then, for example to allocate. *Completion barriers* follow zero-copy sends.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from threading import get_ident
from typing import Any, TypeVar

from rpcdist._base.errors import PayloadTooLargeError
from rpcdist._collectives.comm.argument_check import CallSignature, agree, mismatch_error
from rpcdist._collectives.comm.communicator import Communicator
from rpcdist._collectives.comm.ranks import GroupRanks
from rpcdist._collectives.progress_bar import Progress
from rpcdist._runtime.blocking import blocked_threads
from rpcdist._transport.data.channel import ChannelClosed
from rpcdist._wire.frames import pack, unpack

T = TypeVar("T")

# The stage of a collective decides what an error means. These are ints, since an enum's members are slow to look up.
PREPARING = 0  # an error is a bad argument, which the argument check tells the other members
MOVING = 1  # an error leaves the members out of step, and revokes the communicator
OVER = 2  # an error concerns this member alone

# In a ready round, a member that is ready sends one of these false values. Any other sends its error.
_READY, _READY_WITH_PROGRESS = None, False


class Rounds:
    """The side of a `Collective` that its function and algorithm use. Only the thread that runs it may touch it.

    The function calls `check_arguments` and `allocate`, moves its data, and calls `finish`.
    """

    comm: Communicator
    ranks: GroupRanks
    rank: int
    name: str
    seq: int
    deadline: float
    signatures: dict[int, CallSignature]  # set by the argument check
    stage = PREPARING
    progress: Progress | None = None
    any_progress = False  # whether any member shows its progress; set by a ready round
    zero_copy = False  # whether sends may skip the copy; their memory must then stay unchanged until `finish`

    def check_arguments(
        self,
        arguments: dict[str, Any],
        data_format: dict[str, Any] | None = None,
        same_format: Iterable[Sequence[int]] = (),
        header: Any = None,
        wants_ready_round: bool = False,
        error: Exception | None = None,
    ) -> None:
        """Exchange `CallSignature`s, and raise on every member unless they `agree`."""
        mine = self.name, arguments, data_format, _text(error), wants_ready_round, header
        self.signatures = {rank: tuple.__new__(CallSignature, each) for rank, each in self.all_gather(mine).items()}
        if not agree(self.signatures, same_format):
            self.stage = OVER
            raise mismatch_error(self.signatures, self.comm.peers.infos) from error

    def header(self, rank: int) -> Any:
        return self.signatures[rank].header

    def data_format(self, rank: int) -> Any:
        return self.signatures[rank].data_format

    @property
    def has_ready_round(self) -> bool:
        return any(signature.wants_ready_round for signature in self.signatures.values())

    def allocate(self, get_memory: Callable[[], T]) -> T:
        """Return `get_memory()`, after a ready round if any member wants one."""
        if not self.has_ready_round:
            return get_memory()
        try:
            memory = get_memory()
        except Exception as error:
            self.ready_round(error)
            raise
        self.ready_round(None)
        return memory

    def ready_round(self, error: Exception | None) -> None:
        """Raise on every member if any passes an error."""
        too_large = isinstance(error, PayloadTooLargeError | MemoryError)
        ready = _READY_WITH_PROGRESS if self.progress else _READY
        answers = self.all_gather(ready if error is None else (_text(error), too_large))
        self.any_progress = _READY_WITH_PROGRESS in answers.values()
        if failed := {rank: CallSignature(self.name, {}, error=each[0]) for rank, each in answers.items() if each}:
            self.stage = OVER
            mismatch = mismatch_error(failed, self.comm.peers.infos)
            if any(answers[rank][1] for rank in failed):
                details = vars(error) if isinstance(error, PayloadTooLargeError) else {}
                raise PayloadTooLargeError(str(mismatch), **details) from error
            raise mismatch from error

    def raise_if_revoked(self) -> None:
        """Call this between writes to `out`: a cancellation waits only briefly, and not every step uses a channel."""
        if self.seq >= self.comm.broken_from:
            raise ChannelClosed(self.rank)

    def finish(self) -> None:
        self.comm.transport.flush()
        if self.zero_copy:  # a member that gives up may change memory that a peer has yet to read
            self.raise_if_revoked()  # a cancellation does not wait for a thread that is held up
            for _ in range(self.comm.transport.completion_barriers):
                self.all_gather(None)
        self.stage = OVER
        if self.progress:
            self.progress.finish(len(pack([tuple(signature) for signature in self.signatures.values()])))
            if self.comm.is_cancelled:  # the user's function may have outlasted the wait of the cancellation
                self.raise_if_revoked()

    def all_gather(self, mine: Any) -> dict[int, Any]:
        packed = self._all_gather_bytes(pack(mine))  # an argument that cannot be packed is just a bad argument
        gathered, last = {}, None
        for rank, data in packed.items():
            if data is not last and rank != self.rank:
                last, item = data, unpack(data)
            gathered[rank] = mine if rank == self.rank else item
        return gathered

    def _all_gather_bytes(self, mine: bytes) -> dict[int, Any]:
        comm = self.comm
        self.stage = MOVING
        transport = comm.transport
        if comm.engine:
            transport.flush()  # no send queue advances while the engine waits
            call = comm.engine.begin(None, mine)
            sleep_on_engine(call, self.deadline)
            return dict(zip(self.ranks.members, call.result(), strict=True))
        transport.begin(comm.partners, self.deadline)
        leader, followers, steps, order = comm.check
        if leader != self.rank:
            transport.send_frame(leader, mine)
            items = _split(transport.receive_frame(leader))
        else:
            items = [mine, *(bytes(transport.receive_frame(follower)) for follower in followers)]
            for to, source, count in steps:
                transport.send_frame(to, _join(items[:count]))
                items += _split(transport.receive_frame(source))
            if followers:
                joined = _join(items)
                for follower in followers:
                    transport.send_frame(follower, joined)
        transport.flush()
        return dict(zip(order, items, strict=True))


def _join(items: list[bytes]) -> bytes:
    """Equal items in a row travel once. Members often have the same signature, which may name every rank."""
    return pack([(item, len(list(equals))) for item, equals in groupby(items)])


def _split(frame: bytes | memoryview) -> list[bytes]:
    return [item for item, count in unpack(frame) for _ in range(count)]


def sleep_on_engine(call: Any, deadline: float) -> bool:
    """Run the engine's rounds of a collective. Returns False if all the members must run it in Python instead."""
    me = get_ident()
    try:
        blocked_threads.add(me)
        return call.run(deadline)  # type: ignore[no-any-return]
    finally:
        blocked_threads.discard(me)


def _text(error: Exception | None) -> str | None:
    return None if error is None else f"{type(error).__name__}: {error}"[:2000]
