"""Every call gets an answer, whatever its exception does and whatever fails while the reply is made."""

import copyreg
import dataclasses
import threading
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

import rpcdist
from rpcdist import RemoteError, remote, rpc_async, rpc_sync
from rpcdist._api import current
from rpcdist._rpc.interceptors import Interceptor
from rpcdist._rpc.server import replies
from rpcdist._wire.buffers.view import BufferView
from rpcdist._wire.payload import Payload
from rpcdist.functions import async_execution
from tests.rpc import kit

pytestmark = pytest.mark.usefixtures("on_rank_0")

ROUTES = (
    lambda func, *args: rpc_sync(1, func, args, timeout=kit.PATIENCE),
    lambda func, *args: rpc_async(1, func, args, timeout=kit.PATIENCE).wait(),
    lambda func, *args: remote(1, func, args, timeout=kit.PATIENCE).to_here(),
)


def errors_of(func, *args):
    """Yield what the call raises on each route."""
    for route in ROUTES:
        try:
            route(func, *args)
        except Exception as error:
            yield error
        else:
            raise AssertionError("the call returned")


def odd_error(method, failure):
    def broken(*args):
        raise failure

    return type("Odd", (Exception,), {method: property(broken) if method in ("__notes__", "__cause__") else broken})()


def raise_odd(method, failure):
    raise odd_error(method, failure)


async def raise_odd_later(method, failure):
    raise odd_error(method, failure)


class Unsendable:
    def __init__(self, *odd):
        self.odd = odd

    def __reduce__(self):
        raise odd_error(*self.odd)


@pytest.mark.parametrize("method", ["__str__", "__getattr__", "__setattr__", "__notes__", "__cause__", "__reduce__"])
def test_an_exception_with_a_broken_method_is_reported(method):
    for failure in (KeyError, MemoryError, SystemExit):
        for func in (raise_odd, raise_odd_later, Unsendable):
            for error in errors_of(func, method, failure):
                assert (error.type_name if type(error) is RemoteError else type(error).__name__) == "Odd"


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    code: int


def raise_frozen():
    raise FrozenError(7)


class Unloadable:
    def __reduce__(self):
        return raise_frozen, ()


def test_an_error_that_takes_no_note_is_not_replaced():
    assert [error.code for error in errors_of(kit.echo, Unloadable())] == [7, 7, 7]


class Failing(Interceptor):
    def __init__(self, at_start):
        self.at_start = at_start

    def intercept_server(self, call):
        if self.at_start:
            raise IndexError("interceptor")
        return lambda result, error: [][0]


@pytest.mark.parametrize("at_start", [True, False])
def test_a_failing_interceptor_fails_its_call(at_start):
    client = current.get().client
    for func in (kit.echo, kit.echo_async):
        with pytest.raises(IndexError):
            client.call(1, func, (1,), None, kit.PATIENCE, None, Failing(at_start))
        with pytest.raises(IndexError):
            client.start(1, func, (1,), None, kit.PATIENCE, None, Failing(at_start)).wait()


class BrokenFuture:
    def add_done_callback(self, callback):
        raise LookupError


@async_execution
def broken_future():
    return BrokenFuture()


def test_a_future_that_takes_no_callback_fails_its_call():
    assert [type(error) for error in errors_of(broken_future)] == [LookupError] * 3


@contextmanager
def no_memory_once(owner, name):
    real, failures = getattr(owner, name), [MemoryError]

    def patched(*args):
        if failures and threading.current_thread().name in ("rpcdist-data", "rpcdist-handler"):
            raise failures.pop()
        return real(*args)

    with mock.patch.object(owner, name, patched):
        yield


@pytest.mark.parametrize("step", ["describe", "with_causes", "eager"])
def test_a_reply_that_runs_out_of_memory_says_so(step):
    for call in (rpc_sync, lambda *args: rpc_async(*args).wait(), lambda *args: remote(*args).to_here()):
        with no_memory_once(Payload if step == "eager" else replies, step), pytest.raises(RemoteError) as caught:
            call(0, kit.throw, (ValueError(),))
        assert caught.value.type_name == "MemoryError"


def result_that_fails_midway():
    def fail_once(*args):
        patch.stop()
        raise MemoryError

    patch = mock.patch.object(BufferView, "copy_to", fail_once)
    patch.start()
    return np.zeros(2_000_000)[::2]  # too large to go as trailing buffers


def test_a_result_that_fails_midway_fails_only_its_call():
    with pytest.raises(rpcdist.RpcdistError, match="sending its result failed with MemoryError"):
        rpc_sync(1, result_that_fails_midway)
    assert len(rpc_sync(1, rpcdist.workers)) == 3


def raise_chain():
    errors = [ValueError("top"), KeyError(threading.Lock()), OSError(2, "root")]
    errors[0].__cause__, errors[1].__cause__, errors[2].__cause__ = errors[1], errors[2], errors[0]
    raise errors[0]


def test_causes_arrive_and_one_that_cannot_travel_becomes_a_remote_error():
    for error in (*errors_of(raise_chain), *errors_of(rpc_sync, 2, raise_chain)):
        middle = error.__cause__
        assert (type(error), type(middle), middle.type_name) == (ValueError, RemoteError, "KeyError")
        assert (type(middle.__cause__), middle.__cause__.errno) == (FileNotFoundError, 2)
        assert middle.__cause__.__cause__ is None


def raise_private():
    raise type("Hidden", (rpcdist.OverloadedError,), {"__module__": "rpcdist._rpc.hidden"})("full")


def test_a_remote_traceback_names_a_private_class_by_its_public_base():
    for error in errors_of(raise_private):
        assert error.__notes__[0].endswith("\nrpcdist.OverloadedError: full")
        assert "dispatch.py" not in error.__notes__[0]


class RegisteredError(Exception):
    pass


class RestoringError(Exception):
    def __setstate__(self, state):
        self.code = state["code"] + 1


copyreg.pickle(RegisteredError, lambda error: (RegisteredError, ("by copyreg",)))


def raise_restoring():
    error = RestoringError()
    error.code = 1
    raise error


def raise_registered():
    raise RegisteredError(threading.Lock())


def test_an_exception_is_pickled_in_its_own_way():
    assert [error.args for error in errors_of(raise_registered)] == [("by copyreg",)] * 3
    with pytest.raises(RestoringError) as caught:
        rpc_sync(1, raise_restoring)
    assert caught.value.code == 2
