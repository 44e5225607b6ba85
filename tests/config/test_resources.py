"""The limits of a container or a scheduler, from files laid out as Linux does."""

import math
import os

import psutil
import pytest

from rpcdist._base import resources
from rpcdist._base.config import load_config
from rpcdist._launch.environment import inherited

LIMITED = {
    "v2, in a container": ("0::/", {"cpu.max": "350000 100000", "memory.max": "1048576"}),
    "v2, limited by an ancestor": (
        "0::/job/step/task",
        {
            "job/cpu.max": "350000 100000",
            "job/memory.max": "1048576",
            "job/step/memory.max": "2097152",
            "job/step/task/cpu.max": "max 100000",
            "job/step/task/memory.max": "max",
        },
    ),
    "v1, in a container that sees the host's path": (
        "4:memory:/docker/abc\n3:cpuset:/\n2:cpu,cpuacct:/docker/abc\n0::/",
        {
            "cpu/cpu.cfs_quota_us": "350000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "1048576",
        },
    ),
}


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8, 24)), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def lay_out(own, files):
        for name, text in {"own": own, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    return lay_out


@pytest.mark.parametrize("name", LIMITED)
def test_a_cgroup_sets_the_threads_and_the_payload_limit(lay_out, name):
    lay_out(*LIMITED[name])
    assert resources.core_quota() == 3.5
    assert [inherited(ranks)["OMP_NUM_THREADS"] for ranks in (1, 8)] == ["3", "1"]
    assert load_config(init_method="tcp://127.0.0.1:1", rank=0, world_size=1).max_message_bytes == 1 << 20


@pytest.mark.parametrize("has_cgroups", [True, False])
def test_without_a_limit_the_mask_and_the_host_count(lay_out, has_cgroups):
    if has_cgroups:
        unlimited = {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}
        lay_out("2:memory:/\n1:cpu:/", unlimited | {"memory/memory.limit_in_bytes": "9223372036854771712"})
    assert resources.core_quota() == math.inf
    assert inherited(2)["OMP_NUM_THREADS"] == "8"
    assert resources.usable_memory() == psutil.virtual_memory().total
