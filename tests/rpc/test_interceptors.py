import asyncio
from contextvars import ContextVar

import pytest

import rpcdist
from rpcdist import rpc_async, rpc_sync
from rpcdist._api import current
from rpcdist._rpc.interceptors import Interceptor
from rpcdist.functions import async_execution
from tests.rpc import kit

pytestmark = pytest.mark.usefixtures("on_rank_0")

label = ContextVar("label", default="")
ended = []
shared = rpcdist.Future()


class Labeller(Interceptor):
    """Sends its letter in the metadata, gives the handler all the letters, and notes how each call ends."""

    def __init__(self, letter):
        self.letter = letter

    def intercept_client(self, call, proceed, blocking):
        call.metadata["label"] = call.metadata.get("label", "") + self.letter
        return proceed()

    def intercept_server(self, call):
        label.set((label.get() or call.metadata["label"]) + self.letter.upper())

        def on_end(result, error):
            ended.append((self.letter, call.peer, type(error).__name__ if error else result))
            return result

        return on_end


def intercepted(action):
    """Run `action`, which makes one call to this worker. Return its result, and what the interceptors saw."""
    worker = current.get()
    ended.clear()
    worker.client.interceptors[:] = worker.server.interceptors[:] = Labeller("a"), Labeller("b")
    try:
        result = action()
        kit.await_no_leftovers()
    finally:
        worker.client.interceptors.clear()
        worker.server.interceptors.clear()
    assert [(letter, peer) for letter, peer, _ in ended] == [("b", 0), ("a", 0)]
    return result, ended[1][2]


def get_label():
    return label.get()


async def get_label_later():
    await asyncio.sleep(0)
    return label.get()


@async_execution
def never():
    kit.note("waiting")
    return shared


def test_metadata_and_context_reach_the_handler_on_both_routes():
    for func in (get_label, get_label_later, lambda: get_label_later()):
        assert intercepted(lambda func=func: rpc_sync(0, func)) == ("abAB", "abAB")
        assert intercepted(lambda func=func: rpc_async(0, func).wait()) == ("abAB", "abAB")
    assert rpc_sync(0, get_label) == rpc_async(0, get_label).wait() == ""


def test_an_error_reaches_the_interceptors_and_the_caller():
    def fail():
        with pytest.raises(KeyError):
            rpc_sync(0, kit.throw, (KeyError(),))

    assert intercepted(fail) == (None, "KeyError")


@pytest.mark.parametrize("func", [kit.until_cancelled, never])
def test_a_cancelled_call_ends_once(func):
    def cancel():
        future = rpc_async(0, func)
        kit.eventually(lambda: "waiting" in kit.notes)
        return future.cancel()

    assert intercepted(cancel) == (True, "CancelledError")
    if func is never:
        shared.set_result(None)
        assert len(ended) == 2


class Doubler(Interceptor):
    def intercept_server(self, call):
        label.set("attached")
        return lambda result, error: result * 2


def test_an_attached_interceptor_serves_its_call_alone():
    assert current.get().client.call(1, get_label, (), None, None, None, Doubler()) == "attached" * 2
    assert rpc_sync(1, get_label) == ""
