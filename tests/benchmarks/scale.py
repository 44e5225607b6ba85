"""How cost grows with the job: 8 and 80 real ranks, and 100 and 1,000 simulated members at a daemon."""

import json
import os
import re
import resource
import secrets
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

import rpcdist


def be_a_rank():
    """Runs under `rpcdist run`, so that the memory is that of a plain script."""
    me, figures = psutil.Process(), {}

    def timed(name, action):
        began = time.perf_counter()
        action()
        figures[name] = time.perf_counter() - began

    def count(when):
        figures[when] = me.memory_full_info().pss / 2**20, me.num_threads(), me.num_fds()

    rpcdist.init_rpc()
    world, x = rpcdist.world(), np.ones(2**18, np.float32)
    world.barrier()
    figures["start"] = time.time() - float(sys.argv[1])
    timed("small", lambda: [world.all_reduce(1) for _ in range(100)])
    count("after small")
    assert world.all_reduce(x)[-1] == world.size
    timed("large", lambda: [world.all_reduce(x) for _ in range(5)])
    count("after large")
    world.barrier()
    timed("shutdown", rpcdist.shutdown)
    print(json.dumps(figures))


def run_ranks(n):
    command = [sys.executable, "-m", "rpcdist", "run", "-n", str(n), "-m", __spec__.name, str(time.time())]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=900).stdout
    ranks = [json.loads(found) for found in re.findall(r"\{.*\}", output)]
    assert len(ranks) == n
    most = {name: max(figures[name] for figures in ranks) for name in ranks[0]}
    held = [
        "{} MiB, {} threads, {} descriptors".format(*np.max([figures[when] for figures in ranks], axis=0).astype(int))
        for when in ("after small", "after large")
    ]
    print(
        f"| {n} | {most['start']:.1f} s | {most['small'] * 10:.2f} ms | {most['large'] * 200:.0f} ms "
        f"| {most['shutdown']:.2f} s | {held[0]} | {held[1]} |",
        flush=True,
    )


def join_daemon(n):
    """Each member is a thread with a connection of its own, and is in once it has the whole roster."""
    from rpcdist._base.config import Access, Address
    from rpcdist._coordinator.client import CoordinatorClient
    from tests.coordinator.requests import joiner

    token = secrets.token_hex(16)
    command = [sys.executable, "-m", "rpcdist", "coordinator", "--bind", "127.0.0.1:0"]
    env = os.environ | {"RPCDIST_TOKEN": token}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as daemon:
        clients = []

        def join(rank):
            client = CoordinatorClient(Address("127.0.0.1", port), Access(token=token.encode(), peer_timeout=300))
            client.hello()
            client.authenticate("scale", token.encode())
            updates = client.follow(joiner(rank, n))
            clients.append((client, updates))
            assert next(len(update.roster.members) for update in updates if update.roster.members) == n

        with ThreadPoolExecutor(n) as pool:
            try:
                port = int(re.search(rb"127\.0\.0\.1:(\d+)", daemon.stdout.readline())[1])
                process = psutil.Process(daemon.pid)
                cpu, began = sum(process.cpu_times()[:2]), time.perf_counter()
                list(pool.map(join, range(n), timeout=300))
                seconds, cpu = time.perf_counter() - began, sum(process.cpu_times()[:2]) - cpu
                print(f"| {n:,} | {seconds:.2f} s | {cpu:.2f} s | {process.memory_info().rss / 2**20:.0f} MiB |")
            finally:
                daemon.kill()
                for client, _ in clients:
                    client.close()


def main():
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8192), hard))
    print(
        "| Ranks | Start and join | `all_reduce` of a number | of 1 MiB | Shutdown | Most that a rank holds after "
        "the small | after the large |\n|---|---|---|---|---|---|---|"
    )
    for n in (8, 80):
        run_ranks(n)
    print("\n| Members | All have joined after | The daemon's CPU time | Its memory |\n|---|---|---|---|")
    for n in (100, 1000):
        join_daemon(n)


if __name__ == "__main__":
    be_a_rank() if "RANK" in os.environ else main()
