"""Authorizes calls, and turns refusals into gRPC statuses."""

import contextlib
import logging
from collections.abc import AsyncIterator
from typing import Any

import grpc

from rpcdist._base.errors import AuthenticationError
from rpcdist._coordinator.protocol.auth import CREDENTIAL_KEY, Issuer
from rpcdist._coordinator.protocol.errors import Refused, Unavailable, UnknownMember
from rpcdist._coordinator.protocol.formatting import printable

_log = logging.getLogger("rpcdist.coordinator")

_STATUS = {
    AuthenticationError: grpc.StatusCode.UNAUTHENTICATED,
    Refused: grpc.StatusCode.FAILED_PRECONDITION,
    Unavailable: grpc.StatusCode.ABORTED,
    UnknownMember: grpc.StatusCode.NOT_FOUND,
}


class Authorizer:
    """Belongs to the coordinator's loop."""

    def __init__(self, issuer: Issuer) -> None:
        self.issuer = issuer
        self._unauthenticated = 0

    def job_name(self, context: Any) -> str:
        return self.issuer.job_of(dict(context.invocation_metadata()).get(CREDENTIAL_KEY, b""))

    @contextlib.asynccontextmanager
    async def refusing(self, context: Any) -> AsyncIterator[None]:
        try:
            yield
        except (AuthenticationError, Refused, Unavailable, UnknownMember) as error:
            # Log only text: a stored record of the error would keep its frames, and so the server, alive.
            if isinstance(error, AuthenticationError):
                self._log_unauthenticated(context.peer(), str(error))
            await context.abort(_STATUS[type(error)], printable(str(error)))

    def _log_unauthenticated(self, peer: str, problem: str) -> None:
        self._unauthenticated += 1
        if self._unauthenticated.bit_count() == 1:  # the 1st, 2nd, 4th, 8th..., so that no peer can fill the log
            _log.warning("The coordinator refused %s: %s (%d so far)", peer, problem, self._unauthenticated)
