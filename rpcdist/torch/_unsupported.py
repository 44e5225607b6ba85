"""Errors for the names of torch.distributed that rpcdist does not provide."""

from collections.abc import Callable
from typing import Any


def explain_absence(module: str) -> Callable[[str], Any]:
    """Return a `__getattr__` for the module."""

    def missing(name: str) -> Any:
        if "profil" in name.lower():
            why = "the RPC profiler is not supported"
        elif name.startswith("_"):
            why = "torch's private names are not supported"
        else:
            why = "only the documented API of torch's RPC framework is here; import the rest from torch.distributed"
        raise AttributeError(f"module {module!r} has no attribute {name!r}: {why}")

    return missing
