"""The gRPC methods of the jobs' stores."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Iterable
from typing import Any

from rpcdist._coordinator.protocol.errors import UnknownMember
from rpcdist._coordinator.server.authorization import Authorizer
from rpcdist._coordinator.server.registry import Registry
from rpcdist._coordinator.state.kv_store import KeyValueStore
from rpcdist._coordinator.v1 import coordinator_pb2 as pb


class StoreService:
    """Implements rpcdist.v1.Store. Belongs to the coordinator's loop."""

    def __init__(self, authorizer: Authorizer, registry: Registry) -> None:
        self._authorizer = authorizer
        self._registry = registry
        # A waiter gets the value through its future, since the key may be deleted before the waiter runs.
        self._waiting: dict[tuple[KeyValueStore, str], set[asyncio.Future[bytes]]] = {}

    async def Set(self, request: pb.SetRequest, context: Any) -> pb.SetResponse:
        async with self._opening(request.seat, context) as store:
            store.set(request.key, request.value)
            self._wake(store, request.key)
            return pb.SetResponse()

    async def Get(self, request: pb.GetRequest, context: Any) -> pb.GetResponse:
        async with self._opening(request.seat, context) as store:
            found = await self._await_keys(store, [request.key], request.seconds)
            return pb.GetResponse(value=found.get(request.key))

    async def Add(self, request: pb.AddRequest, context: Any) -> pb.AddResponse:
        async with self._opening(request.seat, context) as store:
            total = store.add(request.key, request.amount)
            self._wake(store, request.key)
            return pb.AddResponse(total=total)

    async def CompareSet(self, request: pb.CompareSetRequest, context: Any) -> pb.CompareSetResponse:
        async with self._opening(request.seat, context) as store:
            expected = request.expected if request.HasField("expected") else None
            if changed := store.compare_set(request.key, expected, request.value):
                self._wake(store, request.key)
            return pb.CompareSetResponse(changed=changed)

    async def Wait(self, request: pb.WaitRequest, context: Any) -> pb.WaitResponse:
        async with self._opening(request.seat, context) as store:
            found = await self._await_keys(store, request.keys, request.seconds)
            return pb.WaitResponse(missing=[key for key in request.keys if key not in found])

    async def Delete(self, request: pb.DeleteRequest, context: Any) -> pb.DeleteResponse:
        async with self._opening(request.seat, context) as store:
            return pb.DeleteResponse(existed=store.delete(request.key))

    async def Keys(self, request: pb.KeysRequest, context: Any) -> pb.KeysResponse:
        async with self._opening(request.seat, context) as store:
            return pb.KeysResponse(keys=sorted(key for key in store.values if key.startswith(request.prefix)))

    @contextlib.asynccontextmanager
    async def _opening(self, seat: pb.Seat, context: Any) -> AsyncIterator[KeyValueStore]:
        async with self._authorizer.refusing(context):
            job = self._registry.find(self._authorizer.job_name(context), seat).job
            if not job.is_live(seat.rank):
                raise UnknownMember("this worker was dropped from its job")
            yield job.store

    async def _await_keys(self, store: KeyValueStore, keys: Iterable[str], seconds: float) -> dict[str, bytes]:
        """Return the keys that are set already, or within `seconds`."""
        found = {key: store.values[key] for key in keys if key in store.values}
        awaited = {key: asyncio.Future[bytes]() for key in keys if key not in found}
        if not awaited or not seconds > 0:
            return found
        for key, future in awaited.items():
            self._waiting.setdefault((store, key), set()).add(future)
        try:
            await asyncio.wait(awaited.values(), timeout=None if seconds == math.inf else seconds)
        finally:
            for key, future in awaited.items():
                if future.done():
                    found[key] = future.result()
                    continue
                self._waiting[store, key].remove(future)
                if not self._waiting[store, key]:
                    del self._waiting[store, key]
        return found

    def _wake(self, store: KeyValueStore, key: str) -> None:
        for future in self._waiting.pop((store, key), ()):
            future.set_result(store.values[key])
