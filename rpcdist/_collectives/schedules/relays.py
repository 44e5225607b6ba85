"""Schedules that take one member's data, or that of each of many, to a set of receivers.

Data spreads from its *origin* over that host, from the host's leader to the other hosts' leaders, and from each of
those over its host. So it enters each host once. Both levels follow one *pattern*, in which a member talks only to
those a power of two away: its connections are the same for every origin.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from rpcdist._collectives.schedules.topology import Topology

# Takes the number of nodes and a node's distance after the first. Returns its depth, and the distances of its parent
# and children. The first node's parent means nothing.
Pattern = Callable[[int, int], tuple[int, int, Sequence[int]]]


def chain(size: int, distance: int) -> tuple[int, int, Sequence[int]]:
    return distance, distance - 1, range(distance + 1, min(distance + 2, size))


def binomial_tree(size: int, distance: int) -> tuple[int, int, Sequence[int]]:
    bits = distance.bit_length()
    children = [distance + (1 << power) for power in range(bits, (size - distance - 1).bit_length())]
    return distance.bit_count(), distance - (1 << bits >> 1), children


PATTERNS: dict[str, Pattern] = {"chain": chain, "tree": binomial_tree}


class Hop(NamedTuple):
    """This member gets the data of each of `origins` from `source`, or has it, and passes it on to `targets`."""

    depth: int  # one more than on the source
    source: int | None
    targets: Sequence[int]
    origins: Sequence[int]


def hops(pattern: Pattern, receivers: Topology, me: int, origins: Iterable[int]) -> list[Hop]:
    """An origin need not be a receiver. Depths count from the first leader that has the data."""
    by_host: dict[int, list[int]] = {}
    if (origins := tuple(origins)) == receivers.ranks:  # as in most all-gathers
        by_host.update(enumerate(receivers.hosts))
    else:
        for origin in origins:
            by_host.setdefault(receivers.host_near(origin), []).append(origin)
    if (place := receivers.locate(me)) is None:
        host = receivers.host_near(me)
        return [Hop(-1, None, receivers.hosts[host][:1], [me])] if me in by_host.get(host, ()) else []
    (host, index), hosts = place, receivers.hosts
    local, found = hosts[host], []

    def leaders(first: int, distances: Sequence[int]) -> list[int]:
        return [hosts[(first + distance) % len(hosts)][0] for distance in distances] if not index else []

    for origin in by_host.pop(host, ()):
        first = local.index(origin) if origin in local else 0
        depth, parent, children = pattern(len(local), (index - first) % len(local))
        source = local[(first + parent) % len(local)] if depth else None if origin == me else origin
        targets = leaders(host, pattern(len(hosts), 0)[2]) + [local[(first + d) % len(local)] for d in children]
        found.append(Hop(depth - pattern(len(local), -first % len(local))[0], source, targets, [origin]))
    depth, parent, children = pattern(len(local), index)
    below = [local[distance] for distance in children]
    for first, its_origins in by_host.items():
        host_depth, host_parent, host_children = pattern(len(hosts), (host - first) % len(hosts))
        source = local[parent] if index else hosts[(first + host_parent) % len(hosts)][0]
        targets = below if index else leaders(first, host_children) + below
        found.append(Hop(host_depth + depth, source, targets, its_origins))
    return found


def hop_from(pattern: Pattern, receivers: Topology, me: int, origin: int) -> Hop | None:
    """Return this member's hop for one origin, whose own depth is 0."""
    (start,) = hops(pattern, receivers, origin, [origin])
    return next((hop._replace(depth=hop.depth - start.depth) for hop in hops(pattern, receivers, me, [origin])), None)
