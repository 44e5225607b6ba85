import asyncio
import contextlib
import errno
import itertools
import queue
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rpcdist._runtime.loop_thread import LoopThread, call_on
from rpcdist._transport.busy_poll import LoopSpinner
from rpcdist._transport.control_channel import _FLOOD_FRAMES, ControlChannel
from rpcdist._wire.frames import frame_splitter, pack, unpack
from tests.interrupts import is_interrupted


@pytest.mark.parametrize("queued", [0, _FLOOD_FRAMES - 1], ids=["alone", "in a flood"])
def test_an_interrupted_post_sends_its_frame_whole_and_at_most_once(queued):
    for padding in (b"", bytes(1 << 20)):  # the second does not fit the socket's buffer
        for step in itertools.count():
            near, far = socket.socketpair()
            with far, contextlib.closing(asyncio.SelectorEventLoop()) as loop:
                near.setblocking(False)
                far.setblocking(False)
                control = ControlChannel(loop, print, print, LoopSpinner(loop, False))
                control.attach(near)
                for number in range(queued):
                    control.post(pack((number,)))
                interrupted = is_interrupted(step, control.post, pack(("first", padding)), send_now=True)
                control.post(pack(("second", b"")), send_now=True)
                splitter, seen = frame_splitter(), []
                while "second" not in seen:
                    splitter.feed(loop.run_until_complete(asyncio.wait_for(loop.sock_recv(far, 1 << 20), 10)))
                    seen += [unpack(frame)[0] for frame in splitter]
                control.close()
            assert seen == [*range(queued), "first", "second"] or (interrupted and seen == [*range(queued), "second"])
            if not interrupted:
                assert step > 3
                break


@pytest.mark.parametrize("method", ["send", "recv"])
def test_a_shortage_in_the_kernel_only_delays_frames(method):
    failures = []

    def fail_at_first(sock, *args):
        if len(failures) < 4:
            failures.append(time.monotonic())
            raise OSError(errno.ENOBUFS, "No buffer space available")
        return getattr(socket.socket, method)(sock, *args)

    short = type("Short", (socket.socket,), {method: fail_at_first})
    io, events = LoopThread("rpcdist-test"), queue.Queue()
    near, far = socket.socketpair()
    ends = [
        ControlChannel(io.loop, events.put, lambda: events.put("broken"), LoopSpinner(io.loop, False)) for _ in "ab"
    ]
    try:
        for end, sock in zip(ends, (near, far), strict=True):
            sock = short(fileno=sock.detach())
            sock.setblocking(False)
            call_on(io.loop, end.attach, sock)
        for number in range(3):
            ends[0].post(pack(number))
        assert [events.get(timeout=30) for _ in range(3)] == [0, 1, 2]
        assert failures[-1] - failures[0] > 0.03  # it paused between tries
    finally:
        for end in ends:
            call_on(io.loop, end.close)
        io.stop()


def test_frames_of_many_threads_arrive_whole_and_in_each_threads_order():
    threads, count = 4, 1500

    def padding(number):
        return bytes([number % 256]) * (50_000 if number % 7 == 0 else number % 50)

    def post(thread):
        for number in range(count):
            control.post(pack((thread, number, padding(number))), send_now=number % 5 > 0)
            if number % 3 == 0:
                time.sleep(0)  # lets the send queue empty now and then

    io = LoopThread("rpcdist-test")
    near, far = socket.socketpair()
    near.setblocking(False)
    far.settimeout(30)
    control = ControlChannel(io.loop, print, print, LoopSpinner(io.loop, False))
    call_on(io.loop, control.attach, near)
    splitter, arrived = frame_splitter(), [0] * threads
    try:
        with far, ThreadPoolExecutor(threads) as pool:
            posting = pool.map(post, range(threads))
            while sum(arrived) < threads * count:
                splitter.feed(far.recv(1 << 16))
                for thread, number, data in map(unpack, splitter):
                    assert (number, data) == (arrived[thread], padding(number))
                    arrived[thread] += 1
            list(posting)
    finally:
        call_on(io.loop, control.close)
        io.stop()
