import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.membership.conftest import port  # noqa: F401

PROGRAM = str(Path(__file__).with_name("program.py"))


class Launches:
    def __init__(self, stack):
        self._stack = stack
        self._running = []

    def start(self, *steps, by=(sys.executable,), **variables):
        environ = {
            **os.environ,
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "GLOO_SOCKET_IFNAME": "lo",
            **{name: str(value) for name, value in variables.items()},
        }
        pipe = subprocess.PIPE
        popen = subprocess.Popen(
            [*by, PROGRAM, *steps], env=environ, stdout=pipe, stderr=pipe, text=True, start_new_session=True
        )
        self._stack.enter_context(popen)
        self._stack.callback(self._end, popen)
        self._running.append(popen)

    def finish(self, size):
        """What the ranks saw, once all have succeeded with the right sum."""
        seen = []
        while self._running:
            popen = self._running.pop(0)
            out, errors = popen.communicate(timeout=100)
            assert popen.returncode == 0, errors
            seen += [json.loads(line) for line in out.splitlines() if line.startswith("{")]
        seen.sort(key=lambda facts: facts["rank"])
        total = size * (size + 1) // 2
        assert [(facts["rank"], facts["total"]) for facts in seen] == [(rank, total) for rank in range(size)]
        return seen

    @staticmethod
    def _end(popen):
        if popen.poll() is None:
            os.killpg(popen.pid, signal.SIGTERM)  # which a launcher passes on to its ranks


@pytest.fixture
def launches():
    with contextlib.ExitStack() as stack:
        yield Launches(stack)
