"""The plain copy path: the channel's socket carries each chunk."""

import numpy as np

from rpcdist._transport.data.paths.base import IN_SOCKET, CopyPath, Sent
from rpcdist._wire.buffers.view import BufferView, whole_chunk_bytes


class PlainPath(CopyPath):
    markers = bytes([IN_SOCKET])

    def send(self, view: BufferView, start: int, stop: int) -> Sent:
        end = min(start + whole_chunk_bytes(self._channel.chunk_bytes, view.itemsize), stop)
        chunk = view.read(start, end)
        return end, (chunk,) if end - start < self._channel.marked_from else (memoryview(self.markers), chunk)

    def receive(self, marker: int, view: BufferView, start: int, end: int, stop: int) -> int:
        if view.direct is None:
            view.write(start, self._channel.read_into(np.empty(end - start, np.uint8).data))
        else:
            self._channel.read_into(view.direct[start:end])
        return end

    def receive_view(self, marker: int, place: memoryview) -> memoryview:
        return self._channel.read_into(place)
