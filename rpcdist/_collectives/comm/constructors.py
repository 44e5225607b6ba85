"""The collectives that make groups. None moves data."""

from typing import Any

from rpcdist._collectives.comm.collective import Collective
from rpcdist._collectives.comm.ranks import GroupRanks, whole_number
from rpcdist._collectives.comm.registry import derive_id


def split(coll: Collective, color: Any, key: Any) -> tuple[bytes, GroupRanks] | None:
    ranks = coll.ranks
    if color is not None and not isinstance(color, str):
        color = int(color) if type(color).__name__ in ("bool", "bool_") else whole_number(color, "color")
    coll.check_arguments({}, header=(color, ranks.local.index(coll.rank) if key is None else whole_number(key, "key")))
    coll.finish()

    def pick(side: tuple[int, ...]) -> tuple[int, ...]:
        chosen = (rank for rank in side if color is not None and coll.header(rank)[0] == color)
        return tuple(sorted(chosen, key=lambda rank: coll.header(rank)[1]))

    sides = [pick(side) for side in ranks.sides]
    return (derive_id(coll.comm.id, coll.seq, color), ranks.regrouped(sides, coll.rank)) if all(sides) else None


def merge(coll: Collective) -> tuple[bytes, GroupRanks]:
    coll.check_arguments({})
    coll.finish()
    return derive_id(coll.comm.id, coll.seq), GroupRanks.plain(coll.ranks.members)


# These run on the new communicator itself, since only its members call them.


def subgroup(coll: Collective) -> None:
    coll.check_arguments({"world ranks": coll.ranks.local})
    coll.finish()


def intergroup(coll: Collective) -> None:
    coll.check_arguments(dict(zip(("left world ranks", "right world ranks"), coll.ranks.sides, strict=True)))
    coll.finish()


def shrink(coll: Collective, kept_id: bytes | None) -> bytes:
    """Return the group's id. A member that finished an earlier attempt, which another gave up, has one already."""
    coll.check_arguments({}, header=kept_id)
    coll.finish()
    return min(filter(None, map(coll.header, coll.comm.members)), default=coll.comm.id)
