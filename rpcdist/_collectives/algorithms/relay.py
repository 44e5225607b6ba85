"""Broadcasts and all-gathers large buffers along the hops of `schedules/relays.py`."""

from collections.abc import Iterator, Sequence

from rpcdist._collectives.algorithms import pipeline
from rpcdist._collectives.algorithms.exchange import Views
from rpcdist._collectives.comm.collective import Collective
from rpcdist._collectives.schedules.relays import Hop
from rpcdist._wire.buffers.view import BufferView, chunk_batches


def relay(coll: Collective, hops: Sequence[Hop], slice_bytes: int, sends: Views, receives: Views) -> None:
    """All of `sends` are the same buffers. `receives` is by origin."""
    transport, me = coll.comm.transport, coll.rank
    own = next(iter(sends.values()), ())

    def pass_on(hop: Hop, views: Sequence[BufferView]) -> Iterator[int]:
        for view, start, stop in chunk_batches(views, slice_bytes):
            if hop.source is not None:
                transport.receive(hop.source, view, start, stop)
            for target in hop.targets:
                transport.send(target, view, start, stop, coll.zero_copy)
            yield stop - start

    def keep_own() -> Iterator[int]:
        pairs = zip(chunk_batches(own, slice_bytes), chunk_batches(receives[me], slice_bytes), strict=True)
        for (source, start, stop), (target, _, _) in pairs:
            target.write(start, source.read(start, stop))
            yield stop - start

    hop_of = {origin: hop for hop in hops for origin in hop.origins}
    moved = [(hop_of[origin], own if origin == me else receives[origin]) for origin in sorted(hop_of)]
    stages = [(hop.depth, pass_on(hop, views)) for hop, views in moved]
    nbytes = sum(view.nbytes for _, views in moved for view in views)
    if me in receives:
        stages.append((0, keep_own()))
        nbytes += sum(view.nbytes for view in own)
    peers = {peer for hop in hops for peer in (hop.source, *hop.targets) if peer is not None}
    pipeline.run(coll, stages, peers, nbytes)
