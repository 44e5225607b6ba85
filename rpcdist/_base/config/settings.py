"""The settings as understood. They are frozen, so any thread may read them."""

from dataclasses import dataclass, field

from rpcdist._base.config.addresses import Address


@dataclass(frozen=True, slots=True, kw_only=True)
class Config:
    """One worker's settings. Times are seconds."""

    name: str
    rank: int
    world_size: int
    backend: str  # "native" or "mpi"
    job: str
    token: bytes = field(repr=False)
    coordinator: Address | None  # None if rank 0 picks a free port, and posts its address for the others
    may_embed: bool  # whether rank 0 starts a coordinator at that address when no daemon serves there
    rpc_timeout: float
    join_timeout: float
    peer_timeout: float
    transport: str  # "auto" or "tcp"
    chunk_bytes: int
    max_threads: int
    max_message_bytes: int


@dataclass(frozen=True, slots=True, kw_only=True)
class DaemonConfig:
    """The settings of `rpcdist coordinator`."""

    bind: Address
    token: bytes = field(repr=False)
    peer_timeout: float
