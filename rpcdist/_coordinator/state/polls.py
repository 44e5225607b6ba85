"""Settles the calls of `Group.agree` that went wrong among the members. No socket or clock is touched here.

This is three-phase commit. A member is *prepared* once it knows that all voted yes, and nobody is told yes until every
live member is. So whatever a member has been told, the survivors' ballots lead to the same, and a coordinator that
takes over needs nothing but those. `_membership/ballots.py` is the members' side.
"""

from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from rpcdist._coordinator.v1 import coordinator_pb2 as pb

_ANSWERS = {
    pb.POLL_STAGE_VOTING: (pb.BALLOT_NO, pb.BALLOT_YES, pb.BALLOT_PREPARED),
    pb.POLL_STAGE_PREPARING: (pb.BALLOT_PREPARED,),
    pb.POLL_STAGE_YES: (pb.BALLOT_HEARD,),
    pb.POLL_STAGE_NO: (pb.BALLOT_HEARD,),
}


@dataclass
class _Poll:
    ranks: list[int]
    stage: pb.PollStage = pb.POLL_STAGE_VOTING
    ballots: dict[int, pb.Ballot] = field(default_factory=dict)

    def awaited(self, workers: Container[int]) -> list[int]:
        return [rank for rank in self.ranks if rank in workers and self.ballots.get(rank) not in _ANSWERS[self.stage]]


class Polls:
    """The open polls of one job, whose `workers` are those not lost. Belongs to the job's thread."""

    def __init__(self, workers: Container[int]) -> None:
        self.news = 0  # rises with each change that the members wait for
        self._workers = workers
        self._polls: dict[tuple[bytes, int], _Poll] = {}

    def vote(self, request: pb.VoteRequest) -> None:
        key = request.group, request.number
        if key not in self._polls and request.ballot != pb.BALLOT_HEARD:
            self._polls[key] = _Poll(list(request.ranks))
            self.news += 1
        if key in self._polls:
            self._polls[key].ballots[request.seat.rank] = request.ballot

    def advance(self) -> None:
        for key, poll in list(self._polls.items()):
            while key in self._polls and not poll.awaited(self._workers):
                if poll.stage == pb.POLL_STAGE_VOTING:
                    ballots = [poll.ballots[rank] if rank in self._workers else pb.BALLOT_NO for rank in poll.ranks]
                    is_yes = pb.BALLOT_PREPARED in ballots or pb.BALLOT_NO not in ballots
                    poll.stage = pb.POLL_STAGE_PREPARING if is_yes else pb.POLL_STAGE_NO
                    self.news += 1
                elif poll.stage == pb.POLL_STAGE_PREPARING:
                    poll.stage = pb.POLL_STAGE_YES
                    self.news += 1
                else:
                    del self._polls[key]

    def state(self) -> Iterator[pb.Poll]:
        for (group, number), poll in self._polls.items():
            awaited = poll.awaited(self._workers)
            yield pb.Poll(group=group, number=number, ranks=poll.ranks, stage=poll.stage, awaited=awaited)
