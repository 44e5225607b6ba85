"""The gRPC methods of the jobs' stores."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Iterable
from typing import Any

from rpcdist._coordinator.protocol.errors import UnknownMember
from rpcdist._coordinator.server.authorization import Gate
from rpcdist._coordinator.server.registry import Registry
from rpcdist._coordinator.state.kv_store import Shelf
from rpcdist._coordinator.v1 import coordinator_pb2 as pb


class StoreService:
    """Implements rpcdist.v1.Store. Belongs to the coordinator's loop."""

    def __init__(self, gate: Gate, registry: Registry) -> None:
        self._gate = gate
        self._registry = registry
        # Each gets the value that ends its wait, which may be deleted before it runs again.
        self._waiting: dict[tuple[Shelf, str], set[asyncio.Future[bytes]]] = {}

    async def Set(self, request: pb.SetRequest, context: Any) -> pb.SetResponse:
        async with self._opening(request.seat, context) as shelf:
            shelf.set(request.key, request.value)
            self._wake(shelf, request.key)
            return pb.SetResponse()

    async def Get(self, request: pb.GetRequest, context: Any) -> pb.GetResponse:
        async with self._opening(request.seat, context) as shelf:
            found = await self._await_keys(shelf, [request.key], request.seconds)
            return pb.GetResponse(value=found.get(request.key))

    async def Add(self, request: pb.AddRequest, context: Any) -> pb.AddResponse:
        async with self._opening(request.seat, context) as shelf:
            total = shelf.add(request.key, request.amount)
            self._wake(shelf, request.key)
            return pb.AddResponse(total=total)

    async def CompareSet(self, request: pb.CompareSetRequest, context: Any) -> pb.CompareSetResponse:
        async with self._opening(request.seat, context) as shelf:
            expected = request.expected if request.HasField("expected") else None
            if changed := shelf.compare_set(request.key, expected, request.value):
                self._wake(shelf, request.key)
            return pb.CompareSetResponse(changed=changed)

    async def Wait(self, request: pb.WaitRequest, context: Any) -> pb.WaitResponse:
        async with self._opening(request.seat, context) as shelf:
            found = await self._await_keys(shelf, request.keys, request.seconds)
            return pb.WaitResponse(missing=[key for key in request.keys if key not in found])

    async def Delete(self, request: pb.DeleteRequest, context: Any) -> pb.DeleteResponse:
        async with self._opening(request.seat, context) as shelf:
            return pb.DeleteResponse(existed=shelf.delete(request.key))

    async def Keys(self, request: pb.KeysRequest, context: Any) -> pb.KeysResponse:
        async with self._opening(request.seat, context) as shelf:
            return pb.KeysResponse(keys=sorted(key for key in shelf.values if key.startswith(request.prefix)))

    @contextlib.asynccontextmanager
    async def _opening(self, seat: pb.Seat, context: Any) -> AsyncIterator[Shelf]:
        async with self._gate.refusing(context):
            job = self._registry.find(self._gate.job_name(context), seat).job
            if not job.is_live(seat.rank):
                raise UnknownMember("this worker was dropped from its job")
            yield job.shelf

    async def _await_keys(self, shelf: Shelf, keys: Iterable[str], seconds: float) -> dict[str, bytes]:
        """The keys that are there, or come in time."""
        found = {key: shelf.values[key] for key in keys if key in shelf.values}
        awaited = {key: asyncio.Future[bytes]() for key in keys if key not in found}
        if not awaited or not seconds > 0:
            return found
        for key, future in awaited.items():
            self._waiting.setdefault((shelf, key), set()).add(future)
        try:
            await asyncio.wait(awaited.values(), timeout=None if seconds == math.inf else seconds)
        finally:
            for key, future in awaited.items():
                if future.done():
                    found[key] = future.result()
                    continue
                self._waiting[shelf, key].remove(future)
                if not self._waiting[shelf, key]:
                    del self._waiting[shelf, key]
        return found

    def _wake(self, shelf: Shelf, key: str) -> None:
        for future in self._waiting.pop((shelf, key), ()):
            future.set_result(shelf.values[key])
