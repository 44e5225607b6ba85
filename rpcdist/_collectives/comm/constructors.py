"""The collectives that make groups. Each gives the new team's id and sides; none moves data."""

from typing import Any

from rpcdist._collectives.comm.collective import Collective
from rpcdist._collectives.comm.ranks import GroupRanks, whole_number
from rpcdist._collectives.comm.registry import derive_id


def split(coll: Collective, color: Any, key: Any) -> tuple[bytes, GroupRanks] | None:
    ranks = coll.ranks
    if color is not None and not isinstance(color, str):
        color = int(color) if type(color).__name__ in ("bool", "bool_") else whole_number(color, "color")
    coll.agree({}, extra=(color, ranks.local.index(coll.rank) if key is None else whole_number(key, "key")))
    coll.finish()

    def pick(side: tuple[int, ...]) -> tuple[int, ...]:
        chosen = (rank for rank in side if color is not None and coll.extra(rank)[0] == color)
        return tuple(sorted(chosen, key=lambda rank: coll.extra(rank)[1]))

    picked = ranks.rearranged(pick, coll.rank)
    return None if picked is None else (derive_id(coll.comm.id, coll.number, color), picked)


def merge(coll: Collective) -> tuple[bytes, GroupRanks]:
    coll.agree({})
    coll.finish()
    return derive_id(coll.comm.id, coll.number), GroupRanks.plain(coll.ranks.members)


# These run on the new team itself, since only its members call them.


def subgroup(coll: Collective) -> None:
    coll.agree({"world ranks": coll.ranks.local})
    coll.finish()


def intergroup(coll: Collective) -> None:
    coll.agree(dict(zip(("left world ranks", "right world ranks"), coll.ranks.sides, strict=True)))
    coll.finish()


def shrink(coll: Collective, kept_id: bytes | None) -> bytes:
    """The group's id. A member that finished an earlier try, which another gave up, has one already."""
    coll.agree({}, extra=kept_id)
    coll.finish()
    return min(filter(None, map(coll.extra, coll.comm.members)), default=coll.comm.id)
