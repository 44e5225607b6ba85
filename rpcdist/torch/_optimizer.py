"""An optimizer for parameters on several workers."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import rpcdist
from rpcdist.torch import autograd, rpc
from rpcdist.torch._autograd.contexts import contexts

# Optimizers read `.grad`, which they share: several, from several trainers, may have the same parameter.
_stepping = threading.Lock()


class DistributedOptimizer:
    """An optimizer for parameters on several workers: each owner gets `optimizer_class(its own, *args, **kwargs)`."""

    def __init__(
        self, optimizer_class: Callable[..., Any], params_rref: Iterable[rpc.RRef[Any]], *args: Any, **kwargs: Any
    ) -> None:
        by_owner = defaultdict(list)
        for parameter in params_rref:
            if not isinstance(parameter, rpcdist.RRef):
                raise TypeError(f"params_rref takes RRefs, not {type(parameter).__name__}: wrap it in RRef(parameter).")
            by_owner[parameter.owner()].append(parameter)
        self.remote_optimizers: list[rpc.RRef[_Shard]] = rpcdist.wait_all(
            rpcdist.rpc_async(owner, _make_shard, (optimizer_class, parameters, args, kwargs))
            for owner, parameters in by_owner.items()
        )

    def step(self, context_id: int) -> None:
        """Apply the context's gradients on every owner, and wait for that. Steps on one worker take turns."""
        contexts().find(context_id)
        me = rpcdist.get_worker_info()
        # Local parameters come last, on this thread, while the other workers are busy.
        shards = sorted(self.remote_optimizers, key=lambda shard: shard.owner() == me)
        if not shards:
            return
        steps = [shard.rpc_async().step(context_id) for shard in shards[:-1]]
        try:
            (shards[-1].local_value() if shards[-1].is_owner() else shards[-1].rpc_sync()).step(context_id)
        finally:
            for step in steps:
                step.wait()


class _Shard:
    """The optimizer of one worker's parameters. Any thread may touch it."""

    def __init__(self, optimizer: Any, parameters: list[Any]) -> None:
        self._optimizer = optimizer
        self._parameters = parameters

    def step(self, context_id: int) -> None:
        reached = context_id in contexts().open  # a forward pass need not use every worker
        gradients = autograd.get_gradients(context_id) if reached else {}
        with _stepping:
            saved = [parameter.grad for parameter in self._parameters]
            try:
                for parameter in self._parameters:
                    parameter.grad = gradients.get(parameter)
                self._optimizer.step()
            finally:
                for parameter, gradient in zip(self._parameters, saved, strict=True):
                    parameter.grad = gradient


def _make_shard(optimizer_class: Any, rrefs: list[rpc.RRef[Any]], args: Any, kwargs: Any) -> rpc.RRef[_Shard]:
    parameters = [reference.local_value() for reference in rrefs]
    return rpc.RRef(_Shard(optimizer_class(parameters, *args, **kwargs), parameters))
