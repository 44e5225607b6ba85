"""Decides which failed ranks `rpcdist run --restarts` starts again."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path

from rpcdist._base import milestones


class Restarts:
    """Only the main thread may touch it."""

    def __init__(self, most: int, directory: Path) -> None:
        self.most = most
        self._directory = directory
        self._counts = Counter[int]()  # by rank

    @property
    def used(self) -> int:
        return self._counts.total()

    @property
    def has_finished(self) -> bool:
        return self._has_reached(milestones.FINISHED, 0)

    def environ(self, rank: int) -> dict[str, str]:
        return {
            "RPCDIST_ELASTIC": "1",
            "RPCDIST_RESTART": str(self._counts[rank]),
            "RPCDIST_RUN_DIR": str(self._directory),
        }

    def take(self, rank: int, running: Collection[int]) -> bool:
        """Return whether to start a failed rank again."""
        if self.used == self.most or not self._can_join(running):
            return False
        self._counts[rank] += 1
        return True

    def came_too_late(self, rank: int) -> bool:
        """Return whether the rank is a replacement that the job had no more use for."""
        is_late = self._has_reached(milestones.TOO_LATE, rank)
        return bool(self._counts[rank]) and (is_late or (self.has_finished and not self._has_joined(rank)))

    def are_stranded(self, running: Collection[int]) -> bool:
        """Return whether all of these are replacements that wait for a job which is no longer there."""
        return all(self._counts[rank] and not self._has_joined(rank) for rank in running)

    def _can_join(self, running: Collection[int]) -> bool:
        may_form = 0 in running and not self._counts[0]  # only the first start of rank 0 embeds a coordinator
        return not self.has_finished and (may_form or any(map(self._has_joined, running)))

    def _has_joined(self, rank: int) -> bool:
        return self._has_reached(milestones.JOINED, rank)

    def _has_reached(self, milestone: str, rank: int) -> bool:
        return milestones.path_of(self._directory, milestone, rank, self._counts[rank]).exists()
