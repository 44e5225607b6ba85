"""Making calls. A blocking call drives a lane itself where it can; every other call takes the link."""

from time import monotonic
from typing import Any

from rpcdist._base.durations import Duration, to_seconds
from rpcdist._rpc.client.pending_calls import Call, LinkCalls
from rpcdist._rpc.codec import (
    is_coroutine_function,
    load_error,
    load_result,
    pickle_request,
    timeout_error,
)
from rpcdist._rpc.rref.table import Holding, References
from rpcdist._runtime.future import Future
from rpcdist._transport.data.channel import Lane, LaneClosed, LaneTimeout
from rpcdist._transport.data.large_messages import Parcels, send_on_lane
from rpcdist._transport.transport import Transport
from rpcdist._wire import frame_types
from rpcdist._wire.frames import pack, unpack
from rpcdist._wire.payload import Payload


class Caller:
    """Any thread may touch it.

    With a `target`, `func` is the name of a method of the target's value, a function that takes the value first, or
    None to fetch the value.
    """

    def __init__(self, transport: Transport, parcels: Parcels, references: References, timeout: float) -> None:
        self.timeout = timeout
        self._peers = transport.peers
        self._lanes = transport.lanes
        self._parcels = parcels
        self._references = references
        self._link = LinkCalls(transport, parcels, references)
        self._on_lanes: set[int] = set()

    @property
    def started(self) -> int:
        """Changes whenever a call starts, after `in_flight` does."""
        return self._link.started

    @property
    def in_flight(self) -> int:
        return len(self._on_lanes) + len(self._link.pending)

    def start(
        self, peer: int, func: Any, args: Any, kwargs: Any, timeout: Duration, target: Holding | None = None
    ) -> Future[Any]:
        seconds = to_seconds(timeout, self.timeout)
        return self._link.start(peer, func, self._request(peer, func, args, kwargs), seconds, target)

    def create(
        self, peer: int, func: Any, args: Any, kwargs: Any, timeout: Duration, target: Holding | None = None
    ) -> Holding:
        seconds = to_seconds(timeout, self.timeout)
        request = self._request(peer, func, args, kwargs)
        created = self._references.create(peer)
        self._link.start(peer, func, request, seconds, target, created)
        return created

    def call(
        self, peer: int, func: Any, args: Any, kwargs: Any, timeout: Duration, target: Holding | None = None
    ) -> Any:
        seconds = self.timeout if timeout is None else to_seconds(timeout, self.timeout)
        request = self._request(peer, func, args, kwargs)
        # Tokens and cancellations need the link's order, and so does a value that its owner may not know yet.
        if request.references or is_coroutine_function(func) or (target and not target.ready):
            return self._link.start(peer, func, request, seconds, target, blocking=True)._wait_or_cancel()
        if target:
            self._references.check(target)
        call_id = next(self._link.ids)
        deadline = monotonic() + seconds
        try:
            self._on_lanes.add(call_id)
            self._link.started += 1
            lane = self._lanes.borrow(peer, deadline)
            try:
                send_on_lane(lane, (frame_types.LANE_CALL, call_id, target and target.value), request)
                reply = unpack(lane.receive_frame())
                if reply[0] == frame_types.LANE_DETOUR:
                    detour = self._take_detour(lane, Call(self._link, call_id, peer, func, seconds))
                else:
                    detour = None
                    _, report, body, layout = reply
                    received = self._parcels.receive(lane, layout) if body is None else body
            except BaseException:
                self._lanes.discard(lane)
                raise
            self._lanes.give_back(lane)
        except LaneTimeout:
            raise timeout_error(func, self._peers.infos[peer], seconds) from None
        except LaneClosed:
            raise self._peers.verdict(peer, deadline) or timeout_error(func, self._peers.infos[peer], seconds) from None
        finally:
            self._on_lanes.discard(call_id)
        if detour is not None:
            return detour._wait_or_cancel()
        if report is not None:
            raise load_error(received, (), report, self._peers.infos[peer])
        return load_result(received, (), func, self._peers.infos[peer])

    def _request(self, peer: int, func: Any, args: Any, kwargs: Any) -> Payload:
        request = pickle_request(func, args, kwargs, self._peers.infos[peer], self._peers.same_script[peer])
        self._parcels.check(peer, request)
        return request

    def _take_detour(self, lane: Lane, call: Call) -> Call:
        self._link.expect(call)
        try:
            lane.send_frame(pack((frame_types.LANE_DETOUR,)))
        except BaseException:
            call.cancel()
            raise
        self._link.arm(call, lane.deadline)
        return call
