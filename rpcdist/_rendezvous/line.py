"""The connection to the coordinator and, in its host, the coordinator itself."""

import threading

from rpcdist._base.config import Address, Config
from rpcdist._base.errors import AuthenticationError
from rpcdist._coordinator.client import CoordinatorClient
from rpcdist._coordinator.job import Job
from rpcdist._coordinator.refusals import NotNow, Refused, UnknownSeat
from rpcdist._coordinator.server import CoordinatorServer
from rpcdist._coordinator.v1 import coordinator_pb2 as pb

CALL_FAILURES = (NotNow, Refused, UnknownSeat, AuthenticationError)

_DEPART_SECONDS = 1.0


class Line:
    """Owns all that must be closed. One thread dials and embeds; any may close, which ends its waits."""

    def __init__(self, config: Config, seat: pb.Seat) -> None:
        self.config = config
        self.seat = seat
        self.closed = threading.Event()
        self.server: CoordinatorServer | None = None
        self._client: CoordinatorClient | None = None
        self._lock = threading.Lock()

    def dial(self, address: Address, instance: bytes | None = None) -> CoordinatorClient:
        """Replace the connection with an authenticated one to this address, and to this instance if given."""
        self.hang_up()
        with self._lock:
            self._check_open()
            client = self._client = CoordinatorClient(address, self.config.peer_timeout)
        client.hello()
        if instance not in (None, client.instance):
            raise NotNow("another coordinator has taken its address")
        client.authenticate(self.config.job, self.config.token)
        return client

    def embed(self, bind: Address, job: Job) -> CoordinatorServer:
        with self._lock:
            self._check_open()
            self.server = CoordinatorServer(bind, self.config.token, self.config.peer_timeout, job)
            return self.server

    def depart(self, client: CoordinatorClient | None, reason: str) -> bool:
        """Tell the coordinator why this worker leaves. Returns whether the others will hear it."""
        if self.server is not None:
            return True  # from the server, as it closes
        if client is None:
            return False
        try:
            client.send(pb.DepartRequest(seat=self.seat, reason=reason), _DEPART_SECONDS)
        except CALL_FAILURES:
            return False
        return True

    def hang_up(self) -> None:
        with self._lock:
            if self._client is not None:
                self._client.close()
                self._client = None

    def close(self, reason: str) -> None:
        self.closed.set()
        self.hang_up()
        if self.server is not None:
            self.server.close(reason)

    def _check_open(self) -> None:
        if self.closed.is_set():
            raise NotNow("this worker is leaving")
