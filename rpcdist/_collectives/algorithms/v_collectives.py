"""The v-forms, which move runs of rows (axis 0) of one array.

The agreement round gives everyone the counts, and carries small arrays. Large runs go straight from the
sender's array to their place in the receiver's, so a member moves just the bytes that it gives and gets.
"""

import math
from collections.abc import Sequence
from typing import Any

from rpcdist._collectives.algorithms.exchange import transfer
from rpcdist._collectives.algorithms.partition import bounds, check_counts
from rpcdist._collectives.buffers import arrays
from rpcdist._collectives.comm.operation import Operation
from rpcdist._wire.buffers.view import Array, BufferView


def gatherv(op: Operation, x: Any, root: Any, out: Any) -> tuple[Any, list[int]] | None:
    sink = op.sides.resolve(root, "root")
    senders = op.sides.facing(sink)
    if op.rank != sink:
        out = None
    rows = _Rows(x, out) if op.rank in senders else None
    return _exchange(op, {"root": int(root)}, [senders], rows, [sink], senders if op.rank == sink else [], out)


def all_gatherv(op: Operation, x: Any, out: Any) -> tuple[Any, list[int]] | None:
    return _exchange(op, {}, op.sides.each, _Rows(x, out), op.sides.remote, op.sides.remote, out)


def scatterv(op: Operation, x: Any, counts: Any, root: Any, out: Any) -> Any:
    origin = op.sides.resolve(root, "root")
    receivers = op.sides.facing(origin)
    if op.rank not in receivers:
        out = None
    rows = _Rows(x, out).split(counts, len(receivers)) if op.rank == origin else None
    result = _exchange(op, {"root": int(root)}, [], rows, receivers, [origin] if op.rank in receivers else [], out)
    return result and result[0]


def all_to_allv(op: Operation, x: Any, counts: Any, out: Any) -> tuple[Any, list[int]] | None:
    rows = _Rows(x, out).split(counts, len(op.sides.remote))
    return _exchange(op, {}, op.sides.each, rows, op.sides.remote, op.sides.remote, out)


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
    op: Operation,
    common: dict[str, Any],
    alike: Sequence[Sequence[int]],
    rows: _Rows | None,
    targets: Sequence[int],
    sources: Sequence[int],
    out: Any,
) -> tuple[Any, list[int]] | None:
    me = op.rank
    form, offer, sends = None, None, {}
    if rows is not None:
        array = rows.array
        eager = bytes(BufferView(array).read(0, array.nbytes)) if array.nbytes <= op.comm.eager_bytes else None
        form = {"dtype": arrays.label(array.dtype), "row shape": array.shape[1:]}
        offer = arrays.encode_dtype(array.dtype), rows.kind, rows.runs, eager
        if eager is None:
            sends = {to: [BufferView(array[slice(*rows.runs[i % len(rows.runs)])])] for i, to in enumerate(targets)}
    op.agree(common, form, alike, offer, wants_vote=out is not None or bool(sends))

    def bytes_from(giver: int) -> int:
        code, _, runs, _ = op.extra(giver)
        return int(runs[-1][1] * math.prod(op.form(giver)["row shape"]) * arrays.decode_dtype(code).itemsize)

    def run_from(source: int) -> tuple[int, int]:
        offered: Sequence[tuple[int, int]] = op.extra(source)[2]
        return offered[0] if len(offered) == 1 else offered[op.sides.facing(source).index(me)]

    counts = [stop - start for start, stop in map(run_from, sources)]
    model = me if me in sources else next(iter(sources), me)  # whose byte order and kind the result takes

    def allocate() -> Array | None:
        op.expect(bytes_from(rank) for rank in op.comm.members if op.extra(rank) and op.extra(rank)[-1] is None)
        if not sources:
            return None
        dtype, shape = arrays.decode_dtype(op.extra(model)[0]), (sum(counts), *op.form(model)["row shape"])
        if out is None:
            return arrays.allocate(dtype, shape, op.comm.peers.members[me].max_message_bytes)
        result = arrays.take_out(out)
        arrays.check_out(result, dtype, shape)
        return result

    if not op.votes:  # all rows are here, so a dtype that this member lacks concerns no other
        op.finish()
    result = op.prepare(allocate)
    receives = {}
    for source, (start, stop) in zip(sources, bounds(counts), strict=True):
        assert result is not None
        code, _, _, eager = op.extra(source)
        view = BufferView(result[start:stop], arrays.decode_dtype(code))
        if eager is None:
            receives[source] = [view]
        elif view.nbytes:
            first = run_from(source)[0] * (view.nbytes // (stop - start))
            view.write(0, eager[first : first + view.nbytes])
    if sends or receives:
        transfer(op, sends, receives)
    op.finish()
    if result is None:
        return None
    return arrays.give(result, op.extra(model)[1]) if out is None else out, counts
