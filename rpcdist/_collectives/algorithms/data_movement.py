"""The collectives that move any object. Small objects go inside the argument check, and large ones are streamed."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

from rpcdist._collectives.algorithms import select
from rpcdist._collectives.buffers import arrays, objects
from rpcdist._collectives.buffers.objects import RecvBuffer, SendBuffer, send_buffer
from rpcdist._collectives.buffers.out_buffer import OutBuffer
from rpcdist._collectives.comm.collective import Collective
from rpcdist._wire import frame_types
from rpcdist._wire.payload import extents


def barrier(coll: Collective) -> None:
    coll.check_arguments({})
    coll.finish()


# Barriers of other names, so that none passes for another.


def agree(coll: Collective) -> None:
    barrier(coll)


def regroup(coll: Collective) -> None:
    barrier(coll)


def broadcast(coll: Collective, x: Any, root: Any, out: Any) -> Any:
    origin = coll.ranks.resolve(root, "root")
    receivers = [rank for rank in coll.ranks.peers_of(origin) if rank != origin]
    arguments = {"root": int(root)}
    if coll.rank != origin:
        sources, buffer = ([origin], OutBuffer.of(out)) if coll.rank in receivers else ([], None)
        return next(iter(_move(coll, arguments, [], [], sources, buffer, select.for_spreading)), None)
    x, buffer = out if x is None else x, OutBuffer.of(out)
    sent = send_buffer(objects.as_plain(x) if buffer else x, coll.comm.same_script)
    if buffer:
        _check_own_out(sent, [], buffer)
    _move(coll, arguments, [sent], receivers, [], None, select.for_spreading)
    if buffer is None or x is out:
        return x
    assert sent.array is not None
    if not arrays.same_memory(sent.array, buffer.array):
        buffer.array[...] = sent.array
    return buffer.commit(coll.raise_if_revoked)


def gather(coll: Collective, x: Any, root: Any) -> list[Any] | None:
    sink = coll.ranks.resolve(root, "root")
    senders = coll.ranks.peers_of(sink)
    sent = [send_buffer(x, coll.comm.same_script)] if coll.rank in senders else []
    gathered = _move(coll, {"root": int(root)}, sent, [sink], senders if coll.rank == sink else [])
    return gathered if coll.rank == sink else None


def all_gather(coll: Collective, x: Any) -> list[Any]:
    peers = coll.ranks.remote
    return _move(coll, {}, [send_buffer(x, coll.comm.same_script)], peers, peers, None, select.for_spreading)


def scatter(coll: Collective, parts: Any, root: Any, out: Any) -> Any:
    origin = coll.ranks.resolve(root, "root")
    receivers = coll.ranks.peers_of(origin)
    sent = _send_buffers(coll, parts) if coll.rank == origin else []
    sources, buffer = ([origin], OutBuffer.of(out)) if coll.rank in receivers else ([], None)
    if sent and buffer:
        index = receivers.index(origin)
        _check_own_out(sent[index], sent[:index] + sent[index + 1 :], buffer)
    return next(iter(_move(coll, {"root": int(root)}, sent, receivers, sources, buffer)), None)


def all_to_all(coll: Collective, parts: Any) -> list[Any]:
    return _move(coll, {}, _send_buffers(coll, parts), coll.ranks.remote, coll.ranks.remote)


def _send_buffers(coll: Collective, parts: Any) -> list[SendBuffer]:
    size = len(coll.ranks.remote)
    if isinstance(parts, Mapping | set | frozenset | str) or not hasattr(parts, "__len__"):
        raise TypeError(f"parts must be a list with one object for each of {size} ranks, not {type(parts).__name__}")
    if len(parts) != size:
        raise ValueError(f"parts has {len(parts)} objects for {size} ranks")
    return [send_buffer(part, coll.comm.same_script) for part in parts]


def _check_own_out(own: SendBuffer, others: Sequence[SendBuffer], out: OutBuffer) -> None:
    """Check that the root's `own` part fits its `out`, and that writing it there spoils nothing that it sends."""
    target = objects.check_fit(own.meta, out)
    assert own.array is not None
    for sent in others if arrays.same_memory(own.array, target) else [own, *others]:
        if sent.array is None:
            objects.keep_apart(sent.payload, target)
        elif arrays.overlap(sent.array, target):
            raise ValueError("out overlaps what is sent; it must be that very array, or apart from it")


def _streamed_bytes(headers: Sequence[Any]) -> int:
    return sum(nbytes for _, _, layout, _ in headers if layout for nbytes, _ in extents(layout))


def _move(
    coll: Collective,
    arguments: dict[str, Any],
    sent: Sequence[SendBuffer],
    targets: Sequence[int],
    sources: Sequence[int],
    out: OutBuffer | None = None,
    choose: select.Chooser = select.for_exchange,
) -> list[Any]:
    """Send one buffer to all `targets`, or one to each. Returns the objects from `sources`."""
    comm = coll.comm
    _retained = [comm.deps.rrefs.retain(buffer.payload.handles) for buffer in sent if buffer.payload.handles]
    is_eager = select.is_eager(coll, sum(buffer.payload.nbytes for buffer in sent))
    headers = [
        (meta, payload.eager() if is_eager else None, None if is_eager else payload.layout(), bool(payload.handles))
        for meta, payload, _ in sent
    ]
    coll.check_arguments(arguments, header=headers, wants_ready_round=out is not None or not is_eager)
    incoming = {source: coll.ranks.part_for(coll.rank, source, coll.header(source)) for source in sources}

    def recv_buffers() -> dict[int, RecvBuffer]:
        limit = comm.max_message_bytes
        return {
            rank: RecvBuffer(meta, eager, layout, out, limit) for rank, (meta, eager, layout, _) in incoming.items()
        }

    # With no ready round, all has arrived. It is unpacked last, so a dtype that this member lacks concerns no other.
    is_ready = coll.has_ready_round
    received = coll.allocate(recv_buffers) if is_ready else {}
    payloads = {target: sent[i % len(sent)].payload for i, target in enumerate(targets if sent else ())}
    for target, payload in payloads.items():
        if payload.handles:  # RRefs go straight to each receiver, even where the bytes are relayed
            head = frame_types.GROUP_FORKS, comm.id, coll.seq
            comm.deps.rrefs.add_forks(payload.handles, target, lambda forks: (*head, forks))  # noqa: B023
    if is_ready:
        views = [] if is_eager else [list(buffer.payload.views()) for buffer in sent]
        sends = dict(zip(targets, cycle(views), strict=False))
        receives = {source: received[source].views for source in sources if incoming[source][1] is None}
        sizes = {rank: _streamed_bytes(theirs) for rank in comm.members if (theirs := coll.header(rank))}
        choose(coll, sizes)(sends, receives)
        comm.transport.flush()
    handles = {source: comm.await_handles(coll.seq, source, coll.deadline) for source in sources if incoming[source][3]}
    coll.finish()
    received = received or recv_buffers()
    return [received[source].result(handles.get(source, ()), coll.raise_if_revoked) for source in sources]
