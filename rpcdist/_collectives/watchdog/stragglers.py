"""Logs who has not arrived at a collective that has waited long, by asking each member how far it has come."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rpcdist._collectives.comm.argument_check import some
from rpcdist._transport.transport import Transport
from rpcdist._wire import frame_types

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
