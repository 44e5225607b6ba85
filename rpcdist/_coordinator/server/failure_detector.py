"""Decides who is lost, from streams that end and from members' reports.

A stream that ends is a loss at once, unless the coordinator has just stalled: the member may then have given up on it.
Such a member is absent, and has the failover timeout to resume. If the others hear that it has gone on to elect a new
coordinator, this one steps down, so that they all move together. If its port refuses them, it is dead.

A report needs no check if its suspect is dead, since that one's stream ends. If both ends of the broken channel answer
a straggler query, one must go all the same. A few other members try to connect to both, and the evidence decides.
"""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import Callable

from rpcdist._base.members import is_client
from rpcdist._coordinator.protocol.limits import failover_timeout
from rpcdist._coordinator.server.stall_clock import StallClock
from rpcdist._coordinator.server.straggler_query import StragglerQuery
from rpcdist._coordinator.state.blame import Pair, choose_culprit
from rpcdist._coordinator.state.job import Job
from rpcdist._coordinator.v1 import coordinator_pb2 as pb

_log = logging.getLogger("rpcdist.coordinator")

_SETTLE_SECONDS = 5.0  # after a stall, for gRPC to notice the streams that it cost
_GATHER_SECONDS = 0.1  # for a dead suspect's stream to end, and for the other reports of one fault to arrive
_SHORTEST_TIMEOUT = 0.1  # a member's setting must not make the coordinator spin
_WITNESSES = 3
_MOST_PROBED = 16
_STREAM_ENDED = "its process ended, or it stopped answering the coordinator"


class FailureDetector:
    """Watches one running job. Belongs to the coordinator's loop."""

    def __init__(self, job: Job, query: StragglerQuery, peer_timeout: float, publish: Callable[[], None]) -> None:
        self._job = job
        self._query = query
        self._publish = publish
        workers = (job.members[rank] for rank in job.live() if not is_client(rank))
        shortest = min([peer_timeout, *(worker.peer_timeout for worker in workers if worker.peer_timeout > 0)])
        self._grace = failover_timeout(shortest)
        self._longest_silence = failover_timeout(peer_timeout * 1.1)  # by then keepalive has found a frozen member
        self._clock = StallClock(max(shortest, _SHORTEST_TIMEOUT), lambda: not job.over)
        self._absent: dict[int, tuple[float, str]] = {}  # since when, and the reason if it stays away
        self._reports: dict[Pair, tuple[float, str]] = {}  # when each came, and its reason, in that order
        self._favored = job.embedder  # losing it costs the store, so it wins one tie
        self._check: asyncio.Task[None] | None = None

    def is_absent(self, rank: int) -> bool:
        return rank in self._absent

    def expect(self, ranks: list[int], reason: str = _STREAM_ENDED) -> None:
        """Give members that have no stream the failover timeout to open one."""
        self._absent.update(dict.fromkeys(ranks, (time.monotonic(), reason)))
        if self._grace < math.inf:
            asyncio.get_running_loop().call_later(self._grace, self._expire, ranks)

    def stream_opened(self, rank: int) -> None:
        self._absent.pop(rank, None)

    def stream_ended(self, rank: int) -> None:
        if self._clock.since_stall() > _SETTLE_SECONDS or not self._job.is_live(rank):
            self._job.remove(rank, _STREAM_ENDED)
            return
        self.expect([rank])
        for reporter, suspect in list(self._reports):
            if suspect == rank:
                self._drop_if_dead(reporter, suspect)
        self._start_checks()

    def report_failover(self, reporter: int, loss: pb.Loss) -> None:
        """Take the news that a member has given up on this coordinator. Only after a stall is it in the right."""
        job = self._job
        if job.over or not (job.is_live(reporter) and job.is_live(loss.rank)):
            return
        if not self._stalled_lately():
            job.remove(loss.rank, loss.reason)
        elif job.embedder is not None:
            job.remove(job.embedder, "it stopped answering, and the others went on without it")
        else:
            _log.info("Job %r has moved to a coordinator of its own, since this one stalled", job.name)
            job.moved = True
            self.expect(list(job.members), "it moved to another coordinator")

    def report_suspect(self, reporter: int, loss: pb.Loss) -> None:
        job = self._job
        if reporter == loss.rank or not (job.is_live(reporter) and job.is_live(loss.rank)):
            return
        self._reports.setdefault((reporter, loss.rank), (time.monotonic(), loss.reason))
        self._drop_if_dead(reporter, loss.rank)
        self._start_checks()

    def _stalled_lately(self) -> bool:
        return self._clock.since_stall() < self._grace  # both are infinite if the peer timeout is

    def _drop_if_dead(self, reporter: int, suspect: int) -> None:
        """Drop a suspect that has no stream either."""
        job = self._job
        # A member that gives up on a stalled coordinator closes its channel to the embedder, and others may follow it.
        ambiguous = reporter == job.embedder and self._stalled_lately() and len(job.live()) > 2
        if suspect in self._absent and job.is_live(reporter) and not ambiguous and not is_client(reporter):
            job.remove(suspect, self._reports[reporter, suspect][1])

    def _expire(self, ranks: list[int]) -> None:
        awake, now = self._clock.since_stall(), time.monotonic()
        left = {rank: self._grace - min(awake, now - self._absent[rank][0]) for rank in ranks if rank in self._absent}
        if later := [rank for rank in left if left[rank] > 0]:
            asyncio.get_running_loop().call_later(max(left.values()), self._expire, later)
        for rank in left.keys() - later:
            self._job.remove(rank, self._absent.pop(rank)[1])
        self._publish()

    def _open_reports(self) -> list[Pair]:
        job = self._job
        return [] if job.over else [pair for pair in self._reports if all(map(job.is_live, pair))]

    def _start_checks(self) -> None:
        if self._check is None or self._check.done():
            self._check = asyncio.create_task(self._run_checks())

    async def _run_checks(self) -> None:
        job = self._job
        while True:
            await asyncio.sleep(_GATHER_SECONDS)
            reports, absent = self._open_reports(), list(filter(job.is_live, self._absent))
            if job.over or job.moved or not (reports or absent):
                self._reports.clear()
                return
            try:
                await self._check_once(reports, absent)
            except Exception:
                _log.exception("Job %r could not check on its members, and will try again", job.name)

    async def _check_once(self, reports: list[Pair], absent: list[int]) -> None:
        """Run one query, and drop whom it shows to be dead or at fault."""
        job = self._job
        doubted = dict.fromkeys(itertools.chain(*reports, absent))
        workers = (rank for rank in job.live() if rank not in self._absent and not is_client(rank))
        witnesses = sorted(workers, key=doubted.__contains__)
        probe = pb.Probe(witnesses=witnesses[:_WITNESSES], ranks=list(doubted)[:_MOST_PROBED])
        answers = await self._query.ask((), self._publish, probe)
        if job.moved:
            return
        for rank in answers.dead & self._absent.keys():
            job.remove(rank, "its process ended")
        if reports == self._open_reports():  # else a member may have died after it answered
            while decidable := [pair for pair in self._open_reports() if self._is_decidable(pair, answers.silent)]:
                self._drop_culprit(decidable, answers.probes)
        self._publish()

    def _is_decidable(self, pair: Pair, silent: list[int]) -> bool:
        # A silent member is busy, and will answer, or is frozen, and will lose its stream.
        waited = min(time.monotonic() - self._reports[pair][0], self._clock.since_stall())
        return not any(rank in self._absent or (rank in silent and waited < self._longest_silence) for rank in pair)

    def _drop_culprit(self, reports: list[Pair], probes: dict[Pair, bool]) -> None:
        clients = filter(is_client, itertools.chain(*reports))  # no worker is dropped for a client's sake
        culprit = next(clients, None) or choose_culprit(reports, probes, self._favored)
        reporter, suspect = pair = next(pair for pair in reports if culprit in pair)
        reason = self._reports[pair][1]
        if culprit == reporter:
            reason = f"it was cut off from rank {suspect}, which is alive ({reason})"
        if self._favored in pair and not is_client(culprit):
            self._favored = None
        self._job.remove(culprit, reason)
