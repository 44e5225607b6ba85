"""The compiled pickler gives what the general one gives, or leaves the object to it."""

import copyreg
import math
import operator
import random
import struct
import sys
from collections import OrderedDict
from unittest import mock

import cloudpickle
import numpy as np
import pytest

from rpcdist import _speedups
from rpcdist._wire.payload import loads
from rpcdist._wire.serialize import simple

speedups = _speedups.load()
pytestmark = pytest.mark.skipif(speedups is None, reason="the compiled module is missing")

EDGES = [sign * 2**bits + step for sign in (1, -1) for bits in (0, 8, 16, 31, 32, 62) for step in (-1, 0, 1)]
SCALARS = [None, True, False, *EDGES, 2**63 - 1, -(2**63), -0.0, math.inf, math.nan, 5e-324, "", "é\n😀", b"", b"\0."]


def function():
    pass


class Class:
    def method(self):
        pass


def copy_of(obj, same_script=True):
    """Return the copy, and whether the compiled pickler made it."""
    with mock.patch.object(simple, "dumps", wraps=simple.dumps) as general:
        payload = simple.choose_dumps(speedups)(obj, same_script)
    return loads(payload.eager()), not general.called


def exactly(obj):
    if isinstance(obj, tuple | list | dict):
        return type(obj), [exactly(item) for item in (obj.items() if isinstance(obj, dict) else obj)]
    return type(obj), struct.pack("d", obj) if isinstance(obj, float) else obj


def random_object(rng, depth):
    if not depth or rng.random() < 0.3:
        return rng.choice(SCALARS)
    items = [random_object(rng, depth - 1) for _ in range(rng.randrange(4))]
    return rng.choice([tuple(items), items, {rng.choice(EDGES): item for item in items}])


def test_random_objects():
    rng = random.Random(0)
    for _ in range(300):
        obj = random_object(rng, 4)
        copy, is_simple = copy_of(obj)
        assert is_simple and exactly(copy) == exactly(obj)


def test_every_length_around_the_limit():
    outcomes = set()
    for length in range(8160, 8200):
        for obj in bytes(length), ["x" * length, 1.0, -(2**40)]:
            copy, is_simple = copy_of(obj)
            assert copy == obj
            outcomes.add(is_simple)
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    "obj", [2**63, -(2**63) - 1, "\ud800", {1}, 1j, OrderedDict(a=1), np.float64(1), [[[[[[[[[1]]]]]]]]], Class.method]
)
def test_other_objects_go_to_the_general_pickler(obj):
    copy, is_simple = copy_of([obj])
    assert not is_simple and exactly(copy) == exactly([obj])


@pytest.mark.parametrize("shared", [[], {}, np.zeros(2), np.zeros(2000)], ids=["list", "dict", "array", "large array"])
def test_what_comes_twice_stays_one_object(shared):
    first, (second,) = copy_of([shared, (shared,)])[0]
    assert first is second


def test_a_list_that_holds_itself():
    loop = []
    loop.append(loop)
    copy, _ = copy_of(loop)
    assert copy[0] is copy


def test_definitions_go_by_name_only_while_the_name_is_theirs():
    for definition in function, Class, abs, operator.add:
        assert copy_of(definition) == (definition, True)
    original, module = function, sys.modules[__name__]
    with mock.patch.object(module, "function", None):
        assert not copy_of(original)[1]
    cloudpickle.register_pickle_by_value(module)
    try:
        assert not copy_of(function)[1]
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def test_a_scripts_function_goes_by_name_only_to_the_same_script():
    with (
        mock.patch.object(function, "__module__", "__main__"),
        mock.patch.object(sys.modules["__main__"], "function", function, create=True),
    ):
        assert copy_of(function) == (function, True)
        assert copy_of(function, same_script=False)[0] is not function


def test_a_registered_reducer_is_used():
    with mock.patch.dict(copyreg.dispatch_table, {np.ndarray: lambda array: (str, ("reduced",))}):
        assert copy_of(np.zeros(2))[0] == "reduced"


@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (40, 30)])
def test_arrays(shape):
    for dtype in "?", "i1", "q", "u2", "f2", "f4", "g", "c16", ">f4", "M8[s]", "U2", "O":
        array = np.arange(math.prod(shape)).astype(dtype).reshape(shape)
        for sent in array, array.T:
            copy, is_simple = copy_of(sent)
            assert is_simple == (sent.flags.c_contiguous and dtype not in (">f4", "M8[s]", "U2", "O"))
            assert copy.dtype == sent.dtype and copy.flags.writeable and np.array_equal(copy, sent)


def test_a_container_that_changes_meanwhile():
    for container in [function, Class, 1], {1: function, 2: Class}:
        dumped = speedups.dump_simple(container, lambda _, changed, buffers: changed.clear() or b"N", container, [])
        assert dumped is None or loads(dumped) == [None]
