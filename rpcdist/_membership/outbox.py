"""Sends this worker's pending requests to the current coordinator, and again to one that replaces it."""

import logging

from rpcdist._coordinator.client.client import CoordinatorClient, Request
from rpcdist._membership.connection import CALL_FAILURES
from rpcdist._membership.view import View

_log = logging.getLogger("rpcdist.rendezvous")

_RETRY_SECONDS = 0.05


class Outbox:
    """Makes the blocking calls, so the session's callers need not. Belongs to the thread that runs it."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._client: CoordinatorClient | None = None
        self._sent: list[Request] = []  # the pending requests that this client has delivered

    def run(self) -> None:
        view, logged = self._view, False
        while not view.ended:
            try:
                self._send_next()
            except Exception as error:
                if not isinstance(error, CALL_FAILURES) and not logged:
                    logged = True
                    _log.exception("A request to the coordinator failed here, and will be tried again")
                # The stream is about to break, or to report the job's end. If it does neither, retry.
                with view.changed:
                    view.changed.wait_for(lambda: view.ended or view.client is not self._client, _RETRY_SECONDS)
        self._client = None

    def _send_next(self) -> None:
        view = self._view
        with view.changed:
            while not view.ended and (request := self._next()) is None:
                view.changed.wait()
            if view.ended:
                return
        assert self._client is not None and request is not None
        self._client.send(request)
        self._sent.append(request)

    def _next(self) -> Request | None:
        if self._client is not self._view.client:
            self._client, self._sent = self._view.client, []
        if self._client is None:
            return None
        pending = list(self._view.requests())
        self._sent = [request for request in self._sent if request in pending]
        return next((request for request in pending if request not in self._sent), None)
