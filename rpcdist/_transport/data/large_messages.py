"""Payloads that are too large for a link. The frame carries an offer, and the receiver pulls it over a lane.

The receiver pulls only when it is ready to use the payload, so a queue of large calls takes no memory there,
and a call that is dropped from the queue moves no bytes.
"""

import itertools
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from rpcdist._base.errors import OverloadedError, PayloadTooLargeError, RpcdistError
from rpcdist._runtime.future import Future
from rpcdist._transport.data.channel import Lane, LaneClosed
from rpcdist._transport.data.paths.cma import run_pieces
from rpcdist._transport.transport import Transport
from rpcdist._wire import frame_types
from rpcdist._wire.buffers.view import Span, runs
from rpcdist._wire.frames import pack, unpack
from rpcdist._wire.payload import INLINE_BYTES, Layout, Payload, Received, allocate, check_size, extents

T = TypeVar("T")

Body = Received | int

BUSY_SECONDS = 0.05


class Withdrawn(RpcdistError):
    """The sender took its offer back, or its lane broke, before all of the payload had arrived."""

    def __str__(self) -> str:
        return "The transfer was cut short."


class Busy(Exception):
    """The sender's system gives it no thread for a lane. The offer stands, and none of it has moved."""


@dataclass
class _Offer:
    peer: int
    payload: Payload
    taken: Future[bool] | None
    advance: Callable[[int], None] | None
    lane: Lane | None = None


def send_on_lane(lane: Lane, header: tuple[Any, ...], payload: Payload) -> None:
    """Send a frame that ends with a body and a layout, of which one is None, and then any pieces."""
    if payload.nbytes < INLINE_BYTES:
        lane.send_frame(pack((*header, payload.inline(), None)))
    else:
        lane.send_frame(pack((*header, None, payload.layout())))
        _send_pieces(lane, payload)


def _send_pieces(lane: Lane, payload: Payload, advance: Callable[[int], None] | None = None) -> None:
    for span, start, stop in runs(payload.spans(), lane.chunk_bytes, run_pieces(lane.chunk_bytes)):
        lane.send_span(span, start, stop)
        lane.flush()
        if advance:
            advance(stop - start)


class Parcels:
    """Any thread may touch it."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._peers = transport.peers
        self._limit = self._peers.members[self._peers.rank].max_message_bytes
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._offers: dict[int, _Offer] = {}
        transport.handlers[frame_types.DECLINE] = lambda peer, frame: self.withdraw(frame[1])
        transport.lanes.handlers[frame_types.PULL] = self._on_pull
        transport.on_unreachable.append(self._on_unreachable)

    # The sender's side

    def check(self, peer: int, payload: Payload) -> None:
        member = self._peers.members[peer]
        check_size(payload.nbytes, member.max_message_bytes, member.info)

    def wrap(
        self,
        peer: int,
        payload: Payload,
        taken: Future[bool] | None = None,
        advance: Callable[[int], None] | None = None,
    ) -> Body:
        """The body for a link frame.

        For an offer, `advance` is told the bytes as they go, and `taken` whether the payload went out whole.
        """
        if payload.nbytes < INLINE_BYTES:
            return payload.inline()
        number = next(self._numbers)
        with self._lock:
            self._offers[number] = _Offer(peer, payload, taken, advance)
        if self._peers.unreachable(peer):
            self.withdraw(number)
        return number

    def withdraw(self, number: int) -> None:
        """Once this returns, no more of the payload's memory reaches the peer."""
        with self._lock:
            offer = self._offers.pop(number, None)
            if offer and offer.lane:
                offer.lane.abort()
        if offer and offer.taken:
            offer.taken._settle(False)

    def _on_pull(self, lane: Lane, frame: Any) -> None:
        _, number = frame
        with self._lock:
            offer = self._offers.get(number)
            if offer and not offer.lane:
                offer.lane = lane
        if not offer or offer.lane is not lane:
            lane.send_frame(pack(None))
            return
        try:
            lane.send_frame(pack(offer.payload.layout()))
            _send_pieces(lane, offer.payload, offer.advance)
            with self._lock:
                whole = self._offers.pop(number, None) is not None
            # Until this frame the lane may be aborted, so the receiver must not use it for anything else.
            lane.send_frame(pack(whole))
            lane.flush()
        except BaseException:
            self.withdraw(number)
            if offer.taken:
                offer.taken._settle(False)
            raise
        if offer.taken:
            offer.taken._settle(True)

    def _on_unreachable(self, peer: int) -> None:
        with self._lock:
            numbers = [number for number, offer in self._offers.items() if offer.peer == peer]
        for number in numbers:
            self.withdraw(number)

    # The receiver's side

    def decline(self, peer: int, body: Body) -> None:
        if isinstance(body, int):
            self._transport.post(peer, (frame_types.DECLINE, body))

    def fetch(self, peer: int, number: int, is_wanted: Callable[[], bool]) -> Received:
        """`pull` into new memory. Waits for a busy sender while `is_wanted()`, and then raises Withdrawn."""
        while True:
            try:
                return self.pull(peer, number, self.receive)
            except Busy:
                time.sleep(BUSY_SECONDS)
            if not is_wanted():
                self.decline(peer, number)
                raise Withdrawn

    def pull(self, peer: int, number: int, receive: Callable[[Lane, Layout], T]) -> T:
        """Raises Withdrawn, Busy, or the error for an unreachable peer."""
        # A lane also breaks when the offer is withdrawn midway. Asking again tells that from a lost peer.
        for _ in range(2):
            try:
                return self._pull_once(peer, number, receive)
            except LaneClosed:
                continue
            except Busy:
                raise
            except BaseException:
                self.decline(peer, number)
                raise
        raise self._peers.verdict(peer)

    def _pull_once(self, peer: int, number: int, receive: Callable[[Lane, Layout], T]) -> T:
        lanes = self._transport.lanes
        try:
            lane = lanes.borrow(peer, math.inf)
        except OverloadedError:  # which would say that nothing ran; and the payload is not to be lost
            raise Busy from None
        try:
            lane.send_frame(pack((frame_types.PULL, number)))
            layout = unpack(lane.receive_frame())
            if layout is None:
                raise Withdrawn
            result = receive(lane, layout)
            if not unpack(lane.receive_frame()):
                raise Withdrawn
        except BaseException:
            lanes.discard(lane)
            raise
        lanes.give_back(lane)
        return result

    def receive(self, lane: Lane, layout: Layout) -> Received:
        """Read a payload's pieces into their final memory. If there is none, the lane still stays in step."""
        try:
            received, spans = allocate(layout, self._limit)
        except PayloadTooLargeError:
            for nbytes, itemsize in extents(layout):
                lane.receive_span(Span.discarding(nbytes, itemsize), 0, nbytes)
            raise
        for span in spans:
            lane.receive_span(span, 0, span.nbytes)
        return received
