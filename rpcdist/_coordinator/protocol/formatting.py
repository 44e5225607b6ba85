"""Formats text, ranks and members for messages."""

from collections.abc import Iterable
from itertools import groupby
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rpcdist._coordinator.v1 import coordinator_pb2 as pb


def printable(text: str, limit: int = 1000) -> str:
    """One bounded line that is safe in a log, a terminal and a protobuf string."""
    shown = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text[: limit + 1])
    return shown if len(shown) <= limit else shown[: limit - 3] + "..."


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 3" or "ranks 1, 2, 5-9"."""
    ordered = sorted(ranks)
    parts: list[str] = []
    for _, pairs in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in pairs]
        parts += run if len(run) < 3 else [f"{run[0]}-{run[-1]}"]
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {', '.join(parts)}"


def name_process(member: "pb.Member") -> str:
    if not member.name:  # it has left that to the coordinator
        return f"The process with pid {member.pid} on {member.hostname}"
    return f"{member.name} (rank {member.seat.rank}, pid {member.pid} on {member.hostname})"
