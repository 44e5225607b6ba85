"""Keeps track of a worker's data channels, and keeps the idle ones that it dialed for reuse."""

import asyncio
import math
import threading
import time
from collections import deque
from functools import partial

from rpcdist._base.errors import RpcdistError
from rpcdist._membership.peer_table import PeerTable, PerPeer
from rpcdist._runtime.pools import transfer_pool
from rpcdist._transport.connect.dialer import Dialer
from rpcdist._transport.connect.handshake import DATA
from rpcdist._transport.connect.tls import Connection
from rpcdist._transport.data.channel import ChannelClosed, ChannelSettings, DataChannel
from rpcdist._transport.data.ring import offer_ring
from rpcdist._transport.data.server import ChannelServer

_IDLE_SECONDS = 10.0

_Idle = deque[tuple[DataChannel, float]]  # channels and since when, oldest first


class ChannelPool:
    """Any thread may touch it. Whoever has a channel must end with `release` or `discard`.

    Only the end that dialed closes a healthy channel, so an acquired channel is never one that the peer just closed.
    """

    def __init__(
        self, loop: asyncio.AbstractEventLoop, peers: PeerTable, dialer: Dialer, settings: ChannelSettings
    ) -> None:
        self.server = ChannelServer(self.discard, peers.note_failure)
        self._loop = loop
        self._peers = peers
        self._dialer = dialer
        self._settings = settings
        self._lock = threading.Lock()
        self._open: set[DataChannel] = set()
        self._idle: dict[int, _Idle] = PerPeer(lambda peer: deque())
        self._preparing: set[int] = set()
        self._sweep_due = False
        self._past_sent = self._past_received = 0

    def acquire(self, peer: int, deadline: float, held: list[DataChannel] | None = None) -> DataChannel:
        """The channel is in `held` from here until `release`, so a caller that Ctrl-C strikes can discard it."""
        idle = self._idle[peer]
        if not idle:
            channel = self.dial(peer, DATA, deadline, held)
            try:
                offer_ring(channel)
            except BaseException:
                self.discard(channel)
                raise
            return channel
        channel = idle[-1][0]
        del idle[-1]
        if held is not None:
            held.append(channel)
        channel.deadline = deadline
        return channel

    def acquire_ring(self, peer: int, held: list[DataChannel]) -> None:
        """Put an idle channel in `held`, if the next one has a ring. This never waits."""
        idle = self._idle[peer]
        if idle and (channel := idle[-1][0]).ring:
            del idle[-1]
            held.append(channel)

    def prepare_ring(self, peer: int) -> None:
        """If no channel is idle, and a new one could have a ring, dial it in the background."""
        if (
            self._settings.speedups
            and not self._idle[peer]
            and peer not in self._preparing
            and self._peers.is_local(peer)
        ):
            transfer_pool.submit(partial(self._prepare, peer))

    def _prepare(self, peer: int) -> None:
        if peer not in self._preparing:
            self._preparing.add(peer)
            try:
                self.release(self.acquire(peer, math.inf))
            except (ChannelClosed, RpcdistError):  # whoever needs a channel will meet the same, and report it
                pass
            finally:
                self._preparing.discard(peer)

    def release(self, channel: DataChannel, held: list[DataChannel] | None = None) -> None:
        entry, idle = (channel, time.monotonic()), self._idle[channel.peer]
        if held:
            del held[:]
        idle.append(entry)
        if self._peers.unreachable(channel.peer):
            self._close_older(idle, math.inf)
        elif not self._sweep_due:
            self._sweep_due = True
            try:
                self._loop.call_soon_threadsafe(self._loop.call_later, _IDLE_SECONDS, self._sweep)
            except RuntimeError:  # the loop is closed
                pass

    def discard(self, channel: DataChannel) -> None:
        with self._lock:
            if channel in self._open:
                self._open.remove(channel)
                self._past_sent += channel.bytes_sent
                self._past_received += channel.bytes_received
        channel.close()

    def wrap(self, sock: Connection, peer: int, held: list[DataChannel] | None = None) -> DataChannel:
        """Raises ChannelClosed if the peer is unreachable; if it becomes so later, the channel is aborted."""
        try:
            channel = DataChannel(sock, peer, self._settings)
        except BaseException as error:
            self._peers.note_failure(peer, repr(error))
            sock.close()
            raise
        if held is not None:
            held.append(channel)
        with self._lock:
            self._open.add(channel)
        if self._peers.unreachable(peer):
            self.discard(channel)
            raise ChannelClosed(peer)
        return channel

    def dial(self, peer: int, purpose: bytes, deadline: float, held: list[DataChannel] | None = None) -> DataChannel:
        channel = self.wrap(self._dialer.dial(peer, purpose, deadline), peer, held)
        channel.deadline = deadline
        return channel

    def abort(self, peer: int) -> None:
        with self._lock:
            doomed = [channel for channel in self._open if channel.peer == peer]
        for channel in doomed:
            channel.abort()
        self._close_older(self._idle.pop(peer, deque()), math.inf)
        self._dialer.forget(peer)

    def after_fork(self) -> None:
        """This runs in a forked child, so it takes no lock."""
        for channel in self._open:
            channel.after_fork()

    def traffic(self) -> tuple[int, int]:
        with self._lock:
            return (
                self._past_sent + sum(channel.bytes_sent for channel in self._open),
                self._past_received + sum(channel.bytes_received for channel in self._open),
            )

    def _sweep(self) -> None:
        self._sweep_due = False
        for peer in self._idle.copy():
            self._close_idle(peer, time.monotonic() - _IDLE_SECONDS / 2)
        if any(self._idle.copy().values()) and not self._sweep_due:
            self._sweep_due = True
            self._loop.call_later(_IDLE_SECONDS, self._sweep)

    def _close_idle(self, peer: int, since_before: float) -> None:
        self._close_older(self._idle.get(peer, deque()), since_before)

    def _close_older(self, idle: _Idle, since_before: float) -> None:
        while True:
            try:
                if idle[0][1] > since_before:
                    return
                channel, _ = idle.popleft()
            except IndexError:
                return
            self.discard(channel)
