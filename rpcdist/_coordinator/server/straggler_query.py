"""Asking a job's members how far they have come in their groups, to tell who waits for whom."""

import asyncio
import contextlib
from collections.abc import Iterable, Mapping, Sequence

from rpcdist._coordinator.protocol.formatting import printable
from rpcdist._coordinator.state.job import Job
from rpcdist._coordinator.v1 import coordinator_pb2 as pb

_ANSWER_SECONDS = 1.0


class StragglerQuery:
    """One job's roll calls. Belongs to the coordinator's loop."""

    def __init__(self, job: Job) -> None:
        self.number = 0
        self._job = job
        self._answers: dict[int, pb.AnswerRollCallRequest] = {}  # each rank's latest
        self._answered = asyncio.Event()

    def answer(self, request: pb.AnswerRollCallRequest) -> None:
        self._answers[request.seat.rank] = request
        self._answered.set()

    async def fill_in(self, status: pb.JobStatus) -> None:
        """Wait a moment for the answers to the latest call, and add what they show."""
        number, job = self.number, self._job
        live = [rank for rank in sorted(job.members) if job.is_live(rank)]

        def has_answered(rank: int) -> bool:
            return rank in self._answers and self._answers[rank].roll_call >= number

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_ANSWER_SECONDS + job.world_size / 1000):
                for rank in live:
                    while not has_answered(rank):
                        self._answered.clear()
                        await self._answered.wait()
        status.silent.extend(rank for rank in live if not has_answered(rank))
        status.waits.extend(find_waits({rank: self._answers[rank].standings for rank in live if has_answered(rank)}))


def find_waits(standings: Mapping[int, Sequence[pb.Standing]]) -> Iterable[pb.CollectiveWait]:
    """A member that gave no standing in a group has not arrived at any of its collectives."""
    begun = {(rank, standing.group): standing.begun for rank in standings for standing in standings[rank]}
    waits: dict[tuple[bytes, int, str], pb.CollectiveWait] = {}
    for rank in sorted(standings):
        for standing in standings[rank]:
            if not standing.operation:
                continue
            key = standing.group, standing.number, standing.operation
            if key not in waits:
                waits[key] = pb.CollectiveWait(
                    operation=printable(standing.operation, 100),
                    group=standing.ranks,
                    absent=[m for m in standing.ranks if begun.get((m, standing.group), 0) <= standing.number],
                )
            waits[key].waiting.append(rank)
            waits[key].seconds = max(waits[key].seconds, standing.seconds)
    return waits.values()
