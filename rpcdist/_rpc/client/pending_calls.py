"""The caller's side of calls that go over the message link and end in a future."""

import itertools
import math
import threading
from asyncio import _get_running_loop
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from rpcdist._base.errors import RpcdistError
from rpcdist._rpc.client.deadlines import Alarm
from rpcdist._rpc.client.flow_control import Window, cost_of, is_exempt
from rpcdist._rpc.codec import is_coroutine_function, load_error, load_result, name_of, timeout_error
from rpcdist._rpc.rref.table import Holding, References
from rpcdist._runtime.blocking import closed_gate, pass_gate
from rpcdist._runtime.future import Deferred, Failure, Future
from rpcdist._runtime.thread_pool import background
from rpcdist._transport.control_channel import FEW_FRAMES
from rpcdist._transport.data.large_messages import Body, Parcels, Withdrawn
from rpcdist._transport.transport import Transport
from rpcdist._wire import frame_types
from rpcdist._wire.payload import Payload, Received
from rpcdist._wire.serialize.exceptions import Report


class _Held(NamedTuple):
    """What a call that waits for credit will send. Its references are pinned until then."""

    body: Body
    cost: int
    target: Holding | None
    created: Holding | None
    arguments: Sequence[Holding]
    gate: threading.Lock  # opens when the wait is over

    def holdings(self) -> list[Holding]:
        return [holding for holding in (self.target, self.created, *self.arguments) if holding]


class Call(Future[Any]):
    """Any thread may touch it. Users get it as a Future, so even what `LinkCalls` uses has a private name."""

    __slots__ = (
        *("_calls", "_id", "_peer", "_func", "_seconds", "_deadline"),
        *("_cost", "_held", "_offer", "_holding", "_creates"),
    )

    def __init__(self, calls: "LinkCalls", call_id: int, peer: int, func: Any, seconds: float) -> None:
        Future.__init__(self)
        self._calls = calls
        self._id = call_id
        self._peer = peer
        self._func = func
        self._seconds = seconds
        self._deadline = math.inf
        self._cost = 0  # the credit that it has taken
        self._held: _Held | None = None
        self._offer: int | None = None
        self._holding: Holding | None = None  # the reference that the call reads or creates
        self._creates = False

    def cancel(self) -> bool:
        if self.done():
            return False
        self._calls.give_up(self, timed_out=False)
        return super().cancel()

    def _subject(self) -> str:
        return f"{name_of(self._func)} on {self._calls.peers.infos[self._peer]}"


class LinkCalls:
    """Any thread may touch it. Whoever takes a call out of `pending` is the one who ends it."""

    def __init__(self, transport: Transport, parcels: Parcels, references: References) -> None:
        self.pending: dict[int, Call] = {}
        self.ids = itertools.count()
        self.started = 0
        self.peers = transport.peers
        self._transport = transport
        self._parcels = parcels
        self._references = references
        self._lock = references.lock  # it also guards held calls, whose frames may name values
        self._windows: list[Window[Call]] = [Window() for _ in self.peers.infos]
        self._alarm = Alarm(transport.loop, self._expire)
        transport.handlers[frame_types.REPLY] = self._on_reply
        transport.on_unreachable.append(self._on_unreachable)

    # Sending

    def start(
        self,
        peer: int,
        func: Any,
        request: Payload,
        seconds: float,
        target: Holding | None = None,
        created: Holding | None = None,
        blocking: bool = False,
    ) -> Call:
        call = Call(self, next(self.ids), peer, func, seconds)
        if target or created:
            call._holding, call._creates = created or target, created is not None
        is_coroutine = is_coroutine_function(func)
        cost = 0 if blocking else cost_of(request.nbytes, is_coroutine)
        window = self._windows[peer]
        try:
            if (window.free <= 0 or window.held) and not blocking and not is_exempt():
                self._hold(call, request, cost, target, created)
                return call
            if call._holding or request.references:
                with self._lock:
                    if target:
                        self._references.check(target)
                    copies = self._references.export(request.references, peer)
                    self._send(call, cost, is_coroutine, target, created, self._enter(call, request), copies)
            else:
                self._send(call, cost, is_coroutine, None, None, self._enter(call, request), ())
            self.arm(call, monotonic() + seconds)
        except BaseException:  # after Ctrl-C, a pending call with no deadline would hold up shutdown for good
            call.cancel()
            raise
        return call

    def _enter(self, call: Call, request: Payload) -> Body:
        body = self._parcels.wrap(call._peer, request)
        if type(body) is int:
            call._offer = body
        self.expect(call)
        return body

    def _send(
        self,
        call: Call,
        cost: int,
        is_coroutine: bool,
        target: Holding | None,
        created: Holding | None,
        body: Body,
        copies: Sequence[Any],
    ) -> None:
        call._cost = cost
        self._windows[call._peer].free -= cost
        frame = (
            frame_types.CALL,
            call._id,
            is_coroutine,
            target and target.value,
            created and created.value,
            body,
            copies,
        )
        self._transport.post(call._peer, frame, len(self.pending) <= FEW_FRAMES)

    def expect(self, call: Call) -> None:
        self.pending[call._id] = call
        self.started += 1

    def arm(self, call: Call, deadline: float) -> None:
        """See to it that a pending call ends, even if no reply comes. Not earlier: CANCEL must follow CALL."""
        call._deadline = deadline
        if self.peers.unreachable(call._peer):
            self._fail(call, self.peers.error(call._peer))
        elif deadline < self._alarm.due:
            self._alarm.set(deadline)

    # Waiting for credit

    def _hold(self, call: Call, request: Payload, cost: int, target: Holding | None, created: Holding | None) -> None:
        """Queue the call. Unless that would block an event loop, wait until it is sent or has ended."""
        window = self._windows[call._peer]
        held = _Held(b"", cost, target, created, request.references, closed_gate())
        with self._lock:
            self._references.pin(held.holdings())
            call._held = held._replace(body=self._enter(call, request))
            window.held[call._id] = call
            self._send_held(window)  # the last reply may have come just now
        self.arm(call, monotonic() + call._seconds)
        if _get_running_loop() is None:
            pass_gate(held.gate, math.inf)

    def _send_held(self, window: Window[Call]) -> None:
        with self._lock:
            while window.held and window.free > 0:
                call = next(iter(window.held.values()))
                assert call._held
                body, cost, target, created, arguments, _ = call._held
                copies = self._references.mint(arguments, call._peer)
                self._send(call, cost, is_coroutine_function(call._func), target, created, body, copies)
                self._unhold(call)

    def _unhold(self, call: Call) -> None:
        with self._lock:
            held, call._held = call._held, None
            if held is not None:
                del self._windows[call._peer].held[call._id]
                self._references.unpin(held.holdings())
                held.gate.release()

    # Ending

    def give_up(self, call: Call, timed_out: bool) -> bool:
        timeout = (name_of(call._func), call._seconds) if timed_out else None
        with self._lock:
            held = call._held
            if not self._take(call):
                return False
            if held is None:
                self._transport.post(call._peer, (frame_types.CANCEL, call._id, timeout, None))
            elif held.created:  # whoever waits for the value must learn that it will not come
                self._transport.post(call._peer, (frame_types.CANCEL, call._id, timeout, held.created.value))
        return True

    def _take(self, call: Call) -> bool:
        if call._offer is not None:
            self._parcels.withdraw(call._offer)  # first, since the user may reuse the memory once the call is done
        call._holding = None
        if self.pending.pop(call._id, None) is None:
            return False
        if call._held is not None:
            self._unhold(call)
        window = self._windows[call._peer]
        window.free += call._cost
        if window.held:
            self._send_held(window)
        return True

    def _fail(self, call: Call, error: Exception) -> None:
        if self._take(call):
            call._settle(self._failure(call, error, str(error)))

    def _failure(self, call: Call, error: Exception | Callable[[], Exception], text: str) -> Failure:
        # When a creating call fails, its reference carries the news. A worker that leaves has given up its calls.
        return Failure(error, None if call._creates or self.peers.closed else f"{call._subject()}: {text}")

    def _on_reply(self, peer: int, frame: Any) -> None:
        _, call_id, report, body, copies = frame
        holdings = self._references.adopt(copies) if copies else ()
        call = self.pending.get(call_id)
        if call is None:
            self._parcels.decline(peer, body)
        elif type(body) is int:
            background.submit(partial(self._pull_reply, call, report, body, holdings))
        else:
            self._finish(call, report, body, holdings)

    def _pull_reply(self, call: Call, report: Report | None, offer: int, holdings: Sequence[Holding]) -> None:
        try:
            received = self._parcels.fetch(call._peer, offer, lambda: call._id in self.pending)
        except Withdrawn:
            if call._id in self.pending:  # a callee takes a reply back only as it leaves
                self._fail(call, self.peers.verdict(call._peer))
        except RpcdistError as error:
            self._fail(call, error)
        else:
            self._finish(call, report, received, holdings)

    def _finish(self, call: Call, report: Report | None, received: Received, holdings: Sequence[Holding]) -> None:
        if (holding := call._holding) and not report:
            holding.ready = True
        if not self._take(call):
            return
        worker = self.peers.infos[call._peer]
        if report is None:
            call._settle(Deferred(partial(load_result, received, holdings, call._func, worker)))
        else:
            error = Deferred(partial(load_error, received, holdings, report, worker))
            call._settle(self._failure(call, error.get, report[2]))

    def _on_unreachable(self, peer: int) -> None:
        with self._lock:  # a call that is about to be held is in `pending` already
            calls = [call for call in self.pending.copy().values() if call._peer == peer]
        for call in reversed(calls):  # the held ones first, so that no returning credit sends them
            self._fail(call, self.peers.error(peer))

    def _expire(self, now: float) -> float:
        calls = self.pending.copy().values()
        for call in reversed(calls):
            if call._deadline <= now:
                error = timeout_error(call._func, self.peers.infos[call._peer], call._seconds, sent=call._held is None)
                if self.give_up(call, timed_out=True):
                    call._settle(self._failure(call, error, str(error)))
        return min((call._deadline for call in calls if call._deadline > now), default=math.inf)
