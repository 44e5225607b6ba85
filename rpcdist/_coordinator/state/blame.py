"""Chooses who goes when live members cannot reach each other. No socket or clock is touched here."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

Pair = tuple[int, int]  # a reporter and its suspect, or a witness and the member that it tried to connect to


def choose_culprit(reports: Sequence[Pair], probes: Mapping[Pair, bool], favored: int | None) -> int:
    """Return the member to drop, given the reports in their order of arrival, and which witnesses could connect.

    The evidence, strongest first: no witness can connect to it; it is cut off from the most members; it is not the
    `favored` one; it reported first. A member that alone reports a peer whom a witness can reach is not favored.
    """
    cut_off: defaultdict[int, set[int]] = defaultdict(set)
    first_report: dict[int, int] = {}
    for index, (reporter, suspect) in enumerate(reports):
        cut_off[reporter].add(suspect)
        cut_off[suspect].add(reporter)
        first_report.setdefault(reporter, index)
    reached: dict[int, bool] = {}
    for (witness, rank), connected in probes.items():
        if rank in cut_off and witness not in cut_off[rank]:
            reached[rank] = reached.get(rank, False) or connected
    if any(r == favored and reached.get(s) and (s, r) not in reports for r, s in reports):
        favored = None

    def evidence(rank: int) -> tuple[bool, int, bool, int]:
        return reached.get(rank) is False, len(cut_off[rank]), rank != favored, -first_report.get(rank, len(reports))

    return max(cut_off, key=evidence)
