"""How a worker behaves beside other work: under a large transfer, idle, starting, and when a peer is killed."""

import asyncio
import os
import signal
import statistics
import subprocess
import sys
import threading
import time

import numpy as np
import psutil

import rpcdist
from rpcdist._api import current
from rpcdist.testing import Ranks
from tests.benchmarks.timing import add


async def beside_a_transfer(work):
    """The 99th percentiles of a small call and of the event loop's lag, while 2 GiB move three times."""
    world = rpcdist.world()
    x = np.ones(2**29, np.float32)
    await world.aio.barrier()

    async def transfer():
        for _ in range(3):
            if work == "all_reduce":
                await world.aio.all_reduce(x, out=x)
            elif world.rank == 0:
                await rpcdist.rpc_async(1, len, (x,))
        await world.aio.barrier()

    async def sample(action, expected):
        times = []
        while not moving.done():
            began = time.perf_counter()
            await action()
            times.append(time.perf_counter() - began - expected)
            await asyncio.sleep(0.001)
        return np.percentile(times, 99)

    moving = asyncio.create_task(transfer())
    call = sample(lambda: rpcdist.rpc_async(1 - world.rank, add, (1, 2)), 0)
    return await asyncio.gather(call, sample(lambda: asyncio.sleep(0.001), 0.001))


def allow_polling(allowed):
    transport = current.get()._transport
    transport.channels._settings.waiter._may_spin = transport._spinner._may_spin = allowed


def count_beside_calls():
    """How far a Python thread counts in a second while another makes calls."""
    stop = threading.Event()

    def call():
        while not stop.is_set():
            rpcdist.rpc_sync(1, add, (1, 2))
            rpcdist.rpc_async(1, add, (1, 2)).wait()

    caller = threading.Thread(target=call)
    caller.start()
    count, end = 0, time.perf_counter() + 1
    while time.perf_counter() < end:
        count += 1
    stop.set()
    caller.join()
    return count


def seconds_in_child(program):
    times = []
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # an installed package has its bytecode
    for _ in range(7):
        timed = f"import time; began = time.perf_counter(); {program}; print(time.perf_counter() - began)"
        times.append(
            float(subprocess.run([sys.executable, "-c", timed], env=env, check=True, capture_output=True).stdout)
        )
    return statistics.median(times)


def wait_for_the_victim(victim):
    """When the error came. The clock is the same in all processes of a host."""
    world = rpcdist.world()
    if world.rank == victim:
        threading.Event().wait()
    try:
        world.barrier() if world.rank % 2 else rpcdist.rpc_sync(victim, time.sleep, (100,))
    except rpcdist.WorkerLostError:
        return time.monotonic()


def seconds_to_notice(victim):
    with Ranks(4) as ranks:
        ranks.run(add, 1, 2)
        killed = []
        killer = threading.Timer(
            1, lambda: (killed.append(time.monotonic()), os.kill(ranks.pids[victim], signal.SIGKILL))
        )
        killer.start()
        noticed = ranks.run(wait_for_the_victim, victim, dying=[victim])
        killer.join()
    return max(filter(None, noticed)) - killed[0]


def main():
    def row(what, figure):
        print(f"| {what} | {figure} |", flush=True)

    print("| What | Measured |\n|---|---|")
    for transport, name in (("auto", "one host"), ("tcp", "TCP")):
        with Ranks(2, env={"RPCDIST_TRANSPORT": transport}) as ranks:
            for work in ("rpc_async", "all_reduce"):
                call, lag = np.max(ranks.run(beside_a_transfer, work), axis=0) * 1e3
                row(f"99th percentile beside `{work}` of 2 GiB, {name}", f"call {call:.1f} ms, loop lag {lag:.1f} ms")
    with Ranks(2) as ranks:
        counts = {True: [], False: []}
        for allowed in [True, False] * 5:
            ranks.run(allow_polling, allowed)
            counts[allowed] += ranks.run(count_beside_calls, on=[0])
        share = statistics.median(counts[True]) / statistics.median(counts[False])
        row("Speed of a busy Python thread beside calls, with polling over without", f"{share:.2f}")
        workers = [psutil.Process(pid) for pid in ranks.pids]
        before = [sum(worker.cpu_times()[:2]) for worker in workers]
        time.sleep(20)
        used = max(sum(worker.cpu_times()[:2]) - then for worker, then in zip(workers, before, strict=True))
        row("CPU of an idle worker, over 20 s", f"{used / 20:.2%} of a core")
    row("`import rpcdist`", f"{seconds_in_child('import rpcdist'):.2f} s")
    start = "import rpcdist; cluster = rpcdist.LocalCluster(4); rpcdist.run_on_all(int)"
    row("Import, `LocalCluster(4)` and a call to each rank", f"{seconds_in_child(start):.2f} s")
    for victim, who in ((3, "a worker"), (0, "rank 0, with the coordinator")):
        worst = max(seconds_to_notice(victim) for _ in range(5))
        row(f"From SIGKILL of {who} to the last of 3 waiting ranks raising, worst of 5", f"{worst * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
