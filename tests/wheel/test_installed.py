"""The package as a stranger gets it: with no extras, and far from the checkout. It needs a package index."""

import os
import shutil
import sys
import zipfile

import pytest

from tests.programs import ROOT, finished

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

HOME = os.environ.get("HOME", "/")  # taken before the fixtures move it, since pip has its settings and cache there
SOURCES = ("pyproject.toml", "README.md", ".gitignore", "rpcdist")


def call(*command, cwd):
    environ = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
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
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=directory)
    (built,) = directory.glob("*.whl")
    return built


@pytest.fixture
def git_url(repository):
    return f"git+{repository.as_uri()}"


def test_the_wheel_is_pure_and_holds_the_whole_package_and_nothing_else(wheel):
    assert wheel.name.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    files = (path for path in (ROOT / "rpcdist").rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    assert packed == {str(path.relative_to(ROOT)) for path in files}


@pytest.mark.parametrize("source", ["wheel", "git_url"])
def test_the_example_and_the_command_work_once_installed(source, request, tmp_path):
    call(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    python, command = tmp_path / "venv/bin/python", tmp_path / "venv/bin/rpcdist"
    call(python, "-m", "pip", "install", "--no-compile", request.getfixturevalue(source), cwd=tmp_path)

    (marker,) = tmp_path.glob("venv/lib/*/site-packages/rpcdist/py.typed")
    assert call(python, "-c", "import rpcdist; print(*rpcdist.__path__)", cwd=tmp_path) == f"{marker.parent}\n"
    for name in ("hello.py", "broadcast_file.py"):
        shutil.copy(ROOT / "examples" / name, tmp_path)
    assert call(python, "hello.py", cwd=tmp_path) == "1024\n499999500000\n{0: 3, 1: 3, 2: 3}\n"
    assert "all checksums match" in call(command, "run", "-n", 2, "broadcast_file.py", "hello.py", cwd=tmp_path)
