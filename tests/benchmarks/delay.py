"""Large transfers between two network namespaces with 1 ms of delay each way, beside a bare socket.

Needs root, and Debian's iproute2, nftables, vde-switch and vde-wirefilter, which delay packets in user space.
"""

import contextlib
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import rpcdist
from rpcdist.testing import Ranks
from tests import hosts

NBYTES = 64 << 20


@contextlib.contextmanager
def delayed(network):
    """Lead host 1's cable through a filter that holds each packet back."""
    network.on_switch(
        *(f"tuntap add {tap} mode tap" for tap in ("near", "far")),
        "link add detour up type bridge",
        "link set p1 master detour",
        "link set near up master detour",
        "link set far up master bridge",
    )
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        hub = Path(directory, "hub")
        for command in (
            ["vde_switch", "--hub", "--tap", "near", "--sock", hub],
            ["wirefilter", "-v", f"{hub}:tap://far", "-d", "1"],
        ):
            command = ["ip", "netns", "exec", network.switch, *command]
            process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL))
            stack.callback(process.terminate)
            while process.poll() is None and not (hub / "ctl").exists():
                time.sleep(0.01)
        yield


def connect(address):
    """Join the job, and return the descriptor of a bare socket to the other rank."""
    rpcdist.init_rpc()
    world = rpcdist.world()
    if world.rank == 0:
        with socket.create_server((address, 0)) as server:
            world.broadcast(server.getsockname())
            return server.accept()[0].detach()
    return socket.create_connection(world.broadcast()).detach()


def seconds(work, descriptors):
    world, x = rpcdist.world(), np.ones(NBYTES, np.uint8)
    sock = socket.socket(fileno=descriptors[world.rank])
    world.barrier()
    began = time.perf_counter()
    match work, world.rank:
        case "bare socket", 0:
            sock.sendall(x)
        case "bare socket", 1:
            assert sock.recv_into(x, 0, socket.MSG_WAITALL) == NBYTES
        case "rpc_sync", 0:
            assert rpcdist.rpc_sync(1, len, (x,)) == NBYTES
        case "broadcast", _:
            world.broadcast(x, out=x)
        case "all_reduce", _:  # half as much, since as many bytes come back
            world.all_reduce(x[: NBYTES // 2], out=x[: NBYTES // 2])
    world.barrier()
    sock.detach()
    return time.perf_counter() - began


def round_trip():
    began = time.perf_counter()
    for _ in range(100):
        rpcdist.rpc_sync(1, int)
    return (time.perf_counter() - began) / 100


def main():
    if reason := hosts.obstacle() or (not shutil.which("wirefilter") and "needs vde-switch and vde-wirefilter"):
        sys.exit(f"This benchmark {reason}.")
    with (
        hosts.Hosts(2) as network,
        delayed(network),
        Ranks(2, env={"MASTER_ADDR": network.addresses[0]}, join=False) as ranks,
    ):
        ranks.run(hosts.move_in, network.names)
        descriptors = ranks.run(connect, network.addresses[0])
        print(f"A small call takes {ranks.run(round_trip, on=[0])[0] * 1e3:.1f} ms.\n")
        times = {work: [] for work in ("bare socket", "rpc_sync", "broadcast", "all_reduce")}
        for _ in range(7):
            for work, found in times.items():
                found.append(ranks.run(seconds, work, descriptors)[0])
        ranks.run(rpcdist.shutdown)
    print("| 64 MiB on the link | MiB/s, median (range) |\n|---|---|")
    for work, found in times.items():
        low, middle, high = (NBYTES / 2**20 / pick(found) for pick in (max, statistics.median, min))
        print(f"| {work} | {middle:.0f} ({low:.0f}-{high:.0f}) |")


if __name__ == "__main__":
    main()
