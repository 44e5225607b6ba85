"""Starting an event loop with too few descriptors."""

import subprocess
import sys

PROGRAM = """
import asyncio, os, resource
from concurrent.futures import Future
from rpcdist._rpc.server.handler_loop import HandlerLoop

def try_with(free):
    taken = []
    try:
        while True:
            taken.append(os.open(os.devnull, os.O_RDONLY))
    except OSError:
        for _ in range(free):
            os.close(taken.pop())
    ended, loop = Future(), HandlerLoop(None)
    loop.run(asyncio.sleep(0), lambda result, error: ended.set_result(error))
    error = ended.result(30)
    for descriptor in taken:
        os.close(descriptor)
    return loop, error

resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
for needed in 8, 6:  # the process's first loop, and a later one
    before = len(os.listdir("/dev/fd"))
    for free in range(needed):
        assert "Too many open files" in str(try_with(free)[1])
        assert len(os.listdir("/dev/fd")) == before
    loop, error = try_with(needed)
    assert error is None
"""


def test_the_cause_is_named_and_nothing_aborts_leaks_or_is_logged():
    ended = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (0, "")
