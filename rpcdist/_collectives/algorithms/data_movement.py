"""The collectives that move any object.

Small objects ride in the agreement round. A large broadcast is a pipeline along a chain of the members: p
steps to fill it, and each member sends and receives n bytes once. In the others each large object goes straight
to its receivers, so a member moves just the bytes that it gives and gets.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from rpcdist._collectives.algorithms.exchange import stream
from rpcdist._collectives.buffers import arrays, objects
from rpcdist._collectives.buffers.objects import RecvBuffer, SendBuffer
from rpcdist._collectives.comm.collective import Collective
from rpcdist._wire import frame_types
from rpcdist._wire.buffers import torch_views
from rpcdist._wire.payload import extents


def barrier(coll: Collective) -> None:
    coll.agree({})
    coll.finish()


def broadcast(coll: Collective, x: Any, root: Any, out: Any) -> Any:
    origin = coll.ranks.resolve(root, "root")
    receivers = [rank for rank in coll.ranks.peers_of(origin) if rank != origin]
    common = {"root": int(root)}
    if coll.rank != origin:
        sources = [origin] if coll.rank in receivers else []
        return next(iter(_exchange(coll, common, [], [], sources, out, [origin, *receivers])), None)
    x = out if x is None else x
    # With `out` only the elements travel, so a Parameter will do as well as a plain tensor.
    load = objects.load(x.detach() if out is not None and torch_views.is_tensor(x) else x, coll.comm.same_script)
    target = None if out is None else _check_own_out(load, [], out)
    _exchange(coll, common, [load], receivers, [], None, [origin, *receivers])
    if target is None:
        return x
    assert load.array is not None
    if not arrays.same_memory(load.array, target):
        target[...] = load.array
    return out


def gather(coll: Collective, x: Any, root: Any) -> list[Any] | None:
    sink = coll.ranks.resolve(root, "root")
    senders = coll.ranks.peers_of(sink)
    loads = [objects.load(x, coll.comm.same_script)] if coll.rank in senders else []
    gathered = _exchange(coll, {"root": int(root)}, loads, [sink], senders if coll.rank == sink else [])
    return gathered if coll.rank == sink else None


def all_gather(coll: Collective, x: Any) -> list[Any]:
    return _exchange(coll, {}, [objects.load(x, coll.comm.same_script)], coll.ranks.remote, coll.ranks.remote)


def scatter(coll: Collective, parts: Any, root: Any, out: Any) -> Any:
    origin = coll.ranks.resolve(root, "root")
    receivers = coll.ranks.peers_of(origin)
    loads = _load_parts(coll, parts) if coll.rank == origin else []
    sources = [origin] if coll.rank in receivers else []
    if loads and sources and out is not None:
        index = receivers.index(origin)
        _check_own_out(loads[index], loads[:index] + loads[index + 1 :], out)
    return next(iter(_exchange(coll, {"root": int(root)}, loads, receivers, sources, out)), None)


def all_to_all(coll: Collective, parts: Any) -> list[Any]:
    return _exchange(coll, {}, _load_parts(coll, parts), coll.ranks.remote, coll.ranks.remote)


def _load_parts(coll: Collective, parts: Any) -> list[SendBuffer]:
    size = len(coll.ranks.remote)
    if isinstance(parts, Mapping | set | frozenset | str) or not hasattr(parts, "__len__"):
        raise TypeError(f"parts must be a list with one object for each of {size} ranks, not {type(parts).__name__}")
    if len(parts) != size:
        raise ValueError(f"parts has {len(parts)} objects for {size} ranks")
    return [objects.load(part, coll.comm.same_script) for part in parts]


def _check_own_out(own: SendBuffer, others: Sequence[SendBuffer], out: Any) -> Any:
    target = objects.check_fit(own.meta, out)
    assert own.array is not None
    for load in others if arrays.same_memory(own.array, target) else [own, *others]:
        if load.array is None:
            objects.keep_apart(load.payload, target)
        elif arrays.overlap(load.array, target):
            raise ValueError("out overlaps what is sent; it must be that very array, or apart from it")
    return target


def _streamed_bytes(notices: Sequence[Any]) -> int:
    return sum(nbytes for _, _, layout, _ in notices if layout for nbytes, _ in extents(layout))


def _exchange(
    coll: Collective,
    common: dict[str, Any],
    loads: Sequence[SendBuffer],
    targets: Sequence[int],
    sources: Sequence[int],
    out: Any = None,
    chain: Sequence[int] = (),
) -> list[Any]:
    """Send one load to all `targets`, or one to each. Returns the objects from `sources`."""
    comm, me = coll.comm, coll.rank
    if not sources:
        out = None
    for load in loads:
        for handle in load.payload.handles:
            comm.deps.rrefs.check(handle)
    small = sum(load.payload.nbytes for load in loads) <= comm.eager_bytes
    notices = [
        (
            meta,
            payload.eager() if small else None,
            None if small else payload.layout(),
            bool(payload.handles),
        )
        for meta, payload, _ in loads
    ]
    coll.agree(common, extra=notices, wants_vote=out is not None or not small)
    coll.expect(_streamed_bytes(coll.extra(rank)) for rank in comm.members)

    def notice_from(source: int) -> Any:
        offered = coll.extra(source)
        return offered[0] if len(offered) == 1 else offered[coll.ranks.peers_of(source).index(me)]

    def delivery_from(source: int) -> RecvBuffer:
        meta, eager, layout, _ = notice_from(source)
        return RecvBuffer(meta, eager, layout, out, limit)

    limit = comm.peers.members[me].max_message_bytes
    # Without a vote all has arrived, and is unpacked last: a dtype that this member lacks then concerns no other.
    deliveries = coll.prepare(lambda: {source: delivery_from(source) for source in sources}) if coll.votes else {}
    payloads = {target: loads[i % len(loads)].payload for i, target in enumerate(targets if loads else ())}
    for target, payload in payloads.items():
        if payload.handles:  # straight to each receiver, even where the bytes are relayed
            forks = comm.deps.rrefs.export(payload.handles, target)
            comm.deps.worker_transport.post(target, (frame_types.GROUP_FORKS, comm.id, coll.number, forks))

    sends = {} if small else {target: list(payload.views()) for target, payload in payloads.items()}
    receives = {source: deliveries[source].views for source in sources if notice_from(source)[1] is None}
    relay_to = None
    if me in chain:
        index = chain.index(me)
        following = chain[index + 1 : index + 2]
        sends = {target: sends[target] for target in following if target in sends}
        receives = {chain[index - 1]: receives[chain[0]]} if receives else {}
        relay_to = following[0] if following else None
    if sends or receives:
        stream(coll, sends, receives, relay_to, relayed=len(chain) > 2)
    comm.transport.flush()
    handles = {s: comm.await_handles(coll.number, s, coll.deadline) for s in sources if notice_from(s)[3]}
    coll.finish()
    deliveries = deliveries or {source: delivery_from(source) for source in sources}
    return [deliveries[source].open(handles.get(source, ())) for source in sources]
