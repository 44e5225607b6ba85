"""The package as a stranger gets it: with no extras, and far from the checkout. It needs a package index."""

import os
import re
import shutil
import socket
import sys
import zipfile

import pytest

from rpcdist.testing import requires
from tests.programs import ROOT, finished

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

HOME = os.environ.get("HOME", "/")  # taken before the fixtures move it, since pip has its settings and cache there
SOURCES = ("pyproject.toml", "setup.py", "README.md", ".gitignore", "rpcdist")


def call(*command, cwd, **variables):
    environ = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    if "pip" in command:
        environ["HOME"] = HOME
    return finished(*command, cwd=cwd, env=environ, timeout=600).stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The sources as they are now, committed or not, in a repository of their own."""
    directory = tmp_path_factory.mktemp("repository")
    for name in SOURCES:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, directory / name)
    call("git", "init", cwd=directory)
    call("git", "add", ".", cwd=directory)
    call("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-m", "all", cwd=directory)
    return directory


@pytest.fixture(scope="module")
def sdist(repository, tmp_path_factory):
    directory = tmp_path_factory.mktemp("sdist")
    build = f"from setuptools import build_meta; build_meta.build_sdist({str(directory)!r})"
    call(sys.executable, "-c", build, cwd=repository)
    (built,) = directory.glob("*.tar.gz")
    return built


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", sdist, cwd=directory)
    (built,) = directory.glob("*.whl")
    return built


@pytest.fixture
def git_url(repository):
    return f"git+{repository.as_uri()}"


@requires("speedups")
def test_the_wheel_serves_every_later_python_and_holds_the_whole_package_and_nothing_else(wheel):
    assert "-cp311-abi3-linux_" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    files = (path for path in (ROOT / "rpcdist").rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    assert packed == {str(path.relative_to(ROOT)) for path in files if path.suffix not in (".c", ".h")}


@pytest.mark.parametrize(
    ("source", "compiler", "speedups"),
    [
        pytest.param("wheel", {}, "yes", marks=requires("speedups")),
        ("git_url", {"CC": "/no/such/compiler"}, "no: .* install a C compiler"),
    ],
    ids=["wheel", "git url with no compiler"],
)
def test_the_example_and_the_command_work_once_installed(source, compiler, speedups, request, tmp_path):
    call(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    python, command = tmp_path / "venv/bin/python", tmp_path / "venv/bin/rpcdist"
    call(python, "-m", "pip", "install", "--no-compile", request.getfixturevalue(source), cwd=tmp_path, **compiler)

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    report = call(
        command, "doctor", cwd=tmp_path, RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
    )
    assert re.search(f"speedups +{speedups}", report.partition("Capabilities")[2]), report
    (marker,) = tmp_path.glob("venv/lib/*/site-packages/rpcdist/py.typed")
    assert call(python, "-c", "import rpcdist; print(*rpcdist.__path__)", cwd=tmp_path) == f"{marker.parent}\n"
    for name in ("hello.py", "broadcast_file.py"):
        shutil.copy(ROOT / "examples" / name, tmp_path)
    assert call(python, "hello.py", cwd=tmp_path) == "1024\n499999500000\n{0: 3, 1: 3, 2: 3}\n"
    assert "all checksums match" in call(command, "run", "-n", 2, "broadcast_file.py", "hello.py", cwd=tmp_path)
