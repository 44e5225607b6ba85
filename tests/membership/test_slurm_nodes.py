"""Steps whose nodes are loopback addresses with names that only a stand-in for scontrol knows."""

import os
import socket

import pytest

from rpcdist._membership.bootstrap import slurm_nodes

SCONTROL = """#!/bin/sh
echo "$*" >> "$0.calls"
for n in 1 2 3; do echo "NodeName=n$n Arch=x86_64 NodeAddr=127.0.0.$n NodeHostName=n$n"; done
"""


@pytest.fixture
def scontrol(tmp_path, monkeypatch):
    real = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **kw: real(*args, **kw, flags=socket.AI_NUMERICHOST))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    script = tmp_path / "scontrol"
    script.write_text(SCONTROL)
    script.chmod(0o700)
    return script


def test_rank_0_is_found_on_any_node(threads, scontrol):
    step = {"MASTER_ADDR": "", "SLURM_STEP_NODELIST": "n[1-3]", "SLURM_STEP_NUM_TASKS": "3", "SLURM_HET_SIZE": "2"}
    each = [{**step, "SLURM_PROCID": str(rank), "SLURMD_NODENAME": f"n{3 - rank}"} for rank in range(3)]
    workers = threads.start(3, each=each)
    assert [worker.session.coordinator_address.host for worker in workers] == ["127.0.0.3"] * 3
    assert len(scontrol.with_suffix(".calls").read_text().splitlines()) == 3


def test_scontrol_is_asked_only_for_names_that_do_not_resolve(scontrol):
    assert slurm_nodes.node_hosts(["127.0.0.9"]) == ["127.0.0.9"]
    assert slurm_nodes.node_hosts(["127.0.0.9", "n2", "n7"]) == ["127.0.0.9", "127.0.0.2", "n7"]
    assert scontrol.with_suffix(".calls").read_text() == "--oneliner show node n2,n7\n"
    scontrol.write_text("#!/bin/sh\nexit 1\n")
    assert slurm_nodes.node_hosts(["n2"]) is None
