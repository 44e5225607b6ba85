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
from rpcdist._runtime import promise
from rpcdist._runtime.future import Future
from rpcdist._transport.data.channel import ChannelClosed, DataChannel
from rpcdist._transport.data.paths.cma import chunks_per_batch
from rpcdist._transport.transport import Transport
from rpcdist._wire import frame_types
from rpcdist._wire.buffers.view import BufferView, chunk_batches
from rpcdist._wire.frames import pack, unpack
from rpcdist._wire.payload import EAGER_BYTES, Layout, Payload, Received, allocate, check_size, extents

T = TypeVar("T")

Body = Received | int

BUSY_SECONDS = 0.05


class TransferCancelled(RpcdistError):
    """The sender took its offer back, or its lane broke, before all of the payload had arrived."""

    def __str__(self) -> str:
        return "The transfer was cut short."


class SenderBusy(Exception):
    """The sender's system gives it no thread for a lane. The offer stands, and none of it has moved."""


@dataclass
class _Announced:
    peer: int
    payload: Payload
    taken: Future[bool] | None
    advance: Callable[[int], None] | None
    channel: DataChannel | None = None


def send_payload(channel: DataChannel, header: tuple[Any, ...], payload: Payload) -> None:
    """Send a frame that ends with a body and a layout, of which one is None, and then any pieces."""
    if payload.nbytes < EAGER_BYTES:
        channel.send_frame(pack((*header, payload.eager(), None)))
    else:
        channel.send_frame(pack((*header, None, payload.layout())))
        _send_chunks(channel, payload)


def _send_chunks(channel: DataChannel, payload: Payload, advance: Callable[[int], None] | None = None) -> None:
    for view, start, stop in chunk_batches(payload.views(), channel.chunk_bytes, chunks_per_batch(channel.chunk_bytes)):
        channel.send_view(view, start, stop)
        channel.flush()
        if advance:
            advance(stop - start)


class LargeMessages:
    """Any thread may touch it."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._peers = transport.peers
        self._limit = self._peers.members[self._peers.rank].max_message_bytes
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._offers: dict[int, _Announced] = {}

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
        if payload.nbytes < EAGER_BYTES:
            return payload.eager()
        number = next(self._numbers)
        with self._lock:
            self._offers[number] = _Announced(peer, payload, taken, advance)
        if self._peers.unreachable(peer):
            self.cancel(number)
        return number

    def cancel(self, number: int) -> None:
        """Once this returns, no more of the payload's memory reaches the peer."""
        with self._lock:
            message = self._offers.pop(number, None)
            if message and message.channel:
                message.channel.abort()
        if message and message.taken:
            promise.complete(message.taken, False)

    def on_reject(self, peer: int, frame: Any) -> None:
        self.cancel(frame[1])

    def on_fetch(self, channel: DataChannel, frame: Any) -> None:
        _, number = frame
        with self._lock:
            message = self._offers.get(number)
            if message and not message.channel:
                message.channel = channel
        if not message or message.channel is not channel:
            channel.send_frame(pack(None))
            return
        try:
            channel.send_frame(pack(message.payload.layout()))
            _send_chunks(channel, message.payload, message.advance)
            with self._lock:
                whole = self._offers.pop(number, None) is not None
            # Until this frame the lane may be aborted, so the receiver must not use it for anything else.
            channel.send_frame(pack(whole))
            channel.flush()
        except BaseException:
            self.cancel(number)
            if message.taken:
                promise.complete(message.taken, False)
            raise
        if message.taken:
            promise.complete(message.taken, True)

    def on_unreachable(self, peer: int) -> None:
        with self._lock:
            numbers = [number for number, message in self._offers.items() if message.peer == peer]
        for number in numbers:
            self.cancel(number)

    # The receiver's side

    def reject(self, peer: int, body: Body) -> None:
        if isinstance(body, int):
            self._transport.post(peer, (frame_types.REJECT, body))

    def fetch(self, peer: int, number: int, is_wanted: Callable[[], bool]) -> Received:
        """`fetch_into` into new memory. Waits for a busy sender while `is_wanted()`, and then raises Withdrawn."""
        while True:
            try:
                return self.fetch_into(peer, number, self.receive)
            except SenderBusy:
                time.sleep(BUSY_SECONDS)
            if not is_wanted():
                self.reject(peer, number)
                raise TransferCancelled

    def fetch_into(self, peer: int, number: int, receive: Callable[[DataChannel, Layout], T]) -> T:
        """Raises Withdrawn, Busy, or the error for an unreachable peer."""
        # A lane also breaks when the offer is withdrawn midway. Asking again tells that from a lost peer.
        for _ in range(2):
            try:
                return self._fetch_once(peer, number, receive)
            except ChannelClosed:
                continue
            except SenderBusy:
                raise
            except BaseException:
                self.reject(peer, number)
                raise
        raise self._peers.report_and_await_failure(peer)

    def _fetch_once(self, peer: int, number: int, receive: Callable[[DataChannel, Layout], T]) -> T:
        channels = self._transport.channels
        try:
            channel = channels.acquire(peer, math.inf)
        except OverloadedError:  # which would say that nothing ran; and the payload is not to be lost
            raise SenderBusy from None
        try:
            channel.send_frame(pack((frame_types.FETCH, number)))
            layout = unpack(channel.receive_frame())
            if layout is None:
                raise TransferCancelled
            result = receive(channel, layout)
            if not unpack(channel.receive_frame()):
                raise TransferCancelled
        except BaseException:
            channels.discard(channel)
            raise
        channels.release(channel)
        return result

    def receive(self, channel: DataChannel, layout: Layout) -> Received:
        """Read a payload's pieces into their final memory. If there is none, the lane still stays in step."""
        try:
            received, views = allocate(layout, self._limit)
        except PayloadTooLargeError:
            for nbytes, itemsize in extents(layout):
                channel.receive_into(BufferView.discarding(nbytes, itemsize), 0, nbytes)
            raise
        for view in views:
            channel.receive_into(view, 0, view.nbytes)
        return received
