"""Decides the groups that `regroup` makes. No socket or clock is touched here.

Every worker hears of each group, and tells a coordinator that takes over. That one decides nothing until all have, so
it never makes a second group for an epoch that a survivor knows. `_membership/regrouping.py` is the members' side.
"""

import secrets
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from rpcdist._coordinator.v1 import coordinator_pb2 as pb


@dataclass
class _Name:
    epoch: int = 0
    ranks: list[int] = field(default_factory=list)
    id: bytes = b""
    requests: dict[int, pb.RegroupRequest] = field(default_factory=dict)  # for the next epoch, by rank


class NamedGroups:
    """Those of one job, whose `workers` are the ones not lost, by seniority. Belongs to the job's thread."""

    def __init__(self, workers: Collection[int]) -> None:
        self.news = 0  # rises with each change that the members wait for
        self._workers = workers
        self._names: dict[str, _Name] = {}

    def adopt(self, groups: Iterable[pb.NamedGroup]) -> None:
        for group in groups:
            if group.epoch > self._names.setdefault(group.name, _Name()).epoch:
                self._names[group.name] = _Name(group.epoch, list(group.ranks), group.id)
                self.news += 1

    def ask(self, request: pb.RegroupRequest) -> None:
        name = self._names.setdefault(request.name, _Name())
        if request.epoch == name.epoch:
            was_wanted = bool(name.requests)
            if request.intent:
                name.requests[request.seat.rank] = request
            else:
                name.requests.pop(request.seat.rank, None)
            self.news += was_wanted != bool(name.requests)

    def entrants(self) -> set[int]:
        return {rank for name in self._names.values() for rank in self._with(name, self._workers, pb.INTENT_ENTER)}

    def advance(self) -> None:
        for key, name in self._names.items():
            name.requests = {rank: request for rank, request in name.requests.items() if rank in self._workers}
            if not name.requests or self._awaited(name) or (name.epoch and not name.ranks):
                continue
            ranks, lacking = self._next(name)
            if name.epoch and not self._with(name, name.ranks, pb.INTENT_STAY):
                ranks, lacking = [], 0
            if not lacking:
                self._names[key] = _Name(name.epoch + 1, ranks, secrets.token_bytes(16))
                self.news += 1

    def state(self) -> Iterator[pb.NamedGroup]:
        for key, name in self._names.items():
            group = pb.NamedGroup(name=key, epoch=name.epoch, ranks=name.ranks, id=name.id)
            if name.requests:
                group.wanted, group.lacking = True, self._next(name)[1]
                group.awaited.extend(self._awaited(name))
            yield group

    def _awaited(self, name: _Name) -> list[int]:
        return [rank for rank in name.ranks if rank in self._workers and rank not in name.requests]

    def _next(self, name: _Name) -> tuple[list[int], int]:
        """Return the ranks that wait for the next group, and how many more it needs."""
        ranks = self._with(name, name.ranks, pb.INTENT_STAY) + self._with(name, self._workers, pb.INTENT_ENTER)
        return ranks, max(0, name.requests[ranks[0]].min_size - len(ranks)) if ranks else 1

    @staticmethod
    def _with(name: _Name, ranks: Iterable[int], intent: pb.Intent) -> list[int]:
        return [rank for rank in ranks if rank in name.requests and name.requests[rank].intent == intent]
