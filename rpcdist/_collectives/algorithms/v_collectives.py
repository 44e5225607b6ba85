"""The v-collectives, which move ranges of rows (axis 0) of one array.

The argument check gives every member the counts, and carries small arrays. Large ranges are streamed from the
sender's array to their place in the receiver's.
"""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

from rpcdist._collectives.algorithms import select
from rpcdist._collectives.algorithms.partition import bounds, check_counts
from rpcdist._collectives.buffers import arrays
from rpcdist._collectives.buffers.out_buffer import OutBuffer
from rpcdist._collectives.comm.collective import Collective
from rpcdist._wire.buffers.view import Array, BufferView


def gatherv(coll: Collective, x: Any, root: Any, out: Any) -> tuple[Any, list[int]] | None:
    sink = coll.ranks.resolve(root, "root")
    senders = coll.ranks.peers_of(sink)
    sources, buffer = (senders, OutBuffer.of(out)) if coll.rank == sink else ((), None)
    rows = _Rows(x, buffer) if coll.rank in senders else None
    return _move(coll, {"root": int(root)}, [senders], rows, [sink], sources, buffer)


def all_gatherv(coll: Collective, x: Any, out: Any) -> tuple[Any, list[int]] | None:
    buffer, peers = OutBuffer.of(out), coll.ranks.remote
    return _move(coll, {}, coll.ranks.sides, _Rows(x, buffer), peers, peers, buffer, select.for_spreading)


def scatterv(coll: Collective, x: Any, counts: Any, root: Any, out: Any) -> Any:
    origin = coll.ranks.resolve(root, "root")
    receivers = coll.ranks.peers_of(origin)
    sources, buffer = ([origin], OutBuffer.of(out)) if coll.rank in receivers else ([], None)
    rows = _Rows(x, buffer).split(counts, len(receivers)) if coll.rank == origin else None
    result = _move(coll, {"root": int(root)}, [], rows, receivers, sources, buffer)
    return result and result[0]


def all_to_allv(coll: Collective, x: Any, counts: Any, out: Any) -> tuple[Any, list[int]] | None:
    buffer = OutBuffer.of(out)
    rows = _Rows(x, buffer).split(counts, len(coll.ranks.remote))
    return _move(coll, {}, coll.ranks.sides, rows, coll.ranks.remote, coll.ranks.remote, buffer)


class _Rows:
    """What a member sends: all its rows to each target, or after `split` a range to each. One thread may touch it."""

    def __init__(self, x: Any, out: OutBuffer | None) -> None:
        array, self.kind = arrays.take(x)
        self.array = array if array.ndim else array.reshape(1)
        self.ranges = [(0, len(self.array))]
        if out and arrays.overlap(self.array, out.array):
            self.array = self.array.copy()  # arriving rows would overwrite rows that have yet to leave

    def split(self, counts: Any, parts: int) -> "_Rows":
        self.ranges = bounds(check_counts(counts, len(self.array), parts))
        return self


def _move(
    coll: Collective,
    arguments: dict[str, Any],
    same_format: Sequence[Sequence[int]],
    rows: _Rows | None,
    targets: Sequence[int],
    sources: Sequence[int],
    out: OutBuffer | None,
    choose: select.Chooser = select.for_exchange,
) -> tuple[Any, list[int]] | None:
    me = coll.rank
    data_format, header, sends = None, None, {}
    if rows is not None:
        array, ranges = rows.array, rows.ranges
        eager = bytes(BufferView(array).read(0, array.nbytes)) if select.is_eager(coll, array.nbytes) else None
        data_format = {"dtype": arrays.label(array.dtype), "row shape": array.shape[1:]}
        header = arrays.encode_dtype(array.dtype), rows.kind, ranges, array.nbytes, eager
        if eager is None:
            views = [[BufferView(array[start:stop])] for start, stop in ranges]
            sends = dict(zip(targets, cycle(views), strict=False))
    coll.check_arguments(arguments, data_format, same_format, header, out is not None or bool(sends))
    incoming = [coll.ranks.part_for(me, source, coll.header(source)[2]) for source in sources]
    counts = [stop - start for start, stop in incoming]
    model = me if me in sources else next(iter(sources), me)  # the result takes this rank's byte order and kind

    def get_memory() -> Array:
        dtype, shape = arrays.decode_dtype(coll.header(model)[0]), (sum(counts), *coll.data_format(model)["row shape"])
        return out.check(dtype, shape) if out else arrays.allocate(dtype, shape, coll.comm.max_message_bytes)

    if not coll.has_ready_round:  # all rows are here, so a dtype that this member lacks concerns no other
        coll.finish()
    result = coll.allocate(get_memory if sources else lambda: None)
    receives = {}
    for source, (first_row, _), (start, stop) in zip(sources, incoming, bounds(counts), strict=True):
        assert result is not None
        code, *_, eager = coll.header(source)
        view = BufferView(result[start:stop], arrays.decode_dtype(code))
        if eager is None:
            receives[source] = [view]
        elif view.nbytes:
            first = first_row * (view.nbytes // (stop - start))
            view.write(0, eager[first : first + view.nbytes])
    sizes = {rank: each[3] for rank in coll.comm.members if (each := coll.header(rank)) and each[-1] is None}
    choose(coll, sizes)(sends, receives)
    coll.finish()
    if result is None:
        return None
    return out.commit(coll.raise_if_revoked) if out else arrays.give(result, coll.header(model)[1]), counts
