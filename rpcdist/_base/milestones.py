"""How far the ranks of `rpcdist run --restarts` have come. Each milestone is an empty file in its directory."""

import contextlib
from pathlib import Path

from rpcdist._base.config import Config

JOINED = "joined"
TOO_LATE = "too-late"  # the job was ending while it waited to enter a group
FINISHED = "finished"  # the job has come to the end of its graceful shutdown


def path_of(directory: Path, milestone: str, rank: int, restart: int) -> Path:
    return directory / (milestone if milestone == FINISHED else f"{milestone}.{rank}.{restart}")


def reach(config: Config, milestone: str) -> None:
    """`config` has the rank that the launcher gave."""
    if config.run_directory is not None:
        with contextlib.suppress(OSError):  # the launcher has gone
            path_of(config.run_directory, milestone, config.rank, config.restart).touch()
