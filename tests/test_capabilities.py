import importlib.util
import json
import os
import socket
import subprocess
import sys

import pytest

import rpcdist

NAMES = {"fp16", "bf16", "mpi", "shm", "torch", "cuda", "ipv6", "speedups"}


def answer(code, **env):
    """What `code` leaves in `result`, in a fresh process."""
    program = f"import json, os, socket, sys, rpcdist\n{code}\nprint(json.dumps(result))"
    return json.loads(subprocess.check_output([sys.executable, "-c", program], env=os.environ | env, timeout=100))


def test_the_names():
    capabilities = rpcdist.capabilities()
    assert set(capabilities) >= NAMES and "fp8" not in capabilities
    with pytest.raises(KeyError, match="The names are: fp16, bf16"):
        capabilities["fp8"]


def test_what_is_there_is_truthy_and_has_no_reason():
    assert rpcdist.is_fp16_supported() is True
    assert rpcdist.capabilities()["fp16"].reason is None
    assert rpcdist.is_bf16_supported() is bool(importlib.util.find_spec("ml_dtypes"))
    assert bool(rpcdist.capabilities()["shm"]) is (sys.platform == "linux")


def test_speedups_says_whether_a_worker_would_use_the_module(monkeypatch):
    is_built = bool(importlib.util.find_spec("rpcdist._speedups._c"))
    monkeypatch.setenv("RPCDIST_SPEEDUPS", "off")
    assert "RPCDIST_SPEEDUPS=off" in rpcdist.capabilities()["speedups"].reason
    monkeypatch.delenv("RPCDIST_SPEEDUPS")
    assert bool(rpcdist.capabilities()["speedups"]) is is_built


def test_ipv6_is_there_if_loopback_has_it():
    try:
        with socket.socket(socket.AF_INET6) as sock:
            sock.bind(("::1", 0))
    except OSError:
        assert "IPv6" in rpcdist.capabilities()["ipv6"].reason
    else:
        assert rpcdist.capabilities()["ipv6"]


def test_asking_imports_only_what_is_asked_about_and_never_starts_mpi():
    code = """
"torch" in rpcdist.capabilities(), rpcdist.is_fp16_supported()
result = rpcdist.is_mpi_available(), sorted({"torch", "ml_dtypes", "mpi4py"} & set(sys.modules))
"""
    works = subprocess.run([sys.executable, "-c", "from mpi4py import MPI"], capture_output=True, timeout=100)
    assert answer(code) == [works.returncode == 0, []]


def test_what_is_missing_says_how_to_get_it(tmp_path):
    for name in ("ml_dtypes", "mpi4py", "torch"):
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError(\"No module named '{name}'\")")
    code = """
vars(os).pop("memfd_create", None)
missing = {name: found.reason for name, found in rpcdist.capabilities().items() if not found}
result = missing, rpcdist.is_bf16_supported(), rpcdist.is_mpi_available()
"""
    missing, bf16, mpi = answer(code, PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path]))
    assert bf16 is False and mpi is False
    for name, package in {"bf16": "ml_dtypes", "mpi": "mpi4py", "torch": "torch", "cuda": "torch"}.items():
        assert missing[name].endswith(f"pip install {package}")
    assert "TCP instead" in missing["shm"]


def test_an_mpi_library_that_aborts_does_not_end_the_asker(tmp_path):
    (tmp_path / "mpi4py.py").write_text("import os; os._exit(134)")
    reason = answer(
        'result = rpcdist.capabilities()["mpi"].reason', PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path])
    )
    assert "cannot load an MPI library" in reason
