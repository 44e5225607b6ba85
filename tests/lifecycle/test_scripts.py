"""Whole scripts: how what lives in `__main__` travels, and how a process ends without `shutdown`."""

import contextlib
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import rpcdist
from rpcdist._launch.environment import hold_port, inherited, placement

COUNTER = """
import rpcdist

count = 0

class Step:
    size = 1

def bump(step=None):
    global count
    count += (step or Step).size
    return count

def work():
    with rpcdist.init_rpc() as agent:
        if agent.rank == 0:
            offset = 100
            calls = [(bump, ()), (bump, (Step(),)), (lambda: bump(), ()), (lambda: count + offset, ())]
            print([rpcdist.rpc_sync(1, func, args) for func, args in calls], count)
            print(type(rpcdist.rpc_sync(1, Step)) is Step)
"""


@pytest.fixture
def run(tmp_path):
    """Runs a script on each rank, and lists (status, output, errors)."""

    def run(*scripts):
        with hold_port() as port, contextlib.ExitStack() as stack:
            processes = []
            for rank, script in enumerate(scripts):
                path = tmp_path / f"rank{rank}.py"
                path.write_text(textwrap.dedent(script))
                environ = inherited(2) | placement(port.getsockname()[1], rank, 2)
                environ["PYTHONPATH"] = str(Path(rpcdist.__file__).parents[1])
                pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
                processes.append(stack.enter_context(subprocess.Popen([sys.executable, path], env=environ, **pipes)))
                stack.callback(processes[-1].kill)
            outputs = [process.communicate(timeout=60) for process in processes]
            return [
                (p.returncode, out.decode(), err.decode()) for p, (out, err) in zip(processes, outputs, strict=True)
            ]

    return run


def test_functions_of_the_same_script_use_the_callees_globals(run):
    script = COUNTER + "work()"
    assert run(script, script) == [(0, "[1, 2, 3, 103] 0\nTrue\n", ""), (0, "", "")]


def test_so_they_do_in_processes_that_multiprocessing_spawned(run):
    script = COUNTER + textwrap.dedent("""
        def spawned(rank):
            import os
            os.environ["RANK"] = str(rank)
            work()

        if __name__ == "__main__":
            import multiprocessing
            with multiprocessing.get_context("spawn").Pool(2) as pool:
                pool.map(spawned, range(2), 1)
    """)
    assert run(script) == [(0, "[1, 2, 3, 103] 0\nTrue\n", "")]


def test_functions_of_another_script_travel_with_a_copy_of_their_globals(run):
    server = "import rpcdist; rpcdist.init_rpc(); rpcdist.serve()"
    assert run(COUNTER + "work()", server) == [(0, "[1, 1, 1, 100] 0\nTrue\n", ""), (0, "", "")]


def test_a_function_that_the_callee_has_not_defined_is_explained(run):
    script = """
        import rpcdist
        with rpcdist.init_rpc() as agent:
            if agent.rank == 0:
                def late(): ...
                try:
                    rpcdist.rpc_sync(1, late)
                except AttributeError as error:
                    print(error)
    """
    (status, output, _), callee = run(script, script)
    assert status == 0 and "has not defined 'late'" in output and callee == (0, "", "")


@pytest.mark.parametrize(
    ("leaver", "ending", "reason"),
    [(0, "pass", "exited without calling shutdown"), (1, "raise KeyError('cause')", "KeyError: 'cause'")],
)
def test_a_script_that_ends_without_shutdown_exits_quietly_and_the_peer_hears(run, leaver, ending, reason):
    script = f"""
        import asyncio, threading, rpcdist
        arrived = threading.Semaphore(0)

        def hang():
            arrived.release()
            threading.Event().wait()

        async def nest():
            arrived.release()
            await rpcdist.rpc_async({1 - leaver}, asyncio.sleep, (100,))

        if rpcdist.init_rpc().rank == {leaver}:
            kept = rpcdist.remote({1 - leaver}, asyncio.sleep, (0,)), rpcdist.RRef(1)
            rpcdist.rpc_async({1 - leaver}, asyncio.sleep, (100,))
            arrived.acquire(), arrived.acquire()
            {ending}
        else:
            for future in [rpcdist.rpc_async({leaver}, func) for func in (hang, nest)]:
                try:
                    future.wait()
                except rpcdist.WorkerLostError as error:
                    print(error)
            rpcdist.shutdown()
    """
    results = run(script, script)
    status, _, errors = results.pop(leaver)
    if ending == "pass":
        assert (status, errors) == (0, "")
    else:
        assert status == 1 and errors.count("Traceback") == 1 and errors.endswith("KeyError: 'cause'\n")
    ((status, output, errors),) = results
    assert (status, output.count(reason), errors) == (0, 2, "")
