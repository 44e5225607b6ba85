"""The ways in which the coordinator says no. Each is one gRPC status, and is raised at both ends."""


class Refused(Exception):
    """Asking again will not help."""


class NotNow(Exception):
    """The coordinator cannot be reached, is closing, or still runs the job's previous generation."""


class UnknownSeat(Exception):
    """The coordinator has no such member: its job has ended."""
