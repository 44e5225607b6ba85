"""Decides whether this worker may start a job by embedding its coordinator.

Only rank 0 may. An elastic rank 0 may also be one that was started again, while the job goes on at another worker's
coordinator. So it first gives that job a moment to show itself.
"""

import math
from time import monotonic

from rpcdist._base.config import Address
from rpcdist._coordinator.protocol.errors import Unavailable
from rpcdist._coordinator.protocol.limits import KNOCK_SECONDS, RETURN_SECONDS
from rpcdist._coordinator.server.server import CoordinatorServer
from rpcdist._membership.connection import CoordinatorConnection


class FirstStart:
    """Belongs to the thread that joins."""

    def __init__(self, connection: CoordinatorConnection) -> None:
        config = connection.config
        self.is_possible = config.may_embed and config.rank == 0 and not config.restart
        self._connection = connection
        self._is_certain = not config.elastic or config.torchrun
        self._due = math.inf
        self._stand_in: CoordinatorServer | None = None

    @property
    def stands_in(self) -> bool:
        return self._stand_in is not None

    def wait(self, is_local: bool, bind: Address | None = None) -> None:
        """Raise Unavailable until it is time to embed. Meanwhile, listen at `bind` for the job to call.

        `is_local` says that a running job would be on this host, and so would have put up its signs already.
        """
        if self._is_certain:
            return
        if bind is not None and self._stand_in is None:
            self._stand_in = self._connection.stand_in(bind)
        self._due = min(self._due, monotonic() + (KNOCK_SECONDS if is_local else RETURN_SECONDS))
        raise Unavailable("it waits a moment, in case the job already runs elsewhere")

    def check_time(self) -> None:
        if monotonic() >= self._due:
            self._is_certain = True
            if self._stand_in is not None:
                self._stand_in.close()
                self._stand_in = None

    def rule_out(self) -> None:
        """The job runs. The stand-in stays, and leads later newcomers to it."""
        self.is_possible, self._due = False, math.inf
