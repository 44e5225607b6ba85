"""Shared memory for the bulk bytes of a lane.

Each end that sends makes a ring of slots. It copies a piece into a slot, and names the slot on the lane. The reader
answers on the ring's own socket with a slot that the writer may use next. The system calls order the memory accesses
on every CPU. A memfd, unlike a file in /dev/shm, has no name to leak and no small mount to fill.

A reader that sends too keeps the slot that it just read for its own next piece, and answers with another. Between
cores that share no cache, writing over what the other core has read is several times slower than that.
"""

import contextlib
import mmap
import os
import socket
import threading
from collections import deque

FORMAT = 2  # of all that only a Unix socket carries. Workers that differ in it talk over TCP.
SLOTS = 4
MAX_DEFERRED_ACKS = 2  # answers that a reader may put off for want of another slot
MAX_SLOT_BYTES = 4 << 20
_BUDGET_BYTES = 24 << 20

# Large arrays start just past a page's start, most at 16 bytes. Copies are fastest well away from there, and in step.
_FIRST_SLOT_AT = 2048 + 16

# Each end numbers its own ring's slots first, and then the other's. This is a slot's number at the other end.
_AT_PEER = [bytes([(slot + SLOTS) % (2 * SLOTS)]) for slot in range(2 * SLOTS)]


class ShmBudget:
    """The ring memory that one worker may make. Any thread may touch it."""

    def __init__(self) -> None:
        self._left = _BUDGET_BYTES
        self._lock = threading.Lock()

    def take(self, nbytes: int) -> bool:
        with self._lock:
            if nbytes > self._left:
                return False
            self._left -= nbytes
            return True

    def give_back(self, nbytes: int) -> None:
        with self._lock:
            self._left += nbytes


class ShmBuffers:
    """One end of a lane's two rings. Only the thread that drives the lane may touch it, but for `abort`."""

    def __init__(self, slot_bytes: int, budget: ShmBudget) -> None:
        self.slot_bytes = slot_bytes
        self.own: socket.socket | None = None  # brings the answers to what this end sends
        self.other: socket.socket | None = None  # takes this end's answers
        self._ack: int | None = None
        self._budget = budget
        self._slots = [memoryview(b"")] * (2 * SLOTS)
        self._free: deque[int] = deque()  # the most recently used last
        self._unsent_fds: list[int] = []  # the descriptors for the other end, until it has them
        self._acked = False  # so the other end has this end's ring
        self._taken = self._deferred = 0

    def _map(self, memfd: int, first: int) -> None:
        # The mapping goes with its last view, so one that a traceback still holds stays valid.
        memory, size = memoryview(mmap.mmap(memfd, 0))[_FIRST_SLOT_AT:], self.slot_bytes
        self._slots[first : first + SLOTS] = [memory[slot * size : (slot + 1) * size] for slot in range(SLOTS)]

    # Sending

    def open(self, channel: socket.socket, marker: bytes) -> bool:
        """Make this end's ring, and send it after `marker`, unless that is done. May raise BlockingIOError.

        False if memory or descriptors are short; the lane's socket then carries the bytes.
        """
        if not self.own and not self._make():
            return False
        if self._unsent_fds:
            socket.send_fds(channel, [marker], self._unsent_fds)
            self._close_unsent_fds()
        return True

    def _make(self) -> bool:
        nbytes = SLOTS * self.slot_bytes
        if not self._budget.take(nbytes):
            return False
        try:
            self._unsent_fds.append(memfd := os.memfd_create("rpcdist-shm"))
            os.ftruncate(memfd, _FIRST_SLOT_AT + nbytes)
            self._map(memfd, 0)
            self.own, far_end = socket.socketpair()
        except OSError:
            self._close_unsent_fds()
            self._budget.give_back(nbytes)
            return False
        self._unsent_fds.append(far_end.detach())
        self.own.setblocking(False)
        self._free.extend(range(SLOTS))
        return True

    def claim(self, nbytes: int) -> tuple[bytes, memoryview]:
        """A free slot: its marker for the lane, and its memory. Raises as `_read_acks` does if there is none."""
        while not self._free:
            self._read_acks()
        slot = self._free.pop()
        return _AT_PEER[slot], self._slots[slot][:nbytes]

    def ack(self) -> int:
        """The next answer that is no slot's number. Raises as `_read_acks` does if there is none."""
        while self._ack is None:
            self._read_acks()
        ack, self._ack = self._ack, None
        return ack

    def _read_acks(self) -> None:
        """Read the answers. Raises BlockingIOError if there is none, and another OSError if the reader is gone."""
        assert self.own
        if not (answers := self.own.recv(2 * SLOTS)):
            raise ConnectionResetError
        self._acked = True
        for answer in answers:
            if answer < 2 * SLOTS:
                self._free.appendleft(answer)
            else:
                self._ack = answer

    # Receiving

    def adopt(self, memfd: int, answers: int) -> None:
        try:
            self.other = socket.socket(fileno=answers)
            self.other.setblocking(False)
            self._map(memfd, SLOTS)
        finally:
            os.close(memfd)

    def take(self, slot: int, nbytes: int) -> memoryview:
        """A piece where it lies, until `release`."""
        self._taken = slot
        return self._slots[slot][:nbytes]

    def release(self) -> None:
        """This may read answers, so whoever waits for one must look again."""
        assert self.other
        free = self._free
        if self.own and len(free) <= self._deferred:
            try:
                self._read_acks()
            except (BlockingIOError, ConnectionError):
                pass
        if self._acked:
            free.append(self._taken)
            self._deferred += 1
            answers = b""
            while self._deferred and (len(free) > 1 or self._deferred > MAX_DEFERRED_ACKS):
                answers += _AT_PEER[free.popleft()]
                self._deferred -= 1
        else:
            answers = _AT_PEER[self._taken]
        try:
            if answers:
                self.other.send(answers)
        except ConnectionError:
            pass  # the writer may have finished and gone; if it had more to send, the lane will say so

    # Ending

    def abort(self) -> None:
        """From now on no answer can be sent to this end or by it, even while a forked child still has the sockets."""
        for sock in filter(None, (self.own, self.other)):
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.abort()
        self._close_unsent_fds()
        if self.own:
            self.own.close()
            self._budget.give_back(SLOTS * self.slot_bytes)
        if self.other:
            self.other.close()
        self.own = self.other = None
        self._slots = []

    def _close_unsent_fds(self) -> None:
        while self._unsent_fds:
            os.close(self._unsent_fds.pop())
