"""The interface between a data channel and its copy paths."""

import socket
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING

from rpcdist._wire.buffers.view import BufferView

if TYPE_CHECKING:
    from rpcdist._transport.data.channel import DataChannel

# The marker of a chunk that follows on the socket. It is implied for a chunk under the channel's `marked_from`.
IN_SOCKET = ord("s")

# The offset that a send has reached, and the bytes that the channel's socket must carry next.
Sent = tuple[int, tuple[memoryview, ...]]


class CopyPath:
    """One path's sending and receiving half, at one end of a channel. Only the driving thread may touch it."""

    socket_kinds: tuple[str, ...] = ("unix", "tcp", "tls")  # the channels that get this path
    markers = b""  # the marker bytes that this path receives
    zero_copy = False  # whether it reads memory after the send has left the queue, which the caller must allow
    batch_chunks = 1  # the batch size that suits it, on which both ends must agree

    def __init__(self, channel: "DataChannel") -> None:
        self._channel = channel

    def send(self, view: BufferView, start: int, stop: int) -> Sent | None:
        """Advance the batch at the head of the send queue, or return None to leave its rest to the later paths.

        Raises BlockingIOError to be called again when the channel's socket is writable, or else when the socket
        that it has put in `send_queue.awaited` is readable. Any other OSError means that the peer is gone.
        """
        raise NotImplementedError

    def receive(self, marker: int, view: BufferView, start: int, end: int, stop: int) -> int:
        """Receive what `marker` announces, and return the offset reached. The chunk ends at `end`, all at `stop`."""
        raise NotImplementedError

    def receive_view(self, marker: int, place: memoryview) -> memoryview | None:
        """Return one chunk, in `place` or in the path's memory. Returns None if another marker follows first."""
        raise NotImplementedError

    def release(self) -> None:
        """Take back the memory that `receive_view` returned."""

    def sockets(self) -> Iterable[socket.socket]:
        """Return the path's own sockets, which the channel shuts down and closes. Any thread may call this."""
        return ()

    def close(self) -> None:
        """Free all else that the path holds. This may be called twice."""

    def detach(self, channel: "DataChannel") -> None:
        """Refer to the closed channel only weakly, so that it is freed without the garbage collector."""
        self._channel = weakref.proxy(channel)
