"""How a class travels by value without undoing what has happened to it at the receiver.

cloudpickle gives each such class an id, so that a process has one copy of it, but overwrites that copy's attributes
on every arrival. Here the process that defined the class numbers its versions, and only a newer version overwrites a
copy. Nothing overwrites the original.

Functions share their globals only if they arrive together. So a copy also takes new methods, at the same version, when
they share state with the function that brings the class.
"""

import itertools
import threading
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary, ref

from cloudpickle.cloudpickle import _DYNAMIC_CLASS_TRACKER_BY_ID as _classes_by_id

from rpcdist._wire.serialize.shared_globals import METHODS, shares_state

_lock = threading.RLock()  # a metaclass's code runs under it, and may pickle
_serials = itertools.count(1)
# The version and digest last sent of each class that was defined here. `same_script` alters the digest, so it is a key.
_originals: WeakKeyDictionary[type, dict[bool, tuple[int, bytes]]] = WeakKeyDictionary()
_copies: WeakKeyDictionary[type, int] = WeakKeyDictionary()  # the version that each copy has
# This goes by `id`, since a cell that is run twice makes code objects that are equal, but die at different times.
_names: dict[int, tuple[int, ref[Any]]] = {}


def serial_of(definition: Any) -> int:
    """Return a number that stands for a class or a code object in a digest. Unlike an `id`, it is never reused."""
    key = id(definition)
    if key not in _names:
        _names.setdefault(key, (next(_serials), ref(definition, partial(_names.pop, key))))
    return _names[key][0]


def reduce_class(
    cls: type, reduced: Any, same_script: bool, digest_of: Callable[[Any], bytes], first: Any
) -> tuple[Any, ...]:
    """Add the version to `reduced`, which is cloudpickle's reduction of the class.

    `first` is the payload's first definition that travels by value, which is usually the function that is called.
    """
    make, args, state, _, _, fill = reduced
    version = _copies.get(cls)
    if version is None:
        # Python caches these two on a class by itself, so they are no change.
        attributes = {name: value for name, value in state[0].items() if name != "__slotnames__"}
        annotations = attributes.pop("__annotations__", {})
        digest = digest_of((attributes, list(annotations)))
        with _lock:
            sent = _originals.setdefault(cls, {})
            if same_script not in sent or sent[same_script][1] != digest:
                sent[same_script] = next(_serials), digest
            version = sent[same_script][0]
    is_shared = type(first) is FunctionType and shares_state(first, state[0].values())
    return _find_or_make, (make, args), (version, is_shared, fill, state), None, None, _fill_if_newer


def _find_or_make(make: Callable[..., type], args: tuple[Any, ...]) -> type:
    # cloudpickle would build a class even if it has one, and a base's `__init_subclass__` would see that spare.
    with _lock:
        cls: type | None = _classes_by_id.get(args[-2])
        if cls is None:
            cls = make(*args)
            _copies[cls] = 0
    return cls


def _fill_if_newer(cls: type, versioned: tuple[Any, ...]) -> None:
    version, is_shared, fill, state = versioned
    with _lock:
        if cls in _copies and _copies[cls] < version:
            fill(cls, state)
            _copies[cls] = version
        elif is_shared and _copies.get(cls) == version:
            fill(cls, ({name: value for name, value in state[0].items() if isinstance(value, METHODS)}, {}))
