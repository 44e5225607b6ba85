"""Makes, lends, serves and ends a worker's lanes."""

import asyncio
import errno
import logging
import math
import os
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from rpcdist._base.errors import RpcdistError
from rpcdist._runtime.loops import call_on
from rpcdist._transport.handshake import LANE, MAX_FRAME_BYTES, Credentials, Dialing
from rpcdist._transport.lane import Lane, LaneClosed, LaneSettings, LaneTimeout
from rpcdist._transport.peers import Peers
from rpcdist._wire.frames import unpack

logger = logging.getLogger("rpcdist")

THREAD_NAME = "rpcdist-lane"
_IDLE_SECONDS = 10.0


class Lanes:
    """Any thread may touch it. Whoever has a lane ends with `give_back` or `discard`.

    Only the end that dialed closes a healthy lane, so a borrowed lane is never one that the peer just closed.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        peers: Peers,
        credentials: Credentials,
        settings: LaneSettings,
        connect_seconds: float,
    ) -> None:
        self.handlers: dict[int, Callable[[Lane, Any], None]] = {}  # by frame kind; run on the lane's thread
        self._loop = loop
        self._peers = peers
        self._credentials = credentials
        self._settings = settings
        self._connect_seconds = connect_seconds
        self._lock = threading.Lock()
        self._open: set[Lane] = set()
        self._idle: list[deque[tuple[Lane, float]]] = [deque() for _ in peers.members]
        self._threads: set[threading.Thread] = set()
        self._sweep_due = False
        self._past_sent = self._past_received = 0

    def is_local(self, peer: int) -> bool:
        mine, theirs = (self._peers.members[rank].endpoint for rank in (self._peers.rank, peer))
        return bool(mine.unix_name and theirs.unix_name) and mine.machine == theirs.machine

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

    def wrap(self, sock: socket.socket, peer: int) -> Lane:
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
        member = self._peers.members[peer]
        where = f"{member.info} at {member.endpoint.host} port {member.endpoint.port}"
        while True:
            lane = self._connect(peer, deadline, where)
            try:
                handshake = Dialing(self._credentials, peer, purpose, where)
                lane.send_frame(handshake.hello(lane.receive_frame(MAX_FRAME_BYTES)))
                handshake.check(lane.receive_frame(MAX_FRAME_BYTES))
            except LaneClosed:  # a busy listener drops slow handshakes; a dead one refuses the next connection
                self.discard(lane)
                time.sleep(0.005)
            except BaseException:
                self.discard(lane)
                raise
            else:
                return lane

    def _connect(self, peer: int, deadline: float, where: str) -> Lane:
        endpoint = self._peers.members[peer].endpoint
        lane = None
        try:
            family, address = socket.AF_UNIX, f"\0{endpoint.unix_name}"
            if not self.is_local(peer):
                found: Any = socket.getaddrinfo(endpoint.host, endpoint.port, type=socket.SOCK_STREAM)[0]
                family, address = found[0], found[4]
            lane = self.wrap(socket.socket(family), peer)
            lane.deadline = deadline
            self._await_connection(lane, address)
        except BaseException as error:
            if lane is not None:
                self.discard(lane)
            if not isinstance(error, OSError):
                raise
            if error.errno in (errno.EMFILE, errno.ENFILE):  # our trouble, not the peer's
                raise RpcdistError(f"Cannot connect to {where}: {error}. Raise `ulimit -n`.") from error
            if not self._peers.unreachable(peer):
                me = self._peers.infos[self._peers.rank]
                self._peers.accuse(peer, f"{me} could not connect to {endpoint.host} port {endpoint.port}: {error}")
            raise LaneClosed(peer) from error
        return lane

    def _await_connection(self, lane: Lane, address: Any) -> None:
        limit = time.monotonic() + self._connect_seconds
        while (code := lane.sock.connect_ex(address)) == errno.EAGAIN:  # a Unix socket's backlog is full
            if time.monotonic() > lane.deadline:
                raise LaneTimeout
            time.sleep(0.005)
        if code == errno.EINPROGRESS:
            poller = select.poll()
            poller.register(lane.sock, select.POLLOUT)
            if self._settings.waiter.wait(poller, min(limit, lane.deadline)):
                code = lane.sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            elif lane.deadline <= limit:
                raise LaneTimeout
            else:
                code = errno.ETIMEDOUT
        if code:
            raise OSError(code, os.strerror(code))

    def serve(self, lane: Lane) -> None:
        """Give a lane that a peer dialed a thread, which reads its frames and runs their handlers."""
        thread = threading.Thread(target=self._serve, args=(lane,), name=THREAD_NAME, daemon=True)
        try:
            thread.start()
        except RuntimeError:
            logger.error("The system has no thread left for a call from %s", self._peers.infos[lane.peer])
            self.discard(lane)
            return
        self._threads = {thread, *filter(threading.Thread.is_alive, self._threads)}

    def _serve(self, lane: Lane) -> None:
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
