"""The blocking `send`, `recv` and `sendrecv`. They try the C module's lanes first, and do in Python what that leaves.

Python raises KeyboardInterrupt after a call, but not after an operator. So that no message is dropped on its way to the
caller, a receive is a subscript, and nothing is called between that and `return`.
"""

from typing import Any

from rpcdist._api.group_operations import Operations
from rpcdist._base.durations import Duration
from rpcdist._collectives.point_to_point.lane_messages import OBJECT, Unfinished, load_object
from rpcdist._collectives.point_to_point.operations import NO_LIMIT, TimeLimit
from rpcdist._collectives.progress_bar import ProgressArgument


class BlockingMessages(Operations[Any]):
    def send(
        self, x: Any, to: int, tag: int = 0, *, timeout: Duration = None, progress: ProgressArgument = None
    ) -> Any:
        port, limit = self._state.port, NO_LIMIT if timeout is None else TimeLimit.of(timeout)
        if port and not progress:
            if (left := port.send(x, to, tag, limit.seconds)) is None:
                return None
            x = left[Unfinished.PICKLED] or x
        return self._run_message("send", self._state.send, x, to, tag, limit, progress)

    def recv(
        self,
        source: int,
        tag: int = 0,
        *,
        out: Any = None,
        timeout: Duration = None,
        progress: ProgressArgument = None,
    ) -> Any:
        port, limit = self._state.port, NO_LIMIT if timeout is None else TimeLimit.of(timeout)
        if port and not progress:
            got = port[source, tag, out, limit.seconds]
            if got.__class__ is not Unfinished:
                return got
            if got[Unfinished.RECEIVED] is not None:
                try:
                    return load_object(got)
                except (KeyboardInterrupt, SystemExit):  # any other error is the operation's own
                    self._state.put_back(got, source, tag)
                    raise
        return self._run_message("recv", self._state.recv, source, tag, out, limit, progress)

    def sendrecv(
        self,
        x: Any,
        to: int,
        source: int,
        tag: int = 0,
        *,
        out: Any = None,
        timeout: Duration = None,
        progress: ProgressArgument = None,
    ) -> Any:
        state, limit = self._state, NO_LIMIT if timeout is None else TimeLimit.of(timeout)
        if state.port and not progress:
            got = state.port[source, tag, out, limit.seconds, x, to]
            if got.__class__ is not Unfinished:
                return got
            x = got[Unfinished.PICKLED] or x
            if got[Unfinished.RECEIVED] is not None and got[Unfinished.KIND] == OBJECT:
                try:
                    return load_object(got)
                except (KeyboardInterrupt, SystemExit):
                    state.put_back(got, source, tag)
                    raise
            if got[Unfinished.RECEIVED] is not None:
                try:
                    return self._run_message("sendrecv", state.finish_sendrecv, got, x, to, source, tag, limit)
                except BaseException:
                    state.put_back(got, source, tag)
                    raise
            if got[Unfinished.IS_SENT]:
                return self._run_message("sendrecv", state.recv, source, tag, out, limit, None)
        return self._run_message("sendrecv", state.sendrecv, x, to, source, tag, out, limit, progress)


for _name in ("send", "recv", "sendrecv"):
    getattr(BlockingMessages, _name).__doc__ = getattr(Operations, _name).__doc__
