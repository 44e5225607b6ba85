"""Runs the coordinator on a thread of its own."""

import asyncio
import contextlib
import errno
import functools
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Any

import uvloop

from rpcdist._base.config import Access, Address
from rpcdist._base.sockets import check_bindable, from_here, require_descriptors
from rpcdist._coordinator.protocol.auth import Issuer
from rpcdist._coordinator.protocol.failover_notice import NoticeReceiver
from rpcdist._coordinator.protocol.grpc_options import server_credentials, server_options
from rpcdist._coordinator.protocol.limits import DEFAULT_MAX_JOBS
from rpcdist._coordinator.protocol.local_discovery import beacon
from rpcdist._coordinator.protocol.port_redirect import PortRedirect
from rpcdist._coordinator.server.aio_start import new_server
from rpcdist._coordinator.server.authorization import Authorizer
from rpcdist._coordinator.server.membership_service import MembershipService
from rpcdist._coordinator.server.registry import Registry
from rpcdist._coordinator.server.store_service import StoreService
from rpcdist._coordinator.server.update_stream import UpdateStream
from rpcdist._coordinator.state.job import Job
from rpcdist._coordinator.v1 import coordinator_pb2 as pb
from rpcdist._coordinator.v1 import coordinator_pb2_grpc

_DRAIN_SECONDS = 2.0  # for members to read their last update
_STOP_SECONDS = 0.25  # for gRPC to flush what is written

_stubs: Any = coordinator_pb2_grpc


class CoordinatorServer:
    """A daemon or, given a job, the coordinator that one of its workers embeds. Any thread may call its methods."""

    def __init__(
        self,
        bind: Address,
        access: Access,
        job: Job | None = None,
        *,
        free_ports: range | None = None,
        first_port: int = 0,
        give_port_back: bool = False,
        max_jobs: int = DEFAULT_MAX_JOBS,
        interceptors: Sequence[Any] = (),
    ) -> None:
        """Listen on a literal address, where port 0 picks one of `free_ports`. Raises OSError if that fails.

        With `give_port_back`, the port only redirects joiners to a free one, and is closed for TCP when the job starts.
        `first_port` is the one that the job was told to meet at, by which `rpcdist status` may ask for it.
        """
        self._access = access
        self._authorizer = Authorizer(Issuer(access.token))
        self._registry = Registry(job, max_jobs, access.peer_timeout)
        self._free_ports = free_ports or (0,)
        self._first_port = first_port
        self._interceptors = interceptors
        self._port: Future[int] = Future()
        self._stop_reason: Future[str] = Future()
        self._lock = threading.Lock()
        self._thread = threading.Thread(
            target=self._run, args=(bind, give_port_back), name="rpcdist-coordinator", daemon=True
        )
        self._thread.start()
        try:
            self.address = Address(bind.host, self._port.result())
        except BaseException:
            self.close()
            raise
        self.instance = self._authorizer.issuer.instance

    def jobs(self) -> list[pb.JobStatus]:
        """Return the jobs' status, without a straggler query."""

        async def describe() -> list[pb.JobStatus]:
            return [stream.job.status() for stream in self._registry.streams.values()]

        return asyncio.run_coroutine_threadsafe(describe(), self._loop).result()

    def close(self, reason: str = "it stopped its coordinator") -> None:
        """Free the port. If the embedded job still runs, first tell its members that this rank left for `reason`."""
        with self._lock:
            if not self._stop_reason.done():
                self._stop_reason.set_result(reason)
        self._thread.join()

    def _run(self, bind: Address, give_port_back: bool) -> None:
        try:
            with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
                self._loop = runner.get_loop()
                self._loop.set_exception_handler(_report_loop_error)
                runner.run(self._serve(bind, give_port_back))
        except BaseException as error:
            if self._port.done():
                raise
            self._port.set_exception(error.with_traceback(None))  # its frames hold gRPC's sockets

    async def _serve(self, bind: Address, give_port_back: bool) -> None:
        registry, stream = self._registry, self._registry.embedded
        async with contextlib.AsyncExitStack() as stack:
            server, port = self._listen(bind.host, [bind.port] if bind.port else self._free_ports)
            stack.push_async_callback(server.stop, _STOP_SECONDS)
            if give_port_back and stream is not None:
                redirector, first = server, Address(bind.host, port)
                server, port = self._listen(bind.host, self._free_ports)
                stack.push_async_callback(server.stop, _STOP_SECONDS)
                _stubs.add_CoordinatorServicer_to_server(
                    MembershipService(self._authorizer, registry, lasting_port=port), redirector
                )
                await redirector.start()
                redirect = PortRedirect(first, Address("", port), self._access.token)
                self._loop.add_reader(stack.enter_context(redirect.sock), redirect.answer)
                stack.callback(self._loop.remove_reader, redirect.sock)
                stream.before_start = functools.cache(lambda: asyncio.ensure_future(redirector.stop(None)))
                stack.callback(setattr, stream, "before_start", None)  # even a stopped server holds gRPC's sockets
            _stubs.add_CoordinatorServicer_to_server(MembershipService(self._authorizer, registry), server)
            _stubs.add_StoreServicer_to_server(StoreService(self._authorizer, registry), server)
            stack.callback(registry.stop)
            if stream is None:
                stack.push_async_callback((await _add_health(server)).enter_graceful_shutdown)
            else:
                self._prepare_embedded(stream, Address(bind.host, port), stack)
            stack.enter_context(beacon(from_here(Address(bind.host, port)), self._first_port))
            await server.start()
            self._port.set_result(port)

            reason = await asyncio.wrap_future(self._stop_reason)
            if stream is not None and stream.job.embedder is not None:
                stream.job.remove(stream.job.embedder, reason, is_certain=True)
                stream.publish()
                if stream.job.roster is not None:
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(stream.drained(), _DRAIN_SECONDS)

    def _listen(self, host: str, ports: Iterable[int]) -> tuple[Any, int]:
        """Bind the first free port, and return the server, not yet started, and the port."""
        credentials = self._access.tls and server_credentials(self._access.tls)
        options = server_options(self._access.peer_timeout)
        server = new_server(options=options, interceptors=self._interceptors)
        for port in ports:
            address = Address(host, port)
            try:
                check_bindable(address)
                if credentials:
                    return server, server.add_secure_port(str(address), credentials)
                return server, server.add_insecure_port(str(address))
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            except RuntimeError:  # gRPC gives no cause, but the address could be bound a moment ago
                require_descriptors(2)
        taken = "Every port of RPCDIST_PORT_RANGE is in use" if isinstance(ports, range) else "Address already in use"
        raise OSError(errno.EADDRINUSE, taken)

    def _prepare_embedded(self, stream: UpdateStream, address: Address, stack: contextlib.AsyncExitStack) -> None:
        receiver = NoticeReceiver(address, self._access.token, self._authorizer.issuer.instance)
        stack.callback(receiver.close)
        stream.notices = receiver.senders
        if stream.job.roster is not None:
            stream.expect_members()


async def _add_health(server: Any) -> Any:
    from grpc_health.v1 import health, health_pb2, health_pb2_grpc  # only a daemon needs these

    servicer = health.aio.HealthServicer()
    for name in ("", *(service.full_name for service in pb.DESCRIPTOR.services_by_name.values())):
        await servicer.set(name, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
    return servicer


def _report_loop_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    # All loops that use grpc.aio share one wake-up socket, and before gRPC 1.86 a loop that finds it empty raises.
    if not isinstance(context.get("exception"), BlockingIOError):
        loop.default_exception_handler(context)
