"""Running the coordinator on a thread of its own."""

import asyncio
import contextlib
import errno
import math
import threading
from concurrent.futures import Future
from typing import Any

import grpc
import uvloop

from rpcdist._base.config import Address
from rpcdist._coordinator.credentials import Issuer
from rpcdist._coordinator.job import Job
from rpcdist._coordinator.network import check_bindable
from rpcdist._coordinator.options import server_options
from rpcdist._coordinator.registry import Registry
from rpcdist._coordinator.service import Service
from rpcdist._coordinator.v1 import coordinator_pb2_grpc

_DRAIN_SECONDS = 2.0  # for members to read their last update
_STOP_SECONDS = 0.25  # for gRPC to flush what is written


def failover_patience(peer_timeout: float) -> float:
    """How long survivors wait for each other. They notice a frozen coordinator at different moments."""
    return peer_timeout + 2.0


class CoordinatorServer:
    """A daemon or, given a job, the coordinator embedded in that job's host. Any thread may close it."""

    def __init__(self, bind: Address, token: bytes, peer_timeout: float, job: Job | None = None) -> None:
        """Listen on a literal address, where port 0 picks a free one. Raises OSError if that fails."""
        check_bindable(bind)
        self._issuer = Issuer(token)
        self._peer_timeout = peer_timeout
        self._port: Future[int] = Future()
        self._farewell: Future[str] = Future()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._run, args=(bind, job), name="rpcdist-coordinator", daemon=True)
        self._thread.start()
        try:
            self.address = Address(bind.host, self._port.result())
        except BaseException:
            self.close()
            raise
        self.instance = self._issuer.instance

    def close(self, reason: str = "it stopped its coordinator") -> None:
        """Free the port. If the host's job still runs, its members first hear that it left for `reason`."""
        with self._lock:
            if not self._farewell.done():
                self._farewell.set_result(reason)
        self._thread.join()

    def _run(self, bind: Address, job: Job | None) -> None:
        try:
            with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
                runner.get_loop().set_exception_handler(_report_loop_error)
                runner.run(self._serve(bind, Registry(job)))
        except BaseException as error:
            if self._port.done():
                raise
            self._port.set_exception(error)

    async def _serve(self, bind: Address, registry: Registry) -> None:
        server = grpc.aio.server(options=server_options(self._peer_timeout))
        service = Service(self._issuer, registry)
        coordinator_pb2_grpc.add_CoordinatorServicer_to_server(service, server)  # type: ignore[no-untyped-call]
        try:
            port = server.add_insecure_port(str(bind))
        except RuntimeError:  # gRPC gives no cause, but the address could be bound a moment ago
            raise OSError(errno.EADDRINUSE, "Address already in use") from None
        feed = registry.embedded
        if feed is not None and feed.job.roster is not None and self._peer_timeout < math.inf:
            asyncio.get_running_loop().call_later(failover_patience(self._peer_timeout), feed.remove_absent)
        await server.start()
        self._port.set_result(port)

        reason = await asyncio.wrap_future(self._farewell)
        if feed is not None and feed.job.host is not None:
            feed.job.remove(feed.job.host, reason)
            feed.publish()
            if feed.job.roster is not None:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(feed.drained(), _DRAIN_SECONDS)
        registry.stop()
        await server.stop(_STOP_SECONDS)


def _report_loop_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    # All loops that use grpc.aio share one wake-up socket, and before gRPC 1.86 a read's loser complains.
    if not isinstance(context.get("exception"), BlockingIOError):
        loop.default_exception_handler(context)
