"""Groups whose members change."""

import contextlib
import math
from asyncio import _get_running_loop
from functools import partial
from time import monotonic

from rpcdist._api import current
from rpcdist._api.group import Group
from rpcdist._base.config import MAX_WORLD_SIZE, name_problem
from rpcdist._base.durations import Duration, to_seconds
from rpcdist._base.errors import RpcdistError, RpcTimeoutError
from rpcdist._collectives.algorithms import data_movement
from rpcdist._collectives.comm.agreement import FAILURES
from rpcdist._collectives.comm.ranks import whole_number
from rpcdist._collectives.comm.regrouper import GroupRequest
from rpcdist._runtime.blocking import forbid_on_handler_loop
from rpcdist._runtime.interrupts import defer, is_interrupting, shield
from rpcdist._worker.worker import Worker

_NOT_WHOLE = (*FAILURES, RpcTimeoutError)  # after a timeout too, so that the error can say who is missing


def regroup(name: str = "default", *, min_size: int = 1, timeout: Duration = None) -> Group:
    """Return a working group of the live members of the last group of this name, and of those who wait to enter it.

    They all call it, at a safe point such as the top of each step. It drops members that are lost, have closed the
    group or sit in `shutdown`. Members keep their order and entrants follow, so rank 0 has been there longest. A whole
    and unchanged group is returned as the same object, at about the cost of a barrier. Any change or repair makes a
    new group, and closes the old.

    An entrant raises RpcdistError if no member remains of a group that once formed. So does a newcomer that is still
    waiting to enter when all other workers have shut down.

    Args:
        name: Groups of different names have nothing to do with each other.
        min_size: Wait until the group has this many members. What the most senior caller passes counts.
        timeout: By default there is no limit. A member that times out breaks the group, and stays in it.
    """
    worker = current.get()
    deadline = math.inf if timeout is None else monotonic() + to_seconds(timeout, math.inf)
    if _get_running_loop() is not None:
        _forbid()
    group, request = _unchanged(worker, name, min_size), None
    try:
        if group is not None:
            try:
                group._run(data_movement.regroup, timeout, None)
                return group
            except _NOT_WHOLE:
                pass
        _forbid()
        _ask(worker, request := GroupRequest[Group](), name, min_size, timeout, deadline)
        return request.wait()
    except BaseException:
        _give_up(worker, name, request)
        raise
    finally:
        del request  # the traceback would otherwise close a cycle that keeps the callers' frames alive


async def regroup_async(name: str, min_size: int, timeout: Duration) -> Group:
    worker = current.get()
    deadline = monotonic() + to_seconds(timeout, math.inf)
    group, request = _unchanged(worker, name, min_size), None
    try:
        if group is not None:
            with contextlib.suppress(*_NOT_WHOLE):
                await group.aio._run(data_movement.regroup, timeout, None)
                return group
        _ask(worker, request := GroupRequest[Group](), name, min_size, timeout, deadline)
        return await request
    except BaseException:
        _give_up(worker, name, request)
        raise
    finally:
        del request


def _forbid() -> None:
    forbid_on_handler_loop("regroup()", "rpcdist.aio.regroup()")


def _unchanged(worker: Worker, name: str, min_size: int) -> Group | None:
    if not isinstance(name, str):
        raise TypeError(f"name must be a str, not {name!r}")
    if not 1 <= (min_size if type(min_size) is int else whole_number(min_size, "min_size")) <= MAX_WORLD_SIZE:
        raise ValueError(f"min_size must be from 1 to {MAX_WORLD_SIZE}, not {min_size}")
    group: Group | None = worker.regrouper.unchanged(name, min_size)
    return group


def _ask(
    worker: Worker, request: GroupRequest[Group], name: str, min_size: int, timeout: Duration, deadline: float
) -> None:
    if worker.config.client:
        raise RpcdistError("A client is in no group. To take part in collectives, join with init_rpc(elastic=True).")
    if problem := name_problem(name):
        raise ValueError(f"The group's name {problem}: choose a short, printable one.")
    shield(partial(worker.regrouper.start, request, name, int(min_size), to_seconds(timeout, math.inf), deadline))


def _give_up(worker: Worker, name: str, request: GroupRequest[Group] | None) -> None:
    if not worker.peers.forked:
        (defer if is_interrupting() else shield)(partial(worker.regrouper.give_up, name, request))
