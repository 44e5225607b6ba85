"""Tracks the calls that go over the control channel, from their sending until their futures end."""

import itertools
import math
import threading
from asyncio import _get_running_loop
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from rpcdist._base.errors import RpcdistError
from rpcdist._rpc.client.deadlines import DeadlineTimer
from rpcdist._rpc.client.flow_control import CreditWindow, bypasses_flow_control, cost_of
from rpcdist._rpc.codec import is_coroutine_function, load_error, load_result, name_of, timeout_error
from rpcdist._rpc.rref.table import RRefHandle, RRefTable
from rpcdist._runtime import promise
from rpcdist._runtime.blocking import new_latch, wait_latch
from rpcdist._runtime.future import Future
from rpcdist._runtime.pools import transfer_pool
from rpcdist._runtime.promise import Deferred, Failure
from rpcdist._transport.control_channel import FEW_FRAMES
from rpcdist._transport.data.large_messages import Body, LargeMessages, TransferCancelled
from rpcdist._transport.transport import Transport
from rpcdist._wire import frame_types
from rpcdist._wire.payload import Payload, Received
from rpcdist._wire.serialize.exceptions import RemoteTraceback


class _Throttled(NamedTuple):
    """What a call that waits for credit will send. Its references are retained until then."""

    body: Body
    cost: int
    target: RRefHandle | None
    created: RRefHandle | None
    arguments: Sequence[RRefHandle]
    latch: threading.Lock  # opens when the call is sent or ends

    def handles(self) -> list[RRefHandle]:
        return [handle for handle in (self.target, self.created, *self.arguments) if handle]


class ClientCall(Future[Any]):
    """Any thread may touch it. Users get it as a Future, so even what `PendingCalls` uses has a private name."""

    __slots__ = (
        *("_calls", "_id", "_peer", "_func", "_seconds", "_deadline", "_metadata"),
        *("_cost", "_throttled", "_message_id", "_handle", "_creates"),
    )

    def __init__(self, calls: "PendingCalls", call_id: int, peer: int, func: Any, seconds: float) -> None:
        Future.__init__(self)
        self._calls = calls
        self._id = call_id
        self._peer = peer
        self._func = func
        self._seconds = seconds
        self._deadline = math.inf
        self._metadata: dict[str, Any] | None = None
        self._cost = 0  # the credit that it has taken
        self._throttled: _Throttled | None = None
        self._message_id: int | None = None
        self._handle: RRefHandle | None = None  # the reference that the call reads or creates
        self._creates = False

    def cancel(self) -> bool:
        if self.done():
            return False
        self._calls.give_up(self, timed_out=False)
        return super().cancel()

    def _subject(self) -> str:
        return f"{name_of(self._func)} on {self._calls.peers.infos[self._peer]}"


class PendingCalls:
    """Any thread may touch it. Whoever takes a call out of `pending` is the one who ends it."""

    def __init__(self, transport: Transport, large_messages: LargeMessages, rrefs: RRefTable) -> None:
        self.pending: dict[int, ClientCall] = {}
        self.ids = itertools.count()
        self.started = 0
        self.peers = transport.peers
        self._transport = transport
        self._large_messages = large_messages
        self._rrefs = rrefs
        self._lock = rrefs.lock  # it also guards throttled calls, whose frames may name values
        self._windows: list[CreditWindow[ClientCall]] = [CreditWindow() for _ in self.peers.infos]
        self._timer = DeadlineTimer(transport.loop, self._expire)

    # Sending

    def start(
        self,
        peer: int,
        func: Any,
        request: Payload,
        seconds: float,
        target: RRefHandle | None = None,
        created: RRefHandle | None = None,
        metadata: dict[str, Any] | None = None,
        blocking: bool = False,
    ) -> ClientCall:
        call = ClientCall(self, next(self.ids), peer, func, seconds)
        if metadata:
            call._metadata = metadata
        if target or created:
            call._handle, call._creates = created or target, created is not None
        is_coroutine = is_coroutine_function(func)
        cost = 0 if blocking else cost_of(request.nbytes, is_coroutine)
        window = self._windows[peer]
        try:
            if (window.free <= 0 or window.throttled) and not blocking and not bypasses_flow_control():
                self._throttle(call, request, cost, target, created)
                return call
            if call._handle or request.handles:
                with self._lock:
                    if target:
                        self._rrefs.check(target)
                    forks = self._rrefs.export(request.handles, peer)
                    self._send(call, cost, is_coroutine, target, created, self._register(call, request), forks)
            else:
                self._send(call, cost, is_coroutine, None, None, self._register(call, request), ())
            self.start_timeout(call, monotonic() + seconds)
        except BaseException:  # after Ctrl-C, a pending call with no deadline would hold up shutdown for good
            call.cancel()
            raise
        return call

    def _register(self, call: ClientCall, request: Payload) -> Body:
        body = self._large_messages.make_body(call._peer, request)
        if type(body) is int:
            call._message_id = body
        self.expect_reply(call)
        return body

    def _send(
        self,
        call: ClientCall,
        cost: int,
        is_coroutine: bool,
        target: RRefHandle | None,
        created: RRefHandle | None,
        body: Body,
        forks: Sequence[Any],
    ) -> None:
        call._cost = cost
        self._windows[call._peer].free -= cost
        target_id, created_id = target and target.value, created and created.value
        frame = (frame_types.CALL, call._id, is_coroutine, target_id, created_id, body, forks, call._metadata)
        self._transport.post(call._peer, frame, len(self.pending) <= FEW_FRAMES)

    def expect_reply(self, call: ClientCall) -> None:
        self.pending[call._id] = call
        self.started += 1

    def start_timeout(self, call: ClientCall, deadline: float) -> None:
        """Make sure that the call ends without a reply too. Post CALL first, so that CANCEL cannot overtake it."""
        call._deadline = deadline
        if self.peers.unreachable(call._peer):
            self._fail(call, self.peers.error(call._peer))
        elif deadline < self._timer.due:
            self._timer.set(deadline)

    # Waiting for credit

    def _throttle(
        self, call: ClientCall, request: Payload, cost: int, target: RRefHandle | None, created: RRefHandle | None
    ) -> None:
        """Queue the call. Unless that would block an event loop, wait until it is sent or has ended."""
        window = self._windows[call._peer]
        throttled = _Throttled(b"", cost, target, created, request.handles, new_latch())
        with self._lock:
            self._rrefs.retain(throttled.handles())
            call._throttled = throttled._replace(body=self._register(call, request))
            window.throttled[call._id] = call
            self._send_throttled(window)  # the last reply may have come just now
        self.start_timeout(call, monotonic() + call._seconds)
        if _get_running_loop() is None:
            wait_latch(throttled.latch, math.inf)

    def _send_throttled(self, window: CreditWindow[ClientCall]) -> None:
        with self._lock:
            while window.throttled and window.free > 0:
                call = next(iter(window.throttled.values()))
                assert call._throttled
                body, cost, target, created, arguments, _ = call._throttled
                forks = self._rrefs.add_forks(arguments, call._peer)
                self._send(call, cost, is_coroutine_function(call._func), target, created, body, forks)
                self._unthrottle(call)

    def _unthrottle(self, call: ClientCall) -> None:
        with self._lock:
            throttled, call._throttled = call._throttled, None
            if throttled is not None:
                del self._windows[call._peer].throttled[call._id]
                self._rrefs.unretain(throttled.handles())
                throttled.latch.release()

    # Ending

    def give_up(self, call: ClientCall, timed_out: bool) -> bool:
        timeout = (name_of(call._func), call._seconds) if timed_out else None
        with self._lock:
            throttled = call._throttled
            if not self._take(call):
                return False
            if throttled is None:
                self._transport.post(call._peer, (frame_types.CANCEL, call._id, timeout, None))
            elif throttled.created:  # whoever waits for the value must learn that it will not come
                self._transport.post(call._peer, (frame_types.CANCEL, call._id, timeout, throttled.created.value))
        return True

    def _take(self, call: ClientCall) -> bool:
        if call._message_id is not None:
            self._large_messages.cancel(call._message_id)  # first: the user may reuse the memory once the call ends
        call._handle = None
        if self.pending.pop(call._id, None) is None:
            return False
        if call._throttled is not None:
            self._unthrottle(call)
        window = self._windows[call._peer]
        window.free += call._cost
        if window.throttled:
            self._send_throttled(window)
        return True

    def _fail(self, call: ClientCall, error: Exception) -> None:
        if self._take(call):
            promise.complete(call, self._failure(call, error, str(error)))

    def _failure(self, call: ClientCall, error: Exception | Callable[[], Exception], text: str) -> Failure:
        # Nothing is logged for a creating call, whose RRef raises the error, or once this worker has left.
        return Failure(error, None if call._creates or self.peers.closed else f"{call._subject()}: {text}")

    def on_reply(self, peer: int, frame: Any) -> None:
        _, call_id, remote_tb, body, forks = frame
        handles = self._rrefs.adopt(forks) if forks else ()
        call = self.pending.get(call_id)
        if call is None:
            self._large_messages.reject(peer, body)
        elif type(body) is int:
            transfer_pool.submit(partial(self._fetch_reply, call, remote_tb, body, handles))
        else:
            self._finish(call, remote_tb, body, handles)

    def _fetch_reply(
        self, call: ClientCall, remote_tb: RemoteTraceback | None, message_id: int, handles: Sequence[RRefHandle]
    ) -> None:
        try:
            received = self._large_messages.fetch(call._peer, message_id, lambda: call._id in self.pending)
        except TransferCancelled:
            if call._id in self.pending:  # a callee cancels a large reply only when it leaves
                self._fail(call, self.peers.report_and_await_failure(call._peer))
        except RpcdistError as error:
            self._fail(call, error)
        else:
            self._finish(call, remote_tb, received, handles)

    def _finish(
        self, call: ClientCall, remote_tb: RemoteTraceback | None, received: Received, handles: Sequence[RRefHandle]
    ) -> None:
        if (handle := call._handle) and not remote_tb:
            handle.ready = True
        if not self._take(call):
            return
        worker = self.peers.infos[call._peer]
        if remote_tb is None:
            promise.complete(call, Deferred(partial(load_result, received, handles, call._func, worker)))
        else:
            error = Deferred(partial(load_error, received, handles, remote_tb, worker))
            promise.complete(call, self._failure(call, error.get, remote_tb[2]))

    def on_unreachable(self, peer: int) -> None:
        with self._lock:  # a call that is about to be throttled is in `pending` already
            calls = [call for call in self.pending.copy().values() if call._peer == peer]
        for call in reversed(calls):  # the throttled ones first, so that no returning credit sends them
            self._fail(call, self.peers.error(peer))

    def _expire(self, now: float) -> float:
        calls = self.pending.copy().values()
        for call in reversed(calls):
            if call._deadline <= now:
                error = timeout_error(call._func, self.peers.infos[call._peer], call._seconds, sent=not call._throttled)
                if self.give_up(call, timed_out=True):
                    promise.complete(call, self._failure(call, error, str(error)))
        return min((call._deadline for call in calls if call._deadline > now), default=math.inf)
