"""Which ranks share a host."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property


class Topology:
    """Some ranks in their order, and their hosts. The first rank on a host is its *leader*.

    It never changes, so any thread may use it. Whatever takes a pass over the ranks is worked out only once.
    """

    def __init__(self, ranks: tuple[int, ...], host_of: Mapping[int, Hashable]) -> None:
        """`host_of` may cover more than `ranks`."""
        self.ranks, self._host_of = ranks, host_of
        by_host: dict[Hashable, list[int]] = {}
        for rank in ranks:
            by_host.setdefault(host_of[rank], []).append(rank)
        self.hosts = list(by_host.values())
        self._index_of = dict(zip(by_host, range(len(by_host)), strict=True))
        self._parts: dict[tuple[int, ...], Topology] = {}

    def part(self, ranks: Sequence[int]) -> "Topology":
        """Return the topology of some of these ranks, in the order given."""
        key = tuple(ranks)
        if key is self.ranks or key == self.ranks:
            return self
        if key not in self._parts:
            self._parts[key] = Topology(key, self._host_of)
        return self._parts[key]

    def host_near(self, rank: int) -> int:
        """Return the index of the host that `rank` runs on. Ranks that run on none of them are dealt out."""
        return self._index_of.get(self._host_of[rank], rank % len(self.hosts))

    def locate(self, rank: int) -> tuple[int, int] | None:
        """Return the index of the rank's host and its index there, or None if it is not one of `ranks`."""
        host = self.host_near(rank)
        return (host, self.hosts[host].index(rank)) if rank in self.hosts[host] else None

    @cached_property
    def most_on_a_host(self) -> int:
        return max(map(len, self.hosts))

    @cached_property
    def most_pairs_across(self) -> int:
        """The most pairs of ranks that one host's link separates."""
        return max(size * (len(self.ranks) - size) for size in set(map(len, self.hosts)))

    @cached_property
    def stretches(self) -> list[int]:
        """The indexes in `ranks` at which the host changes, from 0 on."""
        hosts = list(map(self._host_of.__getitem__, self.ranks))
        return [0, *(index for index in range(1, len(hosts)) if hosts[index] != hosts[index - 1])]

    @cached_property
    def most_stretches(self) -> int:
        """How often a walk along `ranks` leaves one host, at most."""
        left = Counter(self._host_of[self.ranks[start - 1]] for start in self.stretches[1:])
        return max(left.values(), default=0)
