"""A ScriptModule refuses to be pickled, so it travels in TorchScript's own format, as it does in torch RPC."""

import io
import sys
from typing import Any


def is_script_module(kind: type) -> bool:
    return issubclass(kind, getattr(sys.modules.get("torch.jit"), "ScriptModule", ()))


def reduce_script_module(module: Any) -> tuple[Any, ...]:
    import torch

    saved = io.BytesIO()
    torch.jit.save(module, saved)
    return _load, (saved.getvalue(),)


def _load(saved: bytes) -> Any:
    import torch

    return torch.jit.load(io.BytesIO(saved))
