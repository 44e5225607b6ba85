"""Ending a served call: its result or exception goes to the caller, or stays here behind a reference."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

from rpcdist._rpc.codec import load_error, name_of
from rpcdist._rpc.rref.table import References, fail_value
from rpcdist._rpc.server.call import NOT_LOADED, Incoming
from rpcdist._runtime.future import Future
from rpcdist._transport.control_channel import FEW_FRAMES
from rpcdist._transport.data.channel import LaneClosed
from rpcdist._transport.data.large_messages import Parcels, send_on_lane
from rpcdist._transport.transport import Transport
from rpcdist._wire import frame_types
from rpcdist._wire.frames import pack
from rpcdist._wire.payload import Payload
from rpcdist._wire.serialize.exceptions import Report, describe, portable
from rpcdist._wire.serialize.pickler import dumps

logger = logging.getLogger("rpcdist")


class Replies:
    """Any thread may touch it. The I/O thread must not call `finish`, which pickles users' objects."""

    def __init__(self, transport: Transport, parcels: Parcels, references: References) -> None:
        self.owed: dict[tuple[int, int], Incoming] = {}  # the calls that have arrived and not ended
        self._transport = transport
        self._peers = transport.peers
        self._me = self._peers.infos[self._peers.rank]
        self._parcels = parcels
        self._references = references

    def finish(self, call: Incoming, result: Any, error: BaseException | None) -> None:
        unheard = error
        try:
            if (created := call.created) is not None:
                if created._settle(result) if error is None else self._keep_error(call, created, error):
                    unheard = None
                result = error = None
            if not call.cancelled:
                self._send(call, result, error)
        except LaneClosed:
            call.cancelled = True  # the lane's thread finds it closed at its next read
        finally:
            self.end(call)
        if call.cancelled and isinstance(unheard, Exception) and call.func is not NOT_LOADED and not self._peers.closed:
            logger.warning("%s failed after its caller gave up:\n%s", name_of(call.func), describe(unheard).traceback)

    def end(self, call: Incoming) -> None:
        call.created = call.stop = None
        call.holdings = ()
        self.owed.pop(call.key, None)

    def leave_lane(self, call: Incoming) -> None:
        """Move a call to the link, which frees its lane's thread and can carry tokens and cancellations."""
        lane, call.lane = call.lane, None
        if lane is not None:
            try:
                lane.send_frame(pack((frame_types.LANE_DETOUR,)))
                lane.receive_frame()
            except LaneClosed:
                call.cancelled = True

    def _keep_error(self, call: Incoming, value: Future[Any], error: BaseException) -> bool:
        """It is kept pickled, since its traceback would keep the call's arguments alive."""
        report = describe(error, self._me)
        try:
            payload = dumps(portable(error), True)
        except BaseException:
            payload = dumps(None, True)
        make_error = partial(load_error, payload.inline(), payload.references, report, self._me)
        return fail_value(value, make_error, f"remote({name_of(call.func)}) on {self._me}: {report.traceback}")

    def _send(self, call: Incoming, result: Any, error: BaseException | None) -> None:
        report: Report | None = None
        if error is None:
            try:
                payload, copies = self._pickle(call, result)
            except BaseException as failed:
                failed.add_note(f"{name_of(call.func)} ran on {self._me}, but its result cannot be sent.")
                self._send(call, None, failed)
                return
        else:
            report = describe(error, self._me)
            try:
                payload, copies = self._pickle(call, portable(error))
            except BaseException:  # the report is enough for a RemoteError
                payload, copies = dumps(None, False), ()
        if call.lane is not None:
            send_on_lane(call.lane, (frame_types.LANE_REPLY, report), payload)
        else:
            peer, call_id = call.key
            frame = (frame_types.REPLY, call_id, report, self._parcels.wrap(peer, payload), copies)
            self._transport.post(peer, frame, len(self.owed) <= FEW_FRAMES)

    def _pickle(self, call: Incoming, obj: Any) -> tuple[Payload, Sequence[Any]]:
        peer = call.key[0]
        payload = dumps(obj, self._peers.same_script[peer])
        self._parcels.check(peer, payload)
        if not payload.references:
            return payload, ()
        self.leave_lane(call)
        return payload, self._references.export(payload.references, peer)
