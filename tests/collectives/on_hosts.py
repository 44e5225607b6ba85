"""Ranks that take each other for workers of several hosts, and may be made to use one algorithm."""

import os

import rpcdist
from rpcdist._collectives.schedules import costs, folds
from rpcdist._transport.connect import listener
from rpcdist.testing import Ranks

# By name: the host of each rank, a way to fold, and a way to relay.
FORCED = {
    "direct": ([0, 0, 1, 1, 2], "direct", "direct"),
    "rank chain": ([0, 1, 0, 1, 0], "rank chain", "chain"),
    "host chain": ([0, 0, 0, 1, 1], "host chain", "tree"),
    "wide chain": ([0, 1, 2, 2, 3], "wide chain", "chain"),
    "unordered tree": ([0, 1, 1, 1, 2], "unordered tree", "tree"),
    "unordered chain": ([0, 1, 1, 0, 0], "unordered chain", "chain"),
}


def force(folding, relaying):
    """An operation that the algorithm cannot do takes a host chain."""
    wanted = [(folding, relaying), (folding, costs.DIRECT), (relaying,), ("host chain", relaying)]
    wanted.append(("host chain", costs.DIRECT))
    costs.cheapest = lambda choices, chunk_bytes: next(each for each in wanted if each in choices)
    if folding == "wide chain":
        folds.LONGEST_RUN = 2


def join(hosts, algorithm, backend):
    rank = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["RANK"])
    machine = f"{listener._machine()}-{hosts[rank]}"
    listener._machine = lambda: machine
    if algorithm:
        force(*algorithm)
    rpcdist.init_rpc(backend=backend)
    assert len(rpcdist.world()._state.comm.topology.hosts) == len(set(hosts))


class OnHosts(Ranks):
    """Ranks of different hosts talk by TCP, on loopback."""

    def __init__(self, hosts, *algorithm, backend="native", **env):
        super().__init__(len(hosts), env=env, backend=backend, join=False)
        self._arguments = hosts, algorithm, backend

    def __enter__(self):
        super().__enter__()
        try:
            self.run(join, *self._arguments)
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        self._join = True  # so it shuts down, and is checked for leftovers
        return self
