"""A whole worker, interrupted just after it has joined or while it leaves."""

import signal
import socket

import pytest

import rpcdist
from rpcdist._membership.session import Session

from .processes import TOKEN
from .threads import Listener


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("part", "reason"),
    [
        ("Transport", "just after joining"),
        ("CommunicatorRegistry", "just after joining"),
        ("_SessionEvents", "KeyboardInterrupt"),
        ("Transport.start", "KeyboardInterrupt"),
    ],
)
def test_ctrl_c_just_after_the_join_leaves_the_job(threads, port, monkeypatch, part, reason):
    monkeypatch.setattr(f"rpcdist._worker.worker.{part}", interrupt)
    joining = threads.join(0, 2)
    with pytest.raises(KeyboardInterrupt):
        rpcdist.init_rpc(init_method=f"tcp://127.0.0.1:{port}?rank=1&world_size=2", token=TOKEN)
    host = Listener(joining.result(), 0, [])
    host.session.start(host)
    assert reason in host.expect("lost", 1)[0]
    assert not rpcdist.is_initialized()


def test_a_signal_handler_may_shut_down_during_a_shutdown(port, monkeypatch):
    close = Session.close

    def close_after_a_signal(*args):
        signal.raise_signal(signal.SIGUSR1)
        close(*args)

    monkeypatch.setattr(Session, "close", close_after_a_signal)
    rpcdist.init_rpc(init_method=f"tcp://127.0.0.1:{port}?rank=0&world_size=1", token=TOKEN)
    previous = signal.signal(signal.SIGUSR1, lambda *_: rpcdist.shutdown(graceful=False))
    try:
        rpcdist.shutdown()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    socket.create_server(("127.0.0.1", port)).close()
    assert not rpcdist.is_initialized()
