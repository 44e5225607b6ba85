"""The compiled pickler gives what the general one gives, or leaves the object to it."""

import copyreg
import math
import operator
import pickle
import random
import struct
import sys
import tracemalloc
import weakref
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


def make_adder(amount):
    def adder(x):
        return x + amount

    return adder


def make_class(amount):
    class Made:
        value = amount

    return Made


adder, Made = make_adder(0), make_class(0)


def copy_of(obj, same_script=True):
    """Return the copy, and whether the compiled pickler made it."""
    with mock.patch.object(simple, "dumps", wraps=simple.dumps) as general:
        payload = simple.choose_dumps(speedups)(obj, same_script)
    copy = simple.choose_loads(speedups)(payload.eager(), ())
    assert type(copy) is type(loads(payload.eager()))
    return copy, not general.called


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


def stream_of(obj):
    return simple.choose_dumps(speedups)(obj, True).eager()


def test_a_damaged_pickle_loads_as_pickle_would_or_is_left_to_it():
    rng = random.Random(1)
    opcodes = b"NKJGXB()tldR.\x00\x01\x08\x88\x8a\x93\x96\x97\xff"
    loaded = 0
    for _ in range(5000):
        stream = bytearray(stream_of(random_object(rng, 3)))
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(stream) + 1)
            stream[at : at + rng.choice([0, 1, 1, 9999])] = rng.choices(opcodes, k=rng.randrange(3))
        try:
            copy = speedups.load_simple(bytes(stream), True)
        except (TypeError, UnicodeDecodeError):
            with pytest.raises((TypeError, UnicodeDecodeError, pickle.UnpicklingError)):
                pickle.loads(stream)
            continue
        if copy is not NotImplemented:
            loaded += 1
            assert exactly(copy) == exactly(pickle.loads(stream))
    assert 1000 < loaded < 4000


def test_what_is_too_wide_or_deep_for_the_loader_is_left_to_pickle():
    for length in range(250, 260):
        assert copy_of([*range(length)]) == ([*range(length)], True)
    assert speedups.load_simple(b"\x80\x05" + b"(" * 99 + b"t" * 99 + b".", True) is NotImplemented


@pytest.mark.parametrize("obj", [function, Class, np.zeros(2), np.zeros(2000)])
def test_only_plain_data_loads_where_no_code_may_run(obj):
    assert speedups.load_simple(stream_of([obj]), True) is not NotImplemented
    assert speedups.load_simple(stream_of([obj]), False) is NotImplemented


@pytest.mark.parametrize("kind", [bytes, bytearray, str])
def test_a_large_string_is_not_copied_only_to_be_left_to_pickle(kind):
    stream = stream_of("x" * 2**20 if kind is str else kind(2**20))
    tracemalloc.start()
    try:
        assert speedups.load_simple(stream, True) is NotImplemented
        assert tracemalloc.get_traced_memory()[1] < 2**19
    finally:
        tracemalloc.stop()


def test_an_error_is_left_to_pickle_where_no_code_may_run():
    unhashable_key = b"\x80\x05((lNd."
    assert speedups.load_simple(unhashable_key, False) is NotImplemented
    with pytest.raises(TypeError, match="unhashable"):
        speedups.load_simple(unhashable_key, True)


def test_damage_around_arrays_and_buffers_leaks_no_reference():
    rng, outcomes = random.Random(2), set()
    stream, buffer = stream_of([abs, np.arange(3), {"large": np.arange(200)}])
    buffer = np.frombuffer(buffer, np.uint8)
    references = sys.getrefcount(buffer)
    for _ in range(5000):
        damaged = bytearray(stream)
        for _ in range(rng.randrange(3)):
            at = rng.randrange(len(damaged))
            damaged[at : at + rng.randrange(3)] = rng.choices(b"NK()tldR.\x00\x01\x93\x97", k=rng.randrange(3))
        received = (bytes(damaged), *rng.choice([[], [None], [b""], [buffer], [buffer, buffer]]))
        try:
            outcomes.add(type(speedups.load_simple(received, True)))
        except (TypeError, ValueError):
            outcomes.add(Exception)
    del received
    assert outcomes >= {list, type(NotImplemented), Exception}
    assert sys.getrefcount(buffer) == references


def test_a_missing_module_or_name_is_left_to_pickle():
    stream = stream_of(function)
    for missing in mock.patch.dict(sys.modules, {__name__: None}), mock.patch.dict(globals()):
        with missing:
            if sys.modules[__name__]:
                del globals()["function"]
            assert speedups.load_simple(stream, True) is NotImplemented


def test_a_slice_of_a_buffer_keeps_its_array_alive():
    array = np.arange(2000, dtype=np.uint8)
    alive = weakref.ref(array)
    chunk = simple.choose_dumps(speedups)(array, True).buffers[0].read(1, 4)
    del array
    assert alive() is not None and bytes(chunk) == b"\1\2\3"
    del chunk
    assert alive() is None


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


@pytest.mark.parametrize(
    "shared", [[], {}, (math.nan,), np.zeros(2), np.zeros(2000)], ids=["list", "dict", "tuple", "array", "large array"]
)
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


def test_what_a_function_made_keeps_its_state_though_the_module_has_it_under_its_name():
    with mock.patch.dict(globals(), adder=make_adder(5), Made=make_class(5)):
        streams = stream_of(adder), stream_of(Made)
    sent_adder, sent_class = map(loads, streams)  # the callee's module has others under those names
    assert (sent_adder(1), sent_class.value) == (6, 5)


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
    for dtype in *"?bhilqBHILQefdFD", "g", ">f4", "M8[s]", "U2", "O":
        array = np.arange(math.prod(shape)).astype(dtype).reshape(shape)
        for sent in array, array.T:
            copy, is_simple = copy_of(sent)
            assert is_simple == (sent.flags.c_contiguous and dtype not in ("g", ">f4", "M8[s]", "U2", "O"))
            assert copy.dtype == sent.dtype and copy.flags.writeable and np.array_equal(copy, sent)


def test_a_number_type_keeps_its_fields():
    dtype = np.dtype((np.int32, {"low": (np.int16, 0), "high": (np.int16, 2)}))
    assert copy_of(np.zeros(2, dtype))[0].dtype.fields == dtype.fields


def test_a_container_that_changes_meanwhile():
    for container in [function, Class, 1], {1: function, 2: Class}:
        dumped = speedups.dump_simple(container, lambda _, changed=container: bool(changed.clear()), True)
        assert dumped is None or loads(dumped[0]) == [function]
