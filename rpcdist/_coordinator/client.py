"""A blocking client of one coordinator."""

import contextlib
import hmac
import secrets
from collections.abc import Iterator
from typing import Any, TypeAlias

import grpc

from rpcdist._base.config import Address
from rpcdist._base.errors import AuthenticationError
from rpcdist._base.proofs import PROTOCOL_VERSION, TOKEN_ADVICE
from rpcdist._coordinator.credentials import CREDENTIAL_KEY, client_proof, coordinator_proof
from rpcdist._coordinator.options import client_options
from rpcdist._coordinator.refusals import NotNow, Refused, UnknownSeat
from rpcdist._coordinator.v1 import coordinator_pb2 as pb
from rpcdist._coordinator.v1.coordinator_pb2_grpc import CoordinatorStub
from rpcdist._coordinator.wording import printable

Report: TypeAlias = pb.AccuseRequest | pb.BeginShutdownRequest | pb.ReportRoundRequest | pb.DepartRequest


class CoordinatorClient:
    """One thread greets and authenticates; after that, any thread may call. `close` ends every wait.

    Calls have no deadline of their own: the coordinator's host may be busy for any time, and keepalive
    finds one that is frozen. Failures are NotNow, Refused, UnknownSeat or AuthenticationError.
    """

    def __init__(self, address: Address, peer_timeout: float) -> None:
        self.address = address
        self.instance = b""
        self.embedded = False
        self._challenge = b""
        self._metadata: tuple[tuple[str, bytes], ...] = ()
        scheme = "ipv6" if ":" in address.host else "ipv4"  # the address is literal, so skip gRPC's resolver
        self._channel = grpc.insecure_channel(f"{scheme}:{address}", options=client_options(peer_timeout))
        self._stub: Any = CoordinatorStub(self._channel)  # type: ignore[no-untyped-call]

    def hello(self) -> None:
        with self._translating():
            hello = self._stub.Hello(pb.HelloRequest(protocol_version=PROTOCOL_VERSION))
        if hello.protocol_version != PROTOCOL_VERSION:
            raise Refused(
                f"The coordinator at {self.address} speaks protocol version {hello.protocol_version}, and "
                f"this worker version {PROTOCOL_VERSION}. Install the same release of rpcdist on both."
            )
        if hello.state == pb.COORDINATOR_STATE_CLOSING:
            raise NotNow("it is closing")
        self.instance, self._challenge = hello.instance, hello.challenge
        self.embedded = hello.kind == pb.COORDINATOR_KIND_EMBEDDED

    def authenticate(self, job: str, token: bytes) -> None:
        request = pb.AuthenticateRequest(
            protocol_version=PROTOCOL_VERSION,
            job=job,
            coordinator_challenge=self._challenge,
            client_challenge=secrets.token_bytes(16),
        )
        request.proof = client_proof(token, self.instance, request)
        with self._translating():
            response = self._stub.Authenticate(request)
        if not hmac.compare_digest(response.proof, coordinator_proof(token, self.instance, request)):
            raise AuthenticationError(
                f"The coordinator at {self.address} could not prove that it holds the token. {TOKEN_ADVICE}"
            )
        self._metadata = ((CREDENTIAL_KEY, response.credential),)

    def follow(self, request: pb.JoinRequest | pb.ResumeRequest) -> Iterator[pb.JobUpdate]:
        """The job's updates. They end only by an exception."""
        method = self._stub.Join if isinstance(request, pb.JoinRequest) else self._stub.Resume
        with self._translating():
            yield from method(request, metadata=self._metadata)
        raise NotNow("it closed")

    def send(self, report: Report, timeout: float | None = None) -> None:
        method = getattr(self._stub, report.DESCRIPTOR.name.removesuffix("Request"))
        with self._translating():
            method(report, metadata=self._metadata, timeout=timeout)

    def close(self) -> None:
        self._channel.close()

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except ValueError:  # how gRPC says that the channel was closed
            raise NotNow("the connection was closed") from None
        except grpc.RpcError as error:
            # The error is also the call. Its traceback would hold it in a cycle, and gRPC's threads with it.
            error.__traceback__ = None
            raise self._translate(error.code(), printable(error.details() or "")) from None

    def _translate(self, code: Any, details: str) -> Exception:
        if code == grpc.StatusCode.UNAUTHENTICATED:
            return AuthenticationError(f"The coordinator at {self.address} refused this worker's token. {TOKEN_ADVICE}")
        if code == grpc.StatusCode.UNIMPLEMENTED:
            return Refused(foreign_port(self.address))
        if code == grpc.StatusCode.FAILED_PRECONDITION:
            return Refused(details)
        if code == grpc.StatusCode.NOT_FOUND:
            return UnknownSeat(details)
        return NotNow(details if code == grpc.StatusCode.ABORTED else f"the connection failed ({details})")


def foreign_port(address: Address) -> str:
    return (
        f"The port at {address} is held by another program, which is not an rpcdist coordinator. "
        "Stop that program, or give the job another port (MASTER_PORT)."
    )
