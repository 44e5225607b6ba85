"""Finds or embeds the coordinator, joins there, and waits until the job starts."""

import contextlib
import errno
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from rpcdist._base.config import Address, is_loopback
from rpcdist._base.errors import RendezvousError
from rpcdist._base.members import Endpoint
from rpcdist._base.sockets import bind_to, from_here, is_own, resolve
from rpcdist._coordinator.client.client import CoordinatorClient
from rpcdist._coordinator.protocol.errors import ForeignPort, Moved, Refused, Unavailable, UnknownMember, Unreachable
from rpcdist._coordinator.protocol.formatting import name_ranks
from rpcdist._coordinator.protocol.port_redirect import ask_where
from rpcdist._coordinator.state.admission import version_conflict
from rpcdist._coordinator.state.job import Job
from rpcdist._coordinator.v1 import coordinator_pb2 as pb
from rpcdist._membership.bootstrap.address_stores import AddressRecord, AddressStore, FileAddressStore
from rpcdist._membership.bootstrap.first_start import FirstStart
from rpcdist._membership.bootstrap.interfaces import (
    advertised_bind,
    every_interface,
    hosts_to_publish,
    listening_host,
    others_come_another_way,
)
from rpcdist._membership.bootstrap.slurm_nodes import node_hosts
from rpcdist._membership.bootstrap.torch_store import torch_may_want_port
from rpcdist._membership.connection import CoordinatorConnection
from rpcdist._membership.proto_convert import join_request
from rpcdist._membership.signpost import Home

_log = logging.getLogger("rpcdist.rendezvous")

LOOPBACK_ADVICE = (
    "Give rank 0 the MASTER_ADDR that the other hosts use in place of a loopback one, or set its RPCDIST_INTERFACE"
)

_PROBE_SECONDS = 1.0
_SCONTROL_PAUSE = 10.0
_FIRST_PAUSE = 0.004
_LONGEST_PAUSE = 0.25
_PORT_TIMEOUT = 2.0  # a coordinator that is starting or stopping holds its port for a moment without answering


@dataclass(frozen=True, slots=True)
class JoinResult:
    """A stream on which the job has just started."""

    client: CoordinatorClient
    start: pb.JobUpdate
    updates: Iterator[pb.JobUpdate]
    listening: str  # this worker's own literal address
    home: Home


class Joiner:
    """One thread calls `apply`. Others may read the public attributes, and end it by closing the connection."""

    def __init__(
        self,
        connection: CoordinatorConnection,
        listen: Callable[[str], Endpoint],
        script: bytes,
        address_store: AddressStore | None,
    ) -> None:
        self.client: CoordinatorClient | None = None  # set while this worker may have been admitted
        self.obstacle = "it has not answered yet"  # why it has not been
        self.unreachable = False  # whether that is because no coordinator is there
        self.listening = ""  # this worker's own literal address, once it listens
        self.last_update: pb.JobUpdate | None = None
        self.address = connection.config.coordinator if address_store is None else None
        self._connection = connection
        self._config = connection.config
        self._listen = listen
        self._script = script
        self._address_store = address_store
        self._request: pb.JoinRequest | None = None
        self._hosts = list(self._config.slurm_nodes)
        self._next_lookup = 0.0 if self._hosts else math.inf
        self._port_taken_since: float | None = None
        self._is_newcomer = self._config.elastic or self._config.client  # or may turn out to be
        self._first_start = FirstStart(connection)
        self._has_found_record = False
        self._referral: pb.Referral | None = None
        self._has_met_daemon = not self._config.may_embed

    def apply(self) -> JoinResult:
        began = time.monotonic()
        while True:
            try:
                return self._await_start(self._reach())
            except Moved as moved:
                self.client, self._referral = None, moved.referral
                self._first_start.rule_out()
            except Unavailable as obstacle:
                self.client, self.obstacle = None, str(obstacle)
                self.unreachable = isinstance(obstacle, Unreachable)
                self._connection.disconnect()
            except (Refused, UnknownMember) as refusal:
                raise RendezvousError(str(refusal)) from None
            # The pause grows with the wait, so it never adds much to it.
            if self._connection.closed.wait(min(_FIRST_PAUSE + (time.monotonic() - began) / 20, _LONGEST_PAUSE)):
                raise RendezvousError("Joining the job was cancelled.")

    def _await_start(self, client: CoordinatorClient) -> JoinResult:
        assert self._request is not None
        if (self._is_newcomer or self._config.quorum) and not client.is_elastic:
            raise Refused(
                f"The coordinator at {client.address} is of an older release, which has no elastic workers, clients "
                "or quorum. Restart it with this release."
            )
        self._has_met_daemon |= not client.embedded
        updates = client.follow(self._request)
        self.client = client
        while True:
            update = next(updates)
            if update.HasField("referral"):
                raise Moved(update.referral)
            for refusal in update.refusals if self._is_founder(update) else ():
                _log.warning("%s", refusal)
            if update.HasField("roster"):
                # A coordinator that predates the version field admits any worker, but passes the field on.
                for other in update.roster.members:
                    if conflict := version_conflict(self._request.member, other):
                        self._connection.depart(client, conflict)
                        raise Refused(f"{self._config.who} cannot join job {self._config.job!r}: {conflict}")
                self._take_seat(update)
                home = Home(self.address, self._config.meeting_file, self._has_met_daemon)
                return JoinResult(client, update, updates, self.listening, home)
            self.last_update = update
            if update.behind:
                self.obstacle = f"{name_ranks(update.behind)} must first hear of it, and may be holding the GIL"

    def _is_founder(self, update: pb.JobUpdate) -> bool:
        return all(member.seat.worker_id != self._connection.seat.worker_id for member in update.newcomers)

    def _take_seat(self, start: pb.JobUpdate) -> None:
        """Learn the rank, name and world size that were left to the coordinator."""
        if self._is_newcomer:
            seat, members = self._connection.seat, [*start.roster.members, *start.newcomers]
            own = next(member for member in reversed(members) if member.seat.worker_id == seat.worker_id)
            seat.rank = own.seat.rank
            size = len(start.roster.members)
            self._connection.config = replace(self._config, rank=seat.rank, name=own.name, world_size=size)

    def _introduce(self, written: str | None, literal: Address | None) -> pb.JoinRequest:
        if self._request is None:
            try:
                self.listening = listening_host(self._config, written, literal and from_here(literal))
            except OSError as error:
                raise Unavailable(f"there is no route to it ({error.strerror})") from None
            if self._connection.closed.is_set():
                raise Unavailable("this worker is leaving")
            try:
                endpoint = self._listen(self.listening)
            except OSError as error:
                raise Refused(f"{self._config.who} cannot listen for the other workers: {error}") from error
            endpoint = replace(endpoint, host=self._config.advertised or endpoint.host)
            self._request = join_request(self._config, self._connection.seat, endpoint, self._script)
        return self._request

    def _reach(self) -> CoordinatorClient:
        if referral := self._referral:
            self._referral = None
            record = AddressRecord(tuple(referral.hosts), referral.port, referral.instance)
            try:
                return self._connect_any([Address(host, record.port) for host in record.hosts], record)
            except Unreachable as error:
                raise Unavailable(f"the job has moved to {record.hosts[0]}, port {record.port}, and {error}") from None
        if self._connection.server is None:
            self._first_start.check_time()
            # Only a daemon admits rank 0. Another rank 0's coordinator refuses it, and says who holds the rank.
            try:
                if self._address_store is not None:
                    return self._connect_through(self._address_store)
                return self._connect_any(self._addresses())
            except Unreachable:
                if not self._first_start.is_possible:
                    raise
            if self._address_store is not None:
                self._first_start.wait(is_local=not self._has_found_record)
                self._embed_and_publish(self._address_store)
            elif self.address is not None:
                self._embed_at(self.address)
        assert self._connection.server is not None
        return self._connection.connect(from_here(self._connection.server.address), _PROBE_SECONDS)

    def _addresses(self) -> list[Address]:
        """Return the addresses that the coordinator may have, and set `address` to the first."""
        assert self.address is not None
        if time.monotonic() >= self._next_lookup:
            hosts = node_hosts(self._config.slurm_nodes)
            self._hosts = hosts or self._hosts
            self._next_lookup = math.inf if hosts else time.monotonic() + _SCONTROL_PAUSE
        addresses = [Address(host, self.address.port) for host in self._hosts] or [self.address]
        self.address = addresses[0]
        return addresses

    def _connect_through(self, address_store: AddressStore) -> CoordinatorClient:
        try:
            return self._connect_to_record(address_store)
        except Unreachable:
            if self._is_newcomer and self._config.meeting_file:
                with contextlib.suppress(Unreachable):
                    return self._connect_to_record(FileAddressStore(self._config.meeting_file, moved=True))
            raise

    def _connect_to_record(self, address_store: AddressStore) -> CoordinatorClient:
        try:
            record = AddressRecord.decode(address_store.read(), self._config.token)
        except OSError as error:
            raise Unavailable(f"no address can be read {address_store.description} ({error})") from None
        if record is None:
            raise Unreachable(f"rank 0 has not posted its address {address_store.description}")
        self._has_found_record = True
        try:
            return self._connect_any([Address(host, record.port) for host in record.hosts], record)
        except Unreachable as error:
            where, near = Address(record.hosts[0], record.port), address_store.near
            only_loopback = record.signed and all(map(is_loopback, record.hosts))
            if only_loopback and near and not any(map(is_own, _resolve(near))):
                raise Refused(
                    f"{self._config.who} cannot join job {self._config.job!r}: rank 0 is on another host, "
                    f"{near.host}, and listens only on loopback there, at {where}. {LOOPBACK_ADVICE}."
                ) from None
            raise Unreachable(f"the address posted {address_store.description} is {where}, and {error}") from None

    def _connect_any(self, addresses: Sequence[Address], record: AddressRecord | None = None) -> CoordinatorClient:
        instance, trusted = (record.instance, record.signed) if record else (None, True)
        failures: list[tuple[bool, str]] = []
        for written in addresses:
            try:
                literals = resolve(written)
            except OSError as error:
                failures.append((False, _unresolved(error)))
                continue
            for literal in literals:
                try:
                    if record is None and len(addresses) == 1:
                        client = self._connect_or_follow(from_here(literal))
                    else:
                        client = self._connection.connect(from_here(literal), _PROBE_SECONDS, instance, trusted=trusted)
                except ForeignPort as error:
                    if len(addresses) == 1:
                        raise
                    failures.append((True, str(error).rstrip(".")))  # rank 0 may be on another of the nodes
                    continue
                except Unreachable as error:
                    failures.append((error.held, str(error)))
                    continue
                self._port_taken_since = None
                self._introduce(written.host, literal)
                return client
        raise Unreachable(max(failures, key=lambda failure: failure[0])[1])

    def _connect_or_follow(self, address: Address) -> CoordinatorClient:
        """Connect to the address or, if its coordinator is no longer there, to where it went on."""
        ask = partial(ask_where, address, self._config.token, as_newcomer=self._is_newcomer)
        if self._first_start.stands_in and (moved := ask()):  # else this worker would find only itself
            self._first_start.rule_out()
            return self._connection.connect(moved, _PROBE_SECONDS)
        try:
            return self._connection.connect(address, _PROBE_SECONDS)
        except (Unreachable, ForeignPort):
            if (moved := ask()) is None:
                raise
        return self._connection.connect(moved, _PROBE_SECONDS)

    def _embed_and_publish(self, address_store: AddressStore) -> None:
        near = address_store.near
        request = self._introduce(near.host if near else None, _resolve(near)[0] if near else None)
        try:
            server = self._connection.embed(Address(self.listening, 0), Job(self._config.job, request, embedded=True))
        except OSError as error:
            raise Refused(f"Rank 0 cannot start a coordinator on {self.listening} ({error.strerror}).") from None
        record = AddressRecord(
            hosts_to_publish(self._config, self.listening, near), server.address.port, server.instance
        )
        try:
            if remove := address_store.publish(record.encode(self._config.token)):
                self._connection.on_close(remove)
        except OSError as error:
            raise Refused(f"Rank 0 cannot post its address {address_store.description} ({error}).") from None

    def _embed_at(self, written: Address) -> None:
        problem = None
        for literal in _resolve(written):
            bind = literal
            if written.host == self._config.advertised:
                bind = Address(advertised_bind(written.host), literal.port)
            elif others_come_another_way(self._config, written.host, literal.host):
                bind = Address(every_interface(), literal.port)
            try:
                self._embed_on(bind, written, literal)
                return
            except OSError as error:
                if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    raise self._bind_failure(bind, error) from None
                problem = error.strerror
        raise Unavailable(
            f"no daemon answers there, and rank 0 cannot listen there itself ({problem}); MASTER_ADDR must be "
            "an address of rank 0's host or, behind NAT, be its RPCDIST_ADVERTISE_ADDR too"
        )

    def _embed_on(self, bind: Address, written: Address, literal: Address) -> None:
        with bind_to(bind) as holder:
            if self._config.port_range and bind.port in self._config.port_range:
                holder.listen()  # or this worker could take the port for itself
            request = self._introduce(written.host, literal)
        self._first_start.wait(is_local=is_loopback(bind.host), bind=bind)
        self._connection.embed(
            bind, Job(self._config.job, request, embedded=True), give_port_back=torch_may_want_port()
        )

    def _bind_failure(self, address: Address, error: OSError) -> Exception:
        if error.errno != errno.EADDRINUSE or "RPCDIST_PORT_RANGE" in str(error):
            return Refused(f"Rank 0 cannot listen on {address} ({error.strerror}). Choose other ports.")
        if self._port_taken_since is None:
            self._port_taken_since = time.monotonic()
        if time.monotonic() - self._port_taken_since > _PORT_TIMEOUT:
            return ForeignPort(address)
        return Unavailable("the port is held by another program")


def _resolve(address: Address) -> list[Address]:
    try:
        return resolve(address)
    except OSError as error:
        raise Unavailable(_unresolved(error)) from None


def _unresolved(error: OSError) -> str:
    return f"its name does not resolve ({error.strerror})"
