"""`send` and `recv`, which take no part in the order of collectives.

A small message goes eagerly on the control channel. A large one is announced there, and its `recv` fetches it.
"""

import itertools
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from rpcdist._base.errors import GroupBrokenError, RpcdistError, RpcTimeoutError
from rpcdist._collectives.buffers import objects
from rpcdist._collectives.buffers.objects import RecvBuffer
from rpcdist._collectives.buffers.out_buffer import OutBuffer
from rpcdist._collectives.comm.dependencies import Dependencies
from rpcdist._collectives.match_queue import MatchQueue, Message
from rpcdist._collectives.progress_bar import Progress
from rpcdist._collectives.watchdog import Key, Wait
from rpcdist._runtime import promise
from rpcdist._runtime.future import Future
from rpcdist._runtime.pools import operation_pool
from rpcdist._runtime.promise import Deferred, failure
from rpcdist._runtime.timers import unless_done
from rpcdist._transport.data.large_messages import BUSY_SECONDS, SenderBusy, TransferCancelled
from rpcdist._wire import frame_types
from rpcdist._wire.buffers.view import BufferView
from rpcdist._wire.frames import pack
from rpcdist._wire.payload import EAGER_BYTES, Layout


class Address(NamedTuple):
    group: bytes
    peer: int
    tag: int


class _Pending(Future[Any]):
    """A `send` or `recv` that waits for its match. Any thread may touch it."""

    __slots__ = ("_address", "_serial", "_out", "_progress", "_stop", "_overdue")

    def __init__(self, address: Address, serial: int, out: OutBuffer | None, progress: Progress | None) -> None:
        super().__init__()
        self._address = address
        self._serial = serial
        self._out = out
        self._progress = progress
        self._stop: Callable[[_Pending], bool]  # ends the wait, or returns False if it is too late
        self._overdue: RpcdistError | None = None  # an error that came while a fetch could not be stopped
        if progress:
            promise.listen(self, progress.close)

    def cancel(self) -> bool:
        return not self.done() and self._stop(self) and super().cancel()

    def _fail(self, error: RpcdistError) -> None:
        self._overdue = error
        if not self.done() and self._stop(self):
            promise.complete(self, failure(error))

    def _give_up(self, reason: str) -> None:
        self._fail(GroupBrokenError(f"A send or recv cannot finish, since {reason}."))


class PointToPoint:
    """Any thread may touch it."""

    def __init__(self, deps: Dependencies) -> None:
        self._deps = deps
        self._worker_transport = deps.worker_transport
        self._peers = deps.worker_transport.peers
        self._limit = self._peers.members[self._peers.rank].max_message_bytes
        self._lock = threading.RLock()
        self._queues: defaultdict[Address, MatchQueue[_Pending]] = defaultdict(MatchQueue)
        self._pending: set[_Pending] = set()
        self._closed: set[bytes] = set()
        self._serials = itertools.count(-1, -1)  # negative, unlike the sequence numbers of collectives

    def send(self, address: Address, x: Any, seconds: float, progress: Progress | None) -> Future[None]:
        group, peer, tag = address
        large_messages = self._deps.large_messages
        meta, payload, _ = objects.send_buffer(x, self._peers.same_script[peer])
        large_messages.check(peer, payload)
        sending = _Pending(address, next(self._serials), None, progress)
        if error := self._failure_for(address):
            promise.complete(sending, failure(error))
            return sending
        forks = self._deps.rrefs.export(payload.handles, peer)
        if progress and payload.nbytes >= EAGER_BYTES:
            progress.start(payload.nbytes)
        taken: Future[bool] = Future()
        body = large_messages.make_body(peer, payload, taken, progress.advance if progress else None)
        self._worker_transport.post(peer, (frame_types.GROUP_MESSAGE, group, tag, meta, body, forks), True)
        if not isinstance(body, int):
            if progress:
                progress.finish(payload.nbytes)
            promise.complete(sending, None)
            return sending

        def stop(_: _Pending) -> bool:
            large_messages.cancel(body)
            if not taken.done() or taken.value():  # its last byte has left
                return False
            self._worker_transport.post(peer, (frame_types.RETRACT, group, tag, body))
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

    def recv(self, address: Address, out: OutBuffer | None, seconds: float, progress: Progress | None) -> Future[Any]:
        receive = _Pending(address, next(self._serials), out, progress)
        receive._stop = self._stop_receive
        with self._lock:
            self._queues[address].receives.append(receive)
            self._match(address)
        self._track(receive, "recv from", seconds)
        return receive

    def close(self, group: bytes) -> None:
        with self._lock:
            self._closed.add(group)
            for address in [address for address in self._queues if address.group == group]:
                self._match(address)
        self._fail_hopeless()

    # Waiting

    def watched(self) -> Iterator[Wait]:
        for pending in self._pending.copy():
            group, peer, _ = pending._address
            yield Wait((group, pending._serial), [peer], pending._give_up)

    def is_engaged(self, key: Key) -> bool:
        with self._lock:
            waiting = {receive for queue in self._queues.values() for receive in queue.receives}
            return key[1] < 0 and any(p._address.group == key[0] for p in self._pending.copy() - waiting)

    def _track(self, pending: _Pending, what: str, seconds: float) -> None:
        if pending.done():
            return
        self._pending.add(pending)
        promise.listen(pending, partial(self._pending.discard, pending))
        self._deps.watchdog.notice()
        if error := self._failure_for(pending._address):
            pending._fail(error)
        elif seconds < math.inf:
            worker = self._peers.infos[pending._address.peer]
            text = f"{what} {worker} with tag {pending._address.tag} found no match within {seconds:g} s."
            self._fail_later(pending, seconds, RpcTimeoutError(text, timeout=seconds, worker=worker))

    def _fail_later(self, pending: _Pending, seconds: float, error: RpcdistError) -> None:
        loop = self._worker_transport.loop
        unless_done(loop, pending, seconds, lambda: pending._fail(self._failure_for(pending._address) or error))

    def _failure_for(self, address: Address) -> RpcdistError | None:
        if self._peers.unreachable(address.peer):
            return self._peers.error(address.peer)
        return GroupBrokenError("The group is closed.") if address.group in self._closed else None

    def on_unreachable(self, peer: int) -> None:
        self._fail_hopeless()

    def _fail_hopeless(self) -> None:
        for pending in self._pending.copy():
            if error := self._failure_for(pending._address):
                pending._fail(error)

    # Receiving

    def on_message(self, peer: int, frame: Any) -> None:
        _, group, tag, meta, body, forks = frame
        address = Address(group, peer, tag)
        handles = self._deps.rrefs.adopt(forks)
        with self._lock:
            self._queues[address].messages.append(Message(meta, body, handles))
            self._match(address)

    def on_retract(self, peer: int, frame: Any) -> None:
        _, group, tag, body = frame
        address = Address(group, peer, tag)
        with self._lock:
            self._queues[address].retract(body)
            self._match(address)

    def _stop_receive(self, receive: _Pending) -> bool:
        with self._lock:
            receives = self._queues[receive._address].receives
            waiting = receive in receives
            if waiting:
                receives.remove(receive)
            self._match(receive._address)
            return waiting

    def _match(self, address: Address) -> None:
        """Start every receive that has its message. Call this with the lock held, after each change to a queue."""
        queue = self._queues[address]
        while queue.messages and address.group in self._closed:
            self._deps.large_messages.reject(address.peer, queue.messages.pop().body)
        while queue.messages and queue.receives and not queue.is_paused:
            receive, message = queue.receives.popleft(), queue.messages[0]
            if receive._out:
                try:
                    objects.check_fit(message.meta, receive._out)
                except Exception as error:
                    error.add_note("The message is still there for the next recv.")
                    promise.complete(receive, failure(error))
                    continue
            queue.take_message()
            if queue.is_paused:
                operation_pool.submit(partial(self._deliver, queue, receive, message))
            elif receive._out or receive._progress:
                unpack = partial(self._unpack_eager, message, receive._out, receive._progress)
                operation_pool.submit(partial(promise.complete_with, receive, unpack))
            else:
                promise.complete(receive, Deferred(partial(self._unpack_eager, message, None, None)))
        if not (queue.messages or queue.receives or queue.is_paused):
            del self._queues[address]

    def _unpack_eager(self, message: Message, out: OutBuffer | None, progress: Progress | None) -> Any:
        assert not isinstance(message.body, int)
        if progress:
            progress.finish(len(pack(message.body)))
        return RecvBuffer(message.meta, message.body, None, out, self._limit).result(message.handles)

    def _deliver(self, queue: MatchQueue[_Pending], receive: _Pending, message: Message) -> None:
        """Fetch a large message on this thread, and then resume the matching."""
        address, progress, (meta, number, handles) = receive._address, receive._progress, message
        assert isinstance(number, int)

        def get_memory(layout: Layout) -> tuple[RecvBuffer, list[BufferView]]:
            buffer = RecvBuffer(meta, None, layout, receive._out, self._limit)
            if progress:
                progress.start(sum(view.nbytes for view in buffer.views))
            return buffer, buffer.views

        outcome: Any = promise.PENDING
        try:
            advance = progress.advance if progress else None
            outcome = self._deps.large_messages.try_fetch(address.peer, number, get_memory, advance).result(handles)
        except TransferCancelled:
            # The recv is matched again before it can fail, so even an overdue one gets a message that is waiting.
            with self._lock:
                queue.receives.appendleft(receive)
        except SenderBusy:
            # An overdue recv fails before it is matched again, or it would take this same message forever.
            with self._lock:
                queue.put_back(receive)
            self._fail_if_overdue(receive)
            time.sleep(BUSY_SECONDS)  # meanwhile the send and the recv can both be cancelled
        except BaseException as error:
            outcome = failure(error)
        with self._lock:
            queue.resume()
            self._match(address)
        if outcome is promise.PENDING:
            self._fail_if_overdue(receive)
        else:
            promise.complete(receive, outcome)

    def _fail_if_overdue(self, receive: _Pending) -> None:
        if error := receive._overdue or self._failure_for(receive._address):
            receive._fail(error)
