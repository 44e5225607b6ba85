"""Waits for the coordinator's decision on an `agree` or a `regroup`."""

import logging
import math
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING, Any

from rpcdist._base.errors import RpcdistError, RpcTimeoutError
from rpcdist._collectives.comm.argument_check import some
from rpcdist._collectives.watchdog import WARN_SECONDS
from rpcdist._runtime import promise
from rpcdist._runtime.future import Future
from rpcdist._runtime.loop_thread import call_on
from rpcdist._runtime.promise import failure
from rpcdist._runtime.timers import unless_done
from rpcdist._transport.transport import Transport

if TYPE_CHECKING:
    from rpcdist._membership.session import Session

logger = logging.getLogger("rpcdist")

_OLD_COORDINATOR = "{} needs a coordinator of this release, and the job's is older. Restart it with this release."


class CoordinatorWaits:
    """Any thread may touch it. The session's lock is taken only on the I/O thread, which Ctrl-C does not reach."""

    def __init__(self, transport: Transport, session: "Session") -> None:
        self.session = session
        self._loop = transport.loop
        self._peers = transport.peers
        self._futures: set[Future[Any]] = set()

    def change(self, step: Callable[[], object] = bool) -> bool:
        """Soon call `step`, which may touch the session's ballots and groups, and tell the coordinator what is new."""

        def run() -> None:
            with self.session.changing():
                step()

        return call_on(self._loop, run)

    def start(
        self,
        future: Future[Any],
        operation: str,
        ask: Callable[[], object],
        obstacle: Callable[[], str],
        seconds: float,
        deadline: float,
    ) -> None:
        """Pass `ask` to `change`. The future fails at the deadline, or when this worker is out of the job."""
        me = self._peers.rank

        def expire() -> None:
            message = f"{operation} did not finish within {seconds:g} s: {obstacle()}."
            promise.complete(future, failure(RpcTimeoutError(message, timeout=seconds, function=operation)))

        def warn() -> None:
            logger.warning(
                "%s has waited %.0f s in %s: %s.", self._peers.infos[me], WARN_SECONDS, operation, obstacle()
            )

        self._futures.add(future)
        promise.listen(future, lambda: self._futures.discard(future))
        if not self.session.is_elastic:
            promise.complete(future, failure(RpcdistError(_OLD_COORDINATOR.format(operation))))
        elif self._peers.unreachable(me) or not self.change(ask):
            promise.complete(future, failure(self._peers.error(me)))
        else:
            unless_done(self._loop, future, WARN_SECONDS, warn)
            if deadline < math.inf:
                unless_done(self._loop, future, max(deadline - monotonic(), 0), expire)

    def not_arrived(self, ranks: Any) -> str:
        who = [str(self._peers.infos[rank]) for rank in ranks if rank != self._peers.rank]
        return f"it waits for {some(who) if who else 'the coordinator'}"

    def on_unreachable(self, peer: int) -> None:
        if peer == self._peers.rank:
            for future in self._futures.copy():
                promise.complete(future, failure(self._peers.error(peer)))
