"""Makes, lends, serves and ends a worker's lanes."""

import asyncio
import logging
import math
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from rpcdist._membership.peer_table import Peers
from rpcdist._runtime.loop_thread import call_on
from rpcdist._transport.connect.dialer import Dialer
from rpcdist._transport.connect.handshake import LANE
from rpcdist._transport.connect.tls import Connection
from rpcdist._transport.data.channel import Lane, LaneClosed, LaneSettings
from rpcdist._wire.frames import unpack

logger = logging.getLogger("rpcdist")

THREAD_NAME = "rpcdist-lane"
_IDLE_SECONDS = 10.0


class Lanes:
    """Any thread may touch it. Whoever has a lane ends with `give_back` or `discard`.

    Only the end that dialed closes a healthy lane, so a borrowed lane is never one that the peer just closed.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, peers: Peers, dialer: Dialer, settings: LaneSettings) -> None:
        self.handlers: dict[int, Callable[[Lane, Any], None]] = {}  # by frame kind; run on the lane's thread
        self._loop = loop
        self._peers = peers
        self._dialer = dialer
        self._settings = settings
        self._lock = threading.Lock()
        self._open: set[Lane] = set()
        self._idle: list[deque[tuple[Lane, float]]] = [deque() for _ in peers.members]
        self._threads: set[threading.Thread] = set()
        self._prepared: SimpleQueue[Lane | None] | None = None  # what a thread without a lane waits on
        self._warned = False
        self._sweep_due = False
        self._past_sent = self._past_received = 0

    def borrow(self, peer: int, deadline: float) -> Lane:
        try:
            lane, _ = self._idle[peer].pop()
        except IndexError:
            return self.dial(peer, LANE, deadline)
        lane.deadline = deadline
        return lane

    def give_back(self, lane: Lane) -> None:
        self._idle[lane.peer].append((lane, time.monotonic()))
        if self._peers.unreachable(lane.peer):
            self._close_idle(lane.peer, math.inf)
        elif not self._sweep_due:
            self._sweep_due = True
            call_on(self._loop, self._loop.call_later, _IDLE_SECONDS, self._sweep)

    def discard(self, lane: Lane) -> None:
        self.forget(lane)
        lane.close()

    def forget(self, lane: Lane) -> None:
        with self._lock:
            if lane in self._open:
                self._open.remove(lane)
                self._past_sent += lane.bytes_sent
                self._past_received += lane.bytes_received

    def wrap(self, sock: Connection, peer: int) -> Lane:
        """Raises LaneClosed if the peer is unreachable; if it becomes so later, the lane is aborted."""
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        lane = Lane(sock, peer, self._settings)
        with self._lock:
            self._open.add(lane)
        if self._peers.unreachable(peer):
            self.discard(lane)
            raise LaneClosed(peer)
        return lane

    def dial(self, peer: int, purpose: bytes, deadline: float) -> Lane:
        return self._dialer.dial(peer, purpose, deadline, self.wrap, self.discard)

    def prepare_thread(self) -> bool:
        """On the I/O thread, before it admits a lane: closing one later would look like this worker's death."""
        if self._prepared is None:
            inbox: SimpleQueue[Lane | None] = SimpleQueue()
            thread = threading.Thread(target=self._serve, args=(inbox,), name=THREAD_NAME, daemon=True)
            try:
                thread.start()
            except RuntimeError:
                if not self._warned:
                    logger.warning("The system allows no more threads, so calls are refused and large payloads wait")
                self._warned = True
                return False
            self._threads = {thread, *filter(threading.Thread.is_alive, self._threads)}
            self._prepared = inbox
        return True

    def serve(self, lane: Lane | None) -> None:
        """On the I/O thread: the prepared thread is to read a lane's frames and run their handlers, or to end."""
        inbox, self._prepared = self._prepared, None
        if inbox:
            inbox.put(lane)

    def _serve(self, inbox: SimpleQueue[Lane | None]) -> None:
        if (lane := inbox.get()) is None:
            return
        try:
            while True:
                frame = unpack(lane.receive_frame())
                self.handlers[frame[0]](lane, frame)
                del frame
        except LaneClosed:
            pass
        finally:
            self.discard(lane)

    def abort(self, peer: int) -> None:
        with self._lock:
            doomed = [lane for lane in self._open if lane.peer == peer]
        for lane in doomed:
            lane.abort()
        self._close_idle(peer, math.inf)

    def disown(self) -> None:
        """In a forked child, which must take no lock."""
        for lane in self._open:
            lane.disown()

    def join(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for thread in self._threads - {threading.current_thread()}:
            thread.join(max(0.0, deadline - time.monotonic()))

    def traffic(self) -> tuple[int, int]:
        with self._lock:
            return (
                self._past_sent + sum(lane.bytes_sent for lane in self._open),
                self._past_received + sum(lane.bytes_received for lane in self._open),
            )

    def _sweep(self) -> None:
        self._sweep_due = False
        for peer in range(len(self._idle)):
            self._close_idle(peer, time.monotonic() - _IDLE_SECONDS / 2)
        if any(self._idle) and not self._sweep_due:
            self._sweep_due = True
            self._loop.call_later(_IDLE_SECONDS, self._sweep)

    def _close_idle(self, peer: int, since_before: float) -> None:
        idle = self._idle[peer]
        while True:
            try:
                if idle[0][1] > since_before:
                    return
                lane, _ = idle.popleft()
            except IndexError:
                return
            self.discard(lane)
