"""The jobs that a coordinator serves."""

import asyncio
import logging
import math

from rpcdist._coordinator.protocol.errors import Refused, Unavailable, UnknownMember
from rpcdist._coordinator.protocol.formatting import name_process
from rpcdist._coordinator.server.referrals import Referrals
from rpcdist._coordinator.server.update_stream import UpdateStream
from rpcdist._coordinator.state.admission import is_flexible
from rpcdist._coordinator.state.job import Job
from rpcdist._coordinator.v1 import coordinator_pb2 as pb

_log = logging.getLogger("rpcdist.coordinator")


class Registry:
    """A daemon's jobs by name, or an embedded coordinator's one job. Belongs to the coordinator's loop."""

    def __init__(self, embedded_job: Job | None, max_jobs: int, peer_timeout: float = math.inf) -> None:
        """With `max_jobs` 0 it only refers newcomers, and tells the others to try again."""
        self.referrals = Referrals()
        self._peer_timeout = peer_timeout
        self._max_jobs = max_jobs
        self.embedded = None if embedded_job is None else self._new_stream(embedded_job)
        self.streams = {} if self.embedded is None else {self.embedded.job.name: self.embedded}
        self.stopped = asyncio.Event()

    @property
    def closing(self) -> bool:
        return self.stopped.is_set() or (self.embedded is not None and self.embedded.job.over)

    def admit(self, name: str, request: pb.JoinRequest) -> UpdateStream:
        self._check_serving()
        stream = self.streams.get(name)
        had_started = stream is not None and stream.job.roster is not None
        if self.embedded is None and (stream is None or stream.job.moved):
            self._check_may_start(name, request, stream is not None)
        if stream is not None:
            if stream.awaits_other(request.member):
                raise Unavailable(f"the earlier run of job {name!r} is out of touch, and may still come back")
            try:
                stream.job.admit(request)
            finally:
                stream.publish()  # the members that wait are told of a refusal too
        elif self.embedded is None:
            if len(self.streams) >= self._max_jobs:
                raise Refused(
                    f"The coordinator cannot take job {name!r}: it already has {self._max_jobs}, which is its "
                    "--max-jobs. Try again when one has ended, or start it with a higher limit."
                )
            stream = self.streams[name] = self._new_stream(Job(name, request, embedded=False))
        else:
            job = self.embedded.job
            raise Refused(
                f"The port belongs to job {job.name!r}, whose coordinator runs in "
                f"{name_process(job.members[job.embedder or 0])}, but this worker is of job {name!r}. "
                "Give each job its own MASTER_PORT, and all workers of one job the same RPCDIST_JOB."
            )
        job = stream.job
        if not had_started:
            joiner = name_process(job.members[job.rank_of(request.member.seat) or 0])
            _log.info("Job %r has %d of %d workers, with %s", name, len(job.members), job.world_size, joiner)
            if job.roster is not None:
                _log.info("Job %r started", name)
        return stream

    def _check_may_start(self, name: str, request: pb.JoinRequest, has_moved: bool) -> None:
        if is_flexible(request.member):
            self.referrals.check(name)
            if has_moved or request.replaces:
                raise Unavailable(f"job {name!r} is not there")
        if not self._max_jobs:
            raise Unavailable("its rank 0 starts no job while an earlier run may still be going")
        if request.member.client:
            others = ", ".join(map(repr, sorted(self.streams)[:20])) or "none"
            raise Refused(f"The coordinator has no job {name!r}. Name one with job= or RPCDIST_JOB: it has {others}.")

    def find(self, name: str, seat: pb.Seat, *, any_rank: bool = False) -> UpdateStream:
        self._check_serving()
        stream = self.streams.get(name)
        if stream is None or not (stream.job.rank_of(seat) is not None if any_rank else stream.job.holds(seat)):
            raise UnknownMember(f"job {name!r} has no such member")
        if stream.job.moved:
            raise Unavailable("the job has moved to a coordinator of its own")
        return stream

    def _new_stream(self, job: Job) -> UpdateStream:
        return UpdateStream(job, self._peer_timeout, self._forget_if_over)

    def _forget_if_over(self, stream: UpdateStream) -> None:
        """Free the job's name for its next run. Its open streams still get their last update."""
        if stream.job.over and self.streams.get(stream.job.name) is stream and stream is not self.embedded:
            del self.streams[stream.job.name]
            if stream.job.finished:
                _log.info("Job %r finished", stream.job.name)
                return
            if stream.job.roster is not None:
                self.referrals.expect(stream.job.name)
            _log.info(
                "Job %r has %s", stream.job.name, "lost its quorum" if stream.job.quorum_lost else "no workers left"
            )

    def stop(self) -> None:
        self.stopped.set()
        for stream in self.streams.values():
            stream.end()

    def _check_serving(self) -> None:
        if self.closing:
            raise Unavailable("it is closing")
