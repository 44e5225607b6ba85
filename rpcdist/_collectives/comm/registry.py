"""A worker's teams, by id."""

import hashlib
import threading
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

from rpcdist._collectives.comm.communicator import Team
from rpcdist._collectives.comm.dependencies import Services
from rpcdist._collectives.watchdog.shutdown_probe import Key, Wait
from rpcdist._collectives.watchdog.stragglers import RollCall, Standing
from rpcdist._transport.data.channel import Lane
from rpcdist._wire import frame_types
from rpcdist._wire.frames import pack


def derive_id(*facts: Any) -> bytes:
    """Members that know the same facts get the same id, with no need to talk."""
    return hashlib.blake2b(pack(facts), digest_size=16).digest()


class Teams:
    """Any thread may touch it."""

    def __init__(self, services: Services) -> None:
        self.services = services
        self._teams: dict[bytes, Team] = {}
        self._closed: set[bytes] = set()
        self._uses: Counter[bytes] = Counter()
        self._lock = threading.Lock()
        transport = services.transport
        transport.on_group_lane = self._on_lane
        transport.handlers[frame_types.GROUP_BREAK] = self._on_break
        transport.handlers[frame_types.GROUP_TOKENS] = self._on_tokens
        transport.handlers[frame_types.GROUP_ADDRESS] = self._on_address
        transport.on_unreachable.append(self._on_unreachable)
        services.absences.sources.append(self)
        services.absences.on_tick.append(RollCall(transport, self.waits, self.is_engaged).tick)

    def next_id(self, *facts: Any) -> bytes:
        """A new id each time; the nth for some facts is the same on every worker."""
        key = derive_id(*facts)
        with self._lock:
            self._uses[key] += 1
            return derive_id(key, self._uses[key])

    def open(self, team_id: bytes, members: tuple[int, ...]) -> Team:
        team = self._find(team_id)
        assert team is not None, "ids are never reused"
        team.open(tuple(sorted(members)))
        return team

    def close(self, team: Team) -> None:
        if team.id not in self._closed:
            team.close(partial(self._forget, team.id))

    def busy(self) -> bool:
        return any(team.running is not None for team in self._teams.copy().values())

    def waits(self) -> list[Standing]:
        """How far this worker has come in each open group, and which collective it is in. Takes no lock."""
        return [team.standing() for team in self._teams.copy().values() if team.members]

    def watched(self) -> Iterator[Wait]:
        for team in self._teams.copy().values():
            if (number := team.running) is not None:
                yield Wait((team.id, number), team.members, partial(team.abandon, number))

    def is_engaged(self, key: Key) -> bool:
        team_id, number = key
        team = self._teams.get(team_id)
        return number >= 0 and (team_id in self._closed or (team is not None and team.called > number))

    def _forget(self, team_id: bytes) -> None:
        with self._lock:
            self._closed.add(team_id)
            self._teams.pop(team_id, None)

    def _find(self, team_id: bytes) -> Team | None:
        with self._lock:
            if team_id not in self._teams and team_id not in self._closed:
                self._teams[team_id] = Team(team_id, self.services)
            return self._teams.get(team_id)

    def _on_lane(self, team_id: bytes, lane: Lane) -> None:
        if team := self._find(team_id):
            team.arrive(lane.peer, lane)
        else:
            self.services.transport.lanes.discard(lane)

    def _on_address(self, peer: int, frame: Any) -> None:
        if team := self._find(frame[1]):
            team.arrive(peer, frame[2])

    def _on_break(self, peer: int, frame: Any) -> None:
        if team := self._find(frame[1]):
            team.mark_broken(*frame[2:])

    def _on_tokens(self, peer: int, frame: Any) -> None:
        _, team_id, number, copies = frame
        holdings = self.services.references.adopt(copies)
        if team := self._find(team_id):
            team.receive_holdings(number, peer, holdings)

    def _on_unreachable(self, peer: int) -> None:
        for team in self._teams.copy().values():
            if peer in team.members or self.services.transport.peers.closed:
                team.mark_broken(0, f"{team.peers.infos[peer]} is gone")
