"""What a data channel has yet to send."""

import socket
from collections import deque

from rpcdist._transport.connect.tls import Connection
from rpcdist._transport.data.paths.base import CopyPath
from rpcdist._wire.buffers.view import BufferView


class SendQueue(deque[memoryview | tuple[tuple[CopyPath, ...], BufferView, int, int]]):
    """An entry is bytes for the socket, or a chunk batch with the paths that may still take it.

    Only the thread that drives the channel may touch it.
    """

    awaited: socket.socket | None = None  # the path's own socket, if the last step stopped for an ack on it

    def step(self, sock: Connection) -> None:
        """Advance the first entry. Raises BlockingIOError if it must wait, and another OSError if the peer is gone."""
        self.awaited = None
        entry = self[0]
        if isinstance(entry, memoryview):
            if (count := sock.send(entry)) < len(entry):
                self[0] = entry[count:]
            else:
                self.popleft()
            return
        paths, view, start, stop = entry
        while (sent := paths[0].send(view, start, stop)) is None:
            paths = paths[1:]
            self[0] = paths, view, start, stop  # the next path may block, and this one must not be asked again
        end, parts = sent
        if end < stop:
            self[0] = paths, view, end, stop
        else:
            self.popleft()
        self.extendleft(parts[::-1])
