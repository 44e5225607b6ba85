"""What a lane has yet to send, and the way that each part of it goes.

On a Unix socket, a marker byte before each large piece says where it is: in a slot of a ring, on the socket, or with
the pieces after it in the sender's memory, on loan.
"""

import math
import socket
from collections import deque
from typing import NamedTuple

from rpcdist._transport.connect.tls import Connection
from rpcdist._transport.data.paths.cma import MIN_BATCH_CHUNKS, NEVER, TAKEN, Loan
from rpcdist._transport.data.paths.shm import ShmBuffers
from rpcdist._transport.data.paths.splice import PagePipe
from rpcdist._wire.buffers.view import BufferView, whole_chunk_bytes

NEW_RING, ON_LOAN, IN_SOCKET = b"n", b"l", b"s"  # any other marker is a slot's number

_RING_WORTHY_BYTES = 16 * 1024


class _Pinned(NamedTuple):
    pipe: PagePipe
    data: memoryview


class SendQueue(deque[memoryview | tuple[BufferView, int, int] | Loan | _Pinned]):
    """Only the thread that drives the lane may touch it. `unix` is the lane's socket, if it is a Unix one."""

    def __init__(self, unix: socket.socket | None, rings: ShmBuffers, chunk_bytes: int) -> None:
        super().__init__()
        self.marked_from = min(chunk_bytes // 2, _RING_WORTHY_BYTES) if unix else math.inf
        self.lends = bool(unix)  # until either end has refused a loan for good
        self.awaits_answer = False  # whether the last step stopped for the ring's socket, not the lane's
        self._unix = unix
        self._rings = rings
        self._chunk_bytes = chunk_bytes

    def add_run(self, view: BufferView, start: int, stop: int) -> None:
        # A loan is more than a piece, since whoever reads piece by piece takes none.
        is_long = stop - start >= MIN_BATCH_CHUNKS * max(self._chunk_bytes, view.itemsize)
        lend = is_long and self.lends and view.direct is not None
        self.append(Loan(view, start, stop) if lend else (view, start, stop))

    def add_pinned(self, data: memoryview, pipe: PagePipe) -> None:
        self.append(_Pinned(pipe, data))

    def step(self, sock: Connection) -> None:
        """Move the first entry on. Raises BlockingIOError if it must wait, and another OSError if the peer is gone."""
        self.awaits_answer = False
        entry = self[0]
        if isinstance(entry, memoryview):
            if (sent := sock.send(entry)) < len(entry):
                self[0] = entry[sent:]
            else:
                self.popleft()
        elif isinstance(entry, _Pinned):
            assert isinstance(sock, socket.socket)
            if (sent := entry.pipe.send(sock, entry.data)) < len(entry.data):
                self[0] = _Pinned(entry.pipe, entry.data[sent:])
            else:
                self.popleft()
        elif isinstance(entry, Loan):
            self._lend(entry)
        else:
            self._cut_chunk(*entry)

    def _cut_chunk(self, view: BufferView, start: int, stop: int) -> None:
        """Replace a run by what the socket carries for its first piece, and the rest."""
        end = min(start + whole_chunk_bytes(self._chunk_bytes, view.itemsize), stop)
        if end - start < self.marked_from:
            parts = [view.read(start, end)]
        elif end - start <= self._rings.slot_bytes and self._has_ring():
            self.awaits_answer = True
            marker, slot = self._rings.claim(end - start)
            self.awaits_answer = False
            view.read_into(start, slot)
            parts = [memoryview(marker)]
        else:
            parts = [view.read(start, end), memoryview(IN_SOCKET)]
        if end < stop:
            self[0] = (view, end, stop)
        else:
            self.popleft()
        self.extendleft(parts)

    def _lend(self, loan: Loan) -> None:
        """A loan stays first until its verdict, since its pieces may have to follow."""
        if loan.offered:
            self.awaits_answer = True
            ack = self._rings.ack()
            self.awaits_answer = False
            self.lends &= ack != NEVER
            if ack == TAKEN:
                self.popleft()
            else:
                self[0] = loan.run
        elif self.lends and self._has_ring():
            loan.offered = True
            self.appendleft(memoryview(ON_LOAN + loan.terms()))
        else:
            self[0] = loan.run

    def _has_ring(self) -> bool:
        assert self._unix
        return self._rings.open(self._unix, NEW_RING)
