import re
import sys

import pytest

from rpcdist._base.capabilities import Capability
from rpcdist._cli import doctor
from tests.membership.processes import TOKEN
from tests.membership.test_join import seated


@pytest.fixture(autouse=True)
def quick_capabilities():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(doctor, "Capabilities", lambda: {"cuda": Capability("cuda", "there is no GPU")})
        yield


def test_each_value_has_its_origin(command, port):
    step = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "3", "SLURM_JOB_ID": "7", "SLURM_STEP_NODELIST": "localhost"}
    status, text = command("doctor", MASTER_PORT=str(port), RPCDIST_CHUNK_BYTES="99", **step)
    for row in [
        "rank +0 +from SLURM_PROCID",
        "job +7 +from SLURM",
        f"coordinator +localhost:{port} +from SLURM_STEP_NODELIST and MASTER_PORT",
        "chunk_bytes +99 +from RPCDIST_CHUNK_BYTES",
        "max_threads +2048 +default",
        "token .* from RPCDIST_TOKEN",
        "cuda +no: there is no GPU",
        "until rank 0 starts one",
    ]:
        assert re.search(row, text), text
    assert status == 0 and TOKEN not in text


def test_a_wrong_setting_does_not_hide_the_rest(command):
    status, text = command("doctor", MASTER_ADDRESS="node1", RPCDIST_TRANSPORT="tcp")
    assert status == 1 and "did you mean MASTER_ADDR?" in text
    assert re.search("transport +tcp", text) and "localhost" not in text


def test_a_missing_package_that_the_settings_need_is_a_problem(command, monkeypatch):
    monkeypatch.setattr(doctor, "Capabilities", lambda: {"mpi": Capability("mpi", "pip install mpi4py")})
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    monkeypatch.delitem(sys.modules, "rpcdist._base.metrics", raising=False)
    status, text = command("doctor", "--backend", "mpi", PMI_RANK="0", PMI_SIZE="2", RPCDIST_METRICS="127.0.0.1:9100")
    problems = text.partition("\nProblems\n")[2]
    assert status == 1 and "pip install mpi4py" in problems and "rpcdist[metrics]" in problems


def test_whether_the_coordinator_answers(command, threads, log, port):
    place = {**threads.environ, "RANK": "1", "WORLD_SIZE": "2"}
    status, text = command("doctor", **place, RPCDIST_COORDINATOR=f"127.0.0.1:{port}")
    assert status == 1 and "nothing listens" in text
    threads.join(0, 2)
    seated(log, 1, 2)
    status, text = command("doctor", **place)
    assert status == 0 and "accepts the token" in text
    status, text = command("doctor", **{**place, "RANK": "0"})
    assert status == 1 and "Another rank 0" in text
    status, text = command("doctor", **{**place, "RPCDIST_TOKEN": "wrong"})
    assert status == 1 and "same token" in text
