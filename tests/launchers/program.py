"""A job for launchers to start. Each argument is a step, and each rank ends by printing what it saw."""

import json
import os
import sys

import psutil

import rpcdist


def listening():
    sockets = psutil.Process().net_connections("tcp")
    return sorted([s.laddr.ip.removeprefix("::ffff:"), s.laddr.port] for s in sockets if s.status == "LISTEN")


def work():
    group = rpcdist.world()
    neighbour = rpcdist.rpc_sync((group.rank + 1) % group.size, rpcdist.get_worker_info)
    assert neighbour.id == (group.rank + 1) % group.size
    return {"rank": group.rank, "total": group.all_reduce(group.rank + 1), "listening": listening()}


def main():
    seen, method = {}, os.environ.get("INIT_METHOD")
    for step in sys.argv[1:] or ["join", "leave"]:
        if step == "join":
            rpcdist.init_rpc(backend=os.environ.get("BACKEND"), init_method=method, join_timeout=60)
            seen |= work()
        elif step == "leave":
            rpcdist.shutdown()
        elif step == "import":
            import torch.distributed
        elif step == "gloo":
            rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
            torch.distributed.init_process_group("gloo", method, rank=rank, world_size=size)
            total = torch.tensor(rank + 1)
            torch.distributed.all_reduce(total)
            seen["gloo"] = total.item()
        elif step == "ungloo":
            torch.distributed.destroy_process_group()
        elif step == "crash" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os._exit(1)
    seen["restarts"] = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    os.write(1, json.dumps(seen).encode() + b"\n")


if __name__ == "__main__":
    main()
