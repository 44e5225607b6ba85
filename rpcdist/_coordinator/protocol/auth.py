"""Exchanges a MAC of the token for a credential, which is valid for one job at one coordinator."""

import hmac
import secrets
import time

from rpcdist._base.auth import auth_mac
from rpcdist._base.errors import AuthenticationError
from rpcdist._coordinator.protocol.errors import Unavailable
from rpcdist._coordinator.v1 import coordinator_pb2 as pb

CREDENTIAL_KEY = "rpcdist-credential-bin"

_CHALLENGE_SECONDS = 60
_MAC_BYTES = 32


def client_mac(token: bytes, instance: bytes, request: pb.AuthenticateRequest) -> bytes:
    return auth_mac(token, b"to coordinator", instance, *_facts(request))


def coordinator_mac(token: bytes, instance: bytes, request: pb.AuthenticateRequest) -> bytes:
    return auth_mac(token, b"from coordinator", instance, *_facts(request))


def _facts(request: pb.AuthenticateRequest) -> tuple[bytes, ...]:
    return request.job.encode(), request.coordinator_challenge, request.client_challenge


class Issuer:
    """Signs challenges and credentials, so that it stores nothing per peer. Immutable, so any thread may use it."""

    def __init__(self, token: bytes) -> None:
        self.instance = secrets.token_bytes(16)
        self._token = token
        self._key = secrets.token_bytes(32)  # signing with the token would let anyone guess at it offline
        self._born = time.monotonic()

    def challenge(self) -> bytes:
        return self._sign(b"challenge", self._age().to_bytes(8) + secrets.token_bytes(16))

    def authenticate(self, request: pb.AuthenticateRequest) -> pb.AuthenticateResponse:
        challenge = self._verify(b"challenge", request.coordinator_challenge)
        if challenge is None or self._age() - int.from_bytes(challenge[:8]) > _CHALLENGE_SECONDS:
            raise Unavailable("the challenge is stale")
        if not hmac.compare_digest(request.proof, client_mac(self._token, self.instance, request)):
            raise AuthenticationError("the token is wrong")
        return pb.AuthenticateResponse(
            proof=coordinator_mac(self._token, self.instance, request),
            credential=self._sign(b"credential", request.job.encode()),
        )

    def job_of(self, credential: bytes) -> str:
        job = self._verify(b"credential", credential)
        if job is None:
            raise AuthenticationError("the credential is missing or wrong")
        return job.decode()

    def _age(self) -> int:
        return int(time.monotonic() - self._born)

    def _sign(self, purpose: bytes, content: bytes) -> bytes:
        return auth_mac(self._key, purpose, content) + content

    def _verify(self, purpose: bytes, signed: bytes) -> bytes | None:
        content = signed[_MAC_BYTES:]
        return content if hmac.compare_digest(signed, self._sign(purpose, content)) else None
