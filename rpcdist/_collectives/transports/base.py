"""The interface of a collective transport, which carries bytes in order between one communicator's members."""

from collections.abc import Callable, Collection
from typing import Any, Protocol

from rpcdist._wire.buffers.view import BufferView


class CollectiveTransport(Protocol):
    """The thread that runs the communicator's operation drives it. Other threads may only call `abort`.

    Sending never blocks, and what is queued advances whenever the thread waits in the transport. A wait raises
    ChannelTimeout past the deadline, and ChannelClosed after `abort` or when a peer's end is gone.
    """

    # These are the same on every member.
    window: int  # how many rounds an algorithm should send ahead
    zero_copy_from: int | None  # the bytes that some member must send for `zero_copy` to pay, or None if it never does
    completion_barriers: int  # how many it takes to show that no member gave up before its zero-copy sends were read

    def begin(self, peers: Collection[int], deadline: float) -> None:
        """Get ready to talk to `peers`, each of whom names this worker in its own call."""

    def close_unused(self, seq: int) -> None:
        """A collective calls this before any `begin`, so that both ends give up the same connections."""

    def chunks_per_batch(self, peer: int) -> int:
        """Return the best batch size for `peer`. Both ends get the same answer, if they ask before they send."""

    def send_frame(self, peer: int, data: bytes) -> None: ...

    def receive_frame(self, peer: int) -> bytes | memoryview: ...

    def send(self, peer: int, view: BufferView, start: int, stop: int, zero_copy: bool = False) -> None:
        """Queue one chunk or chunk batch, which is read in place until it has left.

        With `zero_copy` it may be read until it is received, even if the sender has given up.
        """

    def receive(self, peer: int, view: BufferView, start: int, stop: int) -> None:
        """Read one chunk or chunk batch into its place."""

    def receive_view(self, peer: int, scratch: memoryview) -> memoryview:
        """Return one chunk as long as `scratch`, in it or where it already lies. It is valid until `release_views`."""

    def release_views(self) -> None:
        """Release every chunk that `receive_view` has returned."""

    def flush(self, keep: int = 0) -> None:
        """Wait until at most `keep` frames and chunks are queued for each peer."""

    def abort(self) -> None: ...

    def close(self) -> None: ...


# Waits, until the deadline, for what a peer's end of the transport sent ahead: its data channel, or its address. It
# also adds that to a list, so that no interruption can lose a channel.
AwaitArrival = Callable[[int, float, list[Any]], Any]

# Takes the communicator's id and its members.
OpenTransport = Callable[[bytes, tuple[int, ...], AwaitArrival], CollectiveTransport]
