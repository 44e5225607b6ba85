"""The lists of functions that the rules for interrupting code go by."""

from pathlib import Path
from types import CodeType

import rpcdist
from rpcdist._api.lifecycle import _OPERATIONS
from rpcdist._runtime.interrupts import _CALL_USERS, _LAUNCHERS, _SLEEP


def names_in(code):
    yield code.co_qualname
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def names_something(prefix):
    root = Path(rpcdist.__file__).parent
    for path in root.rglob("*.py"):
        module = ".".join(path.relative_to(root.parent).with_suffix("").parts) + "."
        if module.startswith(prefix):
            return True
        if prefix.startswith(module):
            names = names_in(compile(path.read_text(), path, "exec"))
            if any((module + name).startswith(prefix) for name in names):
                return True
    return False


def test_every_listed_name_exists():
    assert not names_something("rpcdist._runtime.promise.renamed")
    listed = (*_CALL_USERS, *_SLEEP, *_LAUNCHERS, *_OPERATIONS)
    assert [name for name in listed if not names_something(name)] == ["logging"]
