"""`send` and `recv`. A small message rides the link; a large one is offered there, and `recv` pulls it.

They match first in, first out for each group, source and tag, and take no part in the order of collectives.
"""

import itertools
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from rpcdist._base.errors import GroupBrokenError, RpcdistError, RpcTimeoutError
from rpcdist._collectives.buffers import objects
from rpcdist._collectives.buffers.objects import ArrayMeta, RecvBuffer
from rpcdist._collectives.comm.dependencies import Dependencies
from rpcdist._collectives.progress_bar import Progress
from rpcdist._collectives.watchdog import Key, Wait
from rpcdist._runtime import promise
from rpcdist._runtime.future import Future
from rpcdist._runtime.pools import operation_pool
from rpcdist._runtime.promise import Deferred, failure
from rpcdist._runtime.timers import unless_done
from rpcdist._transport.data.channel import DataChannel
from rpcdist._transport.data.large_messages import BUSY_SECONDS, Body, SenderBusy, TransferCancelled
from rpcdist._transport.data.paths.cma import chunks_per_batch
from rpcdist._wire import frame_types
from rpcdist._wire.buffers.view import chunk_batches
from rpcdist._wire.frames import pack
from rpcdist._wire.payload import EAGER_BYTES, Layout


class Address(NamedTuple):
    group: bytes
    peer: int
    tag: int


class _Message(NamedTuple):
    meta: ArrayMeta | None
    body: Body
    handles: list[Any]


class _Pending(Future[Any]):
    """A `send` or `recv` that waits for its match. `_stop` ends the waiting, and is False if it is too late."""

    __slots__ = ("_address", "_serial", "_out", "_progress", "_stop", "_overdue")

    def __init__(self, address: Address, serial: int, out: Any, progress: Progress | None) -> None:
        super().__init__()
        self._address = address
        self._serial = serial
        self._out = out
        self._progress = progress
        self._stop: Callable[[_Pending], bool]
        self._overdue: RpcdistError | None = None  # what it would have failed with, had it not been matched
        if progress:
            promise.listen(self, progress.close)

    def cancel(self) -> bool:
        return not self.done() and self._stop(self) and super().cancel()

    def _fail(self, error: RpcdistError) -> None:
        self._overdue = error
        if not self.done() and self._stop(self):
            promise.complete(self, failure(error))


@dataclass
class _Box:
    """While an offer is pulled, nothing else is matched: if it is withdrawn, its recv gets the next message."""

    messages: deque[_Message] = field(default_factory=deque)
    receives: deque[_Pending] = field(default_factory=deque)
    pulling: bool = False
    pulled: _Message | None = None  # the offer, unless its sender has taken it back since


class PointToPoint:
    """Any thread may touch it."""

    def __init__(self, deps: Dependencies) -> None:
        self._deps = deps
        self._transport = deps.worker_transport
        self._peers = deps.worker_transport.peers
        self._limit = self._peers.members[self._peers.rank].max_message_bytes
        self._lock = threading.RLock()
        self._boxes: defaultdict[Address, _Box] = defaultdict(_Box)
        self._pending: set[_Pending] = set()
        self._closed: set[bytes] = set()
        self._serials = itertools.count(-1, -1)  # negative, unlike the numbers of collectives

    def send(self, address: Address, x: Any, seconds: float, progress: Progress | None) -> Future[None]:
        group, peer, tag = address
        large_messages = self._deps.large_messages
        meta, payload, _ = objects.load(x, self._peers.same_script[peer])
        large_messages.check(peer, payload)
        sending = _Pending(address, next(self._serials), None, progress)
        if error := self._obstacle(address):
            promise.complete(sending, failure(error))
            return sending
        forks = self._deps.rrefs.export(payload.handles, peer)
        if progress and payload.nbytes >= EAGER_BYTES:
            progress.start(payload.nbytes)
        taken: Future[bool] = Future()
        body = large_messages.wrap(peer, payload, taken, progress.advance if progress else None)
        self._transport.post(peer, (frame_types.GROUP_MESSAGE, group, tag, meta, body, forks), True)
        if not isinstance(body, int):
            if progress:
                progress.finish(payload.nbytes)
            promise.complete(sending, None)
            return sending

        def stop(_: _Pending) -> bool:
            large_messages.cancel(body)
            if not taken.done() or taken.value():  # its last byte has left
                return False
            self._transport.post(peer, (frame_types.RETRACT, group, tag, body))
            return True

        def conclude() -> None:
            if taken.value():
                promise.complete(sending, None)
            else:
                # If the receiver died, that is known in a moment, and is the better error.
                refusal = RpcdistError(f"{self._peers.infos[peer]} did not take the message: its recv failed.")
                self._fail_later(sending, 0 if self._peers.unreachable(peer) else 1.0, refusal)

        sending._stop = stop
        self._track(sending, "send to", seconds)
        promise.listen(taken, conclude)
        return sending

    def recv(self, address: Address, out: Any, seconds: float, progress: Progress | None) -> Future[Any]:
        receive = _Pending(address, next(self._serials), out, progress)
        receive._stop = self._stop_receive
        with self._lock:
            self._boxes[address].receives.append(receive)
            self._match(address)
        self._track(receive, "recv from", seconds)
        return receive

    def close(self, group: bytes) -> None:
        with self._lock:
            self._closed.add(group)
            for address in [address for address in self._boxes if address.group == group]:
                while self._boxes[address].messages:
                    self._deps.large_messages.reject(address.peer, self._boxes[address].messages.pop().body)
                self._match(address)
        self._fail_obstructed()

    # Waiting

    def watched(self) -> Iterator[Wait]:
        for pending in self._pending.copy():
            group, peer, _ = pending._address
            yield Wait((group, pending._serial), [peer], partial(_give_up, pending))

    def is_engaged(self, key: Key) -> bool:
        with self._lock:
            waiting = {receive for box in self._boxes.values() for receive in box.receives}
            return key[1] < 0 and any(p._address.group == key[0] for p in self._pending.copy() - waiting)

    def _track(self, pending: _Pending, what: str, seconds: float) -> None:
        if pending.done():
            return
        self._pending.add(pending)
        promise.listen(pending, partial(self._pending.discard, pending))
        self._deps.watchdog.notice()
        if error := self._obstacle(pending._address):
            pending._fail(error)
        elif seconds < math.inf:
            worker = self._peers.infos[pending._address.peer]
            text = f"{what} {worker} with tag {pending._address.tag} found no match within {seconds:g} s."
            self._fail_later(pending, seconds, RpcTimeoutError(text, timeout=seconds, worker=worker))

    def _fail_later(self, pending: _Pending, seconds: float, error: RpcdistError) -> None:
        unless_done(
            self._transport.loop, pending, seconds, lambda: pending._fail(self._obstacle(pending._address) or error)
        )

    def _obstacle(self, address: Address) -> RpcdistError | None:
        if self._peers.unreachable(address.peer):
            return self._peers.error(address.peer)
        return GroupBrokenError("The group is closed.") if address.group in self._closed else None

    def on_unreachable(self, peer: int) -> None:
        self._fail_obstructed()

    def _fail_obstructed(self) -> None:
        for pending in self._pending.copy():
            if error := self._obstacle(pending._address):
                pending._fail(error)

    # Receiving

    def on_message(self, peer: int, frame: Any) -> None:
        _, group, tag, meta, body, forks = frame
        address = Address(group, peer, tag)
        handles = self._deps.rrefs.adopt(forks)
        with self._lock:
            if group in self._closed:
                self._deps.large_messages.reject(peer, body)
            else:
                self._boxes[address].messages.append(_Message(meta, body, handles))
            self._match(address)

    def on_retract(self, peer: int, frame: Any) -> None:
        _, group, tag, body = frame
        address = Address(group, peer, tag)
        with self._lock:
            box = self._boxes[address]
            box.messages = deque(message for message in box.messages if message.body != body)
            if box.pulled and box.pulled.body == body:
                box.pulled = None
            self._match(address)

    def _stop_receive(self, receive: _Pending) -> bool:
        with self._lock:
            receives = self._boxes[receive._address].receives
            waiting = receive in receives
            if waiting:
                receives.remove(receive)
            self._match(receive._address)
            return waiting

    def _match(self, address: Address) -> None:
        box = self._boxes[address]
        while box.messages and box.receives and not box.pulling:
            receive, message = box.receives.popleft(), box.messages[0]
            if receive._out is not None:
                try:
                    objects.check_fit(message.meta, receive._out)
                except Exception as error:
                    error.add_note("The message is still there for the next recv.")
                    promise.complete(receive, failure(error))
                    continue
            box.messages.popleft()
            if isinstance(message.body, int):
                box.pulling, box.pulled = True, message
            if box.pulling or receive._out is not None or receive._progress:
                operation_pool.submit(partial(self._complete, receive, message))
            else:
                promise.complete(receive, Deferred(partial(self._open, message, None, None)))
        if not box.messages and not box.receives and not box.pulling:
            del self._boxes[address]

    def _complete(self, receive: _Pending, message: _Message) -> None:
        outcome, withdrawn = None, False
        try:
            outcome = self._open(message, receive._out, receive)
        except TransferCancelled:  # its send gave up, so this recv waits for the next
            withdrawn = True
        except SenderBusy:
            self._match_again_later(receive)
            return
        except BaseException as failed:
            outcome = failure(failed)
        if isinstance(message.body, int):
            with self._lock:
                box = self._boxes[receive._address]
                box.pulling, box.pulled = False, None
                if withdrawn:
                    box.receives.appendleft(receive)
                self._match(receive._address)
        if not withdrawn:
            promise.complete(receive, outcome)
        elif error := receive._overdue or self._obstacle(receive._address):
            receive._fail(error)

    def _match_again_later(self, receive: _Pending) -> None:
        """The message has not begun to arrive, so both wait in the box, where either may still give up."""
        address = receive._address
        with self._lock:
            box = self._boxes[address]
            box.receives.appendleft(receive)
            message, box.pulled = box.pulled, None
            if message and address.group in self._closed:
                self._deps.large_messages.reject(address.peer, message.body)
            elif message:
                box.messages.appendleft(message)
        if error := receive._overdue or self._obstacle(address):
            receive._fail(error)
        time.sleep(BUSY_SECONDS)
        with self._lock:
            box.pulling = False
            self._match(address)

    def _open(self, message: _Message, out: Any, receive: _Pending | None) -> Any:
        meta, body, handles = message
        progress = receive._progress if receive else None
        if not isinstance(body, int):
            if progress:
                progress.finish(len(pack(body)))
            return RecvBuffer(meta, body, None, out, self._limit).open(handles)

        def fill(channel: DataChannel, layout: Layout) -> RecvBuffer:
            delivery = RecvBuffer(meta, None, layout, out, self._limit)
            if progress:
                progress.start(sum(view.nbytes for view in delivery.views))
            for view, start, stop in chunk_batches(
                delivery.views, channel.chunk_bytes, chunks_per_batch(channel.chunk_bytes)
            ):
                channel.receive_into(view, start, stop)
                if progress:
                    progress.advance(stop - start)
            return delivery

        assert receive is not None
        return self._deps.large_messages.fetch_into(receive._address.peer, body, fill).open(handles)


def _give_up(pending: _Pending, reason: str) -> None:
    pending._fail(GroupBrokenError(f"A send or recv cannot finish, since {reason}."))
