"""The reductions. A small one rides in the agreement round, and each receiver folds for itself.

A large one is streamed: see `folding.py`.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from rpcdist._collectives.algorithms.direct_reduce import DirectReduce
from rpcdist._collectives.algorithms.partition import Fold, Shard, bounds, check_counts, share_out
from rpcdist._collectives.algorithms.reduce_ops import Reducer, reducer_for
from rpcdist._collectives.buffers import arrays
from rpcdist._collectives.comm.collective import Collective
from rpcdist._wire.buffers.view import Array
from rpcdist._wire.frames import pack


def all_reduce(coll: Collective, x: Any, op: Any, out: Any) -> Any:
    ranks = coll.ranks
    if (out is None or out is x) and type(op) is str and len(ranks.sides) == 1 and not arrays.is_on_gpu(x):
        source, kind = arrays.take(x)
        if 0 < source.nbytes <= coll.comm.eager_bytes and (plan := _plan(op, source.dtype, source.shape, kind)):
            head, reducer = plan
            target = np.empty(source.shape, source.dtype) if out is None else arrays.take_out(out)
            if target.flags.c_contiguous:
                chunks = [np.frombuffer(tail, source.dtype) for tail in coll.agree_packed(head, source.tobytes())]
                reducer.fold(chunks, {len(chunks): target.ravel()})
                return arrays.give(target, kind) if out is None else out
    folds = [Fold(side, {len(side): ranks.peers_of(side[0])}) for side in ranks.sides]
    return _Reduction(coll, x, op, out).of_whole({}, coll.comm.members, folds, ranks.remote)


@lru_cache(maxsize=256)
def _plan(op: str, dtype: np.dtype[Any], shape: tuple[int, ...], kind: int) -> tuple[bytes, Reducer] | None:
    """What is the same in each small all_reduce of a kind: its entry up to the data, as `_Reduction` would make it."""
    reducer = reducer_for(op, dtype)
    if reducer.result != dtype:
        return None
    data = bytes(math.prod(shape) * dtype.itemsize)

    def head(padding: int) -> bytes:
        extra = arrays.encode_dtype(dtype), kind, bytes(padding), data
        return pack((all_reduce.__name__, {"op": op}, _form(dtype, shape), None, False, extra))[: -len(data)]

    return head(-len(head(0)) % 8), reducer  # numpy is slow on data that is not aligned


def _form(dtype: np.dtype[Any], shape: tuple[int, ...]) -> dict[str, Any]:
    return {"dtype": arrays.label(dtype), "shape": shape}


def reduce(coll: Collective, x: Any, op: Any, root: Any, out: Any) -> Any:
    sink = coll.ranks.resolve(root, "root")
    senders = coll.ranks.peers_of(sink)
    reduction = _Reduction(coll, x, op, out if coll.rank == sink else None, gives=coll.rank in senders)
    folds = [Fold(senders, {len(senders): [sink]})]
    return reduction.of_whole({"root": int(root)}, senders, folds, senders if coll.rank == sink else ())


def scan(coll: Collective, x: Any, op: Any, out: Any) -> Any:
    local = coll.ranks.local
    folds = [Fold(local, {index + 1: [rank] for index, rank in enumerate(local)})]
    return _Reduction(coll, x, op, out).of_whole({}, local, folds, local[: local.index(coll.rank) + 1])


def exscan(coll: Collective, x: Any, op: Any, out: Any) -> Any:
    local = coll.ranks.local
    folds = [Fold(local[:-1], {index: [rank] for index, rank in enumerate(local) if index})] if local[1:] else []
    before = local[: local.index(coll.rank)]
    return _Reduction(coll, x, op, out if before else None).of_whole({}, local, folds, before)


def reduce_scatter(coll: Collective, x: Any, op: Any, counts: Any, out: Any) -> Any:
    return _Reduction(coll, x, op, out).of_rows(counts)


class _Reduction:
    """Only the thread that runs the operation may touch it."""

    def __init__(self, coll: Collective, x: Any, op: Any, out: Any, gives: bool = True) -> None:
        self._coll = coll
        self._op = op
        self._out = out
        self._target = None if out is None else arrays.take_out(out)
        self._source: Array | None = None
        self._kind = arrays.ARRAY
        if gives:
            self._source, self._kind = arrays.take(x)
        # A member that gives nothing learns the dtype later; int64 suits every op.
        self._reducer = reducer_for(op, np.dtype(np.int64) if self._source is None else self._source.dtype)

    def of_whole(
        self, common: dict[str, Any], contributors: Sequence[int], folds: Sequence[Fold], mine: Sequence[int]
    ) -> Any:
        """`mine` are the ranks whose fold this member gets."""
        coll, source, target = self._coll, self._source, self._target
        if source is not None and target is not None:
            arrays.check_out(target, self._reducer.result, source.shape)
            if source is not target and arrays.overlap(source, target) and not arrays.same_memory(source, target):
                raise ValueError("out overlaps x; it must be x itself, or apart from it")
        self._agree(common, contributors, None)
        shape = coll.form(contributors[0])["shape"]
        if source is None:
            code, self._kind, *_ = coll.extra(contributors[0])
            self._reducer = reducer_for(self._op, arrays.decode_dtype(code))
        size = math.prod(shape)
        shards = () if self._is_eager(contributors) else share_out(size, contributors, folds)
        return self._run(contributors, mine, shape, 0, shards)

    def of_rows(self, counts: Any) -> Any:
        coll, ranks = self._coll, self._coll.ranks
        assert self._source is not None
        source = self._source = self._source if self._source.ndim else self._source.reshape(1)
        counts = tuple(check_counts(counts, len(source), len(ranks.local)))
        start, stop = bounds(counts)[ranks.local.index(coll.rank)]
        shape = (stop - start, *source.shape[1:])
        if self._target is not None:
            arrays.check_out(self._target, self._reducer.result, shape)
            if arrays.overlap(source, self._target):
                self._source = source.copy()  # results would overwrite rows that have yet to leave
        self._agree({}, coll.comm.members, counts)
        row = math.prod(source.shape[1:])
        shards = []
        for side in ranks.sides:
            senders = ranks.peers_of(side[0])
            for rank, (first, last) in zip(side, bounds(coll.form(side[0])["counts"]), strict=True):
                shards.append(Shard(rank, first * row, last * row, [Fold(senders, {len(senders): [rank]})]))
        return self._run(coll.comm.members, ranks.remote, shape, start * row, shards)

    def _agree(self, common: dict[str, Any], contributors: Sequence[int], counts: tuple[int, ...] | None) -> None:
        coll, source, reducer = self._coll, self._source, self._reducer
        common["op"] = reducer.name
        if source is None:
            coll.agree(common, None, [contributors], wants_vote=self._out is not None)
            return
        form = _form(source.dtype, source.shape)
        alike: Sequence[Sequence[int]] = [contributors]
        if counts is not None:  # each side of an intergroup has its own
            common |= form
            form, alike = {"counts": counts}, coll.ranks.sides
        eager = None
        if source.nbytes <= coll.comm.eager_bytes:
            eager = (source if source.dtype.isnative else source.astype(reducer.dtype)).tobytes()
        extra = arrays.encode_dtype(reducer.dtype), self._kind, eager
        # With `out` there is nothing to allocate, and it has been checked already.
        coll.agree(common, form, alike, extra, wants_vote=eager is None and self._target is None)

    def _is_eager(self, contributors: Sequence[int]) -> bool:
        return self._coll.extra(contributors[0])[-1] is not None

    def _run(
        self,
        contributors: Sequence[int],
        mine: Sequence[int],
        shape: tuple[int, ...],
        origin: int,
        shards: Sequence[Shard],
    ) -> Any:
        coll, reducer = self._coll, self._reducer
        target = coll.prepare(lambda: self._memory(shape) if mine else None)
        error = None
        if self._is_eager(contributors):
            if target is not None and target.size:
                error = self._fold_eager(mine, target, origin)
        else:
            coll.expect(shard.stop * reducer.dtype.itemsize for shard in shards)
            folding = DirectReduce(coll, reducer, self._source, target, origin)
            folding.run(shards)
            error = folding.error
        if reducer.is_custom:
            coll.vote(error)
        coll.finish()
        if target is None:
            return None
        return arrays.give(target, self._kind) if self._out is None else self._out

    def _memory(self, shape: tuple[int, ...]) -> Array:
        dtype = self._reducer.result
        if self._target is not None:
            arrays.check_out(self._target, dtype, shape)
            return self._target
        if self._source is not None and dtype == self._reducer.dtype:
            dtype = self._source.dtype  # with its byte order
        return arrays.allocate(dtype, shape, self._coll.comm.peers.members[self._coll.rank].max_message_bytes)

    def _fold_eager(self, senders: Sequence[int], target: Array, origin: int) -> Exception | None:
        coll, reducer = self._coll, self._reducer
        offset = origin * reducer.dtype.itemsize
        chunks = [np.frombuffer(coll.extra(rank)[-1], reducer.dtype, target.size, offset) for rank in senders]
        direct = target.flags.c_contiguous
        result = target.reshape(-1) if direct else np.empty(target.size, reducer.result)
        try:
            reducer.fold(chunks, {len(chunks): result})
        except Exception as error:
            if not reducer.is_custom:
                raise
            return error
        if not direct:
            target[...] = result.reshape(target.shape)
        return None
