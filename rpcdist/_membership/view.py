"""What one worker knows about its running job. No socket is touched here."""

import enum
import threading
from collections.abc import Callable

from rpcdist._coordinator.client.client import CoordinatorClient
from rpcdist._coordinator.v1 import coordinator_pb2 as pb


class RoundResult(enum.Enum):
    """The outcome of a shutdown round."""

    AGAIN = pb.VERDICT_AGAIN  # calls were started, or a worker was lost, since the previous round
    ORPHANS = pb.VERDICT_ORPHANS  # nothing changed, but handlers still run somewhere
    DONE = pb.VERDICT_DONE


class View:
    """Shared by all of the session's threads. Hold `changed` to touch it, and notify after a change."""

    def __init__(self, rank: int, world_size: int, on_lost: Callable[[int, str], None]) -> None:
        self.changed = threading.Condition()
        self.rank = rank
        self._on_lost = on_lost

        # These come from the coordinator.
        self.client: CoordinatorClient | None = None  # None while there is no stream
        self.embedder: int | None = None  # the rank that runs the coordinator, or None for a daemon
        self.lost: dict[int, str] = {}
        self.leaving: frozenset[int] = frozenset()
        self.awaited = list(range(world_size))
        self.round = 0
        self.round_result = RoundResult.AGAIN
        self._instance = b""

        # The outbox sends these. Each is kept until it has taken effect, since a new coordinator needs it too.
        self.suspects: dict[int, str] = {}
        self.failed_over: dict[int, bytes] = {}  # by rank, the coordinator instance that it last gave up on
        self.serving: bool | None = None  # None until shutdown begins
        self.round_report: tuple[int, bool] | None = None
        self.answer: pb.AnswerRollCallRequest | None = None

        self.successors: dict[int, pb.Successor] = {}  # by the rank that announced it
        self.on_standby: set[int] = set()  # the ranks that announced standby since the last failover
        self.closed = False

    @property
    def over(self) -> bool:
        """Whether the job has finished, or goes on without this worker."""
        return self.round_result is RoundResult.DONE or self.rank in self.lost

    @property
    def ended(self) -> bool:
        return self.over or self.closed

    def lose(self, rank: int, reason: str) -> None:
        """Record a loss and, if it is new, call `on_lost`. Call this without holding `changed`."""
        with self.changed:
            # After a close, the loss of this worker only echoes its own departure.
            is_news = rank not in self.lost and not self.closed
            self.lost.setdefault(rank, reason)
            self.suspects.pop(rank, None)
            self.changed.notify_all()
        if is_news:
            self._on_lost(rank, reason)

    def apply(self, client: CoordinatorClient, update: pb.JobUpdate) -> None:
        self.client = client
        if client.instance != self._instance:
            # A new coordinator counts rounds afresh, since the last result may have reached only some workers.
            self._instance, self.round, self.answer = client.instance, 0, None
            self.on_standby.clear()
        if update.round > self.round:
            self.round, self.round_result, self.round_report = update.round, RoundResult(update.verdict), None
        self.leaving = self.leaving.union(update.leaving)
        self.awaited = list(update.awaited)
