"""Forwards the ranks' standard output and error from their pipes."""

import os
import selectors
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO

from rpcdist._launch.log_prefix import LinePrefixer

STDOUT, STDERR = 1, 2

_ADDED, _STOP = b"a", b"x"  # what wakes the thread
_HOLD_SECONDS = 1.0  # how long to wait for the end of a line before showing its start, such as a prompt
_READ_BYTES = 1 << 20  # no pipe holds more, so one read empties it


@dataclass
class _Source:
    rank: int
    stream: int
    pipe: IO[bytes]
    held_since: float | None = None


class LogForwarder(threading.Thread):
    """A thread that reads the pipes. Any thread may `add` and `drain`, and one may `start` and `close`.

    `show(rank, stream, text)` gets prefixed text. `ended(rank)` is called when a rank closes a pipe, as it does
    when it dies. They are called one at a time and must not raise.

    It overrides `run`, since ipykernel 6 ties a thread that has a `target` to the cell that started it, and would
    send all later output there.
    """

    def __init__(self, show: Callable[[int, int, bytes], None], ended: Callable[[int], None] = lambda _: None) -> None:
        super().__init__(name="rpcdist-log-forwarder", daemon=True)
        self._show, self._ended = show, ended
        self._prefixers = {STDOUT: LinePrefixer(), STDERR: LinePrefixer()}
        self._sources: list[_Source] = []
        self._reading = threading.Lock()
        self._wake_reader, self._wake_writer = os.pipe()

    def add(self, rank: int, stdout: IO[bytes] | None, stderr: IO[bytes] | None) -> None:
        for stream, pipe in ((STDOUT, stdout), (STDERR, stderr)):
            assert pipe is not None
            os.set_blocking(pipe.fileno(), False)
            with self._reading:
                self._sources.append(_Source(rank, stream, pipe))
        if self.is_alive():
            os.write(self._wake_writer, _ADDED)

    def run(self) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._wake_reader, selectors.EVENT_READ)
            self._register(selector)
            while True:
                holding = [source for source in self._sources if source.held_since is not None]
                ready = selector.select(_HOLD_SECONDS / 4 if holding else None)
                with self._reading:
                    for key, _ in ready:
                        if key.data is None:
                            if _STOP in os.read(self._wake_reader, _READ_BYTES):
                                return
                            self._register(selector)
                        elif not self._read(key.data):
                            selector.unregister(key.fileobj)
                            self._release(key.data)
                            self._sources.remove(key.data)
                            key.data.pipe.close()
                            self._ended(key.data.rank)
                    for source in holding:
                        if source.held_since is not None and time.monotonic() - source.held_since > _HOLD_SECONDS:
                            self._read(source)  # showing the others' text may have taken all that time
                            self._release(source)

    def drain(self) -> None:
        """Show everything that the ranks have written so far, and end the last line."""
        with self._reading:
            for source in self._sources:
                self._read(source)
                self._release(source)
            for stream, prefixer in self._prefixers.items():
                if (rank := prefixer.line_rank) is not None:
                    self._show(rank, stream, prefixer.end_line())

    def close(self) -> None:
        os.write(self._wake_writer, _STOP)  # closing it would not do, since a fork may have a copy
        if self.is_alive():
            self.join()
        self.drain()
        for source in self._sources:
            source.pipe.close()
        self._sources.clear()
        os.close(self._wake_reader)
        os.close(self._wake_writer)

    def _register(self, selector: selectors.BaseSelector) -> None:
        for source in self._sources[:]:
            if source.pipe not in selector.get_map():
                selector.register(source.pipe, selectors.EVENT_READ, source)

    def _read(self, source: _Source) -> bool:
        """Returns False at the end of the pipe."""
        try:
            data = os.read(source.pipe.fileno(), _READ_BYTES)
        except BlockingIOError:
            return True
        prefixer = self._prefixers[source.stream]
        text = prefixer.feed(source.rank, data)
        if not prefixer.holds(source.rank):
            source.held_since = None
        elif text or source.held_since is None:
            source.held_since = time.monotonic()
        self._pass_on(source, text)
        return bool(data)

    def _release(self, source: _Source) -> None:
        source.held_since = None
        self._pass_on(source, self._prefixers[source.stream].release(source.rank))

    def _pass_on(self, source: _Source, text: bytes) -> None:
        if text:
            self._show(source.rank, source.stream, text)
