"""A worker's part in making named groups (`_coordinator/state/named_groups.py`). No socket is touched here."""

from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass, field
from functools import partial

from rpcdist._coordinator.v1 import coordinator_pb2 as pb
from rpcdist._membership.events import NamedGroup

# Gets the new group, or a sentence on why there will be none. It returns whether anybody still wanted the group.
Done = Callable[[NamedGroup | str], bool]

_NONE_REMAINS = (
    "No member remains of the group {!r}, so there is nobody to learn its state from. Another name starts afresh."
)
_JOB_ENDS = "The job is ending, and this worker was still waiting to enter the group {!r}."


@dataclass
class _Name:
    latest: pb.NamedGroup = field(default_factory=pb.NamedGroup)
    has_resigned: bool = False  # from that group
    has_asked: bool = False  # since it was made, so that the coordinator may have a request to take back
    has_finished: bool = False  # whether the last group with members ended while one of them was in shutdown
    min_size: int = 0
    done: Done | None = None  # while this worker waits for the next


class Regrouping:
    """Hold the view's lock to touch it."""

    def __init__(self, rank: int, is_newcomer: bool) -> None:
        # Told of each new group that nobody here takes, whether or not this worker is in it.
        self.on_unwanted: Callable[[NamedGroup], object] = lambda group: None
        self.on_too_late: Callable[[], object] = bool  # told when a wait fails since the job is ending
        self.wanted: frozenset[str] = frozenset()  # the names for which a worker waits; any thread may read it
        self._rank = rank
        self._is_newcomer = is_newcomer
        self._names: dict[str, _Name] = {}

    def ask(self, key: str, min_size: int, done: Done) -> str | None:
        """Wait for the next group, or return why there will be none."""
        name = self._names.setdefault(key, _Name(pb.NamedGroup(name=key)))
        if name.latest.epoch and not name.latest.ranks:
            return self._refuse(name)
        if name.done:
            return f"This worker already waits in regroup({key!r})."
        name.min_size, name.done, name.has_asked = min_size, done, True
        return None

    def withdraw(self, key: str, done: Done) -> None:
        if key in self._names and self._names[key].done is done:
            self._names[key].done = None

    def resign(self, key: str, epoch: int) -> None:
        if self._names[key].latest.epoch == epoch:
            self._names[key].has_resigned = True

    def unanswered(self) -> list[tuple[str, int]]:
        """Return the names and epochs of the groups in which others wait for this worker to call `regroup`."""
        names = ((key, self._names[key]) for key in self.wanted)
        return [(key, name.latest.epoch) for key, name in names if self._is_member(name) and not name.done]

    def latest(self, key: str) -> pb.NamedGroup | None:
        """Any thread may call this."""
        return self._names[key].latest if key in self._names else None

    def known(self) -> list[pb.NamedGroup]:
        return [name.latest for name in self._names.values()]

    def hear(self, groups: Iterable[pb.NamedGroup], is_ending: bool, leaving: Set[int]) -> list[Callable[[], object]]:
        """Return what to call once the lock is released. `leaving` are the ranks that have called `shutdown`."""
        calls: list[Callable[[], object]] = []
        for group in groups:
            name = self._names.setdefault(group.name, _Name())
            if group.epoch > name.latest.epoch:
                name.has_finished = not group.ranks and not leaving.isdisjoint(name.latest.ranks)
                calls.append(self._take(name, group))
            if group.epoch >= name.latest.epoch:
                name.latest = pb.NamedGroup.FromString(group.SerializeToString())  # a part would keep the whole update
        for key, name in self._names.items():
            if is_ending and self._is_newcomer and name.done and not self._is_member(name):
                calls += self.on_too_late, partial(name.done, _JOB_ENDS.format(key))
                name.done = None
        self.wanted = frozenset(key for key, name in self._names.items() if name.latest.wanted)
        return calls

    def requests(self, seat: pb.Seat) -> Iterator[pb.RegroupRequest]:
        for key, name in self._names.items():
            request = pb.RegroupRequest(seat=seat, name=key, epoch=name.latest.epoch)
            if name.done:
                request.intent = pb.INTENT_STAY if self._is_member(name) else pb.INTENT_ENTER
                request.min_size = name.min_size
            elif name.has_resigned:
                request.intent = pb.INTENT_RESIGN
            if request.intent or name.has_asked:
                yield request

    def _is_member(self, name: _Name) -> bool:
        return self._rank in name.latest.ranks and not name.has_resigned

    def _refuse(self, name: _Name) -> str:
        """Return why there will be no group of a name whose members are gone."""
        if not (self._is_newcomer and name.has_finished):
            return _NONE_REMAINS.format(name.latest.name)
        self.on_too_late()
        return _JOB_ENDS.format(name.latest.name)

    def _take(self, name: _Name, group: pb.NamedGroup) -> Callable[[], object]:
        made = NamedGroup(group.name, group.epoch, group.id, tuple(group.ranks), self._is_member(name))
        done = name.done if self._rank in group.ranks or not group.ranks else None
        name.has_resigned = False
        name.done = None if done else name.done
        name.has_asked = name.done is not None

        def deliver() -> None:
            is_taken = done is not None and done(made if made.ranks else self._refuse(name))
            if not (is_taken and made.ranks):
                self.on_unwanted(made)

        return deliver
