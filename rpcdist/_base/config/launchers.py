"""What launchers leave in the environment. The variables of two launchers are never mixed."""

import itertools
import re
import socket
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rpcdist._base.config.environment import Environment, Setting

_SLURM_PORTS = range(20000, 29000)  # under the ports that Linux lends to outgoing connections
_MOST_NODES = 65536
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
    nodes: tuple[str, ...] = ()  # Slurm's names for the nodes that rank 0 may be on; `host` is the first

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
    names = tuple(itertools.islice(_expand_hostlist(nodes.text), _MOST_NODES))
    if not names:
        raise nodes.error("names no node.")
    # The list is sorted, so it begins with rank 0's node only if Slurm placed the tasks in its own order.
    if not (environment.text("SLURM_HET_SIZE") or environment.text("SLURM_DISTRIBUTION") == "arbitrary"):
        possible = names[:1]
    elif rank.text == "0" and (own := environment.text("SLURMD_NODENAME")):
        possible = (own,)
    else:
        possible = names
    host = Setting(nodes.source, possible[0])
    return Launch("SLURM", rank, size, job, len(names) == 1, host, _SLURM_PORTS, nodes=possible)


def _expand_hostlist(hostlist: str) -> Iterator[str]:
    """Yield the names in a list such as "rack[1-2]n[007,010-015],login"."""
    for pattern in re.findall(r"(?:\[[^\]]*\]|[^,])+", hostlist):
        if (match := re.fullmatch(r"(.*?)\[(\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*)\](.*)", pattern)) is None:
            yield pattern
            continue
        head, ranges, tail = match.groups()
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", ranges):
            for number in range(int(first), int(last or first) + 1):
                yield from _expand_hostlist(f"{head}{number:0{len(first)}}{tail}")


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
