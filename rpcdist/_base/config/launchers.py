"""What launchers leave in the environment. The variables of two launchers are never mixed."""

import re
import socket
import zlib
from dataclasses import dataclass
from pathlib import Path

from rpcdist._base.config.environment import Environment, Setting

_SLURM_PORTS = range(20000, 29000)  # under the ports that Linux lends to outgoing connections
_POD_PORTS = range(29500, 29501)  # a pod has all ports to itself


@dataclass(frozen=True, slots=True)
class Launch:
    name: str = ""
    rank: Setting | None = None
    world_size: Setting | None = None
    job: str | None = None
    one_host: bool = False  # known to have started every rank on this host
    host: Setting | None = None  # rank 0's host
    ports: range | None = None  # the job id picks one of these
    directory: Path | None = None  # where to put the rendezvous file, if the launcher names no host

    def port(self, allowed: range | None) -> int | None:
        if self.ports is None:
            return None
        ports = allowed or self.ports
        return ports[zlib.crc32((self.job or "").encode(errors="replace")) % len(ports)]


def detect_launch(environment: Environment) -> Launch:
    # The innermost launcher comes first: mpirun may run in a SLURM step.
    return _open_mpi(environment) or _pmi(environment) or _slurm(environment) or _kubernetes(environment) or Launch()


def _open_mpi(environment: Environment) -> Launch | None:
    rank, size = environment.get("OMPI_COMM_WORLD_RANK"), environment.get("OMPI_COMM_WORLD_SIZE")
    if not (rank and size):
        return None
    job = environment.text("PMIX_NAMESPACE")
    one_host = environment.text("OMPI_COMM_WORLD_LOCAL_SIZE") == size.text
    directory = None
    if job:
        # Hosts that share the default token file also share its directory.
        scratch = environment.text("PMIX_SERVER_TMPDIR")
        directory = Path(scratch) if one_host and scratch else environment.user_directory()
    return Launch("Open MPI", rank, size, job, one_host, directory=directory)


def _pmi(environment: Environment) -> Launch | None:
    rank, size = environment.get("PMI_RANK"), environment.get("PMI_SIZE")
    if not (rank and size):
        return None
    if (rank.text, size.text) == (environment.text("SLURM_PROCID"), environment.text("SLURM_STEP_NUM_TASKS")):
        return None  # srun itself speaks PMI, and its own variables say more
    return Launch("PMI", rank, size)


def _slurm(environment: Environment) -> Launch | None:
    # Only a step has a step size. A plain batch script would otherwise look like rank 0 of many.
    rank, size = environment.get("SLURM_PROCID"), environment.get("SLURM_STEP_NUM_TASKS")
    if not (rank and size):
        return None
    job = ".".join(filter(None, map(environment.text, ("SLURM_JOB_ID", "SLURM_STEP_ID")))) or None
    if (nodes := environment.get("SLURM_STEP_NODELIST")) is None:
        return Launch("SLURM", rank, size, job)
    # The first of "rack[1-2]n[007,010-015],login" is "rack1n007".
    first = re.sub(r"\[([^\],-]*)[^\]]*\]", r"\1", nodes.text).partition(",")[0]
    return Launch("SLURM", rank, size, job, first == nodes.text, Setting(nodes.source, first), _SLURM_PORTS)


def _kubernetes(environment: Environment) -> Launch | None:
    if (index := environment.get("JOB_COMPLETION_INDEX")) is None:
        return None
    host = None
    if environment.get("MASTER_ADDR") is None:
        # With a subdomain, a pod's full name is "JOB-INDEX.SUBDOMAIN.NAMESPACE.svc...", and is in its hosts file.
        pod, _, domain = socket.getfqdn().partition(".")
        if domain and pod.endswith(f"-{index.text}"):
            host = Setting("the pod's name", f"{pod.removesuffix(index.text)}0.{domain}")
    return Launch("Kubernetes", index, host=host, ports=_POD_PORTS)
