"""The gRPC methods: check the caller, change the job, publish."""

import contextlib
import logging
from collections.abc import AsyncIterator
from typing import Any

import grpc

from rpcdist._base.config import name_problem
from rpcdist._base.errors import AuthenticationError
from rpcdist._base.proofs import PROTOCOL_VERSION
from rpcdist._coordinator.credentials import CREDENTIAL_KEY, Issuer
from rpcdist._coordinator.feed import Feed
from rpcdist._coordinator.job import Job
from rpcdist._coordinator.refusals import NotNow, Refused, UnknownSeat
from rpcdist._coordinator.registry import Registry
from rpcdist._coordinator.v1 import coordinator_pb2 as pb
from rpcdist._coordinator.wording import printable

_log = logging.getLogger("rpcdist.coordinator")

_STATUS = {
    AuthenticationError: grpc.StatusCode.UNAUTHENTICATED,
    Refused: grpc.StatusCode.FAILED_PRECONDITION,
    NotNow: grpc.StatusCode.ABORTED,
    UnknownSeat: grpc.StatusCode.NOT_FOUND,
}


class Service:
    """Implements rpcdist.v1.Coordinator. Belongs to the coordinator's loop."""

    def __init__(self, issuer: Issuer, registry: Registry) -> None:
        self._issuer = issuer
        self._registry = registry
        self._strangers = 0

    async def Hello(self, request: pb.HelloRequest, context: Any) -> pb.HelloResponse:
        registry = self._registry
        return pb.HelloResponse(
            protocol_version=PROTOCOL_VERSION,
            kind=pb.COORDINATOR_KIND_EMBEDDED if registry.embedded else pb.COORDINATOR_KIND_DAEMON,
            state=pb.COORDINATOR_STATE_CLOSING if registry.closing else pb.COORDINATOR_STATE_SERVING,
            instance=self._issuer.instance,
            challenge=self._issuer.challenge(),
        )

    async def Authenticate(self, request: pb.AuthenticateRequest, context: Any) -> pb.AuthenticateResponse:
        async with self._refusing(context):
            if request.protocol_version != PROTOCOL_VERSION:
                raise Refused(
                    f"The coordinator speaks protocol version {PROTOCOL_VERSION}, "
                    f"not version {request.protocol_version}."
                )
            if problem := name_problem(request.job):
                raise Refused(f"The job's name {problem}: choose a short, printable one.")
            return self._issuer.authenticate(request)

    async def Join(self, request: pb.JoinRequest, context: Any) -> None:
        async with self._refusing(context):
            name = self._job_name(context)
            try:
                feed = self._registry.admit(name, request)
            except Refused as refusal:
                _log.info("%s", refusal)
                raise
        await self._stream(feed, request.member.seat, context, with_roster=True)

    async def Resume(self, request: pb.ResumeRequest, context: Any) -> None:
        async with self._refusing(context):
            feed = self._registry.find(self._job_name(context), request.seat)
        feed.job.adopt_losses(request.seat.rank, request.losses)
        self._changed(feed)
        await self._stream(feed, request.seat, context, with_roster=False)

    async def Accuse(self, request: pb.AccuseRequest, context: Any) -> pb.AccuseResponse:
        async with self._changing(request.seat, context) as job:
            job.accuse(request.seat.rank, request.loss.rank, request.loss.reason)
        return pb.AccuseResponse()

    async def BeginShutdown(self, request: pb.BeginShutdownRequest, context: Any) -> pb.BeginShutdownResponse:
        async with self._changing(request.seat, context) as job:
            job.begin_shutdown(request.seat.rank, request.serving)
        return pb.BeginShutdownResponse()

    async def ReportRound(self, request: pb.ReportRoundRequest, context: Any) -> pb.ReportRoundResponse:
        async with self._changing(request.seat, context) as job:
            job.report(request.seat.rank, request.round, request.calls, request.busy)
        return pb.ReportRoundResponse()

    async def Depart(self, request: pb.DepartRequest, context: Any) -> pb.DepartResponse:
        async with self._changing(request.seat, context) as job:
            job.remove(request.seat.rank, request.reason)
        return pb.DepartResponse()

    async def _stream(self, feed: Feed, seat: pb.Seat, context: Any, *, with_roster: bool) -> None:
        try:
            await feed.stream(seat, context.write, with_roster=with_roster)
        except grpc.aio.BaseError:
            pass  # the member hung up during a write
        finally:
            self._registry.forget_if_over(feed)

    def _job_name(self, context: Any) -> str:
        return self._issuer.job_of(dict(context.invocation_metadata()).get(CREDENTIAL_KEY, b""))

    def _changed(self, feed: Feed) -> None:
        feed.publish()
        self._registry.forget_if_over(feed)

    @contextlib.asynccontextmanager
    async def _changing(self, seat: pb.Seat, context: Any) -> AsyncIterator[Job]:
        async with self._refusing(context):
            feed = self._registry.find(self._job_name(context), seat)
        yield feed.job
        self._changed(feed)

    @contextlib.asynccontextmanager
    async def _refusing(self, context: Any) -> AsyncIterator[None]:
        try:
            yield
        except (AuthenticationError, Refused, NotNow, UnknownSeat) as error:
            if isinstance(error, AuthenticationError):
                self._log_stranger(context.peer(), error)
            await context.abort(_STATUS[type(error)], printable(str(error)))

    def _log_stranger(self, peer: str, error: AuthenticationError) -> None:
        self._strangers += 1
        if self._strangers.bit_count() == 1:  # the 1st, 2nd, 4th, 8th..., so that none can fill the log
            _log.warning("The coordinator refused %s: %s (%d so far)", peer, error, self._strangers)
