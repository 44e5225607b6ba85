"""A member's calls to its job's store."""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from rpcdist._base.errors import PayloadTooLargeError, RpcdistError, RpcTimeoutError, WorkerLostError
from rpcdist._base.members import QUORUM_LOST, WorkerInfo
from rpcdist._coordinator.protocol.errors import Refused, Unavailable, UnknownMember
from rpcdist._coordinator.protocol.limits import COUNTS, MAX_KEY_BYTES, MAX_VALUE_BYTES
from rpcdist._coordinator.v1 import coordinator_pb2 as pb
from rpcdist._membership.peer_table import quorum_lost
from rpcdist._membership.view import View
from rpcdist._runtime import promise
from rpcdist._runtime.future import Future
from rpcdist._runtime.promise import failure

T = TypeVar("T")

_ANSWER_SECONDS = 5.0  # added to a timeout, which the coordinator enforces unless it is busy
_ENDLESS_SECONDS = 1e8  # gRPC mistakes a deadline beyond this for one that has passed
_MOST_WAIT_BYTES = 2 << 20


class StoreClient:
    """Any thread may call. A bad argument raises at once; everything else comes through the future."""

    def __init__(self, view: View, seat: pb.Seat, instance: bytes, embedder: WorkerInfo | None) -> None:
        self._view = view
        self._seat = seat
        self._instance = instance  # of the job's first coordinator; one that replaces it has none of the keys
        self._embedder = embedder

    def set(self, key: str, value: bytes | str) -> Future[None]:
        return self._ask(pb.SetRequest(key=_key(key), value=_value(value)), lambda _: None)

    def get(self, key: str, seconds: float) -> Future[bytes]:
        def read(response: pb.GetResponse) -> bytes:
            if not response.HasField("value"):
                raise _late([key], seconds)
            return response.value

        return self._ask(pb.GetRequest(key=_key(key), seconds=_limit(seconds)), read, seconds)

    def add(self, key: str, n: int) -> Future[int]:
        if (amount := operator.index(n)) not in COUNTS:
            raise ValueError(f"The store counts in 64 bits, so it cannot add {n}.")
        return self._ask(pb.AddRequest(key=_key(key), amount=amount), operator.attrgetter("total"))

    def compare_set(self, key: str, expected: bytes | str | None, value: bytes | str) -> Future[bool]:
        old = None if expected is None else _value(expected)
        request = pb.CompareSetRequest(key=_key(key), expected=old, value=_value(value))
        return self._ask(request, operator.attrgetter("changed"))

    def wait(self, keys: Iterable[str] | str, seconds: float) -> Future[None]:
        def read(response: pb.WaitResponse) -> None:
            if response.missing:
                raise _late(list(response.missing), seconds)

        request = pb.WaitRequest(keys=map(_key, [keys] if isinstance(keys, str) else keys), seconds=_limit(seconds))
        if (nbytes := request.ByteSize()) > _MOST_WAIT_BYTES:
            raise PayloadTooLargeError(
                f"The keys of one wait take at most {_MOST_WAIT_BYTES} bytes, not {nbytes}: wait for them in parts.",
                nbytes=nbytes,
                limit=_MOST_WAIT_BYTES,
            )
        return self._ask(request, read, seconds)

    def delete(self, key: str) -> Future[bool]:
        return self._ask(pb.DeleteRequest(key=_key(key)), operator.attrgetter("existed"))

    def keys(self, prefix: str) -> Future[list[str]]:
        return self._ask(pb.KeysRequest(prefix=_key(prefix)), lambda response: list(response.keys))

    def _ask(self, request: Any, read: Callable[[Any], T], seconds: float = math.inf) -> Future[T]:
        future: Future[T] = Future()
        abandoned = False

        def done(outcome: Any) -> None:
            if abandoned:
                return
            try:
                if isinstance(outcome, Exception):
                    raise self._explain(outcome, seconds)
                promise.complete(future, read(outcome))
            except Exception as error:
                promise.complete(future, failure(error.with_traceback(None)))

        def abandon() -> None:
            nonlocal abandoned
            abandoned = True
            cancel()

        request.seat.CopyFrom(self._seat)
        client = self._view.client
        try:
            if client is None or client.instance != self._instance or self._view.ended:
                raise Unavailable
            cancel = client.call_async(request, None if seconds > _ENDLESS_SECONDS else seconds + _ANSWER_SECONDS, done)
            promise.on_cancel(future, abandon)
        except Unavailable as error:
            done(error)
        return future

    def _explain(self, error: Exception, seconds: float) -> RpcdistError:
        if isinstance(error, Refused):
            return RpcdistError(str(error))
        if isinstance(error, TimeoutError):
            return RpcTimeoutError(
                f"The store did not answer within {seconds:g} s: the coordinator is busy, or out of reach.",
                timeout=seconds,
                worker=self._embedder,
            )
        if self._view.lost.get(self._view.rank) == QUORUM_LOST:
            return quorum_lost(self._view.members[self._view.rank].info)
        if self._view.ended or isinstance(error, UnknownMember):
            return RpcdistError("This worker is no longer in the job, and so cannot use its store.")
        if self._embedder is not None:
            reason = self._view.lost.get(self._embedder.id, "it no longer answers")
            return WorkerLostError(self._embedder, f"{reason}. The job's store was in its memory, and is gone")
        return RpcdistError("The job's store is gone, with the coordinator that held it. Calls and collectives go on.")


def _key(key: object) -> str:
    if not isinstance(key, str):
        raise TypeError(f"A key of the store is a str, not {type(key).__name__}.")
    if (nbytes := len(key.encode())) > MAX_KEY_BYTES:
        raise ValueError(f"A key of the store has at most {MAX_KEY_BYTES} bytes, not {nbytes}.")
    return key


def _value(value: object) -> bytes:
    if not isinstance(value, str | bytes | bytearray | memoryview):
        raise TypeError(f"A value of the store is bytes or a str, not {type(value).__name__}: encode it first.")
    data = value.encode() if isinstance(value, str) else bytes(value)
    if len(data) > MAX_VALUE_BYTES:
        raise PayloadTooLargeError(
            f"A value of the store has at most {MAX_VALUE_BYTES} bytes, not {len(data)}. Send large data in a call "
            "or a collective.",
            nbytes=len(data),
            limit=MAX_VALUE_BYTES,
        )
    return data


def _limit(seconds: float) -> float:
    return math.inf if seconds > _ENDLESS_SECONDS else seconds


def _late(keys: list[str], seconds: float) -> RpcTimeoutError:
    names = ", ".join(map(repr, keys[:10])) + (f" and {len(keys) - 10} more" if len(keys) > 10 else "")
    return RpcTimeoutError(f"No worker set {names} in the store within {seconds:g} s.", timeout=seconds)
