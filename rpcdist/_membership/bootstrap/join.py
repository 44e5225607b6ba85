"""Joins a job, with a timeout, and reports what the join waits for."""

import logging
import threading
import time
from collections.abc import Callable

from rpcdist._base.config import Config, is_loopback
from rpcdist._base.errors import RendezvousError
from rpcdist._base.members import Endpoint
from rpcdist._coordinator.protocol.formatting import name_ranks
from rpcdist._membership.bootstrap.address_stores import AddressStore, FileAddressStore
from rpcdist._membership.bootstrap.discovery import LOOPBACK_ADVICE, Joiner, JoinResult
from rpcdist._membership.bootstrap.torch_store import find_torch_store, torch_may_want_port
from rpcdist._membership.connection import CoordinatorConnection
from rpcdist._membership.proto_convert import new_member_id
from rpcdist._membership.session import Session

_log = logging.getLogger("rpcdist.rendezvous")

_POLL_SECONDS = 0.05
_FIRST_WARNING_SECONDS = 10.0
_WARNING_SECONDS = 30.0
_ABANDON_SECONDS = 1.0  # only a name lookup takes longer, and nothing can interrupt that


def join(
    config: Config,
    *,
    listen: Callable[[str], Endpoint],
    script: bytes,
    cancelled: threading.Event,
    address_store: AddressStore | None = None,
) -> Session:
    """Block until every rank has come.

    `listen` is called once, on another thread, with the literal address to bind, and the endpoint that it
    returns is advertised. Ctrl-C or `cancelled` ends the wait. A failure frees the rank and the port.
    Given an `address_store`, the workers meet through it, unless the settings name a daemon.
    """
    if not config.may_embed or (config.client and not config.meeting_file):
        address_store = None
    elif address_store is None:
        address_store = FileAddressStore(config.meeting_file) if config.meeting_file else find_torch_store(config)
    connection = CoordinatorConnection(config, new_member_id(config))
    joiner = Joiner(connection, listen, script, address_store)
    outcome: list[JoinResult | BaseException] = []
    done = threading.Event()

    def apply() -> None:
        try:
            outcome.append(joiner.apply())
        except BaseException as error:
            outcome.append(error)
        done.set()

    # Name lookups and gRPC calls cannot watch `cancelled`, so they get a thread that this one can cut off.
    thread = threading.Thread(target=apply, name="rpcdist-join", daemon=True)
    try:
        thread.start()
        _wait(config, joiner, done, cancelled)
        thread.join()
        if isinstance(outcome[0], BaseException):
            raise outcome[0]
        return Session(connection, outcome[0])
    except BaseException:
        reason = "it gave up joining"
        try:
            # Disconnecting frees the rank too, but a retry could reach the coordinator first.
            connection.depart(joiner.client, reason)
        finally:
            connection.close(reason)
        if thread.is_alive():
            thread.join(_ABANDON_SECONDS)
        raise
    finally:
        outcome.clear()


def _wait(config: Config, joiner: Joiner, done: threading.Event, cancelled: threading.Event) -> None:
    began = time.monotonic()
    warn_after = min(_FIRST_WARNING_SECONDS, config.join_timeout / 2)
    while not done.wait(_POLL_SECONDS):
        waited = time.monotonic() - began
        if cancelled.is_set():
            raise RendezvousError(f"{config.who} stopped joining job {config.job!r}: it was cancelled.")
        if waited >= config.join_timeout:
            reason, missing = _wait_reason(config, joiner)
            raise RendezvousError(
                f"{config.who} could not join job {config.job!r} within {config.join_timeout:g} s: "
                f"{reason}. {_advice(config)}, or raise join_timeout.",
                missing=missing,
            )
        if waited >= warn_after:
            warn_after = waited + _WARNING_SECONDS
            reason, _ = _wait_reason(config, joiner)
            _log.warning("%s has waited %.0f s to join job %r: %s", config.who, waited, config.job, reason)


def _advice(config: Config) -> str:
    if config.client or config.restart or (config.elastic and config.rank != 0 and config.world_size < 2):
        return "Start the job at this address first, with a daemon or a worker that has RANK=0"
    return f"Start all {config.world_size or 1} workers with one address"


def _wait_reason(config: Config, joiner: Joiner) -> tuple[str, list[int]]:
    """Return why the job has not started, and the ranks that it waits for."""
    update = joiner.last_update
    causes: list[str] = []
    missing: list[int] = []
    if update is not None:
        missing = list(update.missing or update.withdrawn)
        if update.missing:
            causes.append(f"{name_ranks(update.missing)} did not come")
        if update.withdrawn:
            causes.append(f"{name_ranks(update.withdrawn)} came and left")
    if joiner.client is None or not causes:
        whose = "the coordinator"
        if config.may_embed and config.rank != 0 and not config.client:
            whose, missing = "the coordinator of rank 0", missing or [0]
        where = f" at {joiner.address}" if joiner.address else ""
        if len(config.slurm_nodes) > 1:
            where += " or on the step's other nodes"
        causes.append(f"there is no seat at {whose}{where}, as {joiner.obstacle}")
        if (
            update is None
            and missing
            and not config.elastic
            and joiner.unreachable
            and joiner.address
            and torch_may_want_port()
        ):
            causes.append(f"or the job has started with another rank {config.rank}, and left that port to torch")
    reason = "; ".join(causes)
    if config.rank == 0 and missing and not config.one_host and is_loopback(joiner.listening):
        reason += f". Workers on other hosts cannot come, as rank 0 listens only on loopback. {LOOPBACK_ADVICE}"
    return reason, missing
