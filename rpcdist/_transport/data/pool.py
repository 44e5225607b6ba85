"""Makes, lends, serves and ends a worker's lanes."""

import asyncio
import logging
import math
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from queue import SimpleQueue
from typing import Any

from rpcdist._membership.peer_table import PeerTable
from rpcdist._runtime.loop_thread import call_on
from rpcdist._transport.connect.dialer import Dialer
from rpcdist._transport.connect.handshake import DATA
from rpcdist._transport.connect.tls import Connection
from rpcdist._transport.data.channel import ChannelClosed, ChannelSettings, DataChannel
from rpcdist._wire.frames import unpack

logger = logging.getLogger("rpcdist")

THREAD_NAME = "rpcdist-lane"
_IDLE_SECONDS = 10.0


class ChannelPool:
    """Any thread may touch it. Whoever has a lane ends with `release` or `discard`.

    Only the end that dialed closes a healthy lane, so a borrowed lane is never one that the peer just closed.
    """

    def __init__(
        self, loop: asyncio.AbstractEventLoop, peers: PeerTable, dialer: Dialer, settings: ChannelSettings
    ) -> None:
        self.handlers: Mapping[int, Callable[[DataChannel, Any], None]] = {}  # by frame kind; run on the lane's thread
        self._loop = loop
        self._peers = peers
        self._dialer = dialer
        self._settings = settings
        self._lock = threading.Lock()
        self._open: set[DataChannel] = set()
        self._idle: list[deque[tuple[DataChannel, float]]] = [deque() for _ in peers.members]
        self._threads: set[threading.Thread] = set()
        self._prepared: SimpleQueue[DataChannel | None] | None = None  # what a thread without a lane waits on
        self._warned = False
        self._sweep_due = False
        self._past_sent = self._past_received = 0

    def acquire(self, peer: int, deadline: float) -> DataChannel:
        try:
            channel, _ = self._idle[peer].pop()
        except IndexError:
            return self.dial(peer, DATA, deadline)
        channel.deadline = deadline
        return channel

    def release(self, channel: DataChannel) -> None:
        self._idle[channel.peer].append((channel, time.monotonic()))
        if self._peers.unreachable(channel.peer):
            self._close_idle(channel.peer, math.inf)
        elif not self._sweep_due:
            self._sweep_due = True
            call_on(self._loop, self._loop.call_later, _IDLE_SECONDS, self._sweep)

    def discard(self, channel: DataChannel) -> None:
        self.forget(channel)
        channel.close()

    def forget(self, channel: DataChannel) -> None:
        with self._lock:
            if channel in self._open:
                self._open.remove(channel)
                self._past_sent += channel.bytes_sent
                self._past_received += channel.bytes_received

    def wrap(self, sock: Connection, peer: int) -> DataChannel:
        """Raises ChannelClosed if the peer is unreachable; if it becomes so later, the lane is aborted."""
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        channel = DataChannel(sock, peer, self._settings)
        with self._lock:
            self._open.add(channel)
        if self._peers.unreachable(peer):
            self.discard(channel)
            raise ChannelClosed(peer)
        return channel

    def dial(self, peer: int, purpose: bytes, deadline: float) -> DataChannel:
        return self._dialer.dial(peer, purpose, deadline, self.wrap, self.discard)

    def prepare_thread(self) -> bool:
        """On the I/O thread, before it admits a lane: closing one later would look like this worker's death."""
        if self._prepared is None:
            inbox: SimpleQueue[DataChannel | None] = SimpleQueue()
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

    def serve(self, channel: DataChannel | None) -> None:
        """On the I/O thread: the prepared thread is to read a lane's frames and run their handlers, or to end."""
        inbox, self._prepared = self._prepared, None
        if inbox:
            inbox.put(channel)

    def _serve(self, inbox: SimpleQueue[DataChannel | None]) -> None:
        if (channel := inbox.get()) is None:
            return
        try:
            while True:
                frame = unpack(channel.receive_frame())
                self.handlers[frame[0]](channel, frame)
                del frame
        except ChannelClosed:
            pass
        finally:
            self.discard(channel)

    def abort(self, peer: int) -> None:
        with self._lock:
            doomed = [channel for channel in self._open if channel.peer == peer]
        for channel in doomed:
            channel.abort()
        self._close_idle(peer, math.inf)

    def after_fork(self) -> None:
        """In a forked child, which must take no lock."""
        for channel in self._open:
            channel.after_fork()

    def join(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for thread in self._threads - {threading.current_thread()}:
            thread.join(max(0.0, deadline - time.monotonic()))

    def traffic(self) -> tuple[int, int]:
        with self._lock:
            return (
                self._past_sent + sum(channel.bytes_sent for channel in self._open),
                self._past_received + sum(channel.bytes_received for channel in self._open),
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
                channel, _ = idle.popleft()
            except IndexError:
                return
            self.discard(channel)
