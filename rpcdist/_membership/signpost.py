"""Lets newcomers and clients find a coordinator that has taken over, from the job's *home*: where it first met.

If that is a file, the new address goes in a file beside it. If it is an address on this host, a redirect answers there.
And a daemon that comes to listen there is asked to refer newcomers. None of these keeps the next run of a job that is
not elastic from starting.
"""

import contextlib
import logging
import select
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from rpcdist._base.config import Address, is_wildcard
from rpcdist._base.errors import AuthenticationError
from rpcdist._base.sockets import from_here, resolve
from rpcdist._coordinator.client.client import CoordinatorClient
from rpcdist._coordinator.client.port_probe import probe
from rpcdist._coordinator.protocol.errors import Refused, Unavailable
from rpcdist._coordinator.protocol.limits import KNOCK_SECONDS
from rpcdist._coordinator.protocol.port_redirect import PortRedirect
from rpcdist._coordinator.state.job import Job
from rpcdist._coordinator.v1 import coordinator_pb2 as pb
from rpcdist._membership.bootstrap.address_stores import AddressRecord, FileAddressStore
from rpcdist._membership.connection import CoordinatorConnection

_log = logging.getLogger("rpcdist.rendezvous")

_ANSWER_SECONDS = 1.0
_POLL_SECONDS = 0.02


class Home(NamedTuple):
    """Neither an address nor a file, if the job met through MPI or through torch's store."""

    address: Address | None = None
    file: Path | None = None
    has_daemon: bool = False


def post_signs(connection: CoordinatorConnection, home: Home, job: Job, host: str) -> None:
    """`host` is this worker's, as the others reach it. The signs give way to those of the next successor."""
    server, config = connection.server, connection.config
    assert server is not None
    try:
        if home.file is not None:
            record = AddressRecord((host,), server.address.port, server.instance)
            connection.on_close(FileAddressStore(home.file, moved=True).publish(record.encode(config.token)))
        elif home.address is not None:
            referral = pb.Referral(hosts=[host], port=server.address.port, instance=server.instance)
            bound = Address("" if is_wildcard(server.address.host) else server.address.host, server.address.port)
            signpost = _Signpost(connection, job, home.address, home.has_daemon, referral, bound)
            thread = threading.Thread(target=signpost.run, name="rpcdist-signpost", daemon=True)
            thread.start()
            connection.on_close(lambda: thread.join(2 * _ANSWER_SECONDS))
    except (OSError, RuntimeError) as error:
        _log.warning("Newcomers will find the job only at %s, since %s", server.address, error)


class _Signpost:
    """Belongs to the thread that runs it."""

    def __init__(
        self,
        connection: CoordinatorConnection,
        job: Job,
        home: Address,
        has_daemon: bool,
        referral: pb.Referral,
        bound: Address,
    ) -> None:
        self._closed = connection.closed
        self._config = connection.config
        self._job = job
        self._home = home
        self._referral = referral
        self._bound = bound
        self._may_knock: Callable[[], bool] = lambda: has_daemon or job.is_elastic
        self._redirect: PortRedirect | None = None
        self._daemon: CoordinatorClient | None = None
        self._is_referred: Callable[[], bool] = bool

    def run(self) -> None:
        due, pause = 0.0, _POLL_SECONDS  # a coordinator that leaves holds the address a moment longer
        try:
            while not (self._closed.is_set() or self._job.over):
                if time.monotonic() >= due:
                    with contextlib.suppress(OSError):
                        self._renew()
                    due, pause = time.monotonic() + pause, min(2 * pause, KNOCK_SECONDS)
                if self._redirect is None:
                    self._closed.wait(due - time.monotonic())
                else:
                    self._answer(self._redirect, min(due - time.monotonic(), KNOCK_SECONDS / 2))
        finally:
            self._hang_up()
            if self._redirect is not None:
                self._redirect.sock.close()

    def _answer(self, redirect: PortRedirect, seconds: float) -> None:
        poller = select.poll()
        poller.register(redirect.sock, select.POLLIN)
        if poller.poll(max(seconds, 0) * 1000):
            redirect.answer()

    def _renew(self) -> None:
        knocks = self._may_knock() and not self._is_referred()
        if self._redirect is not None and not knocks:
            return
        for literal in map(from_here, resolve(self._home)):
            if self._redirect is None:
                redirect = PortRedirect(literal, self._bound, self._config.token, newcomers_only=True)
                if redirect.is_bound:
                    self._redirect = redirect
                else:
                    redirect.sock.close()
            if knocks and not self._is_referred():
                self._knock(literal)

    def _knock(self, address: Address) -> None:
        access = self._config.access
        self._hang_up()
        try:
            name = probe(address, access.tls, _ANSWER_SECONDS, self._closed)
            daemon = self._daemon = CoordinatorClient(address, access, name)
            daemon.hello(timeout=_ANSWER_SECONDS)
            if daemon.is_elastic and not daemon.embedded:
                daemon.authenticate(self._config.job, access.token, _ANSWER_SECONDS)
                self._is_referred = daemon.refer(self._referral)
        except Unavailable:
            pass
        except (Refused, AuthenticationError):  # the address is a stranger's now
            self._may_knock = bool

    def _hang_up(self) -> None:
        if self._daemon is not None:
            self._daemon.close()
        self._daemon, self._is_referred = None, bool
