"""Jobs under a real Slurm. pytest collects this file only when it is named, as `make test-slurm` does."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

from tests.programs import ROOT

from . import slurm

PROGRAM = """
import os, rpcdist
with rpcdist.init_rpc(join_timeout=40) as agent:
    total = rpcdist.world().all_reduce(agent.rank + 1)
    if agent.rank == 0:
        print(total, *(rpcdist.rpc_sync(rank, os.getenv, ("SLURMD_NODENAME",)) for rank in range(agent.world_size)))
"""


@pytest.fixture(scope="module")
def cluster():
    assert slurm.obstacle() is None
    # pytest's own directories are too deep for the names of Slurm's Unix sockets.
    with tempfile.TemporaryDirectory() as root, slurm.cluster(root) as cluster:
        cluster.environ |= {"PYTHONPATH": str(ROOT), "RPCDIST_TOKEN": "test token"}
        yield cluster


def srun(cluster, options, **variables):
    done = cluster.run("srun", *options.split(), sys.executable, "-c", PROGRAM, **variables)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.parametrize(
    ("options", "seen"),
    [
        ("-p gpu -N1 -w gpu2 -n2", "3 gpu2 gpu2"),
        ("-N3 -n3", "6 cpu1 gpu1 gpu2"),
        ("-p gpu -N2 --ntasks-per-node=2 -m cyclic", "10 gpu1 gpu2 gpu1 gpu2"),
        ("-p gpu -w gpu2 -n1 : -p cpu -n2", "6 gpu2 cpu1 cpu1"),
    ],
)
def test_a_step_forms(cluster, options, seen):
    assert srun(cluster, options) == seen.split()


def test_a_step_in_the_order_of_a_host_file(cluster, tmp_path):
    nodes = ["gpu2", "cpu1", "gpu2", "gpu1"]
    (tmp_path / "nodes").write_text("\n".join(nodes) + "\n")
    assert srun(cluster, "-n4 -m arbitrary", SLURM_HOSTFILE=str(tmp_path / "nodes")) == ["10", *nodes]


def test_the_example_batch_script(cluster, tmp_path):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    command = "sbatch", "--wait", f"--output={tmp_path}/out", "job.sbatch"
    done = cluster.run(*command, cwd=ROOT / "examples/clusters", PATH=path)
    output = (tmp_path / "out").read_text()
    assert done.returncode == 0 and output.count("our ranks add up to 28") == 8, output
