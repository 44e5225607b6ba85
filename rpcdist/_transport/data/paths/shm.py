"""The shm copy path: chunks pass through shared memory.

Each end that sends makes a buffer of slots. It copies a chunk into a slot, and sends the slot's number as the marker.
The reader acks on a separate socket with a slot that the writer may use next. The system calls order the memory
accesses on every CPU. A memfd, unlike a file in /dev/shm, has no name to leak and no small mount to fill.

The reader accepts a new buffer by acking all its slots. Until then the channel's socket carries the chunks. A reader
that cannot map the buffer, or take its descriptors, leaves the ack socket closed.

A reader that also sends keeps the slot that it just read for its own next chunk, and acks with another. Between
cores that share no cache, that is several times faster than overwriting a slot that the peer read last.
"""

import array
import mmap
import os
import socket
from collections import deque
from collections.abc import Iterable
from time import monotonic
from typing import TYPE_CHECKING, cast

from rpcdist._transport.data.paths.base import CopyPath, Sent
from rpcdist._transport.local_failure import is_from_signal_handler, local_cause
from rpcdist._transport.sigpipe import NO_SIGNAL, NoSignalSocket
from rpcdist._wire.buffers.view import BufferView, whole_chunk_bytes

if TYPE_CHECKING:
    from rpcdist._transport.data.channel import DataChannel

SLOTS = 4
MAX_DEFERRED_ACKS = 2  # how many acks a reader may put off while it has no other slot to give
MAX_SLOT_BYTES = 4 << 20
_BUDGET_BYTES = 24 << 20  # for all the buffers that one worker makes
_NEW_BUFFER = ord("n")  # the marker that comes with a buffer's memfd and its ack socket
_RETRY_SECONDS = 0.1  # after the peer refused a buffer

# Large arrays start just past a page boundary, most by 16 bytes. Copies are fastest far from that offset, and aligned.
_FIRST_SLOT_AT = 2048 + 16

# Each end numbers its own slots first, and then the peer's. This gives a slot's number at the other end.
_AT_PEER = [bytes([(slot + SLOTS) % (2 * SLOTS)]) for slot in range(2 * SLOTS)]


class ShmPath(CopyPath):
    """Other paths may use its ack sockets, for bytes that are no slot's number: see `open` and `next_ack`."""

    socket_kinds = ("unix",)
    markers = bytes([*range(2 * SLOTS), _NEW_BUFFER])

    def __init__(self, channel: "DataChannel") -> None:
        super().__init__(channel)
        self.acks_in: socket.socket | None = None  # brings the acks for what this end sends
        self.acks_out: socket.socket | None = None
        self._slot_bytes = max(channel.chunk_bytes, 64)
        self._holders: set[ShmPath] = channel.settings.path_state.setdefault(ShmPath, set())  # those with a buffer
        self._ack: int | None = None
        self._slots = [memoryview(b"")] * (2 * SLOTS)
        self._free: deque[int] = deque()  # the most recently used last
        self._unsent_fds: list[int] = []
        self._acked = False  # whether the peer has accepted this end's buffer
        self._taken = self._deferred = 0
        self._retry_at = 0.0

    def _map(self, memfd: int, first: int) -> None:
        # The mapping ends with its last view, so a view that a traceback still holds stays valid.
        memory, size = memoryview(mmap.mmap(memfd, 0))[_FIRST_SLOT_AT:], self._slot_bytes
        self._slots[first : first + SLOTS] = [memory[slot * size : (slot + 1) * size] for slot in range(SLOTS)]

    # Sending

    def send(self, view: BufferView, start: int, stop: int) -> Sent | None:
        nbytes = min(whole_chunk_bytes(self._channel.chunk_bytes, view.itemsize), stop - start)
        if not self._channel.marked_from <= nbytes <= self._slot_bytes:
            return None
        try:
            if not self._acked and not self.open():
                return None
        except BlockingIOError:  # a peer that is not reading yet must not hold up what fits in the socket
            self._channel.send_queue.awaited = None
            return None
        while not self._free:
            self._await_acks()
        slot = self._free.pop()
        view.copy_to(start, self._slots[slot][:nbytes])
        return start + nbytes, (memoryview(_AT_PEER[slot]),)

    def open(self) -> bool:
        """Have the peer map this end's buffer, once. Raises as `send` does, also while it waits for the peer's answer.

        Returns False if either end is short of memory or descriptors.
        """
        if self._acked:
            return True
        if not self.acks_in and not self._make():
            return False
        try:
            if self._unsent_fds:
                rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", self._unsent_fds)
                cast(socket.socket, self._channel.sock).sendmsg([bytes([_NEW_BUFFER])], [rights], NO_SIGNAL)
                self._close_unsent_fds()
            self._await_acks()
        except OSError as error:
            # If the peer is gone, and has not just refused, the next path finds that out.
            if not isinstance(error, ConnectionError) and not local_cause(error):
                raise
            self._unmake()
            self._retry_at = monotonic() + _RETRY_SECONDS
        return self._acked

    def _make(self) -> bool:
        if monotonic() < self._retry_at:
            return False
        self._holders.add(self)  # before the check, so that two threads cannot both take the last of the budget
        try:
            if len(self._holders) * SLOTS * self._slot_bytes > _BUDGET_BYTES:
                raise OSError("over the budget")
            self._unsent_fds.append(memfd := os.memfd_create("rpcdist-shm"))
            os.ftruncate(memfd, _FIRST_SLOT_AT + SLOTS * self._slot_bytes)
            self._map(memfd, 0)
            self.acks_in, far_end = socket.socketpair()
        except (OSError, MemoryError) as error:
            self._unmake()
            if is_from_signal_handler(error):
                raise
            return False
        self._unsent_fds.append(far_end.detach())
        self.acks_in.setblocking(False)
        return True

    def _unmake(self) -> None:
        self._close_unsent_fds()
        self._holders.discard(self)
        self._slots[:SLOTS] = [memoryview(b"")] * SLOTS
        if self.acks_in:
            self._channel.close_path_socket(self.acks_in)
            self.acks_in = self._channel.send_queue.awaited = None

    def next_ack(self) -> int:
        """Return the next ack that is no slot's number. Raises as `send` does if there is none."""
        while self._ack is None:
            self._await_acks()
        ack, self._ack = self._ack, None
        return ack

    def _await_acks(self) -> None:
        self._channel.send_queue.awaited = self.acks_in
        self._read_acks()
        self._channel.send_queue.awaited = None

    def _read_acks(self) -> None:
        assert self.acks_in
        if not (acks := self.acks_in.recv(2 * SLOTS)):
            raise ConnectionResetError
        self._acked = True
        for ack in acks:
            if ack < 2 * SLOTS:
                self._free.appendleft(ack)
            else:
                self._ack = ack

    # Receiving

    def receive(self, marker: int, view: BufferView, start: int, end: int, stop: int) -> int:
        if marker == _NEW_BUFFER:
            self._adopt()
            return start
        self._taken = marker
        view.write(start, self._slots[marker][: end - start])
        self.release()
        return end

    def receive_view(self, marker: int, place: memoryview) -> memoryview | None:
        if marker == _NEW_BUFFER:
            self._adopt()
            return None
        self._taken = marker
        return self._slots[marker][: len(place)]

    def _adopt(self) -> None:
        fds = self._channel.received_fds
        try:
            if len(fds) == 2:  # the kernel drops those that this process has no room for
                self.acks_out = NoSignalSocket(fds[-1], taken_from=fds)
                self._map(fds[0], SLOTS)
                self.acks_out.send(b"".join(_AT_PEER[SLOTS:]))
        except (OSError, MemoryError) as error:
            if is_from_signal_handler(error):
                raise
            self._slots[SLOTS:] = [memoryview(b"")] * SLOTS
            if self.acks_out:
                self._channel.close_path_socket(self.acks_out)
                self.acks_out = None
        finally:
            while fds:
                descriptor = fds[-1]
                del fds[-1]
                os.close(descriptor)

    def release(self) -> None:
        assert self.acks_out
        free = self._free
        if self.acks_in and len(free) <= self._deferred:
            try:
                self._read_acks()
            except (BlockingIOError, ConnectionError):
                pass
        if self._acked:
            free.append(self._taken)
            self._deferred += 1
            acks = b""
            while self._deferred and (len(free) > 1 or self._deferred > MAX_DEFERRED_ACKS):
                acks += _AT_PEER[free.popleft()]
                self._deferred -= 1
        else:
            acks = _AT_PEER[self._taken]
        try:
            if acks:
                self.acks_out.send(acks)
        except ConnectionError:
            pass  # the writer may have finished and gone; if it had more to send, the channel will say so
        except OSError as error:
            self._channel.fail(error)
        if self._channel.send_queue.awaited:  # the ack that a send waits for may have been read above
            self._channel.pump()

    # Ending

    def sockets(self) -> Iterable[socket.socket]:
        return filter(None, (self.acks_in, self.acks_out))

    def close(self) -> None:
        self._close_unsent_fds()
        self._holders.discard(self)
        self.acks_in = self.acks_out = None
        self._slots = []

    def _close_unsent_fds(self) -> None:
        while self._unsent_fds:
            os.close(self._unsent_fds.pop())
