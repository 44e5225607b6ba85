"""What a session needs from the worker around it."""

import threading
from collections.abc import Callable, Sequence
from typing import Protocol


class Standing(Protocol):
    """How far this worker has come in one group. The fields are those of the message in coordinator.proto."""

    @property
    def group(self) -> bytes: ...
    @property
    def ranks(self) -> Sequence[int]: ...
    @property
    def begun(self) -> int: ...
    @property
    def operation(self) -> str | None: ...
    @property
    def number(self) -> int: ...
    @property
    def seconds(self) -> float: ...


class SessionEvents(Protocol):
    """Called from any thread, one call at a time. No method may block."""

    def lost(self, rank: int, reason: str) -> None:
        """Called once per rank; this worker's own rank means that it was dropped.

        `reason` completes "worker1 (rank 1) is lost: ...".
        """

    def announce(self, note: bytes) -> None:
        """Deliver the note to `Session.announced` of every other live worker, over the message links."""

    def watch(self, rank: int) -> None:
        """Open a link to the rank, so that its death leads to `Session.report_suspect`."""

    def collective_statuses(self) -> Sequence[Standing]:
        """One for each open group."""


class EventQueue:
    """Keeps events until there is someone to hear them. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a listener may close the session, which announces
        self._listener: SessionEvents | None = None
        self._kept: list[Callable[[SessionEvents], None]] = []

    def start(self, listener: SessionEvents) -> None:
        with self._lock:
            self._listener = listener
            while self._kept:
                self._kept.pop(0)(listener)

    def stop(self) -> None:
        with self._lock:
            self._listener = None

    def lost(self, rank: int, reason: str) -> None:
        self._emit(lambda listener: listener.lost(rank, reason))

    def announce(self, note: bytes) -> None:
        self._emit(lambda listener: listener.announce(note))

    def watch(self, rank: int) -> None:
        self._emit(lambda listener: listener.watch(rank))

    def collective_statuses(self) -> Sequence[Standing]:
        with self._lock:
            return [] if self._listener is None else self._listener.collective_statuses()

    def _emit(self, event: Callable[[SessionEvents], None]) -> None:
        with self._lock:
            if self._listener is None:
                self._kept.append(event)
            else:
                event(self._listener)
