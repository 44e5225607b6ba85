"""Streams a large reduction.

Each owner receives the raw tiles of its segment, folds them in rank order straight out of the transport's
memory, and sends the results out. For all_reduce, each member sends and receives 2n(p-1)/p bytes. A ring moves
as much, but it rotates the order of the ranks and rounds at each hop.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from rpcdist._collectives.algorithms.partition import Fold, Segment, count_rounds, tile_elements
from rpcdist._collectives.algorithms.reduce_ops import Reducer
from rpcdist._collectives.comm.operation import Operation
from rpcdist._wire.buffers.view import Array, BufferView


class Folding:
    """Only the thread that runs the operation may touch it.

    `source` is this member's input, if it gives one. `target` takes its result, if it gets one, and starts at
    element `origin`.
    """

    def __init__(
        self, op: Operation, reducer: Reducer, source: Array | None, target: Array | None, origin: int
    ) -> None:
        self.error: Exception | None = None  # from a user's op; the streams go on, so the members stay in step
        self._op = op
        self._carrier = op.comm.carrier
        self._reducer = reducer
        self._source = BufferView(np.empty(0) if source is None else source, reducer.dtype)
        self._target = BufferView(np.empty(0) if target is None else target, reducer.result)
        self._origin = origin
        self._in, self._out = reducer.dtype.itemsize, reducer.result.itemsize
        chunk_bytes = op.comm.deps.transport.chunk_bytes
        self._tile = tile_elements(chunk_bytes, max(self._in, self._out), len(op.comm.members))
        self._scratch = [np.empty(self._tile * self._in, np.uint8).data for _ in range(2)]

    def run(self, segments: Sequence[Segment]) -> None:
        me, carrier, tile, progress = self._op.rank, self._carrier, self._tile, self._op.progress
        segments = [segment for segment in segments if segment.start < segment.stop]
        owned = [segment for segment in segments if segment.owner == me]
        foreign = [segment for segment in segments if segment.owner != me]
        giving = [segment for segment in foreign if any(me in fold.senders for fold in segment.folds)]
        getting = [segment for segment in foreign if me in _receivers(segment.folds)]
        peers = {segment.owner for segment in giving + getting}
        for segment in owned:
            peers.update(_receivers(segment.folds), *(fold.senders for fold in segment.folds))
        carrier.begin(peers - {me}, self._op.deadline)
        if progress:
            progress.start(sum(s.stop - s.start for s in giving + owned + getting) * self._in)
        # The three stages run `lag` rounds apart, so that each finds its pieces waiting.
        lag, zero_copy = carrier.window, self._op.zero_copy
        for round in range(count_rounds(segments, tile) + 2 * lag):
            self._op.check()
            done = 0
            for segment in giving:
                if place := segment.tile(round, tile):
                    carrier.send(segment.owner, self._source, place[0] * self._in, place[1] * self._in, zero_copy)
                    done += place[1] - place[0]
            for segment in owned:
                if place := segment.tile(round - lag, tile):
                    self._fold_tile(segment.folds, *place)
                    done += place[1] - place[0]
            for segment in getting:
                if place := segment.tile(round - 2 * lag, tile):
                    carrier.receive(segment.owner, self._target, *self._in_target(*place))
                    done += place[1] - place[0]
            carrier.flush(2 * lag + 2)
            if progress and done:
                progress.advance(done * self._in)

    def _in_target(self, start: int, stop: int) -> tuple[int, int]:
        return (start - self._origin) * self._out, (stop - self._origin) * self._out

    def _fold_tile(self, folds: Sequence[Fold], start: int, stop: int) -> None:
        me, reducer, target = self._op.rank, self._reducer, self._target
        first, last = self._in_target(start, stop)
        if len(folds) == 1 and len(folds[0].receivers) == 1 and target.direct is not None:
            ((count, receivers),) = folds[0].receivers.items()
            if me in receivers:  # the usual case: fold into the result's own memory, and send from there
                place = np.frombuffer(target.direct[first:last], reducer.result)
                self._fold(folds[0].senders, {count: place}, start, stop)
                for rank in receivers:
                    if rank != me:
                        self._carrier.send(rank, target, first, last, self._op.zero_copy)
                return
        # No result leaves before all inputs are read, since it may overwrite one of them.
        deliveries = []
        for senders, by_count in folds:
            results = {count: np.zeros(stop - start, reducer.result) for count in by_count}
            self._fold(senders, results, start, stop)
            deliveries += [(rank, BufferView(results[count])) for count, ranks in by_count.items() for rank in ranks]
        for rank, view in deliveries:
            if rank == me:
                target.write(first, view.read(0, view.nbytes))
            else:
                self._carrier.send(rank, view, 0, view.nbytes)

    def _fold(self, senders: Sequence[int], results: dict[int, Array], start: int, stop: int) -> None:
        chunks = self._chunks(senders, start * self._in, stop * self._in)
        if not self._reducer.is_custom:
            self._reducer.fold(chunks, results)
        else:
            copies = [chunk.copy() for chunk in chunks]  # first, so that any error below is the op's own
            try:
                if self.error is None:
                    self._reducer.fold(copies, results)
            except Exception as error:
                self.error = error
        self._carrier.release_views()

    def _chunks(self, senders: Sequence[int], first: int, last: int) -> Iterator[Array]:
        for index, sender in enumerate(senders):
            if index > 1:
                self._carrier.release_views()
            if sender == self._op.rank:
                chunk = self._source.read(first, last)
            else:
                chunk = self._carrier.receive_view(sender, self._scratch[index % 2][: last - first])
            yield np.frombuffer(chunk, self._reducer.dtype)


def _receivers(folds: Sequence[Fold]) -> set[int]:
    return {rank for fold in folds for ranks in fold.receivers.values() for rank in ranks}
