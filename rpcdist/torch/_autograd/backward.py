"""The backward pass across workers, in two phases.

*Tracing* follows the graph from the roots, worker to worker, so each learns which of its gates will get a gradient.
A remote result that the loss does not use is never traced, and so never waited for.

Then each worker *runs* torch's engine once, from its traced gates, so every node and hook runs once, on its whole
gradient. A gate blocks the engine until its gradient comes. That cannot deadlock: gates have the lowest priority, the
newest first, and a gate's gradient depends only on gates that were made after it.
"""

import itertools
import math
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from time import monotonic
from typing import Any, TypeAlias

import torch

import rpcdist
from rpcdist._base.errors import RpcdistError
from rpcdist._runtime.blocking import wait_until
from rpcdist._runtime.future import first_failure
from rpcdist.torch._autograd.contexts import Context, contexts
from rpcdist.torch._autograd.edges import ANCHOR, Origin, running
from rpcdist.torch._autograd.replicas import synchronize

PassId: TypeAlias = tuple[int, int, int]  # the context's id, the rank that leads the pass, a serial

_LOOK_AROUND_SECONDS = 0.25
_serials = itertools.count()


class _Abandoned(RpcdistError):
    """A part stopped because of another's failure, which is the one to report."""


class _Part:
    """One worker's part of a pass. One thread at a time traces or runs it; any may `deliver` and `abandon`."""

    def __init__(self, pass_id: PassId, context: Context) -> None:
        self._id = pass_id
        self._context = context
        self._peers = contexts().peers
        self._roots: list[Any] = []
        self._nodes: set[Any] = set()
        self._leaves: list[Any] = []
        self._borrowed: list[tuple[Any, Origin]] = []
        self._newest_gate = -1
        self._delivered: dict[int, Any] = {}
        self._changed = threading.Condition()
        self._abandoned = False

    def trace_gates(self, numbers: Sequence[int]) -> list[Origin]:
        gates = self._context.gates
        if self._context.closed:
            raise self._closed_error()
        self._newest_gate = max(self._newest_gate, *numbers)
        self._roots += (gates[number] for number in numbers)
        return self._trace(gates[number].grad_fn.next_functions[0][0] for number in numbers)

    def trace_roots(self, roots: Sequence[Any]) -> list[Origin]:
        self._roots += roots
        return self._trace(root.grad_fn for root in roots)

    def _trace(self, starts: Iterable[Any]) -> list[Origin]:
        origins = []
        seen, stack = self._nodes, list(starts)
        while stack:
            node = stack.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            if edges := node.next_functions:
                if origin := getattr(node, "rpcdist_origin", None):
                    origins.append(origin)
                else:
                    stack += (earlier for earlier, _ in edges)
            elif (leaf := getattr(node, "variable", None)) is not None and leaf.requires_grad:
                self._leaves.append(leaf)
                if origin := self._context.borrowed.get(leaf):
                    origins.append(origin)
                    self._borrowed.append((leaf, origin))
        if any(origin.context_id != self._context.id for origin in origins):
            raise RpcdistError(
                f"The loss depends on a tensor that came to {self._me} in another autograd context. Run the whole "
                "forward pass in one context, or detach() the tensor."
            )
        return origins

    def run(self, retain_graph: bool) -> None:
        # Nodes are numbered by thread, so one from a young thread could rank below a gate.
        for node in self._nodes:
            if node._sequence_nr() <= self._newest_gate:
                node._set_sequence_nr(self._newest_gate + 1)
        hooks = [leaf.register_hook(partial(self._return_borrowed, origin)) for leaf, origin in self._borrowed]
        outer, running.part = getattr(running, "part", None), self
        try:
            with torch.autograd.set_multithreading_enabled(False):  # a GPU's nodes too must follow the priorities
                inputs = [*self._leaves, ANCHOR]
                found = torch.autograd.grad(self._roots, inputs, retain_graph=retain_graph, allow_unused=True)
        finally:
            running.part = outer
            for hook in hooks:
                hook.remove()
        gradients = {leaf: grad for leaf, grad in zip(self._leaves, found, strict=False) if grad is not None}
        for replica in list(self._context.replicas):
            synchronize(replica, gradients)
        _accumulate(self._context, gradients)

    def _return_borrowed(self, origin: Origin, gradient: Any) -> None:
        if getattr(running, "part", None) is self:
            self.send_gradient(origin, gradient)

    def send_gradient(self, origin: Origin, gradient: Any) -> None:
        if gradient is not None:
            gradient = gradient.detach().cpu()
        if origin.rank == self._peers.rank:
            self.deliver(origin.gate, gradient)
        else:
            rpcdist.rpc_sync(origin.rank, _deliver, (self._id, origin.gate, gradient), timeout=math.inf)

    def deliver(self, gate: int, gradient: Any) -> None:
        with self._changed:
            self._delivered[gate] = gradient
            self._changed.notify()

    def await_gradient(self, gate: int) -> Any:
        leader = self._id[1]
        with self._changed:
            while gate not in self._delivered:
                if self._abandoned:
                    raise _Abandoned("The backward pass failed on another worker.")
                if self._peers.unreachable(leader):
                    raise self._peers.error(leader)
                if self._context.closed:
                    raise self._closed_error()
                wait_until(self._changed, monotonic() + _LOOK_AROUND_SECONDS)
            return self._delivered.pop(gate)

    def abandon(self) -> None:
        with self._changed:
            self._abandoned = True
            self._changed.notify()

    @property
    def _me(self) -> rpcdist.WorkerInfo:
        return self._peers.infos[self._peers.rank]

    def _closed_error(self) -> RpcdistError:
        return RpcdistError(f"The autograd context {self._context.id} closed on {self._me} during a backward pass.")


def _accumulate(context: Context, gradients: dict[Any, Any]) -> None:
    storages = set()
    with torch.no_grad(), context.lock:
        for leaf, gradient in gradients.items():
            # The engine's gradients may be expanded or shared, and optimizers and clipping write to them.
            if (earlier := context.gradients.get(leaf)) is not None:
                gradient = gradient + earlier if earlier.is_sparse else earlier + gradient
            elif gradient.layout is not torch.strided or leaf.layout is not torch.strided:
                gradient = gradient.clone()
            elif gradient.stride() != leaf.stride() or (storage := gradient.untyped_storage().data_ptr()) in storages:
                gradient = torch.empty_like(leaf).copy_(gradient)
            else:
                storages.add(storage)
            context.gradients[leaf] = gradient


def backward(context_id: int, roots: Sequence[Any], retain_graph: bool) -> None:
    context = contexts().find(context_id)
    me = contexts().peers.rank
    pass_id = context.id, me, next(_serials)
    mine = context.parts[pass_id] = _Part(pass_id, context)
    others: set[int] = set()
    runs: list[rpcdist.Future[None]] = []
    try:
        _trace_everywhere(pass_id, mine.trace_roots(roots), others)
        runs += (rpcdist.rpc_async(rank, _run, (pass_id, retain_graph), timeout=math.inf) for rank in others)
        failed = first_failure(runs)
        failed._listen(lambda: mine.abandon() if failed.value() else None)
        try:
            mine.run(retain_graph)
        except _Abandoned:
            pass
        if run := failed.wait():
            run.value()
    except BaseException:
        _abandon_everywhere(pass_id, others, runs)
        raise
    finally:
        context.parts.pop(pass_id, None)


def _trace_everywhere(pass_id: PassId, origins: list[Origin], others: set[int]) -> None:
    """Adds each worker to `others` before it gets a part."""
    me = pass_id[1]
    while origins:
        gates = defaultdict(list)
        for origin in origins:
            gates[origin.rank].append(origin.gate)
        own = gates.pop(me, None)
        others.update(gates)
        origins = _trace(pass_id, own) if own else []
        if len(gates) == 1:  # the usual case, and a blocking call is the quickest
            ((rank, numbers),) = gates.items()
            origins += rpcdist.rpc_sync(rank, _trace, (pass_id, numbers))
        elif gates:
            calls = [rpcdist.rpc_async(rank, _trace, (pass_id, numbers)) for rank, numbers in gates.items()]
            origins += itertools.chain.from_iterable(rpcdist.wait_all(calls))


def _abandon_everywhere(pass_id: PassId, ranks: set[int], runs: list[rpcdist.Future[None]]) -> None:
    if contexts().peers.closed:
        return
    for call in [*runs, *(rpcdist.rpc_async(rank, _abandon, (pass_id,)) for rank in ranks)]:
        call._listen(call._overlook)


# What the other workers are asked to do.


def _find(pass_id: PassId) -> _Part | None:
    context = contexts().open.get(pass_id[0])
    return context.parts.get(pass_id) if context else None


def _trace(pass_id: PassId, gates: list[int]) -> list[Origin]:
    context = contexts().find(pass_id[0])
    if pass_id not in context.parts:
        context.parts[pass_id] = _Part(pass_id, context)
    origins: list[Origin] = context.parts[pass_id].trace_gates(gates)
    return origins


def _run(pass_id: PassId, retain_graph: bool) -> None:
    context = contexts().find(pass_id[0])
    if part := context.parts.get(pass_id):
        try:
            part.run(retain_graph)
        finally:
            context.parts.pop(pass_id, None)


def _deliver(pass_id: PassId, gate: int, gradient: Any) -> None:
    if part := _find(pass_id):
        part.deliver(gate, gradient)


def _abandon(pass_id: PassId) -> None:
    if part := _find(pass_id):
        part.abandon()
        part._context.parts.pop(pass_id, None)
