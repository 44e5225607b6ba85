"""Who waits for whom in a job, from the details that its workers give a straggler query. It touches no socket."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from rpcdist._membership.events import Key
from rpcdist._wire.frames import pack, unpack


class Detail(NamedTuple):
    """What one worker's threads and tasks wait for. Sets of ranks are bit masks, so a large job's answer is small."""

    collectives: Mapping[Key, bytes]  # the members of each
    constructors: tuple[Key, ...]  # which of those are a `subgroup` or an `intergroup`
    peers: bytes  # of its sends and receives
    callers: bytes  # whose calls it serves
    awaits_call: bool
    is_blocked: bool  # its only thread of the user's is blocked in rpcdist, and no handler runs

    def encode(self) -> bytes:
        return pack((tuple(self.collectives.items()), *self[1:]))

    @classmethod
    def decode(cls, data: bytes) -> "Detail":
        collectives, *rest = unpack(data)
        return cls(dict(collectives), *rest)


def mask_of(ranks: Iterable[int]) -> bytes:
    mask = sum(1 << rank for rank in set(ranks))
    return mask.to_bytes((mask.bit_length() + 7) // 8, "little")


def ranks_of(mask: bytes) -> list[int]:
    return [8 * index + bit for index, byte in enumerate(mask) if byte for bit in range(8) if byte >> bit & 1]


class WaitGraph:
    """Nothing changes it once it is made. A worker that did not answer waits for nobody."""

    def __init__(self, details: Mapping[int, bytes]) -> None:
        self._details = {rank: Detail.decode(data) for rank, data in details.items()}
        self._callees: defaultdict[int, list[int]] = defaultdict(list)
        self._absent: dict[Key, list[int]] = {}
        for rank, detail in self._details.items():
            for caller in ranks_of(detail.callers):
                self._callees[caller].append(rank)
            for key, members in detail.collectives.items():
                if key not in self._absent:
                    self._absent[key] = [member for member in ranks_of(members) if not self._is_in(member, key)]

    def may_wait_for(self, waiter: int, rank: int) -> bool:
        """Return whether `waiter` may be unable to go on until `rank` does. In doubt, the answer is yes."""
        return rank in _reach([waiter], self._possible_edges)

    def deadlocked_constructors(self, rank: int, key: Key) -> dict[Key, list[int]]:
        """Return the members of each constructor in a cycle with this one of `rank`. In doubt, there are none."""
        reached = _reach(self._absent.get(key, ()), self._certain_edges)
        if rank not in reached or rank not in self._details or not self._details[rank].is_blocked:
            return {}
        waiters = defaultdict(list)
        for waiter in reached:
            for awaited in self._certain_edges(waiter):
                waiters[awaited].append(waiter)
        cycle = [self._details[member] for member in _reach([rank], waiters.__getitem__) if member in self._details]
        return {key: ranks_of(detail.collectives[key]) for detail in cycle for key in detail.constructors}

    def _is_in(self, rank: int, key: Key) -> bool:
        return rank in self._details and key in self._details[rank].collectives

    def _possible_edges(self, rank: int) -> Iterator[int]:
        if detail := self._details.get(rank):
            yield from self._edges(detail)
            if detail.awaits_call:
                yield from self._callees[rank]
            elif detail.is_blocked and not (detail.collectives or detail.peers):  # as for a key in the store
                yield from self._details

    def _certain_edges(self, rank: int) -> Iterator[int]:
        # Unless it is blocked, another thread, task or handler may yet call the constructor.
        if (detail := self._details.get(rank)) and detail.is_blocked:
            yield from self._edges(detail)

    def _edges(self, detail: Detail) -> Iterator[int]:
        yield from ranks_of(detail.peers)
        for key in detail.collectives:
            yield from self._absent[key]


def _reach(starts: Iterable[int], edges: Callable[[int], Iterable[int]]) -> set[int]:
    reached = set(starts)
    frontier = list(reached)
    while frontier:
        found = set(edges(frontier.pop())) - reached
        reached |= found
        frontier += found
    return reached
