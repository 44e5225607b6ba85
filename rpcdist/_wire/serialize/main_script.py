"""Finds the user's script. A tool such as `python -m cProfile` runs it in a plain dict, and stays `__main__` itself."""

import hashlib
import sys
import threading
from pathlib import Path
from typing import Any

# The script's globals as an object's attributes, if such a tool runs it. Only `script_digest` sets it.
under_tool: Any = None


class _Namespace:
    """Stands in for a module, which cannot be made around an existing dict."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.__dict__ = names


def main_module() -> Any:
    return under_tool or sys.modules["__main__"]


def script_digest() -> bytes:
    """Find the script that is running now, and return a hash of its content. That is empty if it has no file."""
    global under_tool
    under_tool = _find_under_tool()
    try:
        return hashlib.sha256(Path(main_module().__file__ or "").read_bytes()).digest()
    except (AttributeError, OSError):  # a notebook, `python -c` or standard input
        return b""


def _find_under_tool() -> _Namespace | None:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    innermost = None
    while frame:
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
            if frame.f_globals is vars(sys.modules["__main__"]):
                return innermost
            innermost = innermost or _Namespace(frame.f_globals)
        frame = frame.f_back
    return None
