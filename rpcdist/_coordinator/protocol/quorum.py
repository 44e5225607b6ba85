"""The rule by which at most one side of a partition goes on."""

from collections.abc import Collection


def is_quorum(some: Collection[int], everyone: Collection[int]) -> bool:
    """Return whether these ranks are more than half of `everyone`, or exactly half with the lowest rank."""
    twice = 2 * len(some)
    return twice > len(everyone) or (twice == len(everyone) > 0 and min(everyone) in some)
