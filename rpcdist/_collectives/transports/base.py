"""What a backend does for collectives: it carries bytes, in order, between the members of one team."""

from collections.abc import Callable, Collection
from typing import Any, Protocol

from rpcdist._wire.buffers.view import BufferView


class CollectiveTransport(Protocol):
    """The thread that runs the team's operation drives it; only `abort` is for others.

    Sending never blocks, and what is queued moves on whenever the thread waits in the carrier. A wait raises
    ChannelTimeout past the deadline, and ChannelClosed after `abort` or when a peer's end is gone.
    """

    # These are the same on every member.
    window: int  # how many rounds a schedule should send ahead
    zero_copy_from: int | None  # how many bytes some member must give for `zero_copy` to pay, if it ever does
    closing_rounds: int  # how many it takes to show that no member gave up before all that it pinned was read

    def begin(self, peers: Collection[int], deadline: float) -> None:
        """Get ready to talk to `peers`, each of whom names this worker in its own call."""

    def chunks_per_batch(self, peer: int) -> int:
        """How many pieces are best sent to `peer` at a time. Both get the same answer, if they ask before they send."""

    def send_frame(self, peer: int, data: bytes) -> None: ...

    def receive_frame(self, peer: int) -> bytes | memoryview: ...

    def send(self, peer: int, view: BufferView, start: int, stop: int, zero_copy: bool = False) -> None:
        """Queue one piece or run, which is read in place until it has left.

        With `zero_copy` it may be read until it is received, even if the sender has given up.
        """

    def receive(self, peer: int, view: BufferView, start: int, stop: int) -> None:
        """Read one piece or run into its place."""

    def receive_view(self, peer: int, scratch: memoryview) -> memoryview:
        """One piece as long as `scratch`: in it, or where it already lies. Valid until `release_views`."""

    def release_views(self) -> None:
        """Give back all borrowed pieces."""

    def flush(self, keep: int = 0) -> None:
        """Wait until at most `keep` frames and pieces are queued for each peer."""

    def abort(self) -> None: ...

    def close(self) -> None: ...


# Waits, until the deadline, for what a peer's end of the carrier sent ahead: its lane, or its address.
AwaitArrival = Callable[[int, float], Any]

# Takes the team's id and its members.
OpenTransport = Callable[[bytes, tuple[int, ...], AwaitArrival], CollectiveTransport]
