"""A small `remote` goes through an idle ring, and its `to_here` follows it there."""

import asyncio

import pytest

from rpcdist import RpcTimeoutError, remote, rpc_async, rpc_sync
from rpcdist._api import current
from rpcdist._rpc.interceptors import Interceptor
from rpcdist._wire import frame_types
from tests.rpc import kit

pytestmark = [pytest.mark.usefixtures("on_rank_0"), pytest.mark.requires("speedups")]


def direct(func, args=(), timeout=None):
    """Like `remote` on rank 1, but makes sure of the path."""
    rpc_sync(1, int)
    calls = current.get().client.pending_calls
    kit.eventually(lambda: not calls.pending)
    channel = calls._channels._idle[1][-1][0]
    sent = channel.bytes_sent
    rref = remote(1, func, args, timeout=timeout)
    assert channel.bytes_sent > sent
    return rref


def test_values_and_errors():
    for number in range(20):
        assert direct(abs, (-number,)).to_here() == number
    failed = direct(kit.throw, (KeyError("k"),))
    for _ in range(2):
        with pytest.raises(KeyError, match="k"):
            failed.to_here()


def test_a_fetch_waits_for_a_coroutine_that_the_function_returns():
    assert direct(lambda: asyncio.sleep(0.05, "late")).to_here() == "late"


def test_other_calls_pass_a_slow_creation():
    rref = direct(kit.at_gate, ("slow",))
    assert remote(1, abs, (-1,)).to_here() == rpc_sync(1, abs, (-1,)) == 1
    elsewhere = rpc_async(2, lambda: rref.to_here())
    with pytest.raises(RpcTimeoutError, match="to_here"):
        rref.to_here(0.02)
    kit.open_gate(1)
    assert rref.to_here() == elsewhere.wait() == "slow"


def test_a_fetch_ends_when_the_creation_times_out():
    rref = direct(kit.at_gate, timeout=0.05)
    with pytest.raises(RpcTimeoutError, match="at_gate"):
        rref.to_here()
    kit.open_gate(1)


def test_a_dropped_reference_does_not_stop_its_call():
    direct(kit.note, ("ran",)).release()
    kit.await_note(1, "ran")


class Padder(Interceptor):
    def intercept_client(self, call, proceed, blocking):
        call.metadata["padding"] = bytes(2**20)
        return proceed()


def test_a_frame_that_would_wait_for_the_ring_takes_the_control_channel(monkeypatch):
    client = current.get().client
    assert direct(int).to_here() == 0
    kit.eventually(lambda: not client.pending_calls.pending)
    channel = client._channels._idle[1][-1][0]
    channel.deadline, sent = 0.0, channel.bytes_sent  # an idle channel has the deadline of its last call
    with monkeypatch.context() as patch:
        patch.setattr(client, "interceptors", [Padder()])
        rref = remote(1, abs, (-1,))
    assert channel.bytes_sent == sent and rref.to_here() == 1


def delay_next_direct_call():
    handlers = current.get()._transport.channels.server.handlers
    serve = handlers[frame_types.CALL]

    def serve_late(channel, frame):
        handlers[frame_types.CALL] = serve
        kit.at_gate()
        serve(channel, frame)
        kit.note("served")

    handlers[frame_types.CALL] = serve_late


def test_a_call_that_its_cancellation_overtook_does_not_run():
    rpc_sync(1, delay_next_direct_call)
    rref = direct(kit.note, ("ran",), timeout=0.05)
    with pytest.raises(RpcTimeoutError, match="note"):
        rref.to_here()
    rref.release()
    kit.eventually(lambda: not kit.stat(1, "owned_rrefs"))
    kit.open_gate(1)
    kit.await_note(1, "served")
    assert "ran" not in kit.notes_on(1)
