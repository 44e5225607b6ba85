"""Finding or embedding the coordinator, and holding a seat there until the job starts."""

import errno
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rpcdist._base.config import Address
from rpcdist._base.errors import RendezvousError
from rpcdist._base.members import Endpoint
from rpcdist._coordinator.client import CoordinatorClient, foreign_port
from rpcdist._coordinator.job import Job
from rpcdist._coordinator.network import Answer, check_bindable, probe, resolve, route_to
from rpcdist._coordinator.refusals import NotNow, Refused, UnknownSeat
from rpcdist._coordinator.v1 import coordinator_pb2 as pb
from rpcdist._rendezvous.boards import Board
from rpcdist._rendezvous.line import Line
from rpcdist._rendezvous.members import join_request

_log = logging.getLogger("rpcdist.rendezvous")

_PROBE_SECONDS = 1.0
_FIRST_PAUSE = 0.004
_LONGEST_PAUSE = 0.25
_PORT_PATIENCE = 2.0  # a coordinator that is starting or stopping holds its port for a moment without answering


@dataclass(frozen=True, slots=True)
class Admission:
    """A stream on which the job has just started."""

    client: CoordinatorClient
    start: pb.JobUpdate
    updates: Iterator[pb.JobUpdate]


class Applicant:
    """One thread calls `apply`. Others may read the public attributes, and end it by closing the line."""

    def __init__(self, line: Line, listen: Callable[[str], Endpoint], script: bytes, board: Board | None) -> None:
        self.client: CoordinatorClient | None = None  # set while this worker may have a seat
        self.obstacle = "it has not answered yet"  # why it has none
        self.last_update: pb.JobUpdate | None = None
        self._line = line
        self._config = line.config
        self._listen = listen
        self._script = script
        self._board = board
        self._request: pb.JoinRequest | None = None
        self._port_taken_since: float | None = None

    def apply(self) -> Admission:
        began = time.monotonic()
        while True:
            try:
                return self._await_start(self._reach())
            except NotNow as obstacle:
                self.client, self.obstacle = None, str(obstacle)
                self._line.hang_up()
            except (Refused, UnknownSeat) as refusal:
                raise RendezvousError(str(refusal)) from None
            # The pause grows with the wait, so it never adds much to it.
            if self._line.closed.wait(min(_FIRST_PAUSE + (time.monotonic() - began) / 20, _LONGEST_PAUSE)):
                raise RendezvousError("Joining the job was cancelled.")

    def _await_start(self, client: CoordinatorClient) -> Admission:
        updates = client.follow(self._introduce(client.address))
        self.client = client
        while True:
            update = next(updates)
            for refusal in update.refusals:
                _log.warning("%s", refusal)
            if update.HasField("roster"):
                return Admission(client, update, updates)
            self.last_update = update

    def _introduce(self, coordinator: Address) -> pb.JoinRequest:
        if self._request is None:
            try:
                host = route_to(coordinator)
            except OSError as error:
                raise NotNow(f"there is no route to it ({error.strerror})") from None
            if self._line.closed.is_set():
                raise NotNow("this worker is leaving")
            self._request = join_request(self._config, self._line.seat, self._listen(host), self._script)
        return self._request

    def _reach(self) -> CoordinatorClient:
        if server := self._line.server:
            return self._line.dial(server.address)
        wanted = self._config.coordinator
        if wanted is None:
            assert self._board is not None
            if self._config.rank == 0:
                address = self._embed(_resolve(Address(self._board.host(), 0)))
                self._board.post(address)
                return self._line.dial(address)
            if (wanted := self._board.read()) is None:
                raise NotNow(f"rank 0 has not posted its address {self._board.description}")

        addresses = _resolve(wanted)
        obstacle = "nothing listens there"
        for address in addresses:
            answer = probe(address, _PROBE_SECONDS, self._line.closed)
            if answer is Answer.HTTP2:
                # Rank 0 gets a seat only from a daemon. Another's embedded coordinator says who holds it.
                self._port_taken_since = None
                return self._line.dial(address)
            if answer is Answer.FOREIGN:
                raise Refused(foreign_port(address))
            if answer is Answer.MUTE:  # not final: a port forwarder does this until rank 0 is up
                obstacle = "the port seems held by another program, which does not answer as a coordinator"
        if self._config.may_embed and self._config.rank == 0:
            return self._line.dial(self._embed(addresses))
        raise NotNow(obstacle)

    def _embed(self, addresses: list[Address]) -> Address:
        problem = None
        for address in addresses:
            try:
                check_bindable(address)
            except OSError as error:
                problem = error
                if error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    continue
                raise self._bind_failure(address, error) from None
            job = Job(self._config.job, self._introduce(address), embedded=True)
            try:
                return self._line.embed(address, job).address
            except OSError as error:
                raise self._bind_failure(address, error) from None
        raise NotNow(
            f"no daemon answers there, and rank 0 cannot listen there itself ({problem}); "
            "MASTER_ADDR must be an address of rank 0's host"
        )

    def _bind_failure(self, address: Address, error: OSError) -> Exception:
        if error.errno != errno.EADDRINUSE:
            return Refused(f"Rank 0 cannot listen on {address} ({error}). Choose another MASTER_PORT.")
        if self._port_taken_since is None:
            self._port_taken_since = time.monotonic()
        if time.monotonic() - self._port_taken_since > _PORT_PATIENCE:
            return Refused(foreign_port(address))
        return NotNow("the port is held by another program")


def _resolve(address: Address) -> list[Address]:
    try:
        return resolve(address)
    except OSError as error:
        raise NotNow(f"its name does not resolve ({error.strerror})") from None
