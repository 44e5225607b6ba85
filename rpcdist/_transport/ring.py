"""Shared memory for the bulk bytes of one direction of a lane.

The writer copies a piece into the next slot and sends one byte on the lane; the reader sends one byte back on
the ring's own socket when it is done with the slot. The system calls order the memory accesses on every CPU.
A memfd, unlike a file in /dev/shm, has no name to leak and no small mount to fill.
"""

import mmap
import os
import socket
import threading

SLOTS = 4
MAX_SLOT_BYTES = 4 << 20
_BUDGET_BYTES = 24 << 20


class RingBudget:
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


class _Ring:
    """Only the thread that drives the lane may touch it."""

    def __init__(self, memfd: int, acks: socket.socket) -> None:
        # The mapping goes with its last view, so one that a traceback still holds stays valid.
        self._memory = memoryview(mmap.mmap(memfd, 0))
        self._slot_bytes = len(self._memory) // SLOTS
        self._next = 0
        self.acks = acks
        acks.setblocking(False)

    def _advance(self, nbytes: int) -> memoryview:
        start = self._next * self._slot_bytes
        self._next = (self._next + 1) % SLOTS
        return self._memory[start : start + nbytes]


class RingWriter(_Ring):
    def __init__(self, memfd: int, budget: RingBudget) -> None:
        acks, far_end = socket.socketpair()
        super().__init__(memfd, acks)
        self.handover = [memfd, far_end.detach()]  # the descriptors for the reader, until it has them
        self._budget = budget
        self._free = SLOTS

    @classmethod
    def create(cls, slot_bytes: int, budget: RingBudget) -> "RingWriter | None":
        """None if memory or descriptors are short; the lane's socket then carries the bytes."""
        nbytes = SLOTS * slot_bytes
        if not budget.take(nbytes):
            return None
        memfd = -1
        try:
            memfd = os.memfd_create("rpcdist-ring")
            os.ftruncate(memfd, nbytes)
            return cls(memfd, budget)
        except OSError:
            if memfd >= 0:
                os.close(memfd)
            budget.give_back(nbytes)
            return None

    def claim(self, nbytes: int) -> memoryview:
        """The next slot. Raises BlockingIOError if none is free, and another OSError if the reader is gone."""
        if not self._free:
            self._free = len(self.acks.recv(SLOTS))
            if not self._free:
                raise ConnectionResetError
        self._free -= 1
        return self._advance(nbytes)

    def handed_over(self) -> None:
        while self.handover:
            os.close(self.handover.pop())

    def close(self) -> None:
        self.handed_over()
        self.acks.close()
        self._budget.give_back(len(self._memory))


class RingReader(_Ring):
    def __init__(self, memfd: int, acks: int) -> None:
        try:
            super().__init__(memfd, socket.socket(fileno=acks))
        finally:
            os.close(memfd)

    def take(self, nbytes: int) -> memoryview:
        return self._advance(nbytes)

    def release(self) -> None:
        try:
            self.acks.send(b"\0")
        except OSError:
            pass  # the writer may have finished and gone; if it had more to send, the lane will say so

    def close(self) -> None:
        self.acks.close()
