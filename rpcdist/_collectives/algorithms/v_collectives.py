"""The v-forms, which move runs of rows (axis 0) of one array.

The agreement round gives everyone the counts, and carries small arrays. Large runs go straight from the
sender's array to their place in the receiver's, so a member moves just the bytes that it gives and gets.
"""

import math
from collections.abc import Sequence
from typing import Any

from rpcdist._collectives.algorithms.exchange import stream
from rpcdist._collectives.algorithms.partition import bounds, check_counts
from rpcdist._collectives.buffers import arrays
from rpcdist._collectives.comm.collective import Collective
from rpcdist._wire.buffers.view import Array, BufferView


def gatherv(coll: Collective, x: Any, root: Any, out: Any) -> tuple[Any, list[int]] | None:
    sink = coll.ranks.resolve(root, "root")
    senders = coll.ranks.peers_of(sink)
    if coll.rank != sink:
        out = None
    rows = _Rows(x, out) if coll.rank in senders else None
    return _exchange(coll, {"root": int(root)}, [senders], rows, [sink], senders if coll.rank == sink else [], out)


def all_gatherv(coll: Collective, x: Any, out: Any) -> tuple[Any, list[int]] | None:
    return _exchange(coll, {}, coll.ranks.sides, _Rows(x, out), coll.ranks.remote, coll.ranks.remote, out)


def scatterv(coll: Collective, x: Any, counts: Any, root: Any, out: Any) -> Any:
    origin = coll.ranks.resolve(root, "root")
    receivers = coll.ranks.peers_of(origin)
    if coll.rank not in receivers:
        out = None
    rows = _Rows(x, out).split(counts, len(receivers)) if coll.rank == origin else None
    result = _exchange(coll, {"root": int(root)}, [], rows, receivers, [origin] if coll.rank in receivers else [], out)
    return result and result[0]


def all_to_allv(coll: Collective, x: Any, counts: Any, out: Any) -> tuple[Any, list[int]] | None:
    rows = _Rows(x, out).split(counts, len(coll.ranks.remote))
    return _exchange(coll, {}, coll.ranks.sides, rows, coll.ranks.remote, coll.ranks.remote, out)


class _Rows:
    """What a member gives: all of its rows to each target, or after `split` a run of them to each."""

    def __init__(self, x: Any, out: Any) -> None:
        array, self.kind = arrays.take(x)
        self.array = array if array.ndim else array.reshape(1)
        self.runs = [(0, len(self.array))]
        if out is not None and arrays.overlap(self.array, arrays.take_out(out)):
            self.array = self.array.copy()  # arriving rows would overwrite rows that have yet to leave

    def split(self, counts: Any, parts: int) -> "_Rows":
        self.runs = bounds(check_counts(counts, len(self.array), parts))
        return self


def _exchange(
    coll: Collective,
    common: dict[str, Any],
    alike: Sequence[Sequence[int]],
    rows: _Rows | None,
    targets: Sequence[int],
    sources: Sequence[int],
    out: Any,
) -> tuple[Any, list[int]] | None:
    me = coll.rank
    form, message, sends = None, None, {}
    if rows is not None:
        array = rows.array
        eager = bytes(BufferView(array).read(0, array.nbytes)) if array.nbytes <= coll.comm.eager_bytes else None
        form = {"dtype": arrays.label(array.dtype), "row shape": array.shape[1:]}
        message = arrays.encode_dtype(array.dtype), rows.kind, rows.runs, eager
        if eager is None:
            sends = {to: [BufferView(array[slice(*rows.runs[i % len(rows.runs)])])] for i, to in enumerate(targets)}
    coll.agree(common, form, alike, message, wants_vote=out is not None or bool(sends))

    def bytes_from(giver: int) -> int:
        code, _, runs, _ = coll.extra(giver)
        return int(runs[-1][1] * math.prod(coll.form(giver)["row shape"]) * arrays.decode_dtype(code).itemsize)

    def run_from(source: int) -> tuple[int, int]:
        offered: Sequence[tuple[int, int]] = coll.extra(source)[2]
        return offered[0] if len(offered) == 1 else offered[coll.ranks.peers_of(source).index(me)]

    counts = [stop - start for start, stop in map(run_from, sources)]
    model = me if me in sources else next(iter(sources), me)  # whose byte order and kind the result takes

    def allocate() -> Array | None:
        coll.expect(bytes_from(rank) for rank in coll.comm.members if coll.extra(rank) and coll.extra(rank)[-1] is None)
        if not sources:
            return None
        dtype, shape = arrays.decode_dtype(coll.extra(model)[0]), (sum(counts), *coll.form(model)["row shape"])
        if out is None:
            return arrays.allocate(dtype, shape, coll.comm.peers.members[me].max_message_bytes)
        result = arrays.take_out(out)
        arrays.check_out(result, dtype, shape)
        return result

    if not coll.votes:  # all rows are here, so a dtype that this member lacks concerns no other
        coll.finish()
    result = coll.prepare(allocate)
    receives = {}
    for source, (start, stop) in zip(sources, bounds(counts), strict=True):
        assert result is not None
        code, _, _, eager = coll.extra(source)
        view = BufferView(result[start:stop], arrays.decode_dtype(code))
        if eager is None:
            receives[source] = [view]
        elif view.nbytes:
            first = run_from(source)[0] * (view.nbytes // (stop - start))
            view.write(0, eager[first : first + view.nbytes])
    if sends or receives:
        stream(coll, sends, receives)
    coll.finish()
    if result is None:
        return None
    return arrays.give(result, coll.extra(model)[1]) if out is None else out, counts
