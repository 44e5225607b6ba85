"""The jobs that a coordinator serves."""

import logging

from rpcdist._coordinator.protocol.errors import Refused, Unavailable, UnknownMember
from rpcdist._coordinator.protocol.formatting import name_process
from rpcdist._coordinator.server.update_stream import Feed
from rpcdist._coordinator.state.job import Job
from rpcdist._coordinator.v1 import coordinator_pb2 as pb

_log = logging.getLogger("rpcdist.coordinator")


class Registry:
    """A daemon's jobs by name, or an embedded coordinator's one job. Belongs to the coordinator's loop."""

    def __init__(self, embedded_job: Job | None, max_jobs: int) -> None:
        self._max_jobs = max_jobs
        self.embedded = None if embedded_job is None else Feed(embedded_job)
        self.feeds = {} if self.embedded is None else {self.embedded.job.name: self.embedded}
        self._stopping = False

    @property
    def closing(self) -> bool:
        return self._stopping or (self.embedded is not None and self.embedded.job.over)

    def admit(self, name: str, request: pb.JoinRequest) -> Feed:
        self._check_serving()
        feed = self.feeds.get(name)
        if feed is not None:
            try:
                feed.job.admit(request)
            finally:
                feed.publish()  # those who wait also hear of a refusal
        elif self.embedded is None:
            if len(self.feeds) >= self._max_jobs:
                raise Refused(
                    f"The coordinator cannot take job {name!r}: it already has {self._max_jobs}, which is its "
                    "--max-jobs. Try again when one has ended, or start it with a higher limit."
                )
            feed = self.feeds[name] = Feed(Job(name, request, embedded=False))
        else:
            job = self.embedded.job
            raise Refused(
                f"The port belongs to job {job.name!r}, whose coordinator runs in "
                f"{name_process(next(iter(job.members.values())))}, but this worker is of job {name!r}. "
                "Give each job its own MASTER_PORT, and all workers of one job the same RPCDIST_JOB."
            )
        job = feed.job
        joiner = name_process(request.member)
        _log.info("Job %r has %d of %d workers, with %s", name, len(job.members), job.world_size, joiner)
        if job.roster is not None:
            _log.info("Job %r started", name)
        return feed

    def find(self, name: str, seat: pb.Seat) -> Feed:
        self._check_serving()
        feed = self.feeds.get(name)
        if feed is None or not feed.job.holds(seat):
            raise UnknownMember(f"job {name!r} has no such member")
        return feed

    def forget_if_over(self, feed: Feed) -> None:
        """Free the job's name for its next run. Its open streams still get their last update."""
        if feed.job.over and self.feeds.get(feed.job.name) is feed and feed is not self.embedded:
            del self.feeds[feed.job.name]
            _log.info("Job %r %s", feed.job.name, "finished" if feed.job.finished else "has no workers left")

    def stop(self) -> None:
        self._stopping = True
        for feed in self.feeds.values():
            feed.end()

    def _check_serving(self) -> None:
        if self.closing:
            raise Unavailable("it is closing")
