"""Finds out whether a function that travels by value may talk to a class's methods through a global."""

import dis
from collections.abc import Iterable, Iterator
from functools import cached_property
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from cloudpickle.cloudpickle import _extract_code_globals, _get_cell_contents

METHODS = (FunctionType, classmethod, staticmethod, property, cached_property)
_DEFINITIONS = (ModuleType, type, FunctionType, BuiltinFunctionType)
_CONSTANTS = (int, float, complex, str, bytes, tuple, frozenset, range, type(None))
_STORE_GLOBAL = dis.opmap["STORE_GLOBAL"]


def shares_state(function: FunctionType, attributes: Iterable[Any]) -> bool:
    """Whether the function and the methods among `attributes` use one global that can change."""
    namespace = function.__globals__
    ours, theirs = _reached([function], namespace), _reached(attributes, namespace)
    values = [namespace.get(name) for name in _names(ours) & _names(theirs)]
    is_assigned = any(_STORE_GLOBAL in code.co_code[::2] for each in ours | theirs for code in _nested(each.__code__))
    return any(not isinstance(v, _DEFINITIONS) and (is_assigned or not isinstance(v, _CONSTANTS)) for v in values)


def _reached(start: Iterable[Any], namespace: dict[str, Any]) -> set[FunctionType]:
    """Return the namespace's functions that these objects are, wrap or call."""
    found: set[FunctionType] = set()
    queue = list(start)
    while queue:
        each = queue.pop()
        if type(each) is FunctionType:
            if each not in found:
                found.add(each)
                queue += map(_get_cell_contents, each.__closure__ or ())
                if each.__globals__ is namespace:
                    queue += map(namespace.get, _names([each]))
        elif issubclass(type(each), METHODS):
            queue += (getattr(each, name, None) for name in ("__func__", "func", "fget", "fset", "fdel"))
    return {each for each in found if each.__globals__ is namespace}


def _names(functions: Iterable[FunctionType]) -> set[str]:
    return {name for function in functions for name in _extract_code_globals(function.__code__)}


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _nested(constant)
