"""A failure on one of the transport's threads, or of one data channel, costs nobody its membership."""

import errno
import math
from unittest import mock

import pytest

import rpcdist
from rpcdist import RpcdistError, rpc_async, rpc_sync
from rpcdist._api import current
from rpcdist._transport.connect.dialer import Dialer
from rpcdist._transport.data import ring
from rpcdist._wire import frame_types
from tests.rpc import kit

pytestmark = pytest.mark.usefixtures("on_rank_0")

FAILING = 99  # a frame type


def throw(error):
    raise error


def dial_fails_once(error):
    real, errors = Dialer._connect, [error]
    return mock.patch.object(Dialer, "_connect", lambda *args: throw(errors.pop()) if errors else real(*args))


def test_a_control_channel_is_dialed_again_after_any_exception():
    assert 2 not in current.get()._transport._controls
    with dial_fails_once(SystemExit("odd")):
        assert rpc_async(2, abs, (-1,)).wait() == 1
    kit.take_log("Messages to worker2", "odd")


def test_a_signal_handlers_timeout_in_a_dial_reaches_the_caller():
    current.get()._transport.channels._close_idle(1, math.inf)
    with dial_fails_once(TimeoutError("alarm")), pytest.raises(TimeoutError, match="alarm"):
        rpc_sync(1, abs, (-1,))
    assert rpc_sync(1, abs, (-1,)) == 1


def test_a_data_channel_that_cannot_be_dialed_fails_only_its_call():
    current.get()._transport.channels._close_idle(1, math.inf)
    with (
        mock.patch.object(current.get().peers, "report_suspect") as report,
        dial_fails_once(OSError(errno.ETIMEDOUT, "backlog")),
        pytest.raises(RpcdistError, match=r"(?s)is alive.*could not connect.*backlog"),
    ):
        rpc_sync(1, abs, (-1,))
    assert not report.called and rpc_sync(1, abs, (-1,)) == 1


def add_failing_handler():
    current.get()._transport._handlers.control[FAILING] = lambda *_: throw(SystemExit("odd"))


def test_a_frame_handler_that_raises_drops_no_other_frame():
    rpc_async(1, add_failing_handler).wait()
    control = current.get()._transport.control(1)
    with mock.patch.object(control, "_flush_due", True):  # both frames leave in one write
        current.get()._transport.post(1, (FAILING,))
        call = rpc_async(1, abs, (-1,))
    current.get()._transport.loop.call_soon_threadsafe(control._flush)
    assert call.wait() == 1
    rpc_sync(1, kit.take_log, ("Handling a frame from worker0",))


def fail_the_next_blocking_call():
    handlers = current.get()._transport._server.handlers
    real = handlers[frame_types.BLOCKING_CALL]

    def fail(channel, frame):
        handlers[frame_types.BLOCKING_CALL] = real
        raise MemoryError("odd")

    handlers[frame_types.BLOCKING_CALL] = fail


def test_an_exception_on_a_data_channels_thread_fails_that_call_with_the_cause():
    rpc_sync(1, fail_the_next_blocking_call)
    with pytest.raises(RpcdistError, match=r"(?s)is alive.*failure on worker1 .*MemoryError: odd"):
        rpc_sync(1, abs, (-1,))
    rpc_sync(1, kit.take_log, ("Closed a data channel",))
    assert len(rpcdist.workers()) == 3


def test_a_send_without_buffers_fails_that_call_with_the_cause():
    current.get()._transport.channels._close_idle(2, math.inf)
    with mock.patch.object(ring, "MOST_RINGS", 0):  # so that the socket carries the frames
        rpc_sync(2, abs, (-1,))
    channel, _ = current.get()._transport.channels._idle[2][-1]
    channel.sock.send = lambda data: throw(OSError(errno.ENOBUFS, "no buffers"))
    with pytest.raises(RpcdistError, match=r"(?s)is alive.*failure on worker0 .*no buffers"):
        rpc_sync(2, abs, (-1,))
    kit.take_log("A data channel to rank 2 failed", "no buffers")
    assert rpc_sync(2, abs, (-1,)) == 1
