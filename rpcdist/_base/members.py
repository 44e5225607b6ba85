"""The facts about a job's members. Each is fixed when its member joins."""

from collections.abc import Mapping
from dataclasses import dataclass, field

FIRST_CLIENT_RANK = 1_000_000  # so that clients, who come and go, use up no worker's rank

# Reasons for a loss that have an error or a meaning of their own.
LEFT = "it left the job"
JOB_ENDED = "the job has ended"
QUORUM_LOST = "too few of the job's workers are within its reach to be sure that no others go on without them"


def is_client(rank: int) -> bool:
    return rank >= FIRST_CLIENT_RANK


@dataclass(frozen=True, slots=True)
class WorkerInfo:
    """A worker's `name` and its `id`, which is its rank."""

    name: str
    id: int

    def __str__(self) -> str:
        return f"{self.name} (rank {self.id})"


@dataclass(frozen=True, slots=True)
class Endpoint:
    """Where a worker listens."""

    host: str  # a literal address or a name, without brackets
    port: int
    unix_name: str  # an abstract Unix socket without its leading NUL; empty if the worker offers only TCP
    machine: str  # equal for workers that can reach each other's Unix sockets


@dataclass(frozen=True, slots=True)
class Member:
    """What a worker tells the others when it joins."""

    info: WorkerInfo
    endpoint: Endpoint
    hostname: str
    pid: int
    script: bytes  # a digest of the `__main__` script; empty if there is none
    max_message_bytes: int
    direct_copy: bool = False
    cores: frozenset[int] = frozenset()  # its affinity mask; empty if unknown
    elastic: bool = False


@dataclass(frozen=True, slots=True)
class Roster:
    """One run of a job, as a member finds it when it joins."""

    generation: bytes  # random, so that no connection from another run is taken for one of this run
    members: tuple[Member, ...]  # those who started the job, by rank
    chunk_bytes: int  # the smallest that any of them asked for
    newcomers: tuple[Member, ...] = ()  # those who joined later, clients too, in that order
    lost: Mapping[int, str] = field(default_factory=dict, hash=False)  # the reasons, by rank
