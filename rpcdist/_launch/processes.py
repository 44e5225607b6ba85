"""Child processes that cannot outlive their parent.

They share a process group with a warden: a shell that waits for the end of a pipe from the parent, and then
kills the group. That takes nothing from the children, so it also ends those that are stopped or hold the GIL,
and their own children. The group is not the parent's, so Ctrl-C reaches only the parent.
"""

import contextlib
import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

WARDEN = ("/bin/sh", "-c", "trap '' HUP INT QUIT TERM TSTP TTIN TTOU; echo; read _; kill -s KILL 0", "rpcdist-warden")


def start_warden(lifeline: Any, process_group: int | None) -> "subprocess.Popen[bytes]":
    """Start a warden that kills its group when the file `lifeline` ends. Returns once it ignores signals."""
    warden = subprocess.Popen(
        WARDEN, stdin=lifeline, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, process_group=process_group, env={}
    )
    assert warden.stdout is not None
    with warden.stdout:
        warden.stdout.readline()
    return warden


class Processes:
    """One thread at a time may touch it. `children` are in the order they were started."""

    def __init__(self) -> None:
        self.children: list[subprocess.Popen[bytes]] = []
        self._warden = start_warden(subprocess.PIPE, process_group=0)
        assert self._warden.stdin is not None
        self._lifeline = self._warden.stdin
        _open.add(self)

    def start(self, command: Sequence[str], environ: Mapping[str, str], **options: Any) -> "subprocess.Popen[bytes]":
        child = subprocess.Popen(
            command, env=environ, stdin=subprocess.DEVNULL, process_group=self._warden.pid, **options
        )
        self.children.append(child)
        return child

    def signal(self, number: int) -> None:
        """Signal the children and their descendants."""
        # The group's id cannot be reused until `close` has waited for the warden.
        if not self._lifeline.closed:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._warden.pid, number)

    def close(self) -> None:
        """Kill whatever is left, and wait for the children."""
        if self._lifeline.closed:
            return
        self.signal(signal.SIGKILL)
        self._lifeline.close()
        for child in (*self.children, self._warden):
            child.kill()  # it may have left the group
            child.wait()


def python_calling(module: str, function: str, *args: str) -> list[str]:
    """The command for a Python that can import what this one can, and calls the function. It runs no script."""
    program = (
        f"import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; from {module} import {function}; {function}{args!r}"
    )
    return [sys.executable, "-c", program, *map(str, sys.path)]


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    try:
        return f"was killed by {signal.Signals(-status).name}"
    except ValueError:
        return f"was killed by signal {-status}"


_open: "weakref.WeakSet[Processes]" = weakref.WeakSet()


def _disown_in_child() -> None:
    # A fork that kept the pipe open would hide the parent's death.
    for processes in _open:
        processes._lifeline.close()


os.register_at_fork(after_in_child=_disown_in_child)
