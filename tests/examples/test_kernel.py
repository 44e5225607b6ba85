"""What a notebook's user does to a cluster besides running cells: interrupting, restarting and crashing."""

import asyncio
import json

import psutil
import pytest

from tests.programs import wait_until_gone

jupyter_client = pytest.importorskip("jupyter_client")

pytestmark = pytest.mark.slow


class Kernel:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    async def run(self, code, on_text=lambda: None, ends="ok"):
        """The text that appears under this cell."""
        texts = []

        def collect(message):
            if message["msg_type"] == "stream":
                texts.append(message["content"]["text"])
                on_text()

        answer = await self.client.execute_interactive(code, output_hook=collect, allow_stdin=False, timeout=60)
        reply = answer["content"]
        assert reply.get("ename", reply["status"]) == ends, "\n".join(reply.get("traceback", []))
        return "".join(texts)

    async def interrupt(self, code):
        """Interrupt the cell once something has been printed."""
        printed = asyncio.Event()
        cell = asyncio.create_task(self.run(code, printed.set, ends="KeyboardInterrupt"))
        await asyncio.wait_for(printed.wait(), 60)
        await self.manager.interrupt_kernel()
        await cell


@pytest.fixture
async def kernel(tmp_path):
    manager, client = await jupyter_client.manager.start_new_async_kernel(cwd=str(tmp_path))
    try:
        kernel = Kernel(manager, client)
        await kernel.run("import sys, time, rpcdist; cluster = rpcdist.LocalCluster(3)")
        yield kernel
    finally:
        client.stop_channels()
        await manager.shutdown_kernel(now=True)


async def test_what_a_worker_prints_shows_under_the_cell_that_called_it(kernel):
    for number in range(30):
        shown = await kernel.run(f"rpcdist.rpc_sync(1, print, args=({number},), kwargs=dict(end=''))")
        assert shown == f"[rank 1] {number}\n"
    shown = await kernel.run("rpcdist.run_on_all(lambda: print('warning', file=sys.stderr))")
    assert (shown.count("warning"), "[rank 2] warning\n" in shown) == (3, True)


async def test_an_interrupt_leaves_the_cluster_usable(kernel):
    await kernel.run("def hang(): print('hanging'); time.sleep(600)")
    await kernel.interrupt("rpcdist.rpc_sync(1, hang)")
    await kernel.interrupt("rpcdist.run_on_all(lambda: rpcdist.world().rank == 2 and hang())")
    add_up = "print(rpcdist.run_on_all(lambda: rpcdist.world().all_reduce(1)))"
    assert await kernel.run(add_up) == "{0: 3, 1: 3, 2: 3}\n"

    # Forgetting that the others must call a collective too.
    await kernel.interrupt("rpcdist.rpc_async(1, lambda: (time.sleep(1), print('waiting'))); rpcdist.world().barrier()")
    await kernel.run("rpcdist.run_on_all(lambda: rpcdist.world().shrink().size)")
    assert await kernel.run(add_up) == "{0: 3, 1: 3, 2: 3}\n"


@pytest.mark.parametrize("how", ["restart", "kill"])
async def test_the_workers_end_with_the_kernel(kernel, how):
    own, *workers = map(psutil.Process, json.loads(await kernel.run("print(cluster.pids)")))
    await kernel.run("busy = rpcdist.rpc_async(1, time.sleep, args=(600,))")
    if how == "restart":
        await kernel.manager.restart_kernel()
    else:
        own.kill()
    wait_until_gone(workers)
