"""The collectives that make groups. Each gives the new team's id and sides; none moves data."""

from typing import Any

from rpcdist._collectives.comm.operation import Operation
from rpcdist._collectives.comm.ranks import GroupRanks, whole_number
from rpcdist._collectives.comm.registry import derive_id


def split(op: Operation, color: Any, key: Any) -> tuple[bytes, GroupRanks] | None:
    sides = op.sides
    if color is not None and not isinstance(color, str):
        color = int(color) if type(color).__name__ in ("bool", "bool_") else whole_number(color, "color")
    op.agree({}, extra=(color, sides.local.index(op.rank) if key is None else whole_number(key, "key")))
    op.finish()

    def pick(side: tuple[int, ...]) -> tuple[int, ...]:
        chosen = (rank for rank in side if color is not None and op.extra(rank)[0] == color)
        return tuple(sorted(chosen, key=lambda rank: op.extra(rank)[1]))

    picked = sides.rearranged(pick, op.rank)
    return None if picked is None else (derive_id(op.comm.id, op.number, color), picked)


def merge(op: Operation) -> tuple[bytes, GroupRanks]:
    op.agree({})
    op.finish()
    return derive_id(op.comm.id, op.number), GroupRanks.plain(op.sides.members)


# These run on the new team itself, since only its members call them.


def subgroup(op: Operation) -> None:
    op.agree({"world ranks": op.sides.local})
    op.finish()


def intergroup(op: Operation) -> None:
    op.agree(dict(zip(("left world ranks", "right world ranks"), op.sides.each, strict=True)))
    op.finish()


def shrink(op: Operation, kept_id: bytes | None) -> bytes:
    """The group's id. A member that finished an earlier try, which another gave up, has one already."""
    op.agree({}, extra=kept_id)
    op.finish()
    return min(filter(None, map(op.extra, op.comm.members)), default=op.comm.id)
