"""The MPI backend: the site's MPI library carries the chunks, as plain point-to-point messages.

No message is larger than a chunk, so MPI's 32-bit counts never matter, and the checks and the arithmetic are
those of the native backend.
"""

import os
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from typing import Any

from rpcdist._base.mpi import MpiWorld
from rpcdist._collectives.transports.base import AwaitArrival
from rpcdist._transport.data.channel import ChannelClosed, ChannelTimeout
from rpcdist._transport.transport import Transport
from rpcdist._wire import frame_types
from rpcdist._wire.buffers.view import BufferView

# MPI has nothing to sleep on, and moves data only while it is polled.
_SPIN_SECONDS = 0.002
_LONGEST_PAUSE = 0.002
_CANCEL_SECONDS = 0.5

_ZERO_COPY_FROM_BYTES = 256 * 1024  # low, since below it a member holds a copy for each peer


class MpiTransport:
    """See `CollectiveTransport`. All share one MPI communicator, and each receiver picks a new tag."""

    window = 4
    completion_barriers = 1  # a member enters it once its sends are complete, and so have been read

    def __init__(
        self,
        world: MpiWorld,
        transport: Transport,
        comm_id: bytes,
        members: tuple[int, ...],
        await_arrival: AwaitArrival,
    ) -> None:
        self._world = world
        self._comm = world.comm
        self._transport = transport
        self._comm_id = comm_id
        self._await_arrival = await_arrival
        self._tag = world.new_tag()
        self._their_tags: dict[int, int] = {}
        self._sending: defaultdict[int, deque[Any]] = defaultdict(deque)  # a request keeps its buffer alive
        self._last_place: tuple[BufferView, int, int, bool] | None = None  # of the last `send` since a `flush`
        self._last_chunk: bytes | memoryview = b""
        self._deadline = 0.0
        self._aborted = False
        self.zero_copy_from = _ZERO_COPY_FROM_BYTES if transport.peers.allow_zero_copy(members) else None

    def begin(self, peers: Collection[int], deadline: float) -> None:
        self._deadline = deadline
        new = [peer for peer in peers if peer not in self._their_tags]
        for peer in new:
            self._transport.post(peer, (frame_types.GROUP_ADDRESS, self._comm_id, self._tag))
        for peer in new:
            self._their_tags[peer] = self._await_arrival(peer, deadline, [])

    def close_unused(self, seq: int) -> None:
        """The connections are the MPI library's own."""

    def chunks_per_batch(self, peer: int) -> int:
        return 1

    def send_frame(self, peer: int, data: bytes | memoryview) -> None:
        self._sending[peer].append(self._comm.Isend(data, peer, self._their_tags[peer]))

    def receive_frame(self, peer: int) -> memoryview:
        status = self._world.mpi.Status()
        self._poll(peer, lambda: self._comm.Iprobe(peer, self._tag, status))
        return self.receive_view(peer, memoryview(bytearray(status.Get_count())))

    def send(self, peer: int, view: BufferView, start: int, stop: int, zero_copy: bool = False) -> None:
        if (place := (view, start, stop, zero_copy)) != self._last_place:  # one copy serves all who get it in a row
            chunk = view.read(start, stop)
            # MPI cannot take a send back, and reads it late. A chunk that is not direct is a copy already.
            self._last_place, self._last_chunk = place, chunk if zero_copy or view.direct is None else bytes(chunk)
        self.send_frame(peer, self._last_chunk)

    def receive(self, peer: int, view: BufferView, start: int, stop: int) -> None:
        if view.direct is not None:
            self.receive_view(peer, view.direct[start:stop])
        else:
            view.write(start, self.receive_view(peer, memoryview(bytearray(stop - start))))

    def receive_view(self, peer: int, scratch: memoryview) -> memoryview:
        request = self._comm.Irecv(scratch, peer, self._tag)
        try:
            self._poll(peer, request.Test)
        except BaseException:
            self._cancel(request)
            raise
        return scratch

    def release_views(self) -> None:
        """There is nothing to release, since chunks are read into the scratch memory."""

    def flush(self, keep: int = 0) -> None:
        self._last_place, self._last_chunk = None, b""
        for peer, requests in self._sending.items():
            while len(requests) > keep:
                self._poll(peer, requests[0].Test)
                requests.popleft()
            while requests and requests[0].Test():  # `keep` may be generous, and a finished send still holds its copy
                requests.popleft()

    def abort(self) -> None:
        self._aborted = True

    def close(self) -> None:
        if self._aborted or any(self._sending.values()):
            self._world.abandon([request for requests in self._sending.values() for request in requests])
        self._sending.clear()
        self._last_place, self._last_chunk = None, b""

    def _poll(self, peer: int, ready: Callable[[], object]) -> None:
        began = now = time.monotonic()
        while True:
            if self._aborted:
                raise ChannelClosed(peer)
            if ready():
                return
            if now > self._deadline:
                raise ChannelTimeout
            now = time.monotonic()
            if now - began < _SPIN_SECONDS:
                os.sched_yield()
            else:
                time.sleep(min((now - began) / 20, _LONGEST_PAUSE))

    def _cancel(self, request: Any) -> None:
        """A receive that has begun cannot be cancelled, so wait for its chunk, which could land in `out` later."""
        if request:
            request.Cancel()
        give_up = time.monotonic() + _CANCEL_SECONDS
        while not request.Test() and time.monotonic() < give_up:
            time.sleep(0.001)
        self._world.abandon([request])
