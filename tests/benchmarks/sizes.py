"""Time against size: a sweep from 8 bytes to 512 MiB that looks for cliffs, and 5 GiB against 512 MiB."""

import argparse
import itertools
import statistics
import time

import numpy as np
import psutil

import rpcdist
from rpcdist.testing import Ranks
from tests import bigdata

SIZES = [2**power for power in range(3, 30)]
WORKS = ("rpc_sync", "rpc_async", "broadcast", "all_reduce", "all_gatherv")
MIB = 1 << 20


def action(work, nbytes):
    world = rpcdist.world()
    x = np.empty(nbytes // 4, np.float32)
    x[:] = 0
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
    """The median seconds after a warm-up, and the most memory that this rank took beyond the data."""
    world, act = rpcdist.world(), action(work, nbytes)
    received = nbytes if work.startswith("rpc") and world.rank else 0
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
    return statistics.median(times[1:]), bigdata.peak_memory() - before - received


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
    print("| Work | Worst growth when the size doubles | Time per byte, 5 GiB over 512 MiB | Extra memory at both |")
    print("|---|---|---|---|")
    for transport, name in (("auto", "shared memory"), ("tcp", "TCP")):
        with Ranks(2, env={"RPCDIST_TRANSPORT": transport}) as ranks:
            for work in WORKS:
                # The best of five whole sweeps, so that a slow moment of the machine does not pass for a cliff.
                results = np.array([[ranks.run(measure, work, nbytes) for nbytes in SIZES] for _ in range(5)])
                times = sweeps.setdefault(name, {})[work] = results[:, :, 0, 0].min(axis=0)
                growth, at = max((b / a, n) for (a, b), n in zip(itertools.pairwise(times), SIZES[1:], strict=True))
                per_byte = memory = ""
                if huge:
                    large = ranks.run(measure, work, 10 * SIZES[-1], 5, timeout=600)
                    per_byte = f"{large[0][0] / 10 / np.median(results[:, -1, 0, 0]):.2f}"
                    memory = f"{max(extra for _, extra in (*results[-1, -1], *large)) / MIB:.0f} MiB"
                print(f"| `{work}`, {name} | {growth:.1f}, at {at // 1024:,} KiB | {per_byte} | {memory} |", flush=True)
                if args.verbose:
                    print(*(f"{seconds * 1e6:.0f}" for seconds in times))
    if args.plot:
        plot(sweeps, args.plot)


if __name__ == "__main__":
    main()
