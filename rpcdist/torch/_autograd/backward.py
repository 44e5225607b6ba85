"""The backward pass across workers, in two phases.

*Tracing* follows the graph from the roots, worker to worker, so each learns which of its send nodes will get a
gradient. A remote result that the loss does not use is never traced, and so never waited for.

Then each worker runs its *local pass*: one run of torch's engine from its traced send nodes, so every node and hook
runs once, on its whole gradient. A send node blocks the engine until its gradient comes. That cannot deadlock: send
nodes have the lowest priority, the newest first, and the gradient of each depends only on newer ones.

A worker's first gradients start its local pass, and the call that brought them lasts until that pass, and those that
it started, are done. So the end, or a failure, reaches the leader, which then tells the rest to abort.
"""

import contextlib
import itertools
import math
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch

import rpcdist
from rpcdist._base.errors import RpcdistError
from rpcdist._membership.peer_table import PeerTable
from rpcdist._runtime import promise
from rpcdist._wire.buffers.cuda_staging import to_host
from rpcdist.torch._autograd.contexts import Context, contexts
from rpcdist.torch._autograd.ddp import synchronize
from rpcdist.torch._autograd.gradient_exchange import GradientExchange
from rpcdist.torch._autograd.send_recv import ANCHOR, Origin, running

PassId: TypeAlias = tuple[int, int, int]  # the context's id, the rank that leads the pass, a serial

_FEW_NODES = 64
_serials = itertools.count()


class _LocalPass:
    """One worker's part of a pass. One thread at a time traces or runs it; any may `receive`."""

    def __init__(self, pass_id: PassId, context: Context, retain_graph: bool) -> None:
        self._retain_graph = retain_graph
        self._context = context
        self._peers = contexts().peers
        self._me = self._peers.infos[self._peers.rank]
        self.exchange = GradientExchange(partial(_receive, pass_id), partial(_check, context, self._peers, pass_id[1]))
        self._started = threading.Lock()
        self._roots: list[Any] = []
        self._nodes: set[Any] = set()
        self._leaves: list[Any] = []
        self._received: list[tuple[Any, Origin]] = []
        self._newest_send = -1

    def trace_sends(self, send_ids: Sequence[int]) -> list[Origin]:
        sends = self._context.sends
        _check(self._context, self._peers, self._peers.rank)
        self._newest_send = max(self._newest_send, *send_ids)
        self._roots += (sends[send_id] for send_id in send_ids)
        return self._trace(sends[send_id].grad_fn.next_functions[0][0] for send_id in send_ids)

    def trace_roots(self, roots: Sequence[Any]) -> list[Origin]:
        self._started.acquire()  # the leader needs no gradient to start it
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
                if origin := self._context.received_parameters.get(leaf):
                    origins.append(origin)
                    self._received.append((leaf, origin))
        if any(origin.context_id != self._context.id for origin in origins):
            raise RpcdistError(
                f"The loss depends on a tensor that came to {self._me} in another autograd context. Run the whole "
                "forward pass in one context, or detach() the tensor."
            )
        return origins

    def receive(self, gradients: dict[int, Any]) -> bool:
        """Take in gradients. Returns True for the first ones, and the caller must then `run` the pass."""
        self.exchange.deliver(gradients)
        return self._started.acquire(blocking=False)

    def run(self) -> None:
        # Each thread numbers its nodes from 0, so one from a new thread could rank below a send node.
        for node in self._nodes:
            if node._sequence_nr() <= self._newest_send:
                node._set_sequence_nr(self._newest_send + 1)
        hooks = [leaf.register_hook(partial(self._send_parameter_gradient, origin)) for leaf, origin in self._received]
        self.exchange.start_batch()
        outer, running.local_pass = getattr(running, "local_pass", None), self
        try:
            with torch.autograd.set_multithreading_enabled(False):  # a GPU's nodes too must follow the priorities
                inputs = [*self._leaves, ANCHOR]
                found = torch.autograd.grad(self._roots, inputs, retain_graph=self._retain_graph, allow_unused=True)
        finally:
            running.local_pass = outer
            for hook in hooks:
                hook.remove()
        gradients = {leaf: grad for leaf, grad in zip(self._leaves, found, strict=False) if grad is not None}
        for replica in list(self._context.replicas):
            self.exchange.flush()  # the other replicas may be waiting for these gradients
            synchronize(replica, gradients, self._context.gradients)
        _accumulate(self._context, gradients)
        self.exchange.finish()

    def _send_parameter_gradient(self, origin: Origin, gradient: Any) -> None:
        if getattr(running, "local_pass", None) is self:
            self.send_gradient(origin, gradient)

    def send_gradient(self, origin: Origin, gradient: Any) -> None:
        if gradient is not None:
            gradient = to_host(gradient.detach())
        if origin.rank == self._peers.rank:
            self.exchange.deliver({origin.send_id: gradient})
            return
        self.exchange.send(origin.rank, origin.send_id, gradient)
        if len(self._nodes) > _FEW_NODES:  # a large graph may compute for long before the next flush
            self.exchange.flush()


def _check(context: Context, peers: PeerTable, leader: int) -> None:
    if peers.unreachable(leader):
        raise peers.error(leader)
    if context.closed:
        raise RpcdistError(
            f"The autograd context {context.id} closed on {peers.infos[peers.rank]} during a backward pass."
        )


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
    mine = context.passes[pass_id] = _LocalPass(pass_id, context, retain_graph)
    others: set[int] = set()
    try:
        _trace_everywhere(pass_id, retain_graph, mine.trace_roots(roots), others)
        mine.run()
    except BaseException:
        _abort_everywhere(pass_id, others)
        raise
    finally:
        context.passes.pop(pass_id, None)


def _trace_everywhere(pass_id: PassId, retain_graph: bool, origins: list[Origin], others: set[int]) -> None:
    """Trace the graph across workers. Each is added to `others` before it makes its local pass."""
    me = pass_id[1]
    while origins:
        sends = defaultdict(list)
        for origin in origins:
            sends[origin.rank].append(origin.send_id)
        own = sends.pop(me, None)
        others.update(sends)
        origins = _trace(pass_id, retain_graph, own) if own else []
        if len(sends) == 1:  # the usual case, and a blocking call is the quickest
            ((rank, send_ids),) = sends.items()
            origins += rpcdist.rpc_sync(rank, _trace, (pass_id, retain_graph, send_ids), timeout=math.inf)
        elif sends:
            calls = [
                rpcdist.rpc_async(rank, _trace, (pass_id, retain_graph, send_ids), timeout=math.inf)
                for rank, send_ids in sends.items()
            ]
            origins += itertools.chain.from_iterable(rpcdist.wait_all(calls))


def _abort_everywhere(pass_id: PassId, ranks: set[int]) -> None:
    with contextlib.suppress(RpcdistError):  # the job is over, which ends every local pass
        for rank in ranks:
            sent = rpcdist.rpc_async(rank, _abort, (pass_id,), timeout=math.inf)
            promise.listen(sent, partial(promise.mark_retrieved, sent))


# The functions that other workers call here.


def _trace(pass_id: PassId, retain_graph: bool, sends: list[int]) -> list[Origin]:
    context = contexts().find(pass_id[0])
    if pass_id not in context.passes:
        context.passes[pass_id] = _LocalPass(pass_id, context, retain_graph)
    origins: list[Origin] = context.passes[pass_id].trace_sends(sends)
    return origins


def _receive(pass_id: PassId, gradients: dict[int, Any]) -> None:
    context = contexts().find(pass_id[0])
    local_pass = context.passes.get(pass_id)
    if local_pass and local_pass.receive(gradients):
        try:
            local_pass.run()
        finally:
            context.passes.pop(pass_id, None)


def _abort(pass_id: PassId) -> None:
    context = contexts().open.get(pass_id[0])
    if context and (local_pass := context.passes.pop(pass_id, None)):
        local_pass.exchange.stop(_give_up)


def _give_up() -> None:
    raise RpcdistError("The backward pass failed on another worker.")
