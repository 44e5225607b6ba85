"""Compares the members' calls of a collective, and words the error if they differ. It touches no socket."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from rpcdist._base.errors import CollectiveMismatchError
from rpcdist._base.members import WorkerInfo


class CallSignature(NamedTuple):
    """How one member called a collective. Every member gets that of every other."""

    name: str
    arguments: dict[str, Any]  # what all members must agree on, such as the root
    data_format: dict[str, Any] | None = None  # what those that send together must agree on, such as the dtype
    error: str | None = None  # what was wrong with this member's own arguments
    wants_ready_round: bool = False  # whether it may yet fail to get the memory for its result
    header: Any = None  # what the collective tells the other members, with any eager data; it is not compared

    def describe(self) -> str:
        if self.error is not None:
            return f"{self.name} failed: {self.error}"
        passed = self.arguments | (self.data_format or {})
        return f"{self.name}({', '.join(f'{key}={value}' for key, value in passed.items())})"


class BadArgumentError(CollectiveMismatchError, ValueError, TypeError):
    """Every member raises this when one passed a bad argument, so that they all take the same path."""

    def __reduce__(self) -> Any:
        return _bad_argument_error, self.args, vars(self)


def _bad_argument_error(*args: Any) -> BadArgumentError:
    """Pickle cannot find the class by its name, which is that of the public class, for tracebacks."""
    return BadArgumentError(*args)


BadArgumentError.__module__ = "rpcdist"
BadArgumentError.__name__ = BadArgumentError.__qualname__ = CollectiveMismatchError.__name__


def agree(signatures: Mapping[int, CallSignature], same_format: Iterable[Sequence[int]]) -> bool:
    """Return whether all made the same valid call, and each set of ranks in `same_format` has one data format."""
    # A signature may name every rank. Those that arrived together share that list, so comparing neighbours is quick.
    last = next(iter(signatures.values()))
    for signature in signatures.values():
        if signature.error is not None or signature.name != last.name or signature.arguments != last.arguments:
            return False
        last = signature
    for ranks in map(set, same_format):
        formats = [signature.data_format for rank, signature in signatures.items() if rank in ranks]
        if formats[1:] != formats[:-1]:
            return False
    return True


def mismatch_error(signatures: Mapping[int, CallSignature], infos: Mapping[int, WorkerInfo]) -> CollectiveMismatchError:
    passed = {rank: signatures[rank].describe() for rank in sorted(signatures)}
    by_text: dict[str, list[str]] = {}
    for rank, text in passed.items():
        by_text.setdefault(text, []).append(str(infos[rank]))
    lines = "".join(f"\n  {some(who)}: {text}" for text, who in by_text.items())
    if any(signature.error is not None for signature in signatures.values()):
        return BadArgumentError(f"A member could not take part in a collective:{lines}", passed=passed)
    return CollectiveMismatchError(f"The members of a group called different collectives:{lines}", passed=passed)


def some(names: list[str]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
