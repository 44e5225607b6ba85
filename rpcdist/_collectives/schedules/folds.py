"""Schedules that reduce with few neighbours: running totals flow to one member, and the result is relayed from there.

To keep the rank order, the senders are cut into *runs* of consecutive ranks. The first of a run takes the running total
from the run before, folds its own input and then those of its run into it, and passes it on. Where the order makes no
difference, the totals may flow backwards along the hops of a relay instead.
"""

from bisect import bisect
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from rpcdist._collectives.schedules.relays import PATTERNS, Hop, hop_from
from rpcdist._collectives.schedules.topology import Topology

LONGEST_RUN = 32


def _runs_within_hosts(senders: Topology) -> Sequence[int]:
    if senders.most_on_a_host <= LONGEST_RUN:
        return senders.stretches
    stretches = pairwise([*senders.stretches, len(senders.ranks)])
    return [start for first, stop in stretches for start in range(first, stop, LONGEST_RUN)]


# Each returns the indexes at which the runs start.
RUNS: dict[str, Callable[[Topology], Sequence[int]]] = {
    "rank chain": lambda senders: range(len(senders.ranks)),
    "host chain": _runs_within_hosts,
    "wide chain": lambda senders: range(0, len(senders.ranks), LONGEST_RUN),
}
UNORDERED = {f"unordered {name}": pattern for name, pattern in PATTERNS.items()}


class FoldNode(NamedTuple):
    """This member folds what `inputs` send it from left to right, and sends the total to `parent`."""

    depth: int  # one more than on its inputs, and 0 on the last
    inputs: Sequence[int]  # its own rank stands for its own input
    before: int  # if the first is a running total in rank order: how many ranks' inputs are in it
    parent: int | None
    results: Mapping[int, tuple[int, Sequence[int]]]  # after so many of `inputs`: the ranks folded, and who gets that


def stages(
    folding: str,
    relaying: str,
    topology: Topology,
    ranks: Sequence[int],
    receivers: Mapping[int, Sequence[int]],
    me: int,
    own_count: int,
) -> list[FoldNode | Hop]:
    """Fold `ranks`. After k of them the result goes to `receivers[k]`, and this member's k is `own_count`."""
    senders = topology.part(ranks)
    is_sender = senders.locate(me) is not None
    if folding in UNORDERED:
        starts: Sequence[int] = [0]
        hop = hop_from(UNORDERED[folding], senders, me, ranks[0]) if is_sender else None
        node = hop and FoldNode(-hop.depth, [me, *hop.targets], 0, hop.source, {})
    else:
        starts = RUNS[folding](senders)
        node = _in_chain(ranks, starts, ranks.index(me)) if is_sender else None

    if len(receivers) == 1:
        (everyone,) = map(topology.part, receivers.values())
        hop = hop_from(PATTERNS[relaying], everyone, me, ranks[starts[-1]])
        if node and hop and hop.source is None:
            takers = [*hop.targets, me] if everyone.locate(me) else hop.targets
            node, hop = node._replace(results={len(node.inputs): (len(ranks), takers)}), None
    else:  # a scan: each result goes straight from the run that completes it
        if node and ranks[starts[bisect(starts, ranks.index(me)) - 1]] == me:
            carried = min(node.before, 1)
            counts = range(node.before + 1, node.before + 1 + len(node.inputs) - carried)
            node = node._replace(results={carried + k - node.before: (k, receivers[k]) for k in counts})
        run = bisect(starts, own_count - 1) - 1
        source = ranks[starts[run]]
        hop = Hop(run - len(starts) + 2, source, (), [source]) if own_count and source != me else None
    return [stage for stage in (node, hop) if stage]


def _in_chain(ranks: Sequence[int], starts: Sequence[int], index: int) -> FoldNode:
    run = bisect(starts, index) - 1
    depth = run - len(starts) + 1
    if index != starts[run]:
        return FoldNode(depth - 1, [ranks[index]], 0, ranks[starts[run]], {})
    stop = starts[run + 1] if depth else len(ranks)
    carried = [ranks[starts[run - 1]]] if run else []
    return FoldNode(depth, [*carried, *ranks[index:stop]], index, ranks[stop] if depth else None, {})
