"""The handshake in which two workers prove that they hold the token, before either reads a message.

    listener: GREETING    (magic, protocol version, challenge)
    dialer:   HELLO       (rank, purpose, challenge, MAC)
    listener: AUTH_RESULT (MAC, or None if refused; or MAC and "busy" if it has no thread for a data channel)

The dialer goes first, so an unauthenticated peer gets nothing to guess the token from. A MAC covers both challenges,
the job, its generation, the protocol version, both ranks, the purpose and the sender's role. No socket is touched here.
"""

import hmac
import secrets
from dataclasses import dataclass, field
from typing import Any

from rpcdist._base.auth import TOKEN_ADVICE, auth_mac
from rpcdist._base.errors import AuthenticationError, OverloadedError, RpcdistError
from rpcdist._base.version import WORKER_PROTOCOL_VERSION
from rpcdist._wire.frames import MALFORMED, pack, unpack

MAX_HANDSHAKE_BYTES = 512
_MAGIC = "rpcdist worker"
_CHALLENGE_BYTES = 16
_BUSY = "busy"

# What a connection is for. Any other purpose is the id of the communicator whose data channel it is.
CONTROL = b"control"
DATA = b"data"


@dataclass(frozen=True)
class Credentials:
    token: bytes = field(repr=False)
    job: str
    generation: bytes
    rank: int

    def mac(self, role: bytes, challenges: bytes, dialer: int, listener: int, purpose: bytes) -> bytes:
        numbers = b"%d:%d>%d" % (WORKER_PROTOCOL_VERSION, dialer, listener)
        return auth_mac(self.token, role, challenges, self.job.encode(), self.generation, numbers, purpose)


def _fields(frame: bytes | memoryview, *types: type) -> tuple[Any, ...] | None:
    try:
        fields = unpack(frame)
    except MALFORMED:
        return None
    return fields if type(fields) is tuple and tuple(map(type, fields)) == types else None


class Listening:
    """The listener's side of one handshake, for one thread."""

    REFUSAL = pack((None,))

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._challenge = secrets.token_bytes(_CHALLENGE_BYTES)

    def greeting(self) -> bytes:
        return pack((_MAGIC, WORKER_PROTOCOL_VERSION, self._challenge))

    def authenticate(self, hello: bytes) -> tuple[int, bytes, bytes] | None:
        """Return the dialer's rank, its purpose and the result to send, or None if its MAC is wrong."""
        fields = _fields(hello, int, bytes, bytes, bytes)
        if fields is None:
            return None
        peer, purpose, challenge, mac = fields
        facts = self._challenge + challenge, peer, self._credentials.rank, purpose
        if not hmac.compare_digest(mac, self._credentials.mac(b"dialer", *facts)):
            return None
        return peer, purpose, pack((self._credentials.mac(b"listener", *facts),))

    @staticmethod
    def busy(auth_result: bytes) -> bytes:
        return pack((*unpack(auth_result), _BUSY))


class Dialing:
    """The dialer's side of one handshake, for one thread. `where` names the listener in errors."""

    def __init__(self, credentials: Credentials, peer: int, purpose: bytes, where: str) -> None:
        self._credentials = credentials
        self._peer = peer
        self._purpose = purpose
        self._where = where
        self._expected = b""

    def hello(self, greeting: bytes | memoryview) -> bytes:
        fields = _fields(greeting, str, int, bytes)
        if fields is None or fields[0] != _MAGIC:
            raise RpcdistError(f"What answers for {self._where} is not an rpcdist worker.")
        if fields[1] != WORKER_PROTOCOL_VERSION:
            raise RpcdistError(
                f"{self._where} speaks protocol version {fields[1]}, and this worker {WORKER_PROTOCOL_VERSION}. "
                "Install the same rpcdist on both."
            )
        challenge = secrets.token_bytes(_CHALLENGE_BYTES)
        rank = self._credentials.rank
        facts = fields[2] + challenge, rank, self._peer, self._purpose
        self._expected = self._credentials.mac(b"listener", *facts)
        return pack((rank, self._purpose, challenge, self._credentials.mac(b"dialer", *facts)))

    def check(self, auth_result: bytes | memoryview) -> None:
        fields = _fields(auth_result, bytes) or _fields(auth_result, bytes, str)
        if fields is None or not hmac.compare_digest(fields[0], self._expected):
            raise AuthenticationError(f"{self._where} does not hold this worker's token. {TOKEN_ADVICE}")
        if _BUSY in fields[1:]:
            raise OverloadedError(
                f"{self._where} did not run the call: its system allows it no more threads. Make fewer blocking "
                "calls at once, or raise `ulimit -u` or the container's limit on processes there."
            )
