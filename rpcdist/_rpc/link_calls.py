"""The caller's side of calls that go over the message link and end in a future."""

import asyncio
import itertools
import math
from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import Any

from rpcdist._base.errors import RpcdistError
from rpcdist._rpc.references import Holding, References
from rpcdist._rpc.requests import is_coroutine_function, load_error, load_result, name_of, timeout_error
from rpcdist._runtime.future import Deferred, Failure, Future
from rpcdist._runtime.loops import call_on
from rpcdist._runtime.pool import background
from rpcdist._transport.parcels import Body, Parcels
from rpcdist._transport.transport import Transport
from rpcdist._wire import kinds
from rpcdist._wire.exceptions import Report
from rpcdist._wire.payload import Payload, Received

_EXPIRY_STEP_SECONDS = 0.01  # each expiry looks at every pending call, so they are not run more often


class Call(Future[Any]):
    """Any thread may touch it."""

    __slots__ = ("calls", "id", "peer", "func", "seconds", "deadline", "offer", "holding", "creates")

    def __init__(self, calls: "LinkCalls", call_id: int, peer: int, func: Any, seconds: float) -> None:
        Future.__init__(self)
        self.calls = calls
        self.id = call_id
        self.peer = peer
        self.func = func
        self.seconds = seconds
        self.deadline = math.inf
        self.offer: Body = b""
        self.holding: Holding | None = None  # the reference that the call reads or creates
        self.creates = False

    def cancel(self) -> bool:
        if self.done():
            return False
        self.calls.give_up(self, None)
        return super().cancel()


class LinkCalls:
    """Any thread may touch it. Whoever takes a call out of `pending` is the one who ends it."""

    def __init__(self, transport: Transport, parcels: Parcels, references: References) -> None:
        self.pending: dict[int, Call] = {}
        self.ids = itertools.count()
        self.started = 0
        self._transport = transport
        self._peers = transport.peers
        self._parcels = parcels
        self._references = references
        self._next_expiry = math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._timer_deadline = math.inf
        transport.handlers[kinds.REPLY] = self._on_reply
        transport.on_unreachable.append(self._on_unreachable)

    def start(
        self,
        peer: int,
        func: Any,
        request: Payload,
        seconds: float,
        target: Holding | None = None,
        created: Holding | None = None,
    ) -> Call:
        call = Call(self, next(self.ids), peer, func, seconds)
        if target is None and created is None and not request.references:
            self._send(call, request, None, None, ())
            return call
        call.holding, call.creates = created or target, created is not None
        with self._references.lock:
            if target:
                self._references.check(target)
            copies = self._references.export(request.references, peer)
            self._send(call, request, target.value if target else None, created.value if created else None, copies)
        return call

    def _send(self, call: Call, request: Payload, target: Any, created: Any, copies: Sequence[Any]) -> None:
        body = self._parcels.wrap(call.peer, request)
        if type(body) is int:
            call.offer = body
        self.expect(call)
        frame = (kinds.CALL, call.id, is_coroutine_function(call.func), target, created, body, copies)
        self._transport.post(call.peer, frame, len(self.pending) == 1)
        self.arm(call, monotonic() + call.seconds)

    def expect(self, call: Call) -> None:
        self.pending[call.id] = call
        self.started += 1

    def arm(self, call: Call, deadline: float) -> None:
        """See to it that a pending call ends, even if no reply comes. Not earlier: CANCEL must follow CALL."""
        call.deadline = deadline
        if self._peers.unreachable(call.peer):
            self._fail(call, self._peers.error(call.peer))
        elif deadline < self._next_expiry:
            self._next_expiry = call.deadline
            call_on(self._transport.loop, self._set_timer, call.deadline)

    def give_up(self, call: Call, timeout_text: str | None) -> bool:
        if not self._take(call):
            return False
        self._transport.post(call.peer, (kinds.CANCEL, call.id, timeout_text))
        return True

    def _take(self, call: Call) -> bool:
        if type(call.offer) is int:
            self._parcels.withdraw(call.offer)  # first, since the user may reuse the memory once the call is done
        call.holding = None
        return self.pending.pop(call.id, None) is not None

    def _fail(self, call: Call, error: RpcdistError) -> None:
        if self._take(call):
            call._settle(self._failure(call, error, str(error)))

    def _failure(self, call: Call, error: Exception | Deferred, text: str) -> Failure:
        # When a creating call fails, its reference carries the news.
        unseen = None if call.creates else f"{name_of(call.func)} on {self._peers.infos[call.peer]}: {text}"
        return Failure(error, unseen)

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
        except RpcdistError as error:
            self._fail(call, error)
        else:
            self._finish(call, report, received, holdings)

    def _finish(self, call: Call, report: Report | None, received: Received, holdings: Sequence[Holding]) -> None:
        if call.holding and not report:
            call.holding.ready = True
        if not self._take(call):
            return
        worker = self._peers.infos[call.peer]
        if report is None:
            call._settle(Deferred(partial(load_result, received, holdings, call.func, worker)))
        else:
            error = Deferred(partial(load_error, received, holdings, report, worker))
            call._settle(self._failure(call, error, report[2]))

    def _on_unreachable(self, peer: int) -> None:
        for call in self.pending.copy().values():
            if call.peer == peer:
                self._fail(call, self._peers.error(peer))

    def _set_timer(self, deadline: float) -> None:
        if self._timer is not None:
            if self._timer_deadline <= deadline:
                return
            self._timer.cancel()
        self._timer_deadline = deadline
        self._timer = self._transport.loop.call_later(min(deadline - monotonic(), 86400), self._expire)

    def _expire(self) -> None:
        self._timer = None
        self._next_expiry = earliest = math.inf  # before the copy: a call that misses it sets its own timer
        now = monotonic()
        for call in self.pending.copy().values():
            if call.deadline > now:
                earliest = min(earliest, call.deadline)
                continue
            error = timeout_error(call.func, self._peers.infos[call.peer], call.seconds)
            if self.give_up(call, str(error)):
                call._settle(self._failure(call, error, str(error)))
        if earliest < math.inf:
            self._next_expiry = max(earliest, now + _EXPIRY_STEP_SECONDS)
            self._set_timer(self._next_expiry)
