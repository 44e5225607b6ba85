"""The optional C module, `_c`. It does mechanics only: it copies, folds, publishes and waits.

Policy, errors and their wording stay in the layers above, which work without it.
"""

from functools import cache
from types import ModuleType


@cache
def _import() -> ModuleType | ImportError:
    try:
        import rpcdist._speedups._c as module
    except ImportError as error:
        return error
    return module


def load() -> ModuleType | None:
    """Return the module, or None if it was not built."""
    module = _import()
    return None if isinstance(module, ImportError) else module


def why_missing() -> str | None:
    if not isinstance(error := _import(), ImportError):
        return None
    return (
        f"the compiled module is missing ({error}), so small messages are slower: on Linux, install a C compiler "
        "and Python's headers, and then reinstall rpcdist"
    )
