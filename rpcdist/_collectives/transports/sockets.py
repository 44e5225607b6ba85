"""The native backend: a communicator has its own data channel to each member that it talks to.

On one host, the channel's large chunks bypass its socket: see `_transport/data/paths/`.
"""

import socket
from array import array
from collections.abc import Collection
from typing import Any

from rpcdist._collectives.transports.base import AwaitArrival
from rpcdist._transport.data.channel import ChannelClosed, DataChannel
from rpcdist._transport.local_failure import is_from_signal_handler
from rpcdist._transport.transport import Transport
from rpcdist._wire.buffers.view import BufferView
from rpcdist._wire.frames import LENGTH

_ZERO_COPY_FROM_CHUNKS = 32  # from here on, saving a copy is worth the completion barriers

# In a group of more members, one gather must not leave its root with a channel to each for good.
_MOST_MEMBERS_KEPT = 16
_PERIOD_COLLECTIVES = 256


class SocketTransport:
    """See `CollectiveTransport`. Of each pair, the lower rank dials."""

    completion_barriers = 2  # one proves that every zero-copy send was read, and one that nobody had given up

    def __init__(
        self, transport: Transport, comm_id: bytes, members: tuple[int, ...], await_arrival: AwaitArrival
    ) -> None:
        self._pool = transport.channels
        self._rank = transport.peers.rank
        self._comm_id = comm_id
        self._await_arrival = await_arrival
        self._channels: dict[int, DataChannel] = {}
        self._owned: list[DataChannel] = []  # those, and any that an engine has taken over
        self._closes_unused = len(members) > _MOST_MEMBERS_KEPT
        self._period = 0
        self._used: set[int] = set()  # the peers of this period
        self.engine: Any = None  # it is aborted and closed along with the channels
        self._busy: set[DataChannel] = set()
        self._unreleased: list[DataChannel] = []
        self._resources: dict[type, Any] = {}
        self._aborted = False
        self._all_local = all(map(transport.peers.is_local, members))
        self.window = 1 if self._all_local else 4  # over shm, a deep window would only push chunks out of the cache
        # Zero-copy sends are splices into TCP sockets, so a group on one host has none.
        can_zero_copy = not self._all_local and transport.peers.allow_zero_copy(members)
        self.zero_copy_from = _ZERO_COPY_FROM_CHUNKS * transport.chunk_bytes if can_zero_copy else None

    def begin(self, peers: Collection[int], deadline: float) -> None:
        channels = self._channels
        self._used.update(peers)
        for peer in peers:
            if peer not in channels:
                self._connect(peers, deadline)
            channels[peer].deadline = deadline

    def _connect(self, peers: Collection[int], deadline: float) -> None:
        # Dial first: that needs only the peer's I/O thread, so no two members wait for each other.
        for peer in sorted(set(peers) - self._channels.keys(), reverse=True):
            if peer > self._rank:
                channel = self._pool.dial(peer, self._comm_id, deadline, self._owned)
            else:
                channel = self._await_arrival(peer, deadline, self._owned)
            channel.busy, channel.resources = self._busy, self._resources
            self._channels[peer] = channel
            if self._aborted:
                raise ChannelClosed(peer)

    def close_unused(self, seq: int) -> None:
        """Close the channels that a whole period did not use. Both ends count collectives, and so need no message."""
        if not self._closes_unused or (period := seq // _PERIOD_COLLECTIVES) == self._period:
            return
        for peer in self._channels.keys() - (self._used if period == self._period + 1 else ()):
            channel = self._channels.pop(peer)
            self._pool.discard(channel)
            self._owned.remove(channel)
        self._period, self._used = period, set()

    def chunks_per_batch(self, peer: int) -> int:
        # A network must not sit idle while a long batch is prepared.
        return max([path.batch_chunks for path in self._channels[peer].paths.values()]) if self._all_local else 1

    def send_frame(self, peer: int, data: bytes) -> None:
        self._channels[peer].send_frame(data)

    def receive_frame(self, peer: int) -> memoryview:
        return self._channels[peer].receive_frame()

    def send(self, peer: int, view: BufferView, start: int, stop: int, zero_copy: bool = False) -> None:
        self._channels[peer].send_view(view, start, stop, zero_copy)

    def receive(self, peer: int, view: BufferView, start: int, stop: int) -> None:
        self._channels[peer].receive_into(view, start, stop)

    def receive_view(self, peer: int, scratch: memoryview) -> memoryview:
        channel = self._channels[peer]
        chunk = channel.receive_view(scratch)
        if chunk is not scratch:
            self._unreleased.append(channel)
        return chunk

    def release_views(self) -> None:
        while self._unreleased:
            self._unreleased.pop().release_view()

    def flush(self, keep: int = 0) -> None:
        if self._busy:
            # A chunk that is partly sent takes up to two entries of a send queue.
            next(iter(self._busy)).flush(keep and keep + 1)
        while self._resources and not keep:
            self._resources.popitem()[1].close()

    # For the start of an engine. Each needs `begin` first.

    def kind(self) -> str:
        """Return "unix" if all the channels are Unix sockets, and otherwise "tls" or "tcp"."""
        socks = [channel.sock for channel in self._channels.values()]
        families = {sock.family if isinstance(sock, socket.socket) else None for sock in socks}
        return "tls" if None in families else "unix" if families == {socket.AF_UNIX} else "tcp"

    def descriptor(self, peer: int) -> int:
        return self._channels[peer].sock.fileno()

    def pass_descriptor(self, to: int, source: int, held: "array[int]") -> None:
        """Send `to` the first descriptor in `held`, if there is one, and add any that `source` sends."""
        sock, frame = self._channels[to].sock, LENGTH.pack(0)
        assert isinstance(sock, socket.socket)
        self.flush()
        try:
            is_sent = bool(held) and socket.send_fds(sock, [frame], held[:1], socket.MSG_NOSIGNAL)
        except OSError as error:
            if is_from_signal_handler(error):
                raise
            is_sent = False
        if not is_sent:
            self.send_frame(to, b"")
        self.receive_frame(source)
        received = self._channels[source].received_fds
        held += received
        del received[:]

    def give_up_channels(self) -> list[DataChannel]:
        """Leave the channels to the engine, and close them only after it. `begin` makes new ones if it needs any."""
        channels = list(self._channels.values())
        self._channels.clear()
        return channels

    def abort(self) -> None:
        self._aborted = True
        if self.engine:
            self.engine.abort()
        for channel in self._channels.copy().values():
            channel.abort()

    def close(self) -> None:
        if self.engine:
            self.engine.close()
        while self._resources:
            self._resources.popitem()[1].close()
        self._channels.clear()
        while self._owned:
            self._pool.discard(self._owned[-1])
            del self._owned[-1]
