"""A control channel: it carries small frames to and from one worker, in order."""

import asyncio
import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rpcdist._base.sockets import is_shortage
from rpcdist._runtime.interrupts import restartable
from rpcdist._runtime.loop_thread import call_on
from rpcdist._transport.busy_poll import LoopSpinner
from rpcdist._transport.connect.tls import Connection, TlsSocket
from rpcdist._transport.local_failure import is_from_signal_handler
from rpcdist._wire.frames import MALFORMED, bin_header, frame_splitter, unpack

FEW_FRAMES = 4  # up to this many, a system call for each costs less than one hand-off to the I/O thread

_READ_BYTES = 64 * 1024
_BATCH_FRAMES = 256
_FLOOD_FRAMES = 64  # a thread that has queued this many sends them, since it keeps the GIL from the I/O thread
_SHORTAGE_SECONDS = 0.02  # the pause after the kernel lacked memory, when the socket still counts as ready


def post_together(controls: Sequence["ControlChannel"], frames: Sequence[bytes | bytearray]) -> None:
    """Queue each frame, which has its header, on its channel. Ctrl-C leaves all of them queued, or none.

    A bytearray is droppable: the channel empties it when it begins to send it.
    """
    queues = [deque() if control._closed else control._send_queue for control in controls]
    _commit(map(deque.append, queues, frames), controls)


@restartable
def _commit(appends: Iterator[None], controls: Sequence["ControlChannel"]) -> None:
    deque(appends, 0)
    for control in controls:
        control._flush_soon()


class ControlChannel:
    """Any thread may `post` and `drop`; the rest is for the I/O thread.

    If both ends dial at once there are two sockets. Each end reads both and writes only to the first it got,
    which keeps the order with no need to agree on one.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        deliver: Callable[[Any], None],
        broken: Callable[[], None],
        spinner: LoopSpinner,
    ) -> None:
        self._spinner = spinner
        self.bytes_sent = self.bytes_received = 0
        self._loop = loop
        self._deliver = deliver
        self._broken = broken
        self._splitters: dict[Connection, Any] = {}
        self._lock = threading.Lock()
        self._sock: Connection | None = None
        self._send_queue: deque[bytes | bytearray | memoryview] = deque()
        self._raw_send: Callable[[bytes], int] | None = None  # not with TLS, whose sends have several steps
        self._attempt: list[Any] | None = None  # a frame ahead of the queue, then the count of its bytes sent
        self._flush_due = True  # the I/O thread will flush unasked: on attach, when writable, or soon
        self._closed = False
        self.stalled = True  # queued frames are waiting for the peer: to be connected, or to read
        self.on_drained: Callable[[], object] | None = None  # is called when a stall ends
        self._dropped = 0  # how many frames were emptied since the queue was last rid of them

    def post(self, data: bytes, send_now: bool = False) -> None:
        """Queue a frame. With `send_now`, for a caller that expects few more, this thread may send it itself.

        It never waits for a lock that this thread holds, so code that has interrupted ours may call it.
        """
        data = bin_header(len(data)) + data
        if self._closed:
            return
        try:
            if not send_now or self._flush_due or self._raw_send is None or self._lock.locked():
                # Calls would contend for a lock here. None is needed: `_flush` looks again after it clears the flag.
                self._send_queue.append(data)
                if len(self._send_queue) >= _FLOOD_FRAMES and not self.stalled:
                    self._send_flood()
                if self._flush_due:
                    return
            elif self._send_at_once(data, self._raw_send):
                return
            self._flush_soon()
        except BaseException:  # restartable, written out since every frame passes here
            self._flush_soon()
            raise

    def drop(self, frame: bytearray) -> bool:
        """Take back a droppable frame. False if it has begun to leave."""
        with self._lock:
            if not frame:
                return False
            frame.clear()
            self._dropped += 1
            if self._dropped > _BATCH_FRAMES + len(self._send_queue) // 2:
                self._dropped = 0
                call_on(self._loop, self._remove_dropped)
        return True

    def _remove_dropped(self) -> None:
        queue = self._send_queue
        with self._lock:
            frames = [queue.popleft() for _ in range(len(queue))]
            queue.extendleft(filter(None, reversed(frames)))

    def _flush_soon(self) -> None:
        if not self._flush_due:
            self._flush_due = True
            try:
                self._loop.call_soon_threadsafe(self._flush)
            except RuntimeError:  # the loop is closed
                pass

    def _send_at_once(self, data: bytes, send: Callable[[bytes], int]) -> bool:
        """Return False if the frame, or the rest of it, is left for `_flush`."""
        with self._lock:
            if self._attempt or self._send_queue or self._closed:
                self._send_queue.append(data)
                return False
            attempt = self._attempt = [data]
            return self._send_attempt(attempt, send)

    def _send_flood(self) -> None:
        if self._raw_send is None or self._attempt or self._lock.locked():
            return
        with self._lock:
            frames = list(self._send_queue)  # unlike a loop, no other thread can come between
            if self._attempt or self._closed or not 0 < len(frames) <= _BATCH_FRAMES or bytearray in map(type, frames):
                return
            attempt = [b"".join(frames)]
            taking = itertools.islice(iter(self._send_queue.popleft, None), len(frames))
            self._attempt = attempt
            deque(taking, 0)  # in one step with the line above
            self._send_attempt(attempt, self._raw_send)

    def _send_attempt(self, attempt: list[Any], send: Callable[[bytes], int]) -> bool:
        # Ctrl-C can strike between any two steps, but not inside `extend`, so the count is never lost.
        data = attempt[0]
        try:
            attempt.extend(map(send, (data,)))
        except OSError as error:
            if is_from_signal_handler(error):
                raise
            return False
        if attempt[1] < len(data):
            return False
        self._attempt = None
        self.bytes_sent += attempt[1]
        return True

    def attach(self, sock: Connection) -> None:
        if self._closed:
            sock.close()
            return
        self._splitters[sock] = frame_splitter()
        self._loop.add_reader(sock.fileno(), self._read, sock)
        if self._sock is None:
            self._sock = sock
            self._raw_send = None if isinstance(sock, TlsSocket) else sock.send
            self._flush()

    def read_rest(self) -> None:
        """Deliver the frames that have already arrived from a worker that is about to be marked lost."""
        for sock in list(self._splitters):
            for _ in range(128):
                if sock not in self._splitters or not self._read(sock):
                    break

    def close(self) -> None:
        with self._lock:
            if self._sock and not self._closed:
                with contextlib.suppress(OSError):
                    self._send()
            self._closed = True
            self._send_queue.clear()
        while self._splitters:
            sock, _ = self._splitters.popitem()
            self._loop.remove_reader(sock.fileno())
            self._loop.remove_writer(sock.fileno())
            sock.close()

    def _send(self) -> bool:
        """With the lock held, send what is queued by now. False if that does not fit. Raises in a shortage."""
        assert self._sock
        queue = self._send_queue
        if self._attempt:
            data, *counts = self._attempt
            queue.appendleft(data[sum(counts) :])
            self.bytes_sent += sum(counts)
            self._attempt = None
        left = len(queue)
        while left:
            if not queue[0]:  # it was dropped
                queue.popleft()
                left -= 1
                continue
            if left > 1 and len(queue[0]) < _READ_BYTES:  # joining onto a batch's unsent rest would keep growing it
                count = min(left, _BATCH_FRAMES)
                self._join(count)
                left -= count - 1
            elif type(queue[0]) is bytearray:
                self._join(1)
            try:
                sent = self._sock.send(queue[0])  # type: ignore[arg-type]
            except BlockingIOError:
                return False
            except OSError as error:
                if is_shortage(error):
                    raise
                queue.clear()  # the reading side notices too, after what the peer sent last
                break
            self.bytes_sent += sent
            if sent < len(queue[0]):
                queue[0] = memoryview(queue[0])[sent:]  # a batch can be 16 MiB, and leave in a hundred sends
                return False
            queue.popleft()
            left -= 1
        return True

    def _join(self, count: int) -> None:
        queue = self._send_queue
        frames = [queue.popleft() for _ in range(count)]
        queue.appendleft(b"".join(frames))
        if bytearray in map(type, frames):
            for frame in frames:
                if type(frame) is bytearray:
                    frame.clear()

    def _flush(self, waited: bool = False) -> None:
        with self._lock:
            if self._closed or self._sock is None:
                return
            try:
                blocked = self._flush_due = not self._send()
            except OSError:
                self._flush_due = self.stalled = True
                self._loop.remove_writer(self._sock.fileno())
                self._loop.call_later(_SHORTAGE_SECONDS, self._flush)
                return
        was_stalled, self.stalled = self.stalled, blocked
        if blocked:
            self._loop.add_writer(self._sock.fileno(), self._flush, True)
            return
        if waited:
            self._loop.remove_writer(self._sock.fileno())
        if was_stalled and self.on_drained is not None:
            self.on_drained()
        if self._send_queue:
            self._flush_due = True
            self._loop.call_soon(self._flush)

    def _read(self, sock: Connection) -> bool:
        try:
            data = sock.recv(_READ_BYTES)
        except BlockingIOError:
            return False
        except OSError as error:
            if is_shortage(error):
                self._loop.remove_reader(sock.fileno())
                self._loop.call_later(_SHORTAGE_SECONDS, self._resume_reading, sock)
                return False
            data = b""
        if data and self._feed(sock, data):
            return True
        self._loop.remove_reader(sock.fileno())
        self._broken()
        return False

    def _resume_reading(self, sock: Connection) -> None:
        if sock in self._splitters:
            self._loop.add_reader(sock.fileno(), self._read, sock)

    def _feed(self, sock: Connection, data: bytes) -> bool:
        """Return False if the bytes are not valid frames."""
        self.bytes_received += len(data)
        splitter = self._splitters[sock]
        try:
            splitter.feed(data)
            frames = list(map(unpack, splitter))
        except MALFORMED:
            return False
        for frame in frames:
            self._deliver(frame)
        if 0 < len(frames) <= FEW_FRAMES:
            self._spinner.renew()
        return True
