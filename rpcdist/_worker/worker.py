"""One worker in one job: its parts, how they are joined up, and the one path that takes them down."""

import asyncio
import contextlib
import hashlib
import logging
import sys
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import rpcdist._coordinator  # noqa: F401  (sets gRPC's variables, before the program can import it)
from rpcdist._base.config import Config
from rpcdist._base.mpi import MpiWorld
from rpcdist._base.rlimit import allow_many_descriptors
from rpcdist._collectives.comm.dependencies import Services
from rpcdist._collectives.comm.group_state import Membership
from rpcdist._collectives.comm.ranks import Sides
from rpcdist._collectives.comm.registry import Teams, derive_id
from rpcdist._collectives.point_to_point import Messages
from rpcdist._collectives.transports.base import OpenCarrier
from rpcdist._collectives.transports.mpi import MpiCarrier
from rpcdist._collectives.transports.sockets import NativeCarrier
from rpcdist._collectives.watchdog.shutdown_probe import AbsenceWatch
from rpcdist._collectives.watchdog.stragglers import Standing
from rpcdist._membership.peer_table import Peers
from rpcdist._rpc.client.client import Caller
from rpcdist._rpc.rref.table import References
from rpcdist._rpc.server.server import Callee
from rpcdist._runtime.loop_thread import call_on
from rpcdist._runtime.thread_pool import background
from rpcdist._transport.connect.handshake import Credentials
from rpcdist._transport.connect.listener import Listener
from rpcdist._transport.data.large_messages import Parcels
from rpcdist._transport.transport import Transport
from rpcdist._wire import frame_types
from rpcdist._worker.shutdown import wait_for_job_end

if TYPE_CHECKING:
    from rpcdist._membership.bootstrap.address_stores import Board
    from rpcdist._membership.session import Session

logger = logging.getLogger("rpcdist")


class Worker:
    """Any thread may touch it. Making one joins the job; it serves nobody until `start`."""

    def __init__(
        self,
        config: Config,
        loop: asyncio.AbstractEventLoop | None,
        cancelled: threading.Event,
        make_group: Callable[[Membership], Any],
        board: "Board | None" = None,
    ) -> None:
        from rpcdist._membership.bootstrap.address_stores import MpiBoard
        from rpcdist._membership.bootstrap.join import join  # gRPC is slow to import

        self.config = config
        self._leaving = False
        self._closed = False
        self._stop_waiting = threading.Event()
        self._close_lock = threading.RLock()  # a signal handler may shut down in the middle of a shutdown
        allow_many_descriptors()
        self._mpi = None
        if config.backend == "mpi":
            self._mpi = MpiWorld(config.rank, config.world_size, config.join_timeout, cancelled)
            if config.coordinator is None and config.meeting_file is None:
                board = MpiBoard(self._mpi)
        listener = Listener(config.tls, config.port_range)
        self._metrics = None
        with contextlib.ExitStack() as undo:
            undo.callback(listener.close)
            if config.metrics is not None:
                from rpcdist._worker.metrics import WorkerMetrics

                self._metrics = WorkerMetrics(config.metrics)  # before the join, so that a taken port starts no job
                undo.callback(self._metrics.exporter.close)
            listen = partial(listener.bind, shared_memory=config.transport == "auto")
            self._session = join(config, listen=listen, script=_script_digest(), cancelled=cancelled, board=board)
            # The others would wait for good on a member that never serves.
            undo.callback(self._session.close, "it failed or was interrupted just after joining")
            self.world = make_group(self._build(listener, loop, undo))
            undo.pop_all()

    def _build(
        self, listener: Listener, loop: asyncio.AbstractEventLoop | None, undo: contextlib.ExitStack
    ) -> Membership:
        config, session = self.config, self._session
        self.store = session.store
        self.peers = Peers(session.roster, config.rank, session.accuse)
        credentials = Credentials(config.token, config.job, session.roster.generation, config.rank)
        self._transport = transport = Transport(
            listener, self.peers, credentials, session.roster.chunk_bytes, config.peer_timeout, config.direct_copy
        )
        undo.callback(transport.close)
        parcels = Parcels(transport)
        self.references = References(transport)
        self.caller = Caller(transport, parcels, self.references, config.rpc_timeout)
        self.callee = Callee(transport, parcels, self.references, loop, config.max_threads)
        absences = AbsenceWatch(transport, lambda: session.leaving, self._idle_mark)
        open_carrier: OpenCarrier = partial(NativeCarrier, transport)
        if self._mpi is not None:
            open_carrier = partial(MpiCarrier, self._mpi, transport)
        services = Services(transport, parcels, self.references, absences, open_carrier)
        self._teams = Teams(services)
        everyone = Sides.plain(tuple(range(config.world_size)))
        return Membership(self._teams, Messages(services), derive_id("world"), everyone)

    def start(self) -> None:
        if self._metrics is not None:
            self._metrics.time_calls(self.caller)
            self._metrics.watch(self.peers, self.stats, lambda: self.callee.received)
        self._session.start(_SessionEvents(self._session, self._transport, self._teams))
        self._transport.start()

    def stats(self) -> dict[str, int]:
        owned, held = self.references.counts()
        sent, received = self._transport.traffic()
        return {
            "calls_in_flight": self.caller.in_flight,
            "calls_being_served": len(self.callee.incoming),
            "owned_rrefs": owned,
            "held_rrefs": held,
            "bytes_sent": sent,
            "bytes_received": received,
        }

    def wait_for_job_end(self, serving: bool, seconds: float) -> None:
        """Keep serving until every live worker is done. Returns early after `stop_waiting`."""
        self._leaving |= not serving
        self._session.begin_shutdown(not self._leaving)
        wait_for_job_end(self._session, self.caller, self.callee, self._teams, seconds, self._stop_waiting)

    def stop_waiting(self) -> None:
        self._stop_waiting.set()

    def close(self, reason: str) -> None:
        """Leave at once. If the job goes on, `reason` is what the others hear."""
        if self.peers.forked:
            return
        with self._close_lock:
            if self._closed:
                return
            self._closed = True
            self.stop_waiting()
            try:
                self._session.close(reason)
            finally:
                # Threads that are idle end in a moment. One that is in a user's handler is not waited for.
                patience = 0.1 if self.callee.incoming else 1.0
                self._transport.close()
                self.references.close()
                self.callee.close(patience)
                self._transport.lanes.join(patience)
                background.drain(patience)
                if self._metrics is not None:
                    self._metrics.exporter.close()
                if self._mpi is not None and not self._teams.busy():
                    self._mpi.close()

    def disown(self) -> None:
        """In a forked child: let go of the parent's job, and tell nobody."""
        port, address = self._session.embedded_port, self._session.coordinator_address
        served = [port] if port else []
        if self._metrics is not None:
            served.append(self._metrics.exporter.address.port)
        self._transport.disown(served, [(address.host, address.port)] if address else [])

    def _idle_mark(self) -> Any:
        if self._leaving and not self.caller.in_flight and not self.callee.incoming:
            return self.caller.started, self.callee.received
        return None


class _SessionEvents:
    """Passes the coordinator's news to the transport, and carries notes when there is no coordinator."""

    def __init__(self, session: "Session", transport: Transport, teams: Teams) -> None:
        self._teams = teams
        self._transport = transport
        transport.handlers[frame_types.COORDINATOR] = lambda peer, frame: session.announced(peer, frame[1])

    def lost(self, rank: int, reason: str) -> None:
        logger.info("%s is lost: %s", self._transport.peers.infos[rank], reason)
        call_on(self._transport.loop, self._transport.lose, {rank: reason})

    def announce(self, note: bytes) -> None:
        for rank in self._transport.peers.live():
            if rank != self._transport.peers.rank:
                self._transport.post(rank, (frame_types.COORDINATOR, note))

    def watch(self, rank: int) -> None:
        self._transport.link(rank)

    def standings(self) -> list[Standing]:
        return self._teams.waits()


def _script_digest() -> bytes:
    try:
        return hashlib.sha256(Path(sys.modules["__main__"].__file__ or "").read_bytes()).digest()
    except (AttributeError, OSError):  # a notebook, `python -c` or standard input
        return b""
