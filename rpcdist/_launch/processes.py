"""Child processes that cannot outlive their parent.

They share a process group with a reaper: a shell that waits for a pipe from the parent to close, and then
kills the group. That needs no help from the children, so it also ends those that are stopped or hold the GIL,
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

REAPER = ("/bin/sh", "-c", "trap '' HUP INT QUIT TERM TSTP TTIN TTOU; echo; read _; kill -s KILL 0", "rpcdist-reaper")


def start_reaper(parent_pipe: Any, process_group: int | None) -> "subprocess.Popen[bytes]":
    """Start a reaper that kills its group when `parent_pipe` closes. Returns once it ignores signals."""
    reaper = subprocess.Popen(
        REAPER,
        stdin=parent_pipe,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        process_group=process_group,
        env={},
    )
    assert reaper.stdout is not None
    with reaper.stdout:
        reaper.stdout.readline()
    return reaper


class Processes:
    """One thread at a time may touch it. `children` are in the order they were started."""

    def __init__(self) -> None:
        self.children: list[subprocess.Popen[bytes]] = []
        self._reaper = start_reaper(subprocess.PIPE, process_group=0)
        assert self._reaper.stdin is not None
        self._parent_pipe = self._reaper.stdin
        _open.add(self)

    def start(self, command: Sequence[str], environ: Mapping[str, str], **options: Any) -> "subprocess.Popen[bytes]":
        child = subprocess.Popen(
            command, env=environ, stdin=subprocess.DEVNULL, process_group=self._reaper.pid, **options
        )
        self.children.append(child)
        return child

    def signal(self, number: int) -> None:
        """Signal the children and their descendants."""
        # The group's id cannot be reused until `close` has waited for the reaper.
        if not self._parent_pipe.closed:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._reaper.pid, number)

    def close(self) -> None:
        """Kill whatever is left, and wait for the children."""
        if self._parent_pipe.closed:
            return
        self.signal(signal.SIGKILL)
        self._parent_pipe.close()
        for child in (*self.children, self._reaper):
            child.kill()  # it may have left the group
            child.wait()


def python_calling(module: str, function: str, *args: str) -> list[str]:
    """Return a command that starts Python with this `sys.path` and calls the function, without running a script."""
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


def _close_pipes_after_fork() -> None:
    # A fork that kept the pipe open would hide the parent's death.
    for processes in _open:
        processes._parent_pipe.close()


os.register_at_fork(after_in_child=_close_pipes_after_fork)
