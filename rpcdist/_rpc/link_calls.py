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
from rpcdist._rpc.alarm import Alarm
from rpcdist._rpc.credits import Window, cost_of, is_exempt
from rpcdist._rpc.references import Holding, References
from rpcdist._rpc.requests import is_coroutine_function, load_error, load_result, name_of, timeout_error
from rpcdist._runtime.blocking import closed_gate, pass_gate
from rpcdist._runtime.future import Deferred, Failure, Future
from rpcdist._runtime.pool import background
from rpcdist._transport.link import FEW_FRAMES
from rpcdist._transport.parcels import Body, Parcels, Withdrawn
from rpcdist._transport.transport import Transport
from rpcdist._wire import kinds
from rpcdist._wire.exceptions import Report
from rpcdist._wire.payload import Payload, Received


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
    """Any thread may touch it."""

    __slots__ = ("calls", "id", "peer", "func", "seconds", "deadline", "cost", "held", "offer", "holding", "creates")

    def __init__(self, calls: "LinkCalls", call_id: int, peer: int, func: Any, seconds: float) -> None:
        Future.__init__(self)
        self.calls = calls
        self.id = call_id
        self.peer = peer
        self.func = func
        self.seconds = seconds
        self.deadline = math.inf
        self.cost = 0  # the credit that it has taken
        self.held: _Held | None = None
        self.offer: int | None = None
        self.holding: Holding | None = None  # the reference that the call reads or creates
        self.creates = False

    def cancel(self) -> bool:
        if self.done():
            return False
        self.calls.give_up(self, timed_out=False)
        return super().cancel()

    def _subject(self) -> str:
        return f"{name_of(self.func)} on {self.calls.peers.infos[self.peer]}"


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
        transport.handlers[kinds.REPLY] = self._on_reply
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
            call.holding, call.creates = created or target, created is not None
        is_coroutine = is_coroutine_function(func)
        cost = 0 if blocking else cost_of(request.nbytes, is_coroutine)
        window = self._windows[peer]
        try:
            if (window.free <= 0 or window.held) and not blocking and not is_exempt():
                self._hold(call, request, cost, target, created)
                return call
            if call.holding or request.references:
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
        body = self._parcels.wrap(call.peer, request)
        if type(body) is int:
            call.offer = body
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
        call.cost = cost
        self._windows[call.peer].free -= cost
        frame = (kinds.CALL, call.id, is_coroutine, target and target.value, created and created.value, body, copies)
        self._transport.post(call.peer, frame, len(self.pending) <= FEW_FRAMES)

    def expect(self, call: Call) -> None:
        self.pending[call.id] = call
        self.started += 1

    def arm(self, call: Call, deadline: float) -> None:
        """See to it that a pending call ends, even if no reply comes. Not earlier: CANCEL must follow CALL."""
        call.deadline = deadline
        if self.peers.unreachable(call.peer):
            self._fail(call, self.peers.error(call.peer))
        elif deadline < self._alarm.due:
            self._alarm.set(deadline)

    # Waiting for credit

    def _hold(self, call: Call, request: Payload, cost: int, target: Holding | None, created: Holding | None) -> None:
        """Queue the call. Unless that would block an event loop, wait until it is sent or has ended."""
        window = self._windows[call.peer]
        held = _Held(b"", cost, target, created, request.references, closed_gate())
        with self._lock:
            self._references.pin(held.holdings())
            call.held = held._replace(body=self._enter(call, request))
            window.held[call.id] = call
            self._send_held(window)  # the last reply may have come just now
        self.arm(call, monotonic() + call.seconds)
        if _get_running_loop() is None:
            pass_gate(held.gate, math.inf)

    def _send_held(self, window: Window[Call]) -> None:
        with self._lock:
            while window.held and window.free > 0:
                call = next(iter(window.held.values()))
                assert call.held
                body, cost, target, created, arguments, _ = call.held
                copies = self._references.mint(arguments, call.peer)
                self._send(call, cost, is_coroutine_function(call.func), target, created, body, copies)
                self._unhold(call)

    def _unhold(self, call: Call) -> None:
        with self._lock:
            held, call.held = call.held, None
            if held is not None:
                del self._windows[call.peer].held[call.id]
                self._references.unpin(held.holdings())
                held.gate.release()

    # Ending

    def give_up(self, call: Call, timed_out: bool) -> bool:
        timeout = (name_of(call.func), call.seconds) if timed_out else None
        with self._lock:
            held = call.held
            if not self._take(call):
                return False
            if held is None:
                self._transport.post(call.peer, (kinds.CANCEL, call.id, timeout, None))
            elif held.created:  # whoever waits for the value must learn that it will not come
                self._transport.post(call.peer, (kinds.CANCEL, call.id, timeout, held.created.value))
        return True

    def _take(self, call: Call) -> bool:
        if call.offer is not None:
            self._parcels.withdraw(call.offer)  # first, since the user may reuse the memory once the call is done
        call.holding = None
        if self.pending.pop(call.id, None) is None:
            return False
        if call.held is not None:
            self._unhold(call)
        window = self._windows[call.peer]
        window.free += call.cost
        if window.held:
            self._send_held(window)
        return True

    def _fail(self, call: Call, error: Exception) -> None:
        if self._take(call):
            call._settle(self._failure(call, error, str(error)))

    def _failure(self, call: Call, error: Exception | Callable[[], Exception], text: str) -> Failure:
        # When a creating call fails, its reference carries the news. A worker that leaves has given up its calls.
        return Failure(error, None if call.creates or self.peers.closed else f"{call._subject()}: {text}")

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
            received = self._parcels.unwrap(call.peer, offer)
        except Withdrawn:  # a callee takes a reply back only as it leaves
            self._fail(call, self.peers.verdict(call.peer) or self.peers.error(call.peer))
        except RpcdistError as error:
            self._fail(call, error)
        else:
            self._finish(call, report, received, holdings)

    def _finish(self, call: Call, report: Report | None, received: Received, holdings: Sequence[Holding]) -> None:
        if (holding := call.holding) and not report:
            holding.ready = True
        if not self._take(call):
            return
        worker = self.peers.infos[call.peer]
        if report is None:
            call._settle(Deferred(partial(load_result, received, holdings, call.func, worker)))
        else:
            error = Deferred(partial(load_error, received, holdings, report, worker))
            call._settle(self._failure(call, error.get, report[2]))

    def _on_unreachable(self, peer: int) -> None:
        with self._lock:  # a call that is about to be held is in `pending` already
            calls = [call for call in self.pending.copy().values() if call.peer == peer]
        for call in reversed(calls):  # the held ones first, so that no returning credit sends them
            self._fail(call, self.peers.error(peer))

    def _expire(self, now: float) -> float:
        calls = self.pending.copy().values()
        for call in reversed(calls):
            if call.deadline <= now:
                error = timeout_error(call.func, self.peers.infos[call.peer], call.seconds, sent=call.held is None)
                if self.give_up(call, timed_out=True):
                    call._settle(self._failure(call, error, str(error)))
        return min((call.deadline for call in calls if call.deadline > now), default=math.inf)
