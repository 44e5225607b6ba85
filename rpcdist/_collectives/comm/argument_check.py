"""The round that opens every operation, in which each member learns what all the others passed.

It is Bruck's all-gather: ceil(log2 p) steps, in which a member receives p entries in all. Touches no socket.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from rpcdist._base.errors import CollectiveMismatchError
from rpcdist._base.members import WorkerInfo

# An entry is (name, common, form, error, wants_vote, extra). `common` holds the arguments that all members
# must share, and `form` the facts about the data that its senders must; `extra` is the operation's own.
NAME, COMMON, FORM, ERROR, WANTS_VOTE, EXTRA = range(6)
Entry = tuple[str, dict[str, Any], dict[str, Any] | None, str | None, bool, Any]


class Step(NamedTuple):
    """Send the first `entries` entries that one has to `to`, and append as many from `source`."""

    to: int
    source: int
    entries: int


def steps(members: Sequence[int], rank: int) -> list[Step]:
    """After them, a member has the entries of `members` in order, starting at its own and wrapping around."""
    size, index = len(members), members.index(rank)
    distances = (1 << power for power in range((size - 1).bit_length()))
    return [Step(members[index - d], members[(index + d) % size], min(d, size - d)) for d in distances]


class BadArgumentError(CollectiveMismatchError, ValueError, TypeError):
    """What every member raises when one passed a bad argument, so that they all take the same path."""


def _describe(entry: Entry) -> str:
    name, common, form, error, _, _ = entry
    if error is not None:
        return f"{name} failed: {error}"
    return f"{name}({', '.join(f'{key}={value}' for key, value in (common | (form or {})).items())})"


def find_fault(
    entries: Mapping[int, Entry], alike: Iterable[Sequence[int]], infos: Sequence[WorkerInfo]
) -> CollectiveMismatchError | None:
    """The error for every member to raise, if any. The forms within each set of `alike` must be equal."""
    first = next(iter(entries.values()))
    for entry in entries.values():
        if entry[ERROR] is not None or entry[NAME] != first[NAME] or entry[COMMON] != first[COMMON]:
            return _fault(entries, infos)
    for ranks in alike:
        for rank in ranks:
            if entries[rank][FORM] != entries[ranks[0]][FORM]:
                return _fault(entries, infos)
    return None


def _fault(entries: Mapping[int, Entry], infos: Sequence[WorkerInfo]) -> CollectiveMismatchError:
    passed = {rank: _describe(entries[rank]) for rank in sorted(entries)}
    by_text: dict[str, list[str]] = {}
    for rank, text in passed.items():
        by_text.setdefault(text, []).append(str(infos[rank]))
    lines = "".join(f"\n  {some(who)}: {text}" for text, who in by_text.items())
    if any(entry[ERROR] is not None for entry in entries.values()):
        return BadArgumentError(f"A member could not take part in a collective:{lines}", passed=passed)
    return CollectiveMismatchError(f"The members of a group called different collectives:{lines}", passed=passed)


def failed_vote(name: str, errors: Mapping[int, str], infos: Sequence[WorkerInfo]) -> CollectiveMismatchError:
    return _fault({rank: (name, {}, None, error, False, None) for rank, error in errors.items()}, infos)


def some(names: list[str]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
