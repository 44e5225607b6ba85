"""What one call must not do to another, or to the classes at either end."""

import asyncio
import copyreg
import enum
import gc
import threading
from contextvars import ContextVar
from unittest import mock

import numpy as np
import pytest

from rpcdist import remote, rpc_async, rpc_sync, run_on_all, wait_all
from rpcdist._api import current
from rpcdist._rpc.client import pending_calls
from rpcdist._rpc.server import unfetched
from tests.rpc import kit

pytestmark = pytest.mark.usefixtures("on_rank_0")

CELL = """
import numpy as np

RATE, history, weights, subclasses = 1, [], np.zeros(1000), []

class Base:
    def __init_subclass__(cls):
        subclasses.append(cls.__name__)

class Counter(Base):
    count = 0

    def take(self):
        type(self).count += 1
        history.append(RATE)
        return self.count, RATE + weights[-1]

    def constant(self):
        return -1

class Scaler:
    def scale(self, x):
        return factor * x

def length():
    return len(history)

def take_and_look():
    return Counter().take()[0], length()

def assign_and_scale(x):
    global factor
    factor = x
    return Scaler().scale(10)

def read_a_constant():
    return bool(Counter) and RATE
"""


def run_cell():
    names = {"__name__": "a_notebook"}
    exec(CELL, names)
    return names


def test_a_class_is_never_changed_where_it_was_defined():
    cell = run_cell()
    kind = cell["Counter"]
    before = dict(vars(kind))
    for rank in (0, 1):
        assert type(rpc_sync(rank, kind)) is kind
    assert {name: vars(kind)[name] for name in before} == before
    cell["RATE"] = 5
    assert (kind().take(), cell["history"], cell["subclasses"]) == ((1, 5), [5], ["Counter"])


def test_a_copy_of_a_class_changes_only_when_the_original_has():
    cell = run_cell()
    kind = cell["Counter"]
    counter = remote(1, kind).rpc_sync()
    assert counter.take() == (1, 1)
    run_on_all(kit.echo, (kind(),))
    rpc_sync(2, rpc_sync, (1, kit.echo, (kind,)))
    assert counter.take() == (2, 1)
    cell["RATE"] = 2
    rpc_sync(2, rpc_sync, (1, kit.echo, (kind,)))
    assert counter.take() == (1, 2)
    cell["weights"][-1] = 10
    rpc_sync(1, kind)
    assert counter.take() == (1, 12)
    code = kind.constant.__code__
    kind.constant.__code__ = code.replace(co_consts=(None, -2))  # which hashes as -1 does
    rpc_sync(1, kind)
    assert counter.constant() == -2


def test_collecting_an_earlier_run_of_a_cell_is_no_change():
    gc.collect()
    earlier, cell = run_cell(), run_cell()
    rpc_sync(1, earlier["Counter"])
    counter = remote(1, cell["Counter"]).rpc_sync()
    assert counter.take() == (1, 1)
    del earlier
    gc.collect()
    rpc_sync(1, cell["Counter"])
    assert counter.take() == (2, 1)


def test_a_function_and_the_methods_that_it_calls_share_their_globals():
    cell = run_cell()
    alive = [remote(1, cell[name]) for name in ("Counter", "Scaler")]
    for each in alive:
        each.to_here()
    assert [rpc_sync(1, cell["take_and_look"]) for _ in range(3)] == [(1, 1), (2, 1), (3, 1)]
    assert [rpc_sync(1, cell["assign_and_scale"], (x,)) for x in range(3)] == [0, 10, 20]
    rpc_sync(1, cell["read_a_constant"])
    assert rpc_sync(1, lambda: type(alive[0].local_value()).take.__globals__["history"]) == [1]


def test_an_older_copy_does_not_undo_a_newer_one():
    cell = run_cell()
    old = remote(2, cell["Counter"])
    old.to_here()
    cell["RATE"] = 2
    new = remote(1, cell["Counter"]).rpc_sync()
    assert new.take() == (1, 2)
    rpc_sync(1, lambda: bool(old.to_here()))
    assert new.take() == (2, 2)


def test_an_enum_and_a_class_that_holds_a_reference_travel_by_value():
    class Colour(enum.Enum):
        RED = 1

    class Holder:
        value = remote(2, int, ("7",))

    assert rpc_sync(1, kit.echo, (Colour.RED,)) is Colour.RED
    assert rpc_sync(0, lambda: Holder.value.to_here()) == 7
    Holder.value.release()


class Measured(np.ndarray):
    unit = None


def measured(values, unit):
    array = np.asarray(values).view(Measured)
    array.unit = unit
    return array


copyreg.pickle(Measured, lambda array: (measured, (np.asarray(array), array.unit)))


def test_a_registered_reducer_carries_an_array_subclass():
    for length in (2, 100_000):
        back = rpc_sync(1, kit.echo, (measured(np.arange(length), "km"),))
        assert (back.unit, back[-1]) == ("km", length - 1)


user = ContextVar("user", default=None)


def swap_user():
    seen = user.get()
    user.set("somebody")
    return seen


async def swap_user_later():
    await asyncio.sleep(0)
    return swap_user()


def swap_and_await():
    assert swap_user() is None
    return swap_user_later()


def test_each_call_has_context_variables_of_its_own():
    for func, expected in ((swap_user, None), (swap_user_later, None), (swap_and_await, "somebody")):
        for _ in range(5):
            assert rpc_sync(1, func) == rpc_async(1, func).wait() == expected


RESULT_BYTES = 100_000


def large_result(number):
    kit.note(number)
    return np.full(RESULT_BYTES, number, np.uint8)


def test_a_caller_that_does_not_fetch_gets_no_more_calls_started():
    server, may_fetch = current.get().server, threading.Event()
    fetch = pending_calls.PendingCalls._fetch_reply

    def fetch_late(*args):
        may_fetch.wait(kit.PATIENCE)
        fetch(*args)

    with (
        mock.patch.object(unfetched, "BUDGET_BYTES", 5 * RESULT_BYTES),
        mock.patch.object(pending_calls.PendingCalls, "_fetch_reply", fetch_late),
    ):
        first = [rpc_async(0, large_result, (number,)) for number in range(5)]
        kit.eventually(lambda: len(kit.notes) == 5 and not server.active_calls)
        cancelled, *later = (rpc_async(0, large_result, (number,)) for number in range(5, 40))
        kit.eventually(lambda: len(server._replies.unfetched._callers[0].held) == 35)
        cancelled.cancel()
        kit.eventually(lambda: len(server.active_calls) == 34)
        assert remote(0, int).to_here() == rpc_sync(1, lambda: rpc_async(0, int).wait()) == 0
        assert len(kit.notes) == 5
        may_fetch.set()
        expected = [number for number in range(40) if number != 5]
        assert [result[-1] for result in wait_all(first + later)] == sorted(kit.notes) == expected
