"""Sends this worker's pending requests to the current coordinator, and again to one that replaces it."""

from collections.abc import Iterator

from rpcdist._coordinator.client.client import CoordinatorClient, Request
from rpcdist._coordinator.v1 import coordinator_pb2 as pb
from rpcdist._membership.connection import CALL_FAILURES
from rpcdist._membership.view import View

_RETRY_SECONDS = 0.05


class Outbox:
    """Makes the blocking calls, so the session's callers need not. Belongs to the thread that runs it."""

    def __init__(self, view: View, seat: pb.Seat) -> None:
        self._view = view
        self._seat = seat
        self._client: CoordinatorClient | None = None
        self._sent: list[Request] = []  # the pending requests that this client has delivered

    def run(self) -> None:
        view = self._view
        while True:
            with view.changed:
                while not view.ended and (request := self._next()) is None:
                    view.changed.wait()
                if view.ended:
                    self._client = None
                    return
            assert self._client is not None and request is not None
            try:
                self._client.send(request)
                self._sent.append(request)
            except CALL_FAILURES:
                # The stream is about to break, or to report the job's end. If it does neither, retry.
                with view.changed:
                    view.changed.wait_for(lambda: view.ended or view.client is not self._client, _RETRY_SECONDS)

    def _next(self) -> Request | None:
        if self._client is not self._view.client:
            self._client, self._sent = self._view.client, []
        if self._client is None:
            return None
        pending = list(self._pending())
        self._sent = [request for request in self._sent if request in pending]
        return next((request for request in pending if request not in self._sent), None)

    def _pending(self) -> Iterator[Request]:
        view, seat = self._view, self._seat
        for rank, reason in view.suspects.items():
            yield pb.AccuseRequest(seat=seat, loss=pb.Loss(rank=rank, reason=reason))
        if view.serving is not None:
            yield pb.BeginShutdownRequest(seat=seat, serving=view.serving)
        if view.round_report is not None:
            calls, busy = view.round_report
            yield pb.ReportRoundRequest(seat=seat, round=view.round, calls=calls, busy=busy)
        if view.answer is not None:
            yield view.answer
