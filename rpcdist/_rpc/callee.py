"""Serving calls. One from a lane runs on the lane's thread; one from the link on the pool or the handler loop."""

import asyncio
import inspect
import logging
import threading
from collections.abc import Callable, Sequence
from functools import partial
from types import CoroutineType
from typing import Any

from rpcdist._base.errors import OverloadedError, RpcdistError, RpcTimeoutError
from rpcdist._rpc.coroutines import HandlerLoop
from rpcdist._rpc.references import Holding, References
from rpcdist._rpc.requests import name_of, replies_with_future
from rpcdist._runtime.future import Failure, Future
from rpcdist._runtime.pool import Pool
from rpcdist._transport.lane import Lane, LaneClosed
from rpcdist._transport.lanes import THREAD_NAME
from rpcdist._transport.parcels import Body, Parcels, Withdrawn, send_on_lane
from rpcdist._transport.transport import Transport
from rpcdist._wire import kinds
from rpcdist._wire.exceptions import Report, describe, portable
from rpcdist._wire.frames import pack
from rpcdist._wire.payload import Payload, loads
from rpcdist._wire.pickling import dumps

logger = logging.getLogger("rpcdist")

_POOL_NAME = "rpcdist-handler"
_NOT_LOADED = "a queued call"


class Incoming:
    """A call, from its arrival until its handler ends. The I/O thread only cancels it."""

    __slots__ = (
        "callee",
        "key",
        "body",
        "holdings",
        "lane",
        "target",
        "created",
        "func",
        "cancelled",
        "stop",
    )

    def __init__(self, callee: "Callee", key: tuple[int, int], body: Body, lane: Lane | None) -> None:
        self.callee = callee
        self.key = key  # the caller's rank and its id for the call
        self.body = body
        self.lane = lane  # where the reply goes, if not on the link
        self.holdings: Sequence[Holding] = ()
        self.target: Future[Any] | None = None
        self.created: Future[Any] | None = None
        self.func: Any = _NOT_LOADED
        self.cancelled = False
        self.stop: Callable[[], object] | None = None

    def __call__(self) -> None:
        self.callee.run(self)


class Callee:
    """Any thread may touch it."""

    def __init__(
        self,
        transport: Transport,
        parcels: Parcels,
        references: References,
        loop: asyncio.AbstractEventLoop | None,
        max_threads: int,
    ) -> None:
        self.incoming: dict[tuple[int, int], Incoming] = {}
        self.received = 0
        self._transport = transport
        self._peers = transport.peers
        self._me = self._peers.infos[self._peers.rank]
        self._parcels = parcels
        self._references = references
        self._max_threads = max_threads
        self._busy_lanes: set[Lane] = set()
        self._pool = Pool(_POOL_NAME, max_threads, self._refuse)
        self._loop = HandlerLoop(loop)
        transport.handlers[kinds.CALL] = self._on_call
        transport.handlers[kinds.CANCEL] = self._on_cancel
        transport.lanes.handlers[kinds.LANE_CALL] = self._on_lane_call
        transport.on_unreachable.append(self._on_unreachable)

    def describe_running(self) -> list[str]:
        calls = self.incoming.copy().values()
        return [f"{name_of(call.func)} for {self._peers.infos[call.key[0]]}" for call in calls]

    def is_in_handler(self) -> bool:
        return threading.current_thread().name in (_POOL_NAME, THREAD_NAME) or self._loop.is_in_handler()

    def close(self, seconds: float) -> None:
        self._loop.close()
        self._pool.drain(seconds)

    # Arrival

    def _on_call(self, peer: int, frame: Any) -> None:
        _, call_id, is_coroutine, target, created, body, copies = frame
        call = self.incoming[peer, call_id] = Incoming(self, (peer, call_id), body, None)
        self.received += 1
        if copies:
            call.holdings = self._references.adopt(copies)
        if created:
            call.created = self._references.claim(created)
        if target:
            call.target = self._references.name(target)
            call.stop = partial(self._end, call)
            call.target._listen(partial(self._pool.submit, call))
        elif not (is_coroutine and type(body) is not int and self._loop.call_soon(call)):
            self._pool.submit(call)

    def _on_lane_call(self, lane: Lane, frame: Any) -> None:
        _, call_id, target, body, layout = frame
        call = Incoming(self, (lane.peer, call_id), body, lane)
        self.incoming[call.key] = call
        self.received += 1
        self._busy_lanes.add(lane)
        try:
            if body is None:
                call.body = self._parcels.receive(lane, layout)
            if target:
                call.target = self._references.find(target)
            if len(self._busy_lanes) + self._pool.running > self._max_threads:
                raise self._overloaded()
        except LaneClosed:
            self._end(call)
            raise
        except RpcdistError as error:
            self._finish(call, None, error)
        else:
            self.run(call)
        finally:
            self._busy_lanes.discard(lane)

    def _refuse(self, call: Any) -> None:
        self._parcels.decline(call.key[0], call.body)
        self._finish(call, None, self._overloaded())

    def _overloaded(self) -> OverloadedError:
        return OverloadedError(
            f"{self._me} did not run the call: all its {self._max_threads} handler threads are busy. Make fewer "
            "calls at once, use `async def` handlers, or raise RPCDIST_MAX_THREADS there."
        )

    # Running

    def run(self, call: Incoming) -> None:
        call.stop = None
        try:
            result, is_pending = self._invoke(call)
        except BaseException as error:
            if isinstance(error, Withdrawn):
                self._await_cancel(call)
            self._finish(call, None, error)
            return
        if is_pending:
            self._follow(call, result)
        else:
            self._finish(call, result, None)

    def _invoke(self, call: Incoming) -> tuple[Any, bool]:
        if call.cancelled:
            return None, False
        received = self._parcels.unwrap(call.key[0], call.body)
        holdings, call.body, call.holdings = call.holdings, b"", ()
        try:
            func, args, kwargs = loads(received, holdings)
        except Exception as error:
            error.add_note(f"The call did not run: {self._me} cannot unpickle the function or its arguments.")
            raise
        del received, holdings
        call.func = func
        if call.target is not None:
            value = call.target.value()
            if func is None:
                return value, False
            func = getattr(value, func)
        if call.cancelled:
            return None, False
        result = func(*args, **kwargs) if kwargs else func(*args)
        return result, type(result) is CoroutineType or replies_with_future(func)

    def _await_cancel(self, call: Incoming) -> None:
        """A caller that withdraws its arguments also sends a CANCEL, which has the better explanation."""
        cancelled = threading.Event()
        call.stop = cancelled.set
        if not call.cancelled:
            cancelled.wait(1.0)

    def _follow(self, call: Incoming, pending: Any) -> None:
        """Reply when a coroutine or future is done, holding no thread until then."""
        try:
            self._leave_lane(call)
        except LaneClosed:
            call.cancelled = True
        done = partial(self._finish, call)
        if not asyncio.isfuture(pending) and hasattr(pending, "add_done_callback"):
            call.stop = partial(self._end, call)  # not cancelled, since other calls may share the future
            pending.add_done_callback(partial(_deliver, done))
        elif inspect.isawaitable(pending):
            call.stop = self._loop.run(_shielded(pending) if asyncio.isfuture(pending) else pending, done)
        else:
            kind = type(pending).__name__
            done(
                None,
                TypeError(f"{name_of(call.func)} is marked async_execution, but returned {kind}, not a future."),
            )
        stop = call.stop
        if call.key not in self.incoming:
            call.stop = None
        elif call.cancelled and stop:
            stop()

    def _leave_lane(self, call: Incoming) -> None:
        lane, call.lane = call.lane, None
        if lane is not None:
            lane.send_frame(pack((kinds.LANE_DETOUR,)))
            lane.receive_frame()

    # Ending

    def _finish(self, call: Incoming, result: Any, error: BaseException | None) -> None:
        try:
            if call.created is not None:
                call.created._settle(result if error is None else self._failure(call, error))
                result = error = None
            if not call.cancelled:
                self._reply(call, result, error)
        except LaneClosed:
            call.cancelled = True  # the lane's thread finds it closed at its next read
        finally:
            self._end(call)
        if call.cancelled and isinstance(error, Exception) and call.func is not _NOT_LOADED:
            logger.warning("%s failed after its caller gave up:\n%s", name_of(call.func), describe(error).traceback)

    def _failure(self, call: Incoming, error: BaseException) -> Failure:
        return Failure(error, f"remote({name_of(call.func)}) on {self._me}: {describe(error).traceback}")

    def _reply(self, call: Incoming, result: Any, error: BaseException | None) -> None:
        peer, call_id = call.key
        report: Report | None = None
        if error is None:
            try:
                payload, copies = self._prepare(call, result)
            except LaneClosed:
                raise
            except BaseException as failed:
                failed.add_note(f"{name_of(call.func)} ran on {self._me}, but its result cannot be sent.")
                self._reply(call, None, failed)
                return
        else:
            report = describe(error)
            try:
                payload, copies = self._prepare(call, portable(error))
            except LaneClosed:
                raise
            except Exception:
                payload, copies = dumps(None, False), []
        if call.lane is not None:
            send_on_lane(call.lane, (kinds.LANE_REPLY, report), payload)
        else:
            frame = (kinds.REPLY, call_id, report, self._parcels.wrap(peer, payload), copies)
            self._transport.post(peer, frame, len(self.incoming) == 1)

    def _prepare(self, call: Incoming, obj: Any) -> tuple[Payload, Sequence[Any]]:
        peer = call.key[0]
        payload = dumps(obj, self._peers.same_script[peer])
        self._parcels.check(peer, payload)
        if not payload.references:
            return payload, ()
        self._leave_lane(call)
        return payload, self._references.export(payload.references, peer)

    def _end(self, call: Incoming) -> None:
        call.created = call.stop = None
        call.holdings = ()
        self.incoming.pop(call.key, None)

    def _on_cancel(self, peer: int, frame: Any) -> None:
        _, call_id, timeout_text = frame
        if call := self.incoming.get((peer, call_id)):
            self._cancel(call, RpcTimeoutError(timeout_text or "The call was cancelled.", worker=self._me))

    def _on_unreachable(self, peer: int) -> None:
        for call in self.incoming.copy().values():
            # Others may hold a reference to the value that a lost worker's call creates.
            if call.key[0] == peer and (call.created is None or self._peers.closed):
                self._cancel(call, self._peers.error(peer))

    def _cancel(self, call: Incoming, error: RpcdistError) -> None:
        if (created := call.created) is not None:
            created._settle(Failure(error, None if self._peers.closed else str(error)))
        call.cancelled = True
        if (stop := call.stop) is not None:
            stop()


async def _shielded(future: asyncio.Future[Any]) -> Any:
    return await asyncio.shield(future)


def _deliver(done: Callable[[Any, BaseException | None], None], future: Any) -> None:
    try:
        result = future.result() if hasattr(future, "result") else future.value()
    except BaseException as error:
        done(None, error)
    else:
        done(result, None)
