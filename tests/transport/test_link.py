import asyncio
import contextlib
import itertools
import socket
import sys

from rpcdist._transport.link import Link
from rpcdist._transport.polling import Lingering
from rpcdist._wire.frames import link_splitter, pack, unpack


def post_with_an_interrupt(link, data, step):
    """Raise KeyboardInterrupt where a signal could: at the nth entry to or return from a function."""
    steps = itertools.count()

    def interrupt(frame, event, argument):
        if event in ("call", "c_return") and next(steps) == step:
            raise KeyboardInterrupt

    try:
        sys.setprofile(interrupt)
        link.post(data, alone=True)
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def test_an_interrupted_post_sends_its_frame_whole_and_at_most_once():
    for padding in (b"", bytes(1 << 20)):  # the second does not fit the socket's buffer
        for step in itertools.count():
            near, far = socket.socketpair()
            with far, contextlib.closing(asyncio.SelectorEventLoop()) as loop:
                near.setblocking(False)
                far.setblocking(False)
                link = Link(loop, print, print, Lingering(loop, False))
                link.attach(near, b"")
                interrupted = post_with_an_interrupt(link, pack(("first", padding)), step)
                link.post(pack(("second", b"")), alone=True)
                splitter, seen = link_splitter(), []
                while "second" not in seen:
                    splitter.feed(loop.run_until_complete(asyncio.wait_for(loop.sock_recv(far, 1 << 20), 10)))
                    seen += [unpack(frame)[0] for frame in splitter]
                link.close()
            assert seen == ["first", "second"] or (interrupted and seen == ["second"])
            if not interrupted:
                assert step > 3
                break
