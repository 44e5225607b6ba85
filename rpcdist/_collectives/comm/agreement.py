"""`Group.agree`.

A member that votes yes runs two barriers. The first shows it that all voted yes, which makes it *prepared*, and the
second that all are prepared. Then the answer is True. A member that votes no, or whose barrier fails, breaks the group,
so that the others' barriers fail too, and asks the coordinator (`_coordinator/state/polls.py`).
"""

import math
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

from rpcdist._base.durations import Duration, to_seconds
from rpcdist._base.errors import CollectiveMismatchError, GroupBrokenError, RpcTimeoutError, WorkerLostError
from rpcdist._collectives.algorithms.data_movement import agree
from rpcdist._collectives.comm.communicator import Communicator
from rpcdist._membership.votes import NO, PREPARED, YES
from rpcdist._runtime import promise
from rpcdist._runtime.future import Future
from rpcdist._runtime.interrupts import restartable

FAILURES = WorkerLostError, GroupBrokenError, CollectiveMismatchError  # of a barrier, after which all can go on

Run = Callable[[Any, Duration, None], Any]  # takes a collective's function, its timeout and its progress


def vote(comm: Communicator, run: Run, flag: bool, timeout: Duration) -> Future[bool] | None:
    """Run the barriers on this thread. Return None if they have settled it, and else a future of the answer."""
    seconds = deadline = math.inf
    if timeout is not None:
        deadline = monotonic() + (seconds := to_seconds(timeout, math.inf))
    votes = comm.votes
    number, ballot = votes.begun, NO
    answer: Future[bool] | None = None
    try:
        votes.ballots[number] = None
        votes.begun = number + 1
        if flag and not votes.is_over:
            try:
                run(agree, timeout, None)
                ballot = PREPARED
                run(agree, timeout and _left(deadline), None)
                _succeed(comm, number)
                return None
            except FAILURES:
                ballot = max(ballot, YES)
        answer = Future()
        _ask_coordinator(comm, number, ballot, answer, seconds, deadline)
        return answer
    except BaseException:
        votes.begun = number + 1
        try:
            _cast(comm, number, ballot, "gave up in agree()")
        except BaseException:  # a barrier timed out, and Ctrl-C came before `_cast` had begun
            _cast(comm, number, ballot, "gave up in agree()")
            raise
        if answer is not None:
            answer.cancel()
        raise


def start_vote(comm: Communicator, submit: Run, flag: bool, timeout: Duration) -> Future[bool]:
    """The same, where `submit` queues a collective. Call this out of Ctrl-C's reach."""
    seconds = to_seconds(timeout, math.inf)
    deadline, votes, answer = monotonic() + seconds, comm.votes, Future[bool]()
    number, seq = votes.begun, comm.next_seq
    votes.ballots[number] = None
    votes.begun = number + 1
    if not flag or votes.is_over:
        _ask_coordinator(comm, number, NO, answer, seconds, deadline)
        return answer
    first, second = submit(agree, timeout, None), submit(agree, timeout, None)

    def conclude() -> None:
        errors = [_error_of(first), _error_of(second)]
        gave_up = next((error for error in errors if error and not isinstance(error, FAILURES)), None)
        if not any(errors):  # after a mismatch in the first, the second may have met another member's first
            _succeed(comm, number)
            promise.complete(answer, True)
        elif gave_up or answer.done():
            _cast(comm, number, NO if errors[0] else PREPARED, "gave up in agree()")
            promise.complete(answer, promise.failure(gave_up or RpcTimeoutError("agree was cancelled.")))
        else:
            _ask_coordinator(comm, number, YES if errors[0] else PREPARED, answer, seconds, deadline)

    # The barriers are not cancelled themselves, since it must stay known how the first has ended.
    promise.on_cancel(answer, partial(comm.revoke, seq, f"{comm.peers.infos[comm.peers.rank]} cancelled agree()"))
    promise.listen(second, partial(promise.listen, first, conclude))
    return answer


def abstain(comm: Communicator, what_happened: str) -> None:
    """Break the group, and count as a no in every `agree` that this member has not called."""
    comm.revoke(comm.next_seq, f"{comm.peers.infos[comm.peers.rank]} {what_happened}")
    comm.stop_voting()


def _left(deadline: float) -> float:
    return max(deadline - monotonic(), 1e-6)


def _error_of(future: Future[Any]) -> BaseException | None:
    try:
        future.value()
    except BaseException as error:
        return error.with_traceback(None)
    return None


def _succeed(comm: Communicator, number: int) -> None:
    del comm.votes.ballots[number]
    if comm.deps.coordinator.session.ballots.polls:  # another member's second barrier has failed
        comm.deps.coordinator.change()


@restartable
def _cast(comm: Communicator, number: int, ballot: int, what_happened: str) -> None:
    comm.revoke(comm.next_seq, f"{comm.peers.infos[comm.peers.rank]} {what_happened}")
    if comm.votes.ballots.get(number) is None:
        comm.votes.ballots[number] = ballot
    comm.deps.coordinator.change()


def _ask_coordinator(
    comm: Communicator, number: int, ballot: int, answer: Future[bool], seconds: float, deadline: float
) -> None:
    coordinator, key = comm.deps.coordinator, (comm.id, number)
    ballots = coordinator.session.ballots
    _cast(comm, number, ballot, "passed False to agree()" if ballot == NO else "could not finish agree()")
    coordinator.start(
        answer,
        "agree",
        partial(ballots.wait, key, comm.members, partial(promise.complete, answer)),
        lambda: coordinator.not_arrived(poll.awaited if (poll := ballots.polls.get(key)) else ()),
        seconds,
        deadline,
    )
