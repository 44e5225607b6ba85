"""One run of a collective: calls its function, and decides what a failure means for the group."""

import math
from collections.abc import Callable
from time import monotonic
from typing import Any

from rpcdist._base.durations import Duration, to_seconds
from rpcdist._base.errors import RpcdistError, RpcTimeoutError
from rpcdist._collectives.comm.communicator import Communicator
from rpcdist._collectives.comm.ranks import GroupRanks
from rpcdist._collectives.comm.rounds import MOVING, OVER, PREPARING, Rounds, sleep_on_engine
from rpcdist._collectives.progress_bar import Progress, ProgressArgument
from rpcdist._transport.data.channel import ChannelClosed, ChannelTimeout
from rpcdist._transport.local_failure import local_cause


class Collective(Rounds):
    """The caller's thread makes it. From then on, only the thread that runs it may touch it.

    `check_arguments`, `allocate` and `finish`, which its function calls, come from `Rounds`.
    """

    _call: Any = None
    _before_python: Callable[[str], None] | None = None

    def __init__(
        self,
        comm: Communicator,
        ranks: GroupRanks,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        timeout: Duration,
        progress: ProgressArgument,
        called_at: float | None = None,  # when the timeout began, if not now
    ) -> None:
        self.comm, self.ranks, self.rank = comm, ranks, comm.peers.rank
        if comm.peers.forked:  # before any lock is taken, since a forked child lacks the thread that may hold it
            raise comm.peers.error(self.rank)
        self.name = function.__name__
        self._function, self._args, self._progress_argument = function, args, progress
        self._bad_timeout: Exception | None = None
        try:
            self._seconds = math.inf if timeout is None else to_seconds(timeout, math.inf)
        except (TypeError, ValueError) as error:  # the other members must hear of it, as of any bad argument
            self._seconds, self._bad_timeout = math.inf, error
        self._called_at = called_at or monotonic()
        self.deadline = self._called_at + self._seconds

    def resume(self, call: Any, before_python: Callable[[str], None]) -> None:
        """Go on with a call that the engine has begun. `before_python` may raise, if the engine cannot finish it."""
        self._call, self._before_python, self.stage = call, before_python, MOVING

    def run(self, seq: int) -> Any:
        self.seq = seq
        comm = self.comm
        comm.latest = seq, self.name, self._called_at
        try:
            if seq >= comm.broken_from:
                raise self._timed_out() if self._seconds and monotonic() >= self.deadline else comm.error(self.name)
            try:
                return self._call_function()
            except ChannelTimeout:
                raise self._timed_out() from None
            except ChannelClosed as closed:
                raise self._explain(closed) from None
        except BaseException as error:
            if self.stage != OVER:
                comm.revoke(seq, f"{self.name} was interrupted on {comm.peers.infos[self.rank]} by {error!r}")
            raise
        finally:
            if self.progress:
                self.progress.close()

    def _call_function(self) -> Any:
        comm = self.comm
        comm.transport.close_unused(self.seq)
        if self.seq == 1:  # a group that is used only once would gain nothing
            self.stage = MOVING
            comm.deps.start_engine(self)
            self.stage = PREPARING
        try:
            if self._bad_timeout:
                raise self._bad_timeout
            if self._progress_argument not in (None, False):
                self.progress = Progress(self._progress_argument, self.name)
            elif comm.engine and len(self.ranks.sides) == 1:
                call = self._call or comm.engine.begin(self._function, *self._args)
                if call and self._run_on_engine(call):
                    return call.result()
                call = self._call = None  # it may hold the memory for a result
            return self._function(self, *self._args)
        except Exception as error:
            if self.stage == PREPARING:
                self.check_arguments({}, error=error)
            raise

    def _run_on_engine(self, call: Any) -> bool:
        self.stage = MOVING
        if not sleep_on_engine(call, self.deadline):
            if self._before_python:
                self._before_python(self.name)
            self.stage = PREPARING
            return False
        if self.comm.is_cancelled:  # the result has yet to be written, and the user may be reusing `out`
            self.raise_if_revoked()
        self.stage = OVER
        return True

    def _explain(self, closed: ChannelClosed) -> RpcdistError:
        comm = self.comm
        if closed.__cause__ and (cause := local_cause(closed.__cause__)):
            comm.revoke(self.seq, f"a connection failed on {comm.peers.infos[self.rank]}: {cause}")
        comm.await_explanation(closed.peer, self.deadline)
        if monotonic() >= self.deadline:
            return self._timed_out()
        comm.revoke(self.seq, f"its connection to {comm.peers.infos[closed.peer]} broke")
        return comm.error(self.name)

    def _timed_out(self) -> RpcTimeoutError:
        me = self.comm.peers.infos[self.rank]
        self.comm.revoke(self.seq, f"{self.name} timed out on {me} after {self._seconds:g} s")
        return RpcTimeoutError(
            f"{self.name} did not finish within {self._seconds:g} s, so the group is broken. To go on, call "
            f"{self.comm.remedy} on every member.",
            timeout=self._seconds,
            function=self.name,
        )
