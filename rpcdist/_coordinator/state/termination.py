"""Detects the moment at which no call is left anywhere in a job.

A member reports when it has no call pending, with the number that it ever started. One round proves nothing,
since a member that has reported may be called, and then make a call itself. If the next round shows the same numbers,
no call was pending between the two, and only a handler whose caller gave up could start another.
"""

from rpcdist._coordinator.v1 import coordinator_pb2 as pb


class TerminationDetector:
    """The shutdown rounds of one job. Belongs to the job's thread."""

    def __init__(self) -> None:
        self.number = 0  # of the open round
        self.verdict = pb.VERDICT_UNSPECIFIED  # of the round before
        self.reports: dict[int, tuple[int, bool]] = {}  # calls and busy, by live rank
        self._previous_calls: dict[int, int] = {}

    def close_if_complete(self, live: int) -> None:
        if not self.reports or len(self.reports) < live:
            return
        calls = {rank: count for rank, (count, _) in self.reports.items()}
        if calls != self._previous_calls:
            self.verdict = pb.VERDICT_AGAIN
        elif any(busy for _, busy in self.reports.values()):
            self.verdict = pb.VERDICT_ORPHANS
        else:
            self.verdict = pb.VERDICT_DONE
        self.number += 1
        self.reports = {}
        self._previous_calls = calls
