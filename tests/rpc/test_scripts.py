"""Calls in whole programs: under a tool that runs the script, and with torch, which is slow to import."""

import os
import sys

import pytest

from tests.programs import RPCDIST, finished

pytestmark = pytest.mark.slow

COUNTING = """
import rpcdist

count = 0

def bump():
    global count
    count += 1
    return count

with rpcdist.init_rpc() as agent:
    if agent.rank == 0:
        print([rpcdist.rpc_sync(1, func) for func in (bump, lambda: bump(), bump, lambda: count)])
"""


@pytest.mark.parametrize("as_module", [False, True])
def test_handlers_share_the_callees_globals_under_a_profiler(tmp_path, as_module):
    (tmp_path / "counting.py").write_text(COUNTING)
    script = ("-m", "counting") if as_module else ("counting.py",)
    done = finished(*RPCDIST, "run", "-n", "2", "-m", "cProfile", "-o", os.devnull, *script, cwd=tmp_path)
    assert "[1, 2, 3, 3]" in done.stdout


MODES = """
import torch
import rpcdist
from rpcdist.torch import rpc

def spoil():
    found = torch.is_grad_enabled(), (torch.ones(1, 1) @ torch.ones(1, 1)).dtype
    torch.set_grad_enabled(False)
    torch.autocast("cpu").__enter__()
    return found

async def spoil_loop():
    return spoil()

def fail():
    raise KeyError from OSError()

with rpcdist.LocalCluster(1):
    for func in [spoil, spoil_loop] * 5:
        assert rpcdist.rpc_sync(0, func) == rpcdist.rpc_async(0, func).wait() == (True, torch.float32)
    layer, x = torch.nn.Linear(2, 3), torch.ones(2)
    for module in torch.jit.script(layer), torch.jit.trace(layer, x):
        assert torch.equal(rpcdist.rpc_sync(0, lambda nested: nested, ([module],))[0](x), layer(x))
    try:
        rpc.rpc_async(0, fail).wait()
    except KeyError as error:
        print(type(error.__cause__).__name__)
"""


def test_torch_modes_start_fresh_and_script_modules_and_causes_travel():
    assert finished(sys.executable, "-c", MODES).stdout == "OSError\n"


ABANDONING = """
import sys, threading, time
import torch
import rpcdist

running = threading.Semaphore(0)

def train():
    x = torch.ones(200, 200)
    running.release()
    while True:
        x = torch.tanh(x @ x)

async def train_on_loop():
    train()

def sleep():
    running.release()
    time.sleep(1000)

cluster = rpcdist.LocalCluster(1)
for future in [rpcdist.rpc_async(0, func) for func in (train, train_on_loop, sleep)]:
    running.acquire()
sys.exit(3)
"""


def test_handlers_that_are_inside_torch_do_not_change_the_exit_status():
    finished(sys.executable, "-c", ABANDONING, status=3)
