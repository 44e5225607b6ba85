"""The native backend: a team has a lane of its own to each member that it talks to."""

from collections.abc import Collection

from rpcdist._collectives.transports.base import AwaitArrival
from rpcdist._transport.data.channel import Lane, LaneClosed
from rpcdist._transport.data.paths import cma
from rpcdist._transport.data.paths.splice import PagePipe
from rpcdist._transport.transport import Transport
from rpcdist._wire.buffers.view import Span

_PIN_FROM_CHUNKS = 32  # from here on, saving a copy is worth the closing rounds


class NativeCarrier:
    """See `Carrier`. Of each pair, the lower rank dials."""

    closing_rounds = 2  # the first shows that all has been read, and the second that no member had given up by then

    def __init__(
        self, transport: Transport, team_id: bytes, members: tuple[int, ...], await_arrival: AwaitArrival
    ) -> None:
        self._source = transport.lanes
        self._rank = transport.peers.rank
        self._team_id = team_id
        self._await_arrival = await_arrival
        self._lanes: dict[int, Lane] = {}
        self._busy: set[Lane] = set()
        self._borrowed: list[Lane] = []
        self._pipe: PagePipe | None = None
        self._aborted = False
        self._all_local = all(map(transport.peers.is_local, members))
        self.window = 1 if self._all_local else 4  # in rings, a deep window would only push pieces out of the cache
        can_pin = not self._all_local and transport.peers.allow_pinning(members)
        self.pin_from = _PIN_FROM_CHUNKS * transport.chunk_bytes if can_pin else None

    def begin(self, peers: Collection[int], deadline: float) -> None:
        lanes = self._lanes
        for peer in peers:
            if peer not in lanes:
                self._connect(peers, deadline)
            lanes[peer].deadline = deadline

    def _connect(self, peers: Collection[int], deadline: float) -> None:
        # Dial first: that needs only the peer's I/O thread, so no two members wait for each other.
        for peer in sorted(set(peers) - self._lanes.keys(), reverse=True):
            if peer > self._rank:
                lane = self._source.dial(peer, self._team_id, deadline)
            else:
                lane = self._await_arrival(peer, deadline)
            lane.busy = self._busy
            self._lanes[peer] = lane
            if self._aborted:
                raise LaneClosed(peer)

    def run_pieces(self, peer: int) -> int:
        # Loans want long runs. Rings want the two ends in step, and a network must not be left idle for a run.
        lane = self._lanes[peer]
        return cma.run_pieces(lane.chunk_bytes) if self._all_local and lane.backlog.lends else 1

    def send_frame(self, peer: int, data: bytes) -> None:
        self._lanes[peer].send_frame(data)

    def receive_frame(self, peer: int) -> memoryview:
        return self._lanes[peer].receive_frame()

    def send(self, peer: int, span: Span, start: int, stop: int, pin: bool = False) -> None:
        if pin:
            self._pipe = self._pipe or PagePipe()
            self._lanes[peer].send_pinned(span, start, stop, self._pipe)
        else:
            self._lanes[peer].send_span(span, start, stop)

    def receive(self, peer: int, span: Span, start: int, stop: int) -> None:
        self._lanes[peer].receive_span(span, start, stop)

    def borrow(self, peer: int, scratch: memoryview) -> memoryview:
        lane = self._lanes[peer]
        piece = lane.borrow_piece(scratch)
        if piece is not scratch:
            self._borrowed.append(lane)
        return piece

    def release(self) -> None:
        while self._borrowed:
            self._borrowed.pop().return_piece()

    def flush(self, keep: int = 0) -> None:
        if self._busy:
            # A piece that is partly sent takes up to two entries of a backlog.
            next(iter(self._busy)).flush(keep and keep + 1)
        if self._pipe and not keep:
            self._close_pipe()

    def _close_pipe(self) -> None:
        pipe, self._pipe = self._pipe, None
        if pipe:
            pipe.close()

    def abort(self) -> None:
        self._aborted = True
        for lane in self._lanes.copy().values():
            lane.abort()

    def close(self) -> None:
        self._close_pipe()
        while self._lanes:
            self._source.discard(self._lanes.popitem()[1])
