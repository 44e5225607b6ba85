"""A worker's connections as a whole: the I/O thread, a link to each peer, and the step that marks one lost."""

import math
import os
import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from rpcdist._base.errors import RpcdistError
from rpcdist._membership.peer_table import Peers
from rpcdist._runtime.loop_thread import LoopThread, call_on
from rpcdist._runtime.thread_pool import background
from rpcdist._transport.after_fork import cut_sockets
from rpcdist._transport.busy_poll import Lingering, Waiter
from rpcdist._transport.connect.dialer import Dialer
from rpcdist._transport.connect.handshake import LANE, LINK, Credentials
from rpcdist._transport.connect.listener import Listener
from rpcdist._transport.connect.tls import Connection
from rpcdist._transport.control_channel import Link
from rpcdist._transport.data.channel import Lane, LaneClosed, LaneSettings
from rpcdist._transport.data.paths.shm import MAX_SLOT_BYTES
from rpcdist._transport.data.pool import Lanes
from rpcdist._wire.frames import pack


def _has_a_core_each(peers: Peers) -> bool:
    hostname = peers.members[peers.rank].hostname
    return sum(member.hostname == hostname for member in peers.members) <= (os.cpu_count() or 1)


class Transport:
    """Any thread may touch it. The layers above register their callbacks before `start`.

    The callbacks run on the I/O thread, so they must not block or run users' code.
    """

    def __init__(
        self,
        listener: Listener,
        peers: Peers,
        credentials: Credentials,
        chunk_bytes: int,
        peer_timeout: float,
        direct_copy: bool,
    ) -> None:
        self.peers = peers
        self.chunk_bytes = min(chunk_bytes, MAX_SLOT_BYTES)
        self.handlers: dict[int, Callable[[int, Any], None]] = {}  # by frame kind; they get the sender too
        self.on_unreachable: list[Callable[[int], None]] = []  # a peer is lost, or this worker is closing
        self.on_group_lane: Callable[[bytes, Lane], None]
        self._listener = listener
        self._credentials = credentials
        self._io = LoopThread("rpcdist-io")
        self.loop = self._io.loop
        may_spin = _has_a_core_each(peers)
        self._lingering = Lingering(self.loop, may_spin)
        settings = LaneSettings(self.chunk_bytes, Waiter(may_spin), direct_copy, spare_core=may_spin)
        self._dialer = Dialer(peers, credentials, listener.tls, peer_timeout)
        self.lanes = Lanes(self.loop, peers, self._dialer, settings)
        self._links: dict[int, Link] = {}
        self._lock = threading.Lock()

    def start(self) -> None:
        call_on(self.loop, self._listener.start, self.loop, self._credentials, self._admit, self.lanes.prepare_thread)

    def post(self, peer: int, frame: tuple[Any, ...], alone: bool = False) -> None:
        """Send a frame on the link, after those posted before it. Never blocks; dropped if the peer is lost."""
        (self._links.get(peer) or self.link(peer)).post(pack(frame), alone)

    def link(self, peer: int, dial: bool = True) -> Link:
        with self._lock:
            if link := self._links.get(peer):
                return link
            link = Link(self.loop, partial(self._deliver, peer), partial(self._on_broken, peer), self._lingering)
            self._links[peer] = link
            if self.peers.unreachable(peer):
                link.close()
            elif dial:
                background.submit(partial(self._dial, peer, link))
            return link

    def lose(self, reasons: dict[int, str]) -> None:
        """On the I/O thread: mark workers lost and refuse their frames, in one step."""
        peers = self.peers
        if peers.rank in reasons:  # the job goes on without this worker, so nobody is left to it
            reasons = dict.fromkeys(range(len(peers.infos)), "this worker was dropped") | reasons
        for rank in reasons.keys() - peers.lost.keys():
            if link := self._links.get(rank):
                link.read_rest()
        fresh = {rank: reason for rank, reason in reasons.items() if not peers.unreachable(rank)}
        peers.mark_lost(fresh)
        for rank in fresh:
            self._cut_off(rank)

    def close(self) -> None:
        """Fail whatever still waits for a peer, and end the I/O thread."""
        call_on(self.loop, self._close)
        self._io.stop()

    def disown(self, more_served: Iterable[Any], more_dialed: Iterable[Any]) -> None:
        """In a forked child: let go of the parent's connections. Takes no lock, as its holder may be gone."""
        self.peers.closed = self.peers.forked = True
        self.lanes.disown()
        cut_sockets({*self._listener.served, *more_served}, {*self._dialer.dialed, *more_dialed})

    def traffic(self) -> tuple[int, int]:
        sent, received = self.lanes.traffic()
        with self._lock:
            for link in self._links.values():
                sent += link.bytes_sent
                received += link.bytes_received
        return sent, received

    def _close(self) -> None:
        live = self.peers.live()
        self.peers.close()
        self._listener.stop()
        self.lanes.serve(None)
        for rank in live:
            self._cut_off(rank)

    def _cut_off(self, peer: int) -> None:
        self.link(peer).close()
        for callback in self.on_unreachable:
            callback(peer)
        self.lanes.abort(peer)

    def _deliver(self, peer: int, frame: Any) -> None:
        if not self.peers.unreachable(peer):
            self.handlers[frame[0]](peer, frame)

    def _on_broken(self, peer: int) -> None:
        self.peers.accuse(peer, f"its connection to {self.peers.infos[self.peers.rank]} broke")

    def _dial(self, peer: int, link: Link) -> None:
        try:
            lane = self.lanes.dial(peer, LINK, math.inf)
        except LaneClosed:
            return  # the peer is accused already, or lost
        except RpcdistError as error:
            self.peers.accuse(peer, str(error))
            return
        self.lanes.forget(lane)
        if not call_on(self.loop, link.attach, lane.sock, bytes(lane.unread)):
            lane.close()

    def _admit(self, sock: Connection, peer: int, purpose: bytes) -> None:
        try:
            lane = self.lanes.wrap(sock, peer)
        except LaneClosed:
            return
        if purpose == LINK:
            self.lanes.forget(lane)
            self.link(peer, dial=False).attach(sock, b"")
        elif purpose == LANE:
            self.lanes.serve(lane)
        else:
            self.on_group_lane(purpose, lane)
