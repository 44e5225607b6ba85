"""A worker's part in the coordinator's polls (`_coordinator/state/polls.py`). No socket is touched here."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from rpcdist._coordinator.v1 import coordinator_pb2 as pb
from rpcdist._membership.events import Key
from rpcdist._membership.votes import PREPARED, Votes

_OUTCOMES = {pb.POLL_STAGE_YES: True, pb.POLL_STAGE_NO: False}


class Ballots:
    """Hold the view's lock to touch it."""

    def __init__(self, rank: int) -> None:
        self.votes_in: Callable[[bytes], Votes | None] = lambda group: None  # None for a group that is yet to be made
        self.polls: dict[Key, pb.Poll] = {}  # those that name this worker; any thread may see whether there are any
        self._rank = rank
        self._waiters: dict[Key, tuple[Sequence[int], Callable[[bool], object]]] = {}

    def wait(self, key: Key, ranks: Sequence[int], done: Callable[[bool], object]) -> None:
        """Open a poll, for which this worker's ballot is in its `Votes`."""
        self._waiters[key] = ranks, done

    def hear(self, polls: Iterable[pb.Poll]) -> list[Callable[[], object]]:
        """Return what to call once the lock is released."""
        self.polls = {(poll.group, poll.number): poll for poll in polls if self._rank in poll.ranks}
        calls: list[Callable[[], object]] = []
        for key, poll in self.polls.items():
            votes = self.votes_in(poll.group)
            if poll.stage in (pb.POLL_STAGE_PREPARING, pb.POLL_STAGE_YES) and votes and poll.number in votes.ballots:
                votes.ballots[poll.number] = PREPARED
            if poll.stage in _OUTCOMES and key in self._waiters:
                calls.append(partial(self._waiters.pop(key)[1], _OUTCOMES[poll.stage]))
        return calls

    def unanswered(self) -> list[Votes]:
        """Return the votes in the groups whose other members wait for this worker to call `agree`."""
        found = ((self.votes_in(group), number) for group, number in self.polls)
        return [votes for votes, number in found if votes and number >= votes.begun and not votes.is_over]

    def requests(self, seat: pb.Seat) -> Iterator[pb.VoteRequest]:
        for key in self.polls | self._waiters:
            poll, votes = self.polls.get(key), self.votes_in(key[0])
            ballot = pb.BALLOT_HEARD if poll and poll.stage in _OUTCOMES else votes and votes.ballot(key[1])
            if ballot:
                ranks = poll.ranks if poll else self._waiters[key][0]
                yield pb.VoteRequest(seat=seat, group=key[0], number=key[1], ranks=ranks, ballot=pb.Ballot.Name(ballot))
