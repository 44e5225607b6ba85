"""A lane: a socket that one thread drives directly, with no hand-off to the I/O thread.

It carries *frames* (small, each after its length) and *pieces* (at most a chunk of a span's bytes). Both ends
know each piece's size. On a Unix socket a marker byte before each large piece says whether it is in the ring.
"""

import array
import math
import os
import select
import socket
import threading
from collections import deque
from dataclasses import dataclass, field
from time import monotonic

import numpy as np

from rpcdist._transport.polling import Waiter
from rpcdist._transport.ring import RingBudget, RingReader, RingWriter
from rpcdist._transport.tls import Connection, TlsContexts, TlsSocket
from rpcdist._wire.frames import LENGTH, MAX_FRAME_BYTES
from rpcdist._wire.spans import Span, piece_bytes

_NEW_RING, _IN_RING, _IN_SOCKET = b"n", b"r", b"s"
_READ_BYTES = 32 * 1024
_RING_WORTHY_BYTES = 16 * 1024
_ANCILLARY_BYTES = socket.CMSG_SPACE(2 * array.array("i").itemsize)
_NOTHING = memoryview(b"")


class LaneClosed(Exception):
    """The other end closed the lane, or another thread aborted it."""

    def __init__(self, peer: int) -> None:
        self.peer = peer


class LaneTimeout(Exception):
    """The lane's deadline passed."""


@dataclass(frozen=True)
class LaneSettings:
    """What all of a worker's lanes share."""

    chunk_bytes: int
    waiter: Waiter
    rings: RingBudget = field(default_factory=RingBudget)


class Lane:
    """One thread at a time drives a lane; only `abort` is for others.

    Sending never blocks: what does not fit waits in a backlog, which moves on whenever the thread waits on
    this lane or on one that shares its `busy` set. So two ends that both send before they receive cannot
    deadlock. After LaneClosed or LaneTimeout the stream is out of step, and the lane must be closed.
    """

    def __init__(self, sock: Connection, peer: int, settings: LaneSettings) -> None:
        sock.setblocking(False)
        self.sock = sock
        self.peer = peer
        self.deadline = math.inf
        self.busy: set[Lane] = set()
        self.backlog: deque[memoryview | tuple[Span, int, int]] = deque()
        self.bytes_sent = self.bytes_received = 0
        self.unread = _NOTHING
        self.chunk_bytes = settings.chunk_bytes
        self._rings = settings.rings
        self._wait = settings.waiter.wait
        self._unix = sock if isinstance(sock, socket.socket) and sock.family == socket.AF_UNIX else None
        self._tls = sock if isinstance(sock, TlsSocket) else None
        self._slot_bytes = max(settings.chunk_bytes, 64)
        self._marked_from = min(settings.chunk_bytes // 2, _RING_WORTHY_BYTES) if self._unix else math.inf
        self._readable = select.poll()
        self._readable.register(sock, select.POLLIN)
        self._ring_is_full = False
        self._writer: RingWriter | None = None
        self._reader: RingReader | None = None
        self._descriptors = array.array("i")
        self._closing = threading.Lock()  # so that abort never hits a descriptor that was closed and reused

    def secure(self, tls: TlsContexts) -> None:
        """For the end that dialed, once it is connected."""
        with self._closing:
            assert isinstance(self.sock, socket.socket)
            self.sock = self._tls = tls.secure(self.sock, server_side=False)

    # Sending

    def send_frame(self, data: bytes) -> None:
        data = LENGTH.pack(len(data)) + data
        self.bytes_sent += len(data)
        sent = 0
        if not self.backlog:
            try:
                sent = self.sock.send(data)
            except BlockingIOError:
                pass
            except OSError as error:
                raise LaneClosed(self.peer) from error
            if sent == len(data):
                return
        self.backlog.append(memoryview(data)[sent:])
        self.pump()

    def send_span(self, span: Span, start: int, stop: int) -> None:
        """The bytes are read in place, until they leave the backlog."""
        if start < stop:
            self.bytes_sent += stop - start
            self.backlog.append((span, start, stop))
            self.pump()

    def flush(self, keep: int = 0) -> None:
        """Wait until no lane of the `busy` set has more than `keep` entries in its backlog."""
        while any(len(lane.backlog) > keep for lane in self.busy):
            self._wait_for(0)

    def pump(self) -> None:
        """Send as much of the backlog as fits now."""
        backlog = self.backlog
        self._ring_is_full = False
        try:
            while backlog:
                entry = backlog[0]
                if isinstance(entry, tuple):
                    self._cut_piece(*entry)
                elif (sent := self.sock.send(entry)) < len(entry):
                    backlog[0] = entry[sent:]
                else:
                    backlog.popleft()
        except BlockingIOError:
            self.busy.add(self)
        except OSError as error:
            raise LaneClosed(self.peer) from error
        else:
            self.busy.discard(self)

    def _cut_piece(self, span: Span, start: int, stop: int) -> None:
        """Replace the run at the head of the backlog by what the socket carries for its first piece."""
        if monotonic() > self.deadline:
            raise LaneTimeout
        end = min(start + piece_bytes(self.chunk_bytes, span.itemsize), stop)
        if end - start < self._marked_from:
            parts = [span.read(start, end)]
        elif end - start <= self._slot_bytes and (ring := self._outgoing_ring()):
            self._ring_is_full = True
            slot = ring.claim(end - start)
            self._ring_is_full = False
            span.read_into(start, slot)
            parts = [memoryview(_IN_RING)]
        else:
            parts = [span.read(start, end), memoryview(_IN_SOCKET)]
        if end < stop:
            self.backlog[0] = (span, end, stop)
        else:
            self.backlog.popleft()
        self.backlog.extendleft(parts)

    def _outgoing_ring(self) -> RingWriter | None:
        ring = self._writer = self._writer or RingWriter.create(self._slot_bytes, self._rings)
        if ring and ring.handover and self._unix:
            socket.send_fds(self._unix, [_NEW_RING], ring.handover)
            ring.handed_over()
        return ring

    # Receiving

    def receive_frame(self, limit: int = MAX_FRAME_BYTES) -> memoryview:
        if not self.unread:
            self._fill()
        data = self.unread
        if len(data) > 8 and LENGTH.unpack_from(data)[0] == len(data) - 8:  # one whole frame: the usual case
            self.unread = _NOTHING
            self.bytes_received += len(data)
            return data[8:]
        (length,) = LENGTH.unpack(self._read(8))
        if length > limit:
            raise LaneClosed(self.peer)
        self.bytes_received += 8 + length
        return self._read(length)

    def receive_span(self, span: Span, start: int, stop: int) -> None:
        step = piece_bytes(self.chunk_bytes, span.itemsize)
        direct = span.direct
        scratch = _NOTHING if direct is not None else memoryview(bytearray(min(step, stop - start)))
        for offset in range(start, stop, step):
            end = min(offset + step, stop)
            place = scratch[: end - offset] if direct is None else direct[offset:end]
            piece = self.borrow_piece(place)
            if piece is not place or direct is None:
                span.write(offset, piece)
            if piece is not place:
                self.return_piece()

    def borrow_piece(self, place: memoryview) -> memoryview:
        """The next piece: read into `place`, or else where it lies in the ring until `return_piece`."""
        if monotonic() > self.deadline:
            raise LaneTimeout
        nbytes = len(place)
        self.bytes_received += nbytes
        if nbytes >= self._marked_from:
            marker = self._read(1)
            if marker == _NEW_RING:
                self._adopt_ring()
                marker = self._read(1)
            if marker == _IN_RING and self._reader:
                return self._reader.take(nbytes)
        self._read_into(place)
        return place

    def return_piece(self) -> None:
        assert self._reader
        self._reader.release()

    def _adopt_ring(self) -> None:
        if len(self._descriptors) != 2:
            raise LaneClosed(self.peer) from OSError("out of file descriptors")
        memfd, acks = self._descriptors
        del self._descriptors[:]
        self._reader = RingReader(memfd, acks)

    def _read(self, nbytes: int) -> memoryview:
        if nbytes and not self.unread:
            self._fill()
        data = self.unread
        if len(data) >= nbytes:
            self.unread = data[nbytes:]
            return data[:nbytes]
        whole = np.empty(nbytes, np.uint8).data  # takes memory only as the bytes arrive
        self._read_into(whole)
        return whole

    def _read_into(self, place: memoryview) -> None:
        done = min(len(self.unread), len(place))
        if done:
            place[:done] = self.unread[:done]
            self.unread = self.unread[done:]
        while done < len(place):
            try:
                count = self.sock.recv_into(place[done:])
            except BlockingIOError:
                self._wait_for(select.POLLIN)
                continue
            except OSError as error:
                raise LaneClosed(self.peer) from error
            if not count:
                raise LaneClosed(self.peer)
            done += count

    def _fill(self) -> None:
        while True:
            if self._tls and self._tls.pending():
                pass
            elif self.busy:
                self._wait_for(select.POLLIN)
            elif not self._wait(self._readable, self.deadline):
                raise LaneTimeout
            try:
                if self._unix:  # a plain recv would discard the descriptors of a ring
                    data, extras, _, _ = self._unix.recvmsg(_READ_BYTES, _ANCILLARY_BYTES, socket.MSG_CMSG_CLOEXEC)
                    if extras:
                        self._descriptors.frombytes(extras[0][2])
                else:
                    data = self.sock.recv(_READ_BYTES)
            except BlockingIOError:
                continue
            except OSError as error:
                raise LaneClosed(self.peer) from error
            if not data:
                raise LaneClosed(self.peer)
            self.unread = memoryview(data)
            return

    def _wait_for(self, events: int) -> None:
        """Wait until this socket has `events` or a backlog can move, and move the backlogs."""
        wanted: dict[Connection, int] = {self.sock: events} if events else {}
        for lane in self.busy:
            if lane._ring_is_full and lane._writer:
                wanted[lane._writer.acks] = select.POLLIN
            else:
                wanted[lane.sock] = wanted.get(lane.sock, 0) | select.POLLOUT
        poller = select.poll()
        for sock, mask in wanted.items():
            poller.register(sock, mask)
        if not self._wait(poller, self.deadline):
            raise LaneTimeout
        for lane in tuple(self.busy):
            lane.pump()

    # Ending

    def abort(self) -> None:
        """Make the driving thread, and the other end, raise LaneClosed. Nothing more gets sent."""
        with self._closing:
            writer = self._writer
            for sock in (self.sock, writer.acks) if writer else (self.sock,):
                try:
                    sock.shutdown(socket.SHUT_RDWR)
                except OSError:
                    pass

    def disown(self) -> None:
        """In a forked child. A writer that waits for a slot watches only the ring's socket, which has no address."""
        if self._reader:
            self._reader.close()

    def close(self) -> None:
        with self._closing:
            self.sock.close()
            for ring in (self._writer, self._reader):
                if ring is not None:
                    ring.close()
            self._writer = self._reader = None
        while self._descriptors:
            os.close(self._descriptors.pop())
        self.backlog.clear()
        self.busy.discard(self)
