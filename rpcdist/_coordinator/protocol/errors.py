"""The errors of a call to the coordinator. Those that map to gRPC statuses are raised at both ends."""

from typing import TYPE_CHECKING

from rpcdist._base.config import Address

if TYPE_CHECKING:
    from rpcdist._coordinator.v1 import coordinator_pb2 as pb


class Refused(Exception):
    """Asking again will not help."""


class ForeignPort(Refused):
    def __init__(self, address: Address) -> None:
        super().__init__(
            f"The port at {address} is held by another program, which is not an rpcdist coordinator. "
            "Stop that program, or give the job another port (MASTER_PORT)."
        )


class Unavailable(Exception):
    """The coordinator cannot be reached, is closing, or still runs the job's previous generation."""


class Moved(Unavailable):
    """The job runs at another coordinator, which the `referral` names."""

    def __init__(self, referral: "pb.Referral") -> None:
        super().__init__("the job has moved to a coordinator of its own")
        self.referral = referral


class Shortage(Unavailable):
    """This process lacks the means to connect just now. The coordinator may well be there."""


class UnknownMember(Exception):
    """The coordinator has no such member: its job has ended."""


class Unreachable(Unavailable):
    """No coordinator answers at the address. `held` says that something accepts connections there."""

    def __init__(self, message: str, *, held: bool = False) -> None:
        super().__init__(message)
        self.held = held
