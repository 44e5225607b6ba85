"""Says who exchanges data with whom. Every algorithm is written over these sets, so intergroups need no branches."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class GroupRanks:
    """World ranks, in the group's order. A plain group has one side, which is both `local` and `remote`."""

    sides: tuple[tuple[int, ...], ...]  # the one side, or left and right
    local: tuple[int, ...]
    remote: tuple[int, ...]
    named: Mapping[int, int]  # maps the ranks that users pass as root, to or source to world ranks

    @classmethod
    def plain(cls, world_ranks: tuple[int, ...]) -> "GroupRanks":
        return cls((world_ranks,), world_ranks, world_ranks, dict(enumerate(world_ranks)))

    @classmethod
    def inter(cls, left: tuple[int, ...], right: tuple[int, ...], me: int, named: Mapping[int, int]) -> "GroupRanks":
        local, remote = (left, right) if me in left else (right, left)
        members = {*left, *right}
        return cls((left, right), local, remote, {name: rank for name, rank in named.items() if rank in members})

    @property
    def members(self) -> tuple[int, ...]:
        return tuple(rank for side in self.sides for rank in side)

    def rearranged(self, pick: Callable[[tuple[int, ...]], tuple[int, ...]], me: int) -> "GroupRanks | None":
        """Return the same kind of group, of those picked from each side, or None if a side would be empty."""
        picked = [pick(side) for side in self.sides]
        if not all(picked):
            return None
        return (
            GroupRanks.plain(picked[0]) if len(picked) == 1 else GroupRanks.inter(picked[0], picked[1], me, self.named)
        )

    def peers_of(self, rank: int) -> tuple[int, ...]:
        """Return the ranks to which `rank` sends, and from which it receives."""
        return self.remote if rank in self.local else self.local

    def part_for(self, receiver: int, sender: int, parts: Sequence[Any]) -> Any:
        """Return the receiver's item of a sender's `parts`, which holds one for all its peers or one for each."""
        return parts[0] if len(parts) == 1 else parts[self.peers_of(sender).index(receiver)]

    def resolve(self, named: Any, argument: str) -> int:
        rank = self.named.get(whole_number(named, argument))
        if rank is None:
            known = f"0 to {len(self.local) - 1}" if self.local is self.remote else sorted(self.named)
            raise ValueError(f"{argument}={named} is not in the group, whose ranks are {known}")
        return rank


def whole_number(value: Any, argument: str) -> int:
    """Return a Python int, since numpy's integers wrap around."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{argument} must be an integer, not {value!r}")
    return operator.index(value)
