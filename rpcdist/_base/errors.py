"""The errors that rpcdist raises. Each keeps its facts as attributes, and survives pickling.

RpcdistError (a RuntimeError)
├── ConfigError (also a ValueError)
├── RendezvousError
├── AuthenticationError
├── BackendUnavailableError
├── RpcTimeoutError (also a TimeoutError)
├── WorkerLostError
├── QuorumLostError
├── CollectiveMismatchError
├── GroupBrokenError
├── PayloadTooLargeError
├── OverloadedError
└── RemoteError
"""

from collections.abc import Iterable, Mapping
from typing import Any

from rpcdist._base.members import WorkerInfo


class RpcdistError(RuntimeError):
    """The base of every error that rpcdist raises."""


class ConfigError(RpcdistError, ValueError):
    """A setting is missing or wrong. `variables` names the variables or arguments at fault."""

    def __init__(self, message: str, *, variables: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.variables = tuple(variables)


class RendezvousError(RpcdistError):
    """The job could not be joined. `missing` lists the ranks that never came, where that is the cause."""

    def __init__(self, message: str, *, missing: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.missing = tuple(missing)


class AuthenticationError(RpcdistError):
    """The two ends of a connection do not hold the same token."""


class BackendUnavailableError(RpcdistError):
    """The requested `backend` is unknown, or cannot run here."""

    def __init__(self, message: str, *, backend: str | None = None) -> None:
        super().__init__(message)
        self.backend = backend


class RpcTimeoutError(RpcdistError, TimeoutError):
    """A time limit of `timeout` seconds passed. For a call, `worker` and `function` say which."""

    def __init__(
        self,
        message: str,
        *,
        timeout: float | None = None,
        worker: WorkerInfo | None = None,
        function: str | None = None,
    ) -> None:
        super().__init__(message)
        self.timeout = timeout
        self.worker = worker
        self.function = function


class WorkerLostError(RpcdistError):
    """`worker` died, left or was cut off, for the given `reason`. It never comes back."""

    def __init__(self, worker: WorkerInfo, reason: str) -> None:
        super().__init__(f"{worker} is lost: {reason}")
        self.worker = worker
        self.reason = reason

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.worker, self.reason), self.__dict__


class QuorumLostError(RpcdistError):
    """With RPCDIST_QUORUM=majority: this worker is not in touch with most of the job, and so has stopped."""


class CollectiveMismatchError(RpcdistError):
    """The members of a group disagreed, or one passed a bad argument. The group stays usable.

    `passed` describes, by world rank, what each member passed.
    """

    def __init__(self, message: str, *, passed: Mapping[int, str] | None = None) -> None:
        super().__init__(message)
        self.passed = dict(passed or {})


class GroupBrokenError(RpcdistError):
    """A member timed out, was cancelled or left, so the group's collectives are out of step."""


class PayloadTooLargeError(RpcdistError):
    """A payload of `nbytes` is past the receiver's `limit`, or (`limit` is None) could not be allocated."""

    def __init__(self, message: str, *, nbytes: int | None = None, limit: int | None = None) -> None:
        super().__init__(message)
        self.nbytes = nbytes
        self.limit = limit


class OverloadedError(RpcdistError):
    """The callee has no thread left for the call, which did not run."""


class RemoteError(RpcdistError):
    """Stands in for a remote exception that cannot be raised here as its own class."""

    def __init__(
        self,
        message: str,
        *,
        type_name: str | None = None,
        worker: WorkerInfo | None = None,
        remote_traceback: str = "",
    ) -> None:
        super().__init__(message)
        self.type_name = type_name
        self.worker = worker
        self.remote_traceback = remote_traceback
