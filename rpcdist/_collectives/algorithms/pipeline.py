"""Runs a member's stages of a schedule side by side, a slice of each in every step.

A stage starts `window` steps after its sources, so whatever is sent in one step is received exactly that many steps
later. This cannot deadlock: the member in the earliest step finds its slices already sent, and its own received up to
the window. Two members list the stages that they share in the same order, so their streams stay in step.
"""

from bisect import insort
from collections.abc import Collection, Iterator, Sequence

from rpcdist._collectives.comm.collective import Collective

# Its depth, and an iterator that handles one slice at a time and yields how many bytes that was.
Stage = tuple[int, Iterator[int]]


def run(coll: Collective, stages: Sequence[Stage], peers: Collection[int], nbytes: int) -> None:
    """`nbytes` is what the stages yield in all. They may send a peer one slice each in a step, and one more."""
    transport, progress = coll.comm.transport, coll.progress
    transport.begin(peers, coll.deadline)
    if progress:
        progress.start(nbytes)
    waiting = sorted(((depth * transport.window, index) for index, (depth, _) in enumerate(stages)), reverse=True)
    active: list[int] = []
    step = 0
    while waiting or active:
        coll.raise_if_revoked()
        step = step + 1 if active else waiting[-1][0]
        while waiting and waiting[-1][0] == step:
            insort(active, waiting.pop()[1])
        moved = [next(stages[index][1], 0) for index in active]
        active = [index for index, count in zip(active, moved, strict=True) if count]
        transport.flush((transport.window + 1) * (len(stages) + 1))
        if progress and active:
            progress.advance(sum(moved))
