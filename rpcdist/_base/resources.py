"""The cores and memory that this process may use, which a scheduler or a container can set below the host's."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def allowed_cores() -> frozenset[int]:
    """Return the affinity mask: the numbers of the cores that this process may run on."""
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def core_quota() -> float:
    """Return how many cores' worth of time the cgroups allow, or inf."""
    quotas = [*_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min((quota / period for quota, period in quotas), default=math.inf)


def usable_cores() -> int:
    return max(1, int(min(len(allowed_cores()), core_quota())))


def usable_memory() -> int:
    limits = [*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *(limit for (limit,) in limits)])


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """Yield the numbers in these files for this process's cgroup and each ancestor that sets a limit.

    `controller` names a hierarchy of cgroup v1, or is empty for v2. A container sees its own cgroup as the root.
    """
    with contextlib.suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller not in controllers.split(","):
                continue
            own = PurePosixPath(path.lstrip("/"))
            for cgroup in (own, *own.parents):
                with contextlib.suppress(OSError):
                    words = " ".join((_CGROUP_ROOT / controller / cgroup / name).read_text() for name in files).split()
                    if words[0].isdigit():  # no limit is "max" or -1
                        yield list(map(int, words))
