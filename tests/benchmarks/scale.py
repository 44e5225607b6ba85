"""How cost grows with the job: 8 and 80 real ranks, and 100 and 1,000 simulated members at a daemon."""

import asyncio
import contextlib
import json
import os
import re
import resource
import secrets
import subprocess
import sys
import time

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


async def join_as_many(n, port, token, measure):
    """Each member has a connection of its own, and is in once it has the whole roster.

    They share one event loop: as a thousand threads, they would mostly measure their own fight for the GIL.
    """
    import grpc  # not at the top, where the ranks would load it before rpcdist has set its variables

    from rpcdist._base.version import COORDINATOR_PROTOCOL_VERSION
    from rpcdist._coordinator.protocol.auth import CREDENTIAL_KEY, client_mac
    from rpcdist._coordinator.protocol.grpc_options import client_options
    from rpcdist._coordinator.v1 import coordinator_pb2 as pb
    from rpcdist._coordinator.v1.coordinator_pb2_grpc import CoordinatorStub
    from tests.coordinator.requests import joiner

    async def join(rank):
        channel = await channels.enter_async_context(grpc.aio.insecure_channel(f"127.0.0.1:{port}", client_options(30)))
        stub = CoordinatorStub(channel)
        hello = await stub.Hello(pb.HelloRequest(protocol_version=COORDINATOR_PROTOCOL_VERSION))
        request = pb.AuthenticateRequest(
            protocol_version=COORDINATOR_PROTOCOL_VERSION, job="scale", coordinator_challenge=hello.challenge
        )
        request.proof = client_mac(token, hello.instance, request)
        credential = (await stub.Authenticate(request)).credential
        updates = stub.Join(joiner(rank, n), metadata=[(CREDENTIAL_KEY, credential)])
        while not (update := await updates.read()).HasField("roster"):
            pass
        assert len(update.roster.members) == n and not update.losses
        return updates  # which stays open, or the member would be lost

    async with contextlib.AsyncExitStack() as channels, asyncio.timeout(300):
        began = time.perf_counter()
        streams = await asyncio.gather(*map(join, range(n)))
        measure(time.perf_counter() - began)
        del streams


def join_daemon(n):
    token = secrets.token_hex(16)
    command = [sys.executable, "-m", "rpcdist", "coordinator", "--bind", "127.0.0.1:0"]
    env = os.environ | {"RPCDIST_TOKEN": token}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as daemon:

        def measure(seconds):
            cpu = sum(process.cpu_times()[:2]) - idle
            print(f"| {n:,} | {seconds:.2f} s | {cpu:.2f} s | {process.memory_info().rss / 2**20:.0f} MiB |")

        try:
            port = int(re.search(rb"127\.0\.0\.1:(\d+)", daemon.stdout.readline())[1])
            process = psutil.Process(daemon.pid)
            idle = sum(process.cpu_times()[:2])
            asyncio.run(join_as_many(n, port, token.encode(), measure))
        finally:
            daemon.kill()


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
