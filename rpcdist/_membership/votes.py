"""One worker's votes in one communicator. Importing this module does not load gRPC."""

from typing import Final

# As `Ballot` in coordinator.proto.
NO: Final = 1
YES: Final = 2
PREPARED: Final = 3  # it knows that all voted yes


class Votes:
    """The thread that calls `agree` adds to it, and any thread may read it."""

    __slots__ = ("begun", "ballots", "is_over")

    def __init__(self) -> None:
        self.begun = 0  # how many times `agree` was called
        # By number, entered before `begun` rises. It is None while the members vote among themselves, and is deleted
        # if that ends in a yes.
        self.ballots: dict[int, int | None] = {}
        self.is_over = False  # whether this worker has gone on without voting, and so says no from here on

    def ballot(self, number: int) -> int | None:
        """Return what the coordinator is to be told, or None if that is not known yet."""
        is_over = self.is_over  # first, since `agree` reads it after it has raised `begun`
        if number >= self.begun:
            return NO if is_over else None
        return self.ballots.get(number, PREPARED)
