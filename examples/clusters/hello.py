"""Every worker calls its neighbour, and all add up their ranks. It runs as it is under any launcher."""

import socket

import rpcdist

with rpcdist.init_rpc() as agent:
    neighbour = (agent.rank + 1) % agent.world_size
    host = rpcdist.rpc_sync(neighbour, socket.gethostname)
    total = rpcdist.world().all_reduce(agent.rank)
    print(f"{agent.name}: my neighbour is on {host}, and our ranks add up to {total}")
