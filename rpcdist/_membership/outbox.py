"""Sending what this worker has to say to whichever coordinator it has."""

from collections.abc import Iterator

from rpcdist._coordinator.client.client import CoordinatorClient, Report
from rpcdist._coordinator.v1 import coordinator_pb2 as pb
from rpcdist._membership.connection import CALL_FAILURES
from rpcdist._membership.view import View

_RETRY_SECONDS = 0.05


class Reporter:
    """Makes the blocking calls, so the session's callers need not. Belongs to the thread that runs it."""

    def __init__(self, view: View, seat: pb.Seat) -> None:
        self._view = view
        self._seat = seat
        self._client: CoordinatorClient | None = None
        self._told: list[Report] = []  # what that client has delivered, of all that is still to be said

    def run(self) -> None:
        view = self._view
        while True:
            with view.changed:
                while not view.ended and (report := self._next()) is None:
                    view.changed.wait()
                if view.ended:
                    self._client = None
                    return
            assert self._client is not None and report is not None
            try:
                self._client.send(report)
                self._told.append(report)
            except CALL_FAILURES:
                # The stream is about to break, or to bring the end. If it does neither, say it again.
                with view.changed:
                    view.changed.wait_for(lambda: view.ended or view.client is not self._client, _RETRY_SECONDS)

    def _next(self) -> Report | None:
        if self._client is not self._view.client:
            self._client, self._told = self._view.client, []
        if self._client is None:
            return None
        standing = list(self._standing())
        self._told = [report for report in self._told if report in standing]
        return next((report for report in standing if report not in self._told), None)

    def _standing(self) -> Iterator[Report]:
        view, seat = self._view, self._seat
        for rank, reason in view.accused.items():
            yield pb.AccuseRequest(seat=seat, loss=pb.Loss(rank=rank, reason=reason))
        if view.serving is not None:
            yield pb.BeginShutdownRequest(seat=seat, serving=view.serving)
        if view.report is not None:
            calls, busy = view.report
            yield pb.ReportRoundRequest(seat=seat, round=view.round, calls=calls, busy=busy)
        if view.answer is not None:
            yield view.answer
