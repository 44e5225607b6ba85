"""DistributedDataParallel inside a context.

DDP averages gradients as they reach `.grad`, which a distributed backward pass leaves alone. So the modules that ran
are recorded, and after the pass their gradients are fed through `.grad`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel


def watch(note: Callable[[Any], None]) -> Any:
    """Have each DDP module passed to `note` as it runs, until the returned handle's `remove` is called.

    Returns None while there is no process group, and so no reason to slow every module with a hook.
    """
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None

    def before_forward(module: Any, args: Any) -> None:
        if isinstance(module, DistributedDataParallel):
            note(module)
        elif (outer := DistributedDataParallel._active_ddp_module) is not None and outer.module is module:
            note(outer)  # its `forward` was called directly, which runs no hook

    return torch.nn.modules.module.register_module_forward_pre_hook(before_forward)


def synchronize(replica: Any, gradients: dict[Any, Any], earlier: dict[Any, Any]) -> None:
    """Replace the module's `gradients` by what DDP makes of them.

    Those of `earlier` passes are moved into the sum, since after `no_sync` they have yet to be averaged.
    """
    parameters = list(replica.parameters())
    used = [parameter for parameter in parameters if parameter in gradients]
    if not used:
        return
    saved = [parameter.grad for parameter in parameters]
    try:
        for parameter in parameters:
            parameter.grad = earlier.pop(parameter).clone() if parameter in earlier else None
        # The parameters' hooks have run already, so they are switched off for this second pass.
        hooks = [(table, dict(table)) for parameter in used if (table := parameter._backward_hooks)]
        for table, _ in hooks:
            table.clear()
        try:
            torch.autograd.backward(used, [gradients[parameter] for parameter in used])
        finally:
            for table, entries in hooks:
                table.update(entries)
        # Cloned, since it may be a view of a bucket that the next pass overwrites.
        gradients.update((p, p.grad.clone()) for p in parameters if p.grad is not None)
    finally:
        for parameter, gradient in zip(parameters, saved, strict=True):
            parameter.grad = gradient
