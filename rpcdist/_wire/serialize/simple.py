"""Pickles and loads what most calls carry, in a fraction of pickle's time, where the compiled module is there.

*Simple* objects are numbers, strings, bytes, contiguous arrays and tensors, a module's own functions and classes, and
small tuples, lists and dicts of simple objects. The result is an ordinary pickle, so a worker without the module loads
it too. Anything else, anywhere in the object, leaves all of it to the general pickler. So does an object that
comes twice, other than a number, a string or bytes: those arrive as equal copies.
"""

from collections.abc import Callable, Sequence
from typing import Any

from rpcdist._wire.buffers.view import FlatView
from rpcdist._wire.payload import Payload, Received, loads
from rpcdist._wire.serialize import main_script
from rpcdist._wire.serialize.functions import is_local
from rpcdist._wire.serialize.pickler import dumps

Dumps = Callable[[Any, bool], Payload]
Loads = Callable[[Received, Sequence[Any]], Any]


def choose_dumps(speedups: Any) -> Dumps:
    """Return the fastest function that does what `dumps` does. `speedups` is the compiled module, or None."""
    if speedups is None:
        return dumps
    dump_simple = speedups.dump_simple

    def dumps_simple_first(obj: Any, same_script: bool) -> Payload:
        parts = dump_simple(obj, is_local, same_script and not main_script.under_tool)
        if parts is None:
            return dumps(obj, same_script)
        return Payload(parts, [], []) if len(parts) == 1 else Payload(parts[:1], [*map(FlatView, parts[1:])], [])

    return dumps_simple_first


def choose_loads(speedups: Any) -> Loads:
    """Like `choose_dumps`, for `loads`."""
    if speedups is None:
        return loads
    load_simple = speedups.load_simple

    def loads_simple_first(received: Received, handles: Sequence[Any]) -> Any:
        obj = load_simple(received, True)
        return loads(received, handles) if obj is NotImplemented else obj

    return loads_simple_first
