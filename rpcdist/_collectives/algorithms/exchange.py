"""Moves spans between members, a run for each peer in each round, so that all lanes stay busy."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from rpcdist._collectives.comm.collective import Collective
from rpcdist._wire.buffers.view import BufferView, chunk_batches

Runs = dict[int, Iterator[tuple[BufferView, int, int]]]


def stream(
    coll: Collective,
    sends: Mapping[int, Sequence[BufferView]],
    receives: Mapping[int, Sequence[BufferView]],
    relay_to: int | None = None,
    relayed: bool = False,
) -> None:
    """Each receiver lists spans of the same sizes as its sender. What arrives also goes on to `relay_to`.

    Every member passes `relayed` if any relays. A run is then one piece, so that the pipeline fills quickly,
    as it is when a member shows its progress.

    No member can be stuck: the one in the earliest round finds its pieces already sent, and its own taken up
    to the window.
    """
    transport, progress, me = coll.comm.transport, coll.progress, coll.rank
    chunk_bytes = coll.comm.deps.worker_transport.chunk_bytes
    targets, sources = _peers(sends, me), _peers(receives, me)
    if not sources:
        relay_to = None
    peers = {*targets, *sources, *(() if relay_to is None else (relay_to,))}
    transport.begin(peers, coll.deadline)
    chunks = {peer: 1 if relayed or coll.watched else transport.chunks_per_batch(peer) for peer in peers}
    outgoing = {peer: chunk_batches(sends[peer], chunk_bytes, chunks[peer]) for peer in targets}
    incoming = {peer: chunk_batches(receives[peer], chunk_bytes, chunks[peer]) for peer in sources}
    copies = zip(
        chunk_batches(sends.get(me, ()), chunk_bytes), chunk_batches(receives.get(me, ()), chunk_bytes), strict=True
    )
    copies_a_round = min(chunks.values(), default=1)
    if progress:
        counted = [*(sends[peer] for peer in outgoing), *receives.values()]
        progress.start(sum(view.nbytes for views in counted for view in views))
    ahead = transport.window
    while True:
        coll.check()
        moved = 0
        for peer, view, start, stop in _next_of_each(outgoing):
            transport.send(peer, view, start, stop, coll.zero_copy)
            moved += stop - start
        if ahead:
            ahead -= 1
        else:
            for (source, start, stop), (target, _, _) in islice(copies, copies_a_round):
                target.write(start, source.read(start, stop))
                moved += stop - start
            for peer, view, start, stop in _next_of_each(incoming):
                transport.receive(peer, view, start, stop)
                if relay_to is not None:
                    transport.send(relay_to, view, start, stop, coll.zero_copy)
                moved += stop - start
            if not moved:
                return
            transport.flush(transport.window + 1)
        if progress and moved:
            progress.advance(moved)


def _peers(views: Mapping[int, Sequence[BufferView]], me: int) -> list[int]:
    # Starting after one's own rank spreads the members over different peers.
    peers = sorted((peer for peer in views if peer != me), key=lambda peer: (peer < me, peer))
    return [peer for peer in peers if any(view.nbytes for view in views[peer])]


def _next_of_each(pending: Runs) -> Iterator[tuple[int, BufferView, int, int]]:
    for peer, remaining in list(pending.items()):
        if run := next(remaining, None):
            yield peer, *run
        else:
            del pending[peer]
