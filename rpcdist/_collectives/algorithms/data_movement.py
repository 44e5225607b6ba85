"""The collectives that move any object.

Small objects ride in the agreement round. A large broadcast is a pipeline along a chain of the members: p
steps to fill it, and each member sends and receives n bytes once. In the others each large object goes straight
to its receivers, so a member moves just the bytes that it gives and gets.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from rpcdist._collectives.algorithms.exchange import transfer
from rpcdist._collectives.buffers import arrays, objects
from rpcdist._collectives.buffers.objects import Cargo, Delivery
from rpcdist._collectives.comm.operation import Operation
from rpcdist._wire import frame_types
from rpcdist._wire.buffers import torch_views
from rpcdist._wire.payload import extents


def barrier(op: Operation) -> None:
    op.agree({})
    op.finish()


def broadcast(op: Operation, x: Any, root: Any, out: Any) -> Any:
    origin = op.sides.resolve(root, "root")
    receivers = [rank for rank in op.sides.facing(origin) if rank != origin]
    common = {"root": int(root)}
    if op.rank != origin:
        sources = [origin] if op.rank in receivers else []
        return next(iter(_exchange(op, common, [], [], sources, out, [origin, *receivers])), None)
    x = out if x is None else x
    # With `out` only the elements travel, so a Parameter will do as well as a plain tensor.
    load = objects.load(x.detach() if out is not None and torch_views.is_tensor(x) else x, op.comm.same_script)
    target = None if out is None else _check_own_out(load, [], out)
    _exchange(op, common, [load], receivers, [], None, [origin, *receivers])
    if target is None:
        return x
    assert load.array is not None
    if not arrays.same_memory(load.array, target):
        target[...] = load.array
    return out


def gather(op: Operation, x: Any, root: Any) -> list[Any] | None:
    sink = op.sides.resolve(root, "root")
    senders = op.sides.facing(sink)
    loads = [objects.load(x, op.comm.same_script)] if op.rank in senders else []
    gathered = _exchange(op, {"root": int(root)}, loads, [sink], senders if op.rank == sink else [])
    return gathered if op.rank == sink else None


def all_gather(op: Operation, x: Any) -> list[Any]:
    return _exchange(op, {}, [objects.load(x, op.comm.same_script)], op.sides.remote, op.sides.remote)


def scatter(op: Operation, parts: Any, root: Any, out: Any) -> Any:
    origin = op.sides.resolve(root, "root")
    receivers = op.sides.facing(origin)
    loads = _load_parts(op, parts) if op.rank == origin else []
    sources = [origin] if op.rank in receivers else []
    if loads and sources and out is not None:
        index = receivers.index(origin)
        _check_own_out(loads[index], loads[:index] + loads[index + 1 :], out)
    return next(iter(_exchange(op, {"root": int(root)}, loads, receivers, sources, out)), None)


def all_to_all(op: Operation, parts: Any) -> list[Any]:
    return _exchange(op, {}, _load_parts(op, parts), op.sides.remote, op.sides.remote)


def _load_parts(op: Operation, parts: Any) -> list[Cargo]:
    size = len(op.sides.remote)
    if isinstance(parts, Mapping | set | frozenset | str) or not hasattr(parts, "__len__"):
        raise TypeError(f"parts must be a list with one object for each of {size} ranks, not {type(parts).__name__}")
    if len(parts) != size:
        raise ValueError(f"parts has {len(parts)} objects for {size} ranks")
    return [objects.load(part, op.comm.same_script) for part in parts]


def _check_own_out(own: Cargo, others: Sequence[Cargo], out: Any) -> Any:
    target = objects.check_fit(own.facts, out)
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
    op: Operation,
    common: dict[str, Any],
    loads: Sequence[Cargo],
    targets: Sequence[int],
    sources: Sequence[int],
    out: Any = None,
    chain: Sequence[int] = (),
) -> list[Any]:
    """Send one load to all `targets`, or one to each. Returns the objects from `sources`."""
    comm, me = op.comm, op.rank
    if not sources:
        out = None
    for load in loads:
        for handle in load.payload.handles:
            comm.deps.rrefs.check(handle)
    small = sum(load.payload.nbytes for load in loads) <= comm.eager_bytes
    notices = [
        (
            facts,
            payload.eager() if small else None,
            None if small else payload.layout(),
            bool(payload.handles),
        )
        for facts, payload, _ in loads
    ]
    op.agree(common, extra=notices, wants_vote=out is not None or not small)
    op.expect(_streamed_bytes(op.extra(rank)) for rank in comm.members)

    def notice_from(source: int) -> Any:
        offered = op.extra(source)
        return offered[0] if len(offered) == 1 else offered[op.sides.facing(source).index(me)]

    def delivery_from(source: int) -> Delivery:
        facts, eager, layout, _ = notice_from(source)
        return Delivery(facts, eager, layout, out, limit)

    limit = comm.peers.members[me].max_message_bytes
    # Without a vote all has arrived, and is unpacked last: a dtype that this member lacks then concerns no other.
    deliveries = op.prepare(lambda: {source: delivery_from(source) for source in sources}) if op.votes else {}
    payloads = {target: loads[i % len(loads)].payload for i, target in enumerate(targets if loads else ())}
    for target, payload in payloads.items():
        if payload.handles:  # straight to each receiver, even where the bytes are relayed
            forks = comm.deps.rrefs.export(payload.handles, target)
            comm.deps.transport.post(target, (frame_types.GROUP_FORKS, comm.id, op.number, forks))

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
        transfer(op, sends, receives, relay_to, relayed=len(chain) > 2)
    comm.carrier.flush()
    handles = {s: comm.await_handles(op.number, s, op.deadline) for s in sources if notice_from(s)[3]}
    op.finish()
    deliveries = deliveries or {source: delivery_from(source) for source in sources}
    return [deliveries[source].open(handles.get(source, ())) for source in sources]
