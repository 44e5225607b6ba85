"""What a daemon knows of jobs that run at coordinators of their own, as they do once it has been away."""

import contextlib
from collections.abc import Iterator
from time import monotonic

from rpcdist._coordinator.protocol.errors import Moved, Unavailable
from rpcdist._coordinator.protocol.limits import RETURN_SECONDS
from rpcdist._coordinator.v1 import coordinator_pb2 as pb


class Referrals:
    """Belongs to the coordinator's loop."""

    def __init__(self) -> None:
        self._started = monotonic()
        self._known: dict[str, list[pb.Referral]] = {}  # several, while a dropped coordinator still calls
        self._last_seen: dict[str, float] = {}

    @contextlib.contextmanager
    def hold(self, name: str, referral: pb.Referral) -> Iterator[None]:
        held = self._known.setdefault(name, [])
        held.append(referral)
        try:
            yield
        finally:
            held.remove(referral)
            if not held:
                del self._known[name]
                self.expect(name)

    def expect(self, name: str) -> None:
        """Note that the job has gone out of sight, and so may soon call from elsewhere."""
        now = monotonic()
        self._last_seen = {job: when for job, when in self._last_seen.items() if now - when < RETURN_SECONDS}
        self._last_seen[name] = now

    def check(self, name: str) -> None:
        """Raise if the job runs elsewhere, or has not yet had the time to say so."""
        if name in self._known:
            raise Moved(self._known[name][-1])
        if monotonic() - self._last_seen.get(name, self._started) < RETURN_SECONDS:
            raise Unavailable(f"it waits a moment, in case job {name!r} already runs elsewhere")
