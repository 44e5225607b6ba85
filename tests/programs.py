"""Running a program as a user would, from outside."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
RPCDIST = (sys.executable, "-m", "rpcdist")


@contextlib.contextmanager
def started(*command, **options):
    """The process, with its output in text pipes. It is killed at the end of the block."""
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    with subprocess.Popen([str(part) for part in command], text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def finished(*command, status=0, timeout=100, **options):
    """The outcome of a program that must end with this status."""
    with started(*command, **options) as process:
        stdout, stderr = process.communicate(timeout=timeout)
    assert process.returncode == status, f"status {process.returncode}\n{stdout}\n{stderr}"
    return subprocess.CompletedProcess(command, status, stdout, stderr)


def wait_until_gone(processes, seconds=30):
    """For `psutil.Process`es that are not our children. A zombie counts, since a container may have no reaper."""
    deadline = time.monotonic() + seconds
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, f"{process} was left behind"
                time.sleep(0.01)
