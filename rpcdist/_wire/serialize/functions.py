"""How functions and classes travel when plain pickle cannot name them, or would name the wrong thing.

cloudpickle sends such a function with a copy of its globals, so a counter that it updates is lost. Where the
callee has the function's module too, these reducers bind it to the callee's globals instead.
"""

import importlib
import marshal
import sys
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from rpcdist._base.errors import RpcdistError
from rpcdist._wire.serialize import main_script

_PYTHON = sys.implementation.cache_tag
_SPAWNED_MAIN = "__mp_main__"


def reduce_code(code: CodeType) -> tuple[Any, ...]:
    return _load_code, (_PYTHON, marshal.dumps(code))


def reduce_definition(obj: Any, same_script: bool) -> Any:
    """Reduce a function or class. NotImplemented leaves it to pickle, and None to cloudpickle."""
    module = sys.modules.get(obj.__module__)
    in_main = module is sys.modules["__main__"]
    if module is None or (not same_script if in_main else is_local(module)):
        return None
    if in_main:
        module = main_script.under_tool or module
    if _find(module, obj.__qualname__) is obj:
        return (_load_from_main, (obj.__qualname__,)) if in_main else NotImplemented
    if type(obj) is not FunctionType or obj.__globals__ is not _globals_of(module):
        return None
    home = "__main__" if in_main else obj.__module__
    attributes = (obj.__qualname__, obj.__module__, obj.__defaults__, obj.__kwdefaults__, obj.__dict__)
    return _make_function, (obj.__code__, home, obj.__closure__), attributes, None, None, _fill_function


def reduce_cell(cell: CellType) -> tuple[Any, ...]:
    # The content follows as state, once the cell exists, since a closure may contain itself.
    try:
        return _make_cell, (), (cell.cell_contents,), None, None, _fill_cell
    except ValueError:
        return _make_cell, ()


def is_local(module: ModuleType) -> bool:
    """Whether another worker cannot be expected to import the module."""
    if getattr(module, "__spec__", None) is None:
        return True
    by_value = cloudpickle.list_registry_pickle_by_value()
    return bool(by_value) and any(f"{module.__name__}.".startswith(f"{name}.") for name in by_value)


def _find(module: ModuleType, qualname: str) -> Any:
    found: Any = module
    for name in qualname.split("."):
        found = getattr(found, name, None)
    return found


def _globals_of(module: ModuleType) -> dict[str, Any]:
    """In a process that multiprocessing spawned, `__main__` has only a copy of its functions' globals."""
    if module.__name__ == _SPAWNED_MAIN:
        for value in list(vars(module).values()):
            if type(value) is FunctionType and value.__globals__.get("__name__") == _SPAWNED_MAIN:
                return value.__globals__
    return module.__dict__


def _make_function(code: CodeType, home: str, closure: tuple[CellType, ...] | None) -> FunctionType:
    module = main_script.main_module() if home == "__main__" else importlib.import_module(home)
    return FunctionType(code, _globals_of(module), closure=closure)


def _fill_function(function: FunctionType, attributes: tuple[Any, ...]) -> None:
    function.__qualname__, function.__module__, function.__defaults__, function.__kwdefaults__ = attributes[:4]
    function.__dict__.update(attributes[4])


def _make_cell() -> CellType:
    return CellType()


def _fill_cell(cell: CellType, state: tuple[Any]) -> None:
    (cell.cell_contents,) = state


def _load_code(python: str, data: bytes) -> Any:
    if python != _PYTHON:
        raise RpcdistError(
            f"A function was sent by value from {python} to {_PYTHON}, whose bytecode differs. "
            "Run one Python version on all workers, or put the function in a module that both can import."
        )
    return marshal.loads(data)


def _load_from_main(qualname: str) -> Any:
    found = _find(main_script.under_tool or sys.modules["__main__"], qualname)
    if found is None:
        raise AttributeError(
            f"This worker's script has not defined {qualname!r}. Calls can arrive as soon as init_rpc is "
            "entered, so define it before that, and on every rank."
        )
    return found
