"""The real mpirun, and the variables that SLURM and Kubernetes document."""

import shutil
import sys

import pytest

from rpcdist.testing import requires
from tests.programs import started

AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}


def hosts(seen):
    return {host for facts in seen for host, _ in facts["listening"]}


@requires("mpi")
@pytest.mark.parametrize("one_host", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_mpirun_with_the_native_backend(launches, tmp_path, one_host):
    # Without the local size, the ranks meet as they do on several hosts: in the home directory.
    apart = () if one_host else ("env", "-u", "OMPI_COMM_WORLD_LOCAL_SIZE", "RPCDIST_INTERFACE=lo")
    by = shutil.which("mpirun"), "--oversubscribe", "-n", "2", *apart, sys.executable
    launches.start("join", "leave", "join", "leave", by=by, HOME=tmp_path, **AS_ROOT)
    assert hosts(launches.finish(2)) == {"127.0.0.1"}
    assert [path.name for path in (tmp_path / ".config/rpcdist").iterdir()] == ["token"]


@requires("mpi")
@pytest.mark.slow
def test_the_mpi_backend_meets_where_it_is_told_to(launches, port):
    by = shutil.which("mpirun"), "--oversubscribe", "-n", "2", sys.executable
    launches.start(by=by, BACKEND="mpi", MASTER_ADDR="127.0.0.1", MASTER_PORT=port, **AS_ROOT)
    assert ["127.0.0.1", port] in launches.finish(2)[0]["listening"]


def test_a_slurm_step_in_a_port_range(launches, port):
    step = {"SLURM_JOB_ID": port, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NODELIST": "localhost"}
    ports = range(port, port + 8)
    for rank in range(2):
        # The coordinator's port is the first that rank 0 would take for itself.
        launches.start(SLURM_PROCID=rank, MASTER_PORT=port, RPCDIST_PORT_RANGE=f"{ports[0]}-{ports[-1]}", **step)
    seen = launches.finish(2)
    assert hosts(seen) == {"127.0.0.1"}
    assert {port for facts in seen for _, port in facts["listening"]} <= set(ports)


@pytest.mark.slow
def test_a_slurm_step_with_no_setting(launches, port):
    step = {"SLURM_JOB_ID": port, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 3, "SLURM_STEP_NODELIST": "localhost"}
    for rank in range(3):
        launches.start(SLURM_PROCID=rank, PMI_RANK=rank, PMI_SIZE=3, **step)
    launches.finish(3)


@requires("mpi")
@pytest.mark.slow
def test_a_job_outlives_a_loss_under_a_recoverable_mpirun():
    job = """
import os, time, rpcdist
with rpcdist.init_rpc() as agent:
    if agent.rank == 1:
        os.kill(os.getpid(), 9)
    try:
        rpcdist.world().barrier()
    except rpcdist.WorkerLostError:
        time.sleep(3)  # longer than mpirun takes to end a job
        print("survivors:", rpcdist.world().shrink().all_reduce(1), flush=True)
"""
    mpirun = shutil.which("mpirun"), "--allow-run-as-root", "--oversubscribe", "--runtime-options", "recoverable"
    with started(*mpirun, "-n", 3, sys.executable, "-c", job) as process:
        assert process.communicate(timeout=100)[0].count("survivors: 2") == 2
