"""Finds the member who will never come: it sits in `shutdown` with no call in flight while others wait for it.

A worker in shutdown still serves, and a handler may yet join the operation. So it counts as absent only when
two probes in a row find it idle, with no call in between.
"""

from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple, Protocol

from rpcdist._runtime.loop_thread import call_on
from rpcdist._transport.transport import Transport
from rpcdist._wire import frame_types

_TICK_SECONDS = 0.5

Key = tuple[bytes, int]  # a team's or group's id, and a number that tells its waits apart


class Wait(NamedTuple):
    key: Key
    ranks: Collection[int]
    give_up: Callable[[str], object]


class Waiting(Protocol):
    def watched(self) -> Iterable[Wait]:
        """What this worker waits for now."""

    def is_engaged(self, key: Key) -> bool:
        """Whether this worker has joined in what a peer waits for."""


class Watchdog:
    """Any thread may call `notice`; the rest is for the I/O thread. It ticks only while something waits.

    `leaving` gives the ranks that are in shutdown. `idle_mark` gives None unless this worker is, with no call
    in flight; then it gives a value that every call changes.
    """

    def __init__(
        self, transport: Transport, leaving: Callable[[], Collection[int]], idle_mark: Callable[[], Any]
    ) -> None:
        self.sources: list[Waiting] = []
        self.on_tick: list[Callable[[], object]] = []
        self._transport = transport
        self._leaving = leaving
        self._idle_mark = idle_mark
        self._ticking = False
        self._marks: dict[tuple[int, Key], Any] = {}

    def notice(self) -> None:
        """Call after a wait has begun."""
        if not self._ticking:
            self._ticking = True
            loop = self._transport.loop
            call_on(loop, loop.call_later, _TICK_SECONDS, self._tick)

    def _waits(self) -> list[Wait]:
        return [wait for source in self.sources for wait in source.watched()]

    def _tick(self) -> None:
        self._ticking = False
        waits = self._waits()
        leaving = set(self._leaving()) - {self._transport.peers.rank}
        asked = {(rank, wait.key) for wait in waits for rank in leaving.intersection(wait.ranks)}
        self._marks = {question: self._marks.get(question) for question in asked}
        for rank, key in asked:
            self._transport.post(rank, (frame_types.PROBE, key))
        if waits:
            self.notice()
        for listener in self.on_tick:
            listener()

    def on_probe(self, peer: int, frame: Any) -> None:
        key = frame[1]
        engaged = any(source.is_engaged(key) for source in self.sources)
        self._transport.post(peer, (frame_types.PROBE_REPLY, key, None if engaged else self._idle_mark()))

    def on_probe_reply(self, peer: int, frame: Any) -> None:
        _, key, mark = frame
        earlier, self._marks[peer, key] = self._marks.get((peer, key)), mark
        if mark is not None and mark == earlier:
            for wait in self._waits():
                if wait.key == key:
                    wait.give_up(f"{self._transport.peers.infos[peer]} is in shutdown(), and will not take part")
