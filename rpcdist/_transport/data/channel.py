"""A lane: a socket that one thread drives directly, with no hand-off to the I/O thread.

It carries *frames* (small, each after its length) and *pieces* (at most a chunk of a span's bytes). Both ends
know each piece's size. `backlog.py` has the ways that pieces travel.
"""

import array
import math
import os
import select
import socket
import threading
from dataclasses import dataclass, field
from time import monotonic
from typing import NoReturn

import numpy as np

from rpcdist._transport.busy_poll import SpinWaiter
from rpcdist._transport.connect.tls import Connection, TlsContexts, TlsSocket
from rpcdist._transport.data.paths import cma
from rpcdist._transport.data.paths.shm import ShmBudget, ShmBuffers
from rpcdist._transport.data.paths.splice import PagePipe
from rpcdist._transport.data.send_queue import IN_SOCKET, NEW_RING, ON_LOAN, SendQueue
from rpcdist._wire.buffers.view import BufferView, whole_chunk_bytes
from rpcdist._wire.frames import LENGTH, MAX_FRAME_BYTES

_READ_BYTES = 32 * 1024
_ANCILLARY_BYTES = socket.CMSG_SPACE(2 * array.array("i").itemsize)
_NOTHING = memoryview(b"")


class ChannelClosed(Exception):
    """The other end closed the lane, or another thread aborted it."""

    def __init__(self, peer: int) -> None:
        self.peer = peer


class ChannelTimeout(Exception):
    """The lane's deadline passed."""


@dataclass(frozen=True)
class ChannelSettings:
    """What all of a worker's lanes share."""

    chunk_bytes: int
    waiter: SpinWaiter
    direct_copy: bool = True  # whether loans are taken
    spare_core: bool = False  # whether a sender that waits leaves a core idle
    rings: ShmBudget = field(default_factory=ShmBudget)


class DataChannel:
    """One thread at a time drives a lane; only `abort` is for others.

    Sending never blocks: what does not fit waits in a backlog, which moves on whenever the thread waits on
    this lane or on one that shares its `busy` set. So two ends that both send before they receive cannot
    deadlock. After ChannelClosed or ChannelTimeout the stream is out of step, and the lane must be closed.
    """

    def __init__(self, sock: Connection, peer: int, settings: ChannelSettings) -> None:
        sock.setblocking(False)
        self.sock = sock
        self.peer = peer
        self.deadline = math.inf
        self.busy: set[DataChannel] = set()
        self.bytes_sent = self.bytes_received = 0
        self.unread = _NOTHING
        self.chunk_bytes = settings.chunk_bytes
        self._settings = settings
        self._wait = settings.waiter.wait
        self._unix = sock if isinstance(sock, socket.socket) and sock.family == socket.AF_UNIX else None
        self._tls = sock if isinstance(sock, TlsSocket) else None
        self._rings = ShmBuffers(max(settings.chunk_bytes, 64), settings.rings)
        self.backlog = SendQueue(self._unix, self._rings, settings.chunk_bytes)
        self._readable = select.poll()
        self._readable.register(sock, select.POLLIN)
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
                self._fail(error)
            if sent == len(data):
                return
        self.backlog.append(memoryview(data)[sent:])
        self.pump()

    def send_view(self, view: BufferView, start: int, stop: int) -> None:
        """The bytes are read in place, until they leave the backlog."""
        if start < stop:
            self.bytes_sent += stop - start
            self.backlog.add_run(view, start, stop)
            self.pump()

    def send_zero_copy(self, view: BufferView, start: int, stop: int, pipe: PagePipe) -> None:
        """Like `send_view`, but the bytes may be read in place until the other end has received them."""
        if self._unix or self._tls or view.direct is None or stop - start < self.chunk_bytes // 8:
            self.send_view(view, start, stop)
        else:
            self.bytes_sent += stop - start
            self.backlog.add_pinned(view.direct[start:stop], pipe)
            self.pump()

    def flush(self, keep: int = 0) -> None:
        """Wait until no lane of the `busy` set has more than `keep` entries in its backlog."""
        while any(len(channel.backlog) > keep for channel in self.busy):
            self._wait_for(0)

    def pump(self) -> None:
        """Send as much of the backlog as fits now."""
        backlog = self.backlog
        try:
            while backlog:
                if type(backlog[0]) is not memoryview and monotonic() > self.deadline:
                    raise ChannelTimeout
                backlog.step(self.sock)
        except BlockingIOError:
            self.busy.add(self)
        except OSError as error:
            self._fail(error)
        else:
            self.busy.discard(self)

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
            raise ChannelClosed(self.peer)
        self.bytes_received += 8 + length
        return self._read(length)

    def receive_into(self, view: BufferView, start: int, stop: int) -> None:
        step = whole_chunk_bytes(self.chunk_bytes, view.itemsize)
        direct = view.direct
        scratch = _NOTHING if direct is not None else memoryview(bytearray(min(step, stop - start)))
        while start < stop:
            end = min(start + step, stop)
            marker = self._next_marker(end - start)
            if marker == ON_LOAN:
                start += self._take_loan(None if direct is None else direct[start:stop])
                continue
            place = scratch[: end - start] if direct is None else direct[start:end]
            chunk = self._chunk(marker, place)
            if chunk is not place or direct is None:
                view.write(start, chunk)
            if chunk is not place:
                self.release_view()
            start = end

    def receive_view(self, place: memoryview) -> memoryview:
        """The next piece: read into `place`, or else where it lies in the ring until `release_view`."""
        return self._chunk(self._next_marker(len(place)), place)

    def release_view(self) -> None:
        self._rings.release()
        if self.backlog.awaits_answer:
            self.pump()

    def _next_marker(self, nbytes: int) -> bytes:
        if monotonic() > self.deadline:
            raise ChannelTimeout
        if nbytes < self.backlog.marked_from:
            return IN_SOCKET
        while (marker := bytes(self._read(1))) == NEW_RING:
            self._adopt_ring()
        return marker

    def _chunk(self, marker: bytes, place: memoryview) -> memoryview:
        self.bytes_received += len(place)
        if marker != IN_SOCKET:
            return self._rings.take(marker[0], len(place))
        self._read_into(place)
        return place

    def _take_loan(self, room: memoryview | None) -> int:
        """Returns how many bytes arrived. If none did, they follow as pieces."""
        assert self._unix and self._rings.other
        terms, settings = self._read(cma.TERMS.size), self._settings
        ack, nbytes = cma.NEVER, 0
        self._pump_all()  # so that others can copy meanwhile
        if settings.direct_copy:
            ack, nbytes = cma.borrow(self._unix, terms, room, settings.spare_core and not self.busy)
        try:
            self._rings.other.send(bytes([ack]))
        except OSError as error:  # the sender gave up, and its memory may have changed since
            self._fail(error)
        self.backlog.lends &= ack != cma.NEVER
        self.bytes_received += nbytes
        return nbytes

    def _adopt_ring(self) -> None:
        if len(self._descriptors) != 2:
            raise ChannelClosed(self.peer) from OSError("out of file descriptors")
        memfd, answers = self._descriptors
        del self._descriptors[:]
        self._rings.adopt(memfd, answers)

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
                self._fail(error)
            if not count:
                raise ChannelClosed(self.peer)
            done += count

    def _fill(self) -> None:
        while True:
            if self._tls and self._tls.pending():
                pass
            elif self.busy:
                self._wait_for(select.POLLIN)
            elif not self._wait(self._readable, self.deadline):
                raise ChannelTimeout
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
                self._fail(error)
            if not data:
                raise ChannelClosed(self.peer)
            self.unread = memoryview(data)
            return

    def _wait_for(self, events: int) -> None:
        """Wait until this socket has `events` or a backlog can move, and move the backlogs."""
        wanted: dict[Connection, int] = {self.sock: events} if events else {}
        for channel in self.busy:
            if channel.backlog.awaits_answer and channel._rings.own:
                wanted[channel._rings.own] = select.POLLIN
            else:
                wanted[channel.sock] = wanted.get(channel.sock, 0) | select.POLLOUT
        poller = select.poll()
        for sock, mask in wanted.items():
            poller.register(sock, mask)
        if not self._wait(poller, self.deadline):
            raise ChannelTimeout
        self._pump_all()

    def _pump_all(self) -> None:
        for channel in tuple(self.busy):
            channel.pump()

    # Ending

    def _fail(self, error: OSError) -> NoReturn:
        if isinstance(error, TimeoutError) and error.errno is None:  # from the user's signal handler, not the socket
            raise error
        raise ChannelClosed(self.peer) from error

    def abort(self) -> None:
        """Make the driving thread, and the other end, raise ChannelClosed. Nothing more gets sent."""
        with self._closing:
            try:
                self.sock.shutdown(socket.SHUT_RDWR)
            except OSError:
                pass
            self._rings.abort()

    def after_fork(self) -> None:
        """In a forked child. The rings' sockets have no address to find them by, and must end with the parent."""
        for sock in (self._rings.own, self._rings.other):
            if sock:
                sock.close()

    def close(self) -> None:
        with self._closing:
            self.sock.close()
            self._rings.close()
        while self._descriptors:
            os.close(self._descriptors.pop())
        self.backlog.clear()
        self.busy.discard(self)
