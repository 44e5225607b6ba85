"""Questions about the job and the machine."""

from collections.abc import Mapping

from rpcdist._api import current
from rpcdist._api.group import Group
from rpcdist._base.capabilities import Capabilities, Capability, capability
from rpcdist._base.errors import RpcdistError
from rpcdist._base.members import WorkerInfo
from rpcdist._runtime.interrupts import is_interrupting, refusal


def get_worker_info(worker: str | int | WorkerInfo | None = None) -> WorkerInfo:
    """The worker with this name or rank, lost or not; by default this one."""
    peers = current.get().peers
    return peers.infos[peers.rank if worker is None else peers.resolve(worker)]


def workers() -> list[WorkerInfo]:
    """The live workers, by rank, without the clients."""
    peers = current.get().peers
    return [peers.infos[rank] for rank in peers.live()]


def world() -> Group:
    """The group of all the workers that the job started with. A newcomer is not in it, and uses `regroup`."""
    group: Group | None = current.get().world
    if group is None:
        raise RpcdistError(
            "world() is the group of those who started the job, and this process came later. An elastic worker gets "
            "a group from rpcdist.regroup()."
        )
    return group


def stats() -> dict[str, int]:
    """This worker's counters.

    `calls_in_flight` are those that it made and `calls_being_served` those that it got. `owned_rrefs` counts
    the values that it keeps for references, and `held_rrefs` the references that it holds. `bytes_sent` and
    `bytes_received` include headers.
    """
    if is_interrupting():
        raise refusal("stats()")
    return current.get().stats()


def capabilities() -> Mapping[str, Capability]:
    """What this machine can do, by name: "fp16", "bf16", "mpi", "shm", "torch", "cuda", "ipv6" and "speedups".

    Each is truthy if it is there; otherwise its `reason` says how to get it. No job is needed.
    """
    return Capabilities()


def is_mpi_available() -> bool:
    """Whether mpi4py is installed and can load an MPI library."""
    return bool(capability("mpi"))


def is_fp16_supported() -> bool:
    """Whether collectives can reduce float16."""
    return bool(capability("fp16"))


def is_bf16_supported() -> bool:
    """Whether collectives can reduce bfloat16, which needs ml_dtypes."""
    return bool(capability("bf16"))
