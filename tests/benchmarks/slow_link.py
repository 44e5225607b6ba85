"""Collectives of 64 MiB beside Gloo's, on two network namespaces of four ranks, with a link of 1 Gbit/s between them.

The two libraries take turns in the same processes. Needs root, iproute2 and nftables.
"""

import statistics
import sys
import time

import numpy as np

import rpcdist
from rpcdist.testing import Ranks
from tests import hosts

NBYTES = 64 << 20
RANKS_PER_HOST = 4
ROUNDS = 5


def join(address):
    import torch.distributed as dist

    rpcdist.init_rpc()
    world = rpcdist.world()
    dist.init_process_group("gloo", f"tcp://{address}:29400", rank=world.rank, world_size=world.size)


def leave():
    import torch.distributed as dist

    dist.destroy_process_group()
    rpcdist.shutdown()


def seconds(operation, library):
    import torch
    import torch.distributed as dist

    world = rpcdist.world()
    x = np.full(NBYTES // 4, world.rank + 1, np.float32)
    part = x[: len(x) // world.size].copy()
    tensor, its_part = torch.from_numpy(x), torch.from_numpy(part)
    ours, gloo, expected = {
        "all_reduce": (lambda: world.all_reduce(x, out=x), lambda: dist.all_reduce(tensor), sum(range(world.size + 1))),
        "broadcast": (lambda: world.broadcast(out=x), lambda: dist.broadcast(tensor, 0), 1),
        "all_gatherv": (
            lambda: world.all_gatherv(part, out=x),
            lambda: dist.all_gather_into_tensor(tensor, its_part),
            np.repeat(np.arange(1, world.size + 1, dtype=np.float32), len(part)),
        ),
    }[operation]
    world.barrier()
    began = time.perf_counter()
    (ours if library == "rpcdist" else gloo)()
    world.barrier()
    elapsed = time.perf_counter() - began
    assert (x == expected).all()
    return elapsed


def main():
    if reason := hosts.obstacle():
        sys.exit(f"This benchmark {reason}.")
    times = {
        (name, library): [] for name in ("all_reduce", "broadcast", "all_gatherv") for library in ("rpcdist", "Gloo")
    }
    with hosts.Hosts(2) as network:
        network.limit_rate("1gbit")
        env = {"MASTER_ADDR": network.addresses[0], "GLOO_SOCKET_IFNAME": "eth0"}
        with Ranks(2 * RANKS_PER_HOST, env=env, join=False) as ranks:
            ranks.run(hosts.move_in, [name for name in network.names for _ in range(RANKS_PER_HOST)])
            ranks.run(join, network.addresses[0], timeout=120)
            for _ in range(ROUNDS):
                for case, found in times.items():
                    found.append(ranks.run(seconds, *case)[0])
            ranks.run(leave)
    print("| 64 MiB | rpcdist | Gloo | Ratio |\n|---|---|---|---|")
    for name in dict.fromkeys(name for name, _ in times):
        ours, gloo = times[name, "rpcdist"], times[name, "Gloo"]
        cells = (f"{statistics.median(each):.2f} s ({min(each):.2f}-{max(each):.2f})" for each in (ours, gloo))
        print(f"| `{name}` | {' | '.join(cells)} | {statistics.median(gloo) / statistics.median(ours):.2f} |")


if __name__ == "__main__":
    main()
