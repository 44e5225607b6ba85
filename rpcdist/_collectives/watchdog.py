"""Finds the member who will never come: it sits in `shutdown` with no call in flight while others wait for it.

A worker in shutdown still serves, and a handler may yet join the operation. So it counts as absent only when
two probes in a row find it idle, with no call in between.
"""

import logging
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from rpcdist._collectives.comm.argument_check import some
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


logger = logging.getLogger("rpcdist")

PATIENCE_SECONDS = 30.0
_ANSWER_SECONDS = 5.0


class CollectiveStatus(NamedTuple):
    """How far one worker has come in one group. A member has reached collective `n` if its `begun` exceeds `n`."""

    group: bytes  # the same on every member
    ranks: tuple[int, ...]  # the members' world ranks, sorted
    begun: int  # how many collectives this worker has called
    operation: str | None = None  # the one that it is in now, if any
    number: int = 0  # that one's place in the group's order, from 0
    seconds: float = 0.0  # since that one was called


@dataclass
class _Roll:
    asked_at: float
    arrived: dict[int, bool] = field(default_factory=dict)
    is_over: bool = False


class RollCall:
    """Only the I/O thread may touch it. `has_begun` takes a group and the number of a collective."""

    def __init__(
        self,
        transport: Transport,
        standings: Callable[[], Iterable[CollectiveStatus]],
        has_begun: Callable[[tuple[bytes, int]], bool],
    ) -> None:
        self._transport = transport
        self._standings = standings
        self._has_begun = has_begun
        self._rolls: dict[tuple[bytes, int], _Roll] = {}

    def tick(self) -> None:
        overdue = {(s.group, s.number): s for s in self._standings() if s.operation and s.seconds >= PATIENCE_SECONDS}
        self._rolls = {key: roll for key, roll in self._rolls.items() if key in overdue}
        for key, standing in overdue.items():
            others = [rank for rank in standing.ranks if rank != self._transport.peers.rank]
            if (roll := self._rolls.get(key)) is None:
                self._rolls[key] = _Roll(standing.seconds)
                for rank in others:
                    self._transport.post(rank, (frame_types.ROLL_CALL, key))
            elif not roll.is_over:
                roll.is_over = len(roll.arrived) == len(others) or standing.seconds > roll.asked_at + _ANSWER_SECONDS
                if roll.is_over:
                    self._report(standing, {rank: roll.arrived.get(rank) for rank in others})

    def _report(self, standing: CollectiveStatus, arrived: dict[int, bool | None]) -> None:
        infos = self._transport.peers.infos
        findings = [
            f"{what}: {some(who)}."
            for answer, what in ((False, "Not arrived"), (None, "Not answering"))
            if (who := [str(infos[rank]) for rank in arrived if arrived[rank] is answer])
        ]
        if findings:  # else it is just a long transfer
            logger.warning(
                "%s has waited %.0f s in %s, collective %d of world ranks %s. %s",
                infos[self._transport.peers.rank],
                standing.seconds,
                standing.operation,
                standing.number,
                some([str(rank) for rank in standing.ranks]),
                " ".join(findings),
            )

    def on_roll_call(self, peer: int, frame: Any) -> None:
        self._transport.post(peer, (frame_types.ROLL_CALL_REPLY, frame[1], self._has_begun(frame[1])))

    def on_roll_call_reply(self, peer: int, frame: Any) -> None:
        if roll := self._rolls.get(frame[1]):
            roll.arrived[peer] = frame[2]
