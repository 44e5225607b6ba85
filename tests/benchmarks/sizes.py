"""Time against size: a sweep from 8 bytes to 512 MiB that looks for cliffs, and 5 GiB against 512 MiB."""

import argparse
import itertools
import socket
import statistics
import time

import numpy as np
import psutil

import rpcdist
from rpcdist._transport.connect.socket_options import drop_pacing_on_loopback
from rpcdist.testing import Ranks
from tests import bigdata

SIZES = [2**power for power in range(3, 30)]
WORKS = ("rpc_sync", "rpc_async", "broadcast", "all_reduce", "all_gatherv")
MIB = 1 << 20


def bare_socket(x):
    """Sends `x` into new memory, as a call does, with nothing of rpcdist in the way."""
    world = rpcdist.world()
    if world.rank == 0:
        with socket.create_server(("127.0.0.1", 0)) as server:
            world.broadcast(server.getsockname())
            sock, _ = server.accept()
        drop_pacing_on_loopback(sock, "127.0.0.1")
        return lambda: sock.sendall(x)
    sock, nbytes = socket.create_connection(world.broadcast()), x.nbytes

    def receive():
        room = np.empty(nbytes, np.uint8).data
        while room:
            count = sock.recv_into(room, 0, socket.MSG_WAITALL)
            assert count
            room = room[count:]

    return receive


def action(work, nbytes):
    world = rpcdist.world()
    x = np.empty(nbytes // 4, np.float32)
    x[:] = 0
    if work == "bare":
        return bare_socket(x)
    if work == "copy":
        target = np.ones_like(x)
        return lambda: np.copyto(target, x)
    if work.startswith("rpc") and world.rank:
        return lambda: None
    if work == "all_gatherv":
        mine = np.ones(len(x) // 2, np.float32)
        return lambda: world.all_gatherv(mine, out=x)
    return {
        "rpc_sync": lambda: rpcdist.rpc_sync(1, len, (x,)),
        "rpc_async": lambda: rpcdist.rpc_async(1, len, (x,)).wait(),
        "broadcast": lambda: world.broadcast(x, out=x),
        "all_reduce": lambda: world.all_reduce(x, out=x),
    }[work]


def measure(work, nbytes, repeats=2):
    """The seconds of each repeat after a warm-up, and the most memory that this rank took beyond the data."""
    world, act = rpcdist.world(), action(work, nbytes)
    received = nbytes if work.startswith(("rpc", "bare")) and world.rank else 0
    batch = max(1, min(200, 32 * MIB // nbytes))
    times = []
    before = bigdata.reset_peak_memory()
    for _ in range(1 + repeats):
        world.barrier()
        began = time.perf_counter()
        for _ in range(batch):
            act()
        world.barrier()
        times.append((time.perf_counter() - began) / batch)
    return times[1:], bigdata.peak_memory() - before - received


def sweep(ranks, work):
    """The best of five whole sweeps, so that a slow moment of the machine does not pass for a cliff."""
    times = [[statistics.median(ranks.run(measure, work, nbytes)[0][0]) for nbytes in SIZES] for _ in range(5)]
    return np.min(times, axis=0)


def steepest(times):
    growth, at = max((b / a, n) for (a, b), n in zip(itertools.pairwise(times), SIZES[1:], strict=True))
    return f"{growth:.1f}, at {at // 1024:,} KiB"


def huge_cells(ranks, work):
    """5 GiB against 512 MiB: the time per byte by the medians and by the best times, and the extra memory."""
    small, large = (ranks.run(measure, work, times * SIZES[-1], 11, timeout=600) for times in (1, 10))
    ratios = [f"{pick(large[0][0]) / 10 / pick(small[0][0]):.2f}" for pick in (statistics.median, min)]
    return [*ratios, f"{max(0, *(extra for _, extra in (*small, *large))) / MIB:.0f} MiB"]


def plot(sweeps, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, 2, figsize=(9, 3.6), sharey=True, layout="constrained")
    for axis, (transport, by_work) in zip(axes, sweeps.items(), strict=True):
        for work, times in by_work.items():
            axis.loglog(SIZES, times, marker=".", label=work)
        axis.set(title=transport, xlabel="size")
        axis.set_xticks([8, 2**10, 2**16, 2**22, 2**29], ["8 B", "1 KiB", "64 KiB", "4 MiB", "512 MiB"])
        axis.minorticks_off()
        axis.grid(alpha=0.3)
    axes[0].set(ylabel="seconds")
    axes[0].legend()
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.sizes", description=__doc__)
    parser.add_argument("--plot", help="draw the sweep into this PNG file")
    parser.add_argument("--no-huge", action="store_true", help="leave out 5 GiB")
    parser.add_argument("--verbose", action="store_true", help="print every time of the sweep")
    args = parser.parse_args()
    huge = not args.no_huge and psutil.virtual_memory().available > 17 << 30
    sweeps = {}

    def row(*cells):
        print(f"| {' | '.join(cells)} |", flush=True)

    row("Work", "Worst growth when the size doubles", "5 GiB, by medians", "by best times", "Extra memory at both")
    print("|---" * 5 + "|")
    for transport, name in (("auto", "one host"), ("tcp", "TCP")):
        with Ranks(2, env={"RPCDIST_TRANSPORT": transport}) as ranks:
            for work in WORKS:
                times = sweeps.setdefault(name, {})[work] = sweep(ranks, work)
                cells = huge_cells(ranks, work) if huge else [""] * 3
                row(f"`{work}`, {name}", steepest(times), *cells)
                if args.verbose:
                    print(*(f"{seconds * 1e6:.0f}" for seconds in times))
            if transport == "auto":
                row("A plain copy, on both cores", steepest(sweep(ranks, "copy")), "", "", "")
            elif huge:
                row("A bare TCP socket, into new memory", "", *huge_cells(ranks, "bare"))
    if args.plot:
        plot(sweeps, args.plot)


if __name__ == "__main__":
    main()
