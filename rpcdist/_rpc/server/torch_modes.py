"""Keeps the grad mode and autocast that one handler leaves on a thread from reaching the next."""

import contextlib
import sys
from typing import Any


def reset_torch_modes() -> None:
    """Give this thread torch's defaults. Call it only once `torch` is in `sys.modules`."""
    torch: Any = sys.modules["torch"]
    try:
        if not torch.is_grad_enabled():
            torch.set_grad_enabled(True)
        if torch._C._is_any_autocast_enabled():
            _leave_autocast(torch)
    except AttributeError:  # another thread is still importing torch, so no handler has used it on this one
        pass


def _leave_autocast(torch: Any) -> None:
    for device in ("cpu", "cuda", "xpu", "mps"):
        with contextlib.suppress(RuntimeError):  # this release of torch has no autocast for the device
            torch.set_autocast_enabled(device, False)
            torch.set_autocast_dtype(device, torch.bfloat16 if device == "cpu" else torch.float16)
    # torch drops its cached casts of weights only when the outermost block ends, which this one never will.
    for _ in range(torch.autocast_increment_nesting()):
        torch.autocast_decrement_nesting()
    torch.clear_autocast_cache()
