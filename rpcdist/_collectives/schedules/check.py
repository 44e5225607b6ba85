"""The schedule of the small all-gather that carries the argument check, ready rounds and barriers.

Within one host it is Bruck's all-gather. Across hosts, the members hand their items to a leader, the leaders run
Bruck's all-gather, and each hands the result back.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from rpcdist._collectives.schedules.topology import Topology

_MAX_TEAM = 16  # a host with more ranks has several leaders, so that none needs many connections


class Step(NamedTuple):
    """A leader sends the first `items` items that it has to `to`, and appends those that `source` sends."""

    to: int
    source: int
    items: int


class CheckSchedule(NamedTuple):
    leader: int  # this member's, which may be itself
    followers: Sequence[int]
    steps: Sequence[Step]
    order: Sequence[int]  # of the ranks whose items the leader ends up with: its own first, then its followers'

    def partners(self, me: int) -> set[int]:
        return {self.leader, *self.followers, *(rank for step in self.steps for rank in step[:2])} - {me}


def schedule(topology: Topology, me: int) -> CheckSchedule:
    if len(topology.hosts) == 1:
        ranks, index = topology.ranks, topology.ranks.index(me)
        order = ranks[index:] + ranks[:index]
        return CheckSchedule(me, (), _bruck(order, range(len(order) + 1)), order)
    teams = [host[start : start + _MAX_TEAM] for host in topology.hosts for start in range(0, len(host), _MAX_TEAM)]
    index = next(index for index, team in enumerate(teams) if me in team)
    teams = teams[index:] + teams[:index]
    leaders, everyone = [team[0] for team in teams], [rank for team in teams for rank in team]
    if me != leaders[0]:
        return CheckSchedule(leaders[0], (), (), everyone)
    return CheckSchedule(me, teams[0][1:], _bruck(leaders, [0, *accumulate(map(len, teams))]), everyone)


def neighbours(ranks: Sequence[int], me: int) -> set[int]:
    """Return the ranks a power of two away. Few are enough to reach all, also around some that have stalled."""
    index = ranks.index(me)
    return {ranks[(index + sign * distance) % len(ranks)] for distance in _distances(len(ranks)) for sign in (1, -1)}


def _bruck(leaders: Sequence[int], items_before: Sequence[int]) -> list[Step]:
    """`leaders` starts with this member."""
    size = len(leaders)
    return [Step(leaders[-d], leaders[d], items_before[min(d, size - d)]) for d in _distances(size)]


def _distances(size: int) -> list[int]:
    return [1 << power for power in range((size - 1).bit_length())]
