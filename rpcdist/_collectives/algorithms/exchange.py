"""Moves spans between members, a run for each peer in each round, so that all lanes stay busy."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from rpcdist._collectives.comm.operation import Operation
from rpcdist._wire.buffers.view import Span, runs

Runs = dict[int, Iterator[tuple[Span, int, int]]]


def transfer(
    op: Operation,
    sends: Mapping[int, Sequence[Span]],
    receives: Mapping[int, Sequence[Span]],
    relay_to: int | None = None,
    relayed: bool = False,
) -> None:
    """Each receiver lists spans of the same sizes as its sender. What arrives also goes on to `relay_to`.

    Every member passes `relayed` if any relays. A run is then one piece, so that the pipeline fills quickly,
    as it is when a member shows its progress.

    No member can be stuck: the one in the earliest round finds its pieces already sent, and its own taken up
    to the window.
    """
    carrier, progress, me = op.team.carrier, op.progress, op.rank
    chunk_bytes = op.team.services.transport.chunk_bytes
    targets, sources = _peers(sends, me), _peers(receives, me)
    if not sources:
        relay_to = None
    peers = {*targets, *sources, *(() if relay_to is None else (relay_to,))}
    carrier.begin(peers, op.deadline)
    pieces = {peer: 1 if relayed or op.watched else carrier.run_pieces(peer) for peer in peers}
    outgoing = {peer: runs(sends[peer], chunk_bytes, pieces[peer]) for peer in targets}
    incoming = {peer: runs(receives[peer], chunk_bytes, pieces[peer]) for peer in sources}
    copies = zip(runs(sends.get(me, ()), chunk_bytes), runs(receives.get(me, ()), chunk_bytes), strict=True)
    copies_a_round = min(pieces.values(), default=1)
    if progress:
        counted = [*(sends[peer] for peer in outgoing), *receives.values()]
        progress.start(sum(span.nbytes for spans in counted for span in spans))
    ahead = carrier.window
    while True:
        op.check()
        moved = 0
        for peer, span, start, stop in _next_of_each(outgoing):
            carrier.send(peer, span, start, stop, op.pins)
            moved += stop - start
        if ahead:
            ahead -= 1
        else:
            for (source, start, stop), (target, _, _) in islice(copies, copies_a_round):
                target.write(start, source.read(start, stop))
                moved += stop - start
            for peer, span, start, stop in _next_of_each(incoming):
                carrier.receive(peer, span, start, stop)
                if relay_to is not None:
                    carrier.send(relay_to, span, start, stop, op.pins)
                moved += stop - start
            if not moved:
                return
            carrier.flush(carrier.window + 1)
        if progress and moved:
            progress.advance(moved)


def _peers(spans: Mapping[int, Sequence[Span]], me: int) -> list[int]:
    # Starting after one's own rank spreads the members over different peers.
    peers = sorted((peer for peer in spans if peer != me), key=lambda peer: (peer < me, peer))
    return [peer for peer in peers if any(span.nbytes for span in spans[peer])]


def _next_of_each(pending: Runs) -> Iterator[tuple[int, Span, int, int]]:
    for peer, remaining in list(pending.items()):
        if run := next(remaining, None):
            yield peer, *run
        else:
            del pending[peer]
