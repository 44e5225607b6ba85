"""The facts about a job's workers, fixed when the job starts."""

from dataclasses import dataclass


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


@dataclass(frozen=True, slots=True)
class Roster:
    """One run of a job."""

    generation: bytes  # random, so that no connection from another run is taken for one of this run
    members: tuple[Member, ...]  # by rank
    chunk_bytes: int  # the smallest that any member asked for
