"""A worker's part in a graceful shutdown.

Each worker waits until its own calls and collectives are done, and reports how many calls it ever started. Two
rounds with the same counts mean that there was a moment with no call anywhere. A handler that still runs then
is one whose caller gave up. It, or a future's callback, could yet start a call, so they get some time to finish.
"""

import logging
import math
import threading
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING

from rpcdist._base.errors import RpcdistError, RpcTimeoutError
from rpcdist._collectives.comm.registry import CommunicatorRegistry
from rpcdist._rpc.client.client import RpcClient
from rpcdist._rpc.server.server import RpcServer
from rpcdist._runtime.promise import calling_back

if TYPE_CHECKING:
    from rpcdist._membership.session import Session

logger = logging.getLogger("rpcdist")

_GRACE_SECONDS = 5.0


def wait_for_job_end(
    session: "Session",
    client: RpcClient,
    server: RpcServer,
    registry: CommunicatorRegistry,
    seconds: float,
    stopped: threading.Event,
) -> None:
    from rpcdist._membership.view import RoundResult  # it loads gRPC, which `import rpcdist` should not

    deadline = monotonic() + seconds

    def wait_until(ready: Callable[[], bool], limit: float) -> bool:
        # This polls, since signalling a condition would slow down every call.
        pause = 0.0005
        while not ready() and not stopped.is_set():
            if monotonic() >= limit:
                return False
            stopped.wait(pause)
            pause = min(2 * pause, 0.05)
        return True

    def is_quiet() -> bool:
        return not server.active_calls and not calling_back

    grace_end = math.inf
    while True:
        started = client.started
        if not wait_until(lambda: not client.in_flight and not registry.busy(), deadline):
            raise RpcTimeoutError(
                f"The graceful shutdown timed out after {seconds:g} s, with {client.in_flight} of this worker's "
                f"calls{' and a collective' if registry.busy() else ''} unfinished.",
                timeout=seconds,
            )
        busy = not is_quiet() and monotonic() < grace_end
        try:
            result = session.join_round(started, busy, deadline, stopped)
        except RpcdistError:
            if stopped.is_set():
                return
            raise
        if result is RoundResult.DONE:
            break
        if result is RoundResult.ORPHANS and busy:
            grace_end = min(grace_end, monotonic() + _GRACE_SECONDS)
            wait_until(is_quiet, min(grace_end, deadline))
        if is_quiet():
            grace_end = math.inf
    if not stopped.is_set() and (running := server.describe_running()):
        logger.warning("Shutting down, and abandoning handlers whose callers gave up: %s", ", ".join(running))
