"""The cost model, which chooses among the algorithms for data that is streamed.

It uses only what every member knows, and constants instead of measurements, so all members choose alike.
docs/collectives.md states it.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rpcdist._collectives.schedules.folds import LONGEST_RUN, RUNS, UNORDERED
from rpcdist._collectives.schedules.relays import PATTERNS
from rpcdist._collectives.schedules.topology import Topology

DIRECT = "direct"

_LOCAL_HOP_SECONDS, _LOCAL_BYTE_SECONDS = 10e-6, 1 / 5e9
_REMOTE_HOP_SECONDS, _REMOTE_BYTE_SECONDS = 30e-6, 1 / 1.25e9
_PEER_SECONDS = 5e-6
_MAX_PEERS = 40  # with those of the argument check, at most 64 connections among 1,024 ranks

_SHORT_SLICE_BYTES = 64 << 10  # below this, Python's time for each slice outweighs a pipeline that fills sooner


class Cost(NamedTuple):
    local_hops: int  # on the longest path
    remote_hops: int
    unit_bytes: float  # of the longest piece that takes that path
    copied_bytes: float  # that the busiest member sends and receives
    crossing_bytes: float  # in one direction of the busiest host's link
    peers: int  # of the member that has most

    def slice_bytes(self) -> int:
        """The slices in which a pipeline had better move the piece, so that filling it takes a third of the time."""
        return max(_SHORT_SLICE_BYTES, int(self.unit_bytes) // max(1, 2 * (self.local_hops + self.remote_hops)))

    def seconds(self, chunk_bytes: int) -> float:
        if self.peers > _MAX_PEERS:
            return math.inf
        nbytes = min(self.unit_bytes, self.slice_bytes(), chunk_bytes)
        return (
            self.local_hops * (_LOCAL_HOP_SECONDS + nbytes * _LOCAL_BYTE_SECONDS)
            + self.remote_hops * (_REMOTE_HOP_SECONDS + nbytes * _REMOTE_BYTE_SECONDS)
            + max(self.copied_bytes * _LOCAL_BYTE_SECONDS, self.crossing_bytes * _REMOTE_BYTE_SECONDS)
            + self.peers * _PEER_SECONDS
        )


def cheapest(costs: Mapping[tuple[str, ...], Cost], chunk_bytes: int) -> tuple[str, ...]:
    """Of equals, the first wins."""
    return min(costs, key=lambda algorithm: costs[algorithm].seconds(chunk_bytes))


def of_spreading(receivers: Topology, total: int, largest: int) -> dict[tuple[str, ...], Cost]:
    """A broadcast or an all-gather, of parts that have `total` bytes in all."""
    size = len(receivers.ranks)
    away = size - min(map(len, receivers.hosts))
    crossing = max(largest * away, total * receivers.most_pairs_across / size)
    copied = largest * (size - 1) + total - largest
    direct = _direct(receivers, 1, largest, copied, crossing)
    return {(DIRECT,): direct} | {(name,): _relay(name, receivers, total, largest) for name in PATTERNS}


def of_reduction(
    topology: Topology,
    ranks: Sequence[int],
    receivers: Mapping[int, Sequence[int]],
    nbytes: int,
    is_exact: bool,
    is_scattered: bool,
) -> dict[tuple[str, ...], Cost]:
    """`is_exact` says that the order of the inputs makes no difference, and `is_scattered` that each receiver needs
    only its share. The keys are a way to fold and a way to relay."""
    size, senders = len(topology.ranks), topology.part(ranks)
    everyone = topology.part(*receivers.values()) if len(receivers) == 1 else None
    phases = 1 if is_scattered or (everyone and len(everyone.ranks) == 1) else 2
    crossing = phases * nbytes * topology.most_pairs_across / size
    costs = {(DIRECT,): _direct(topology, phases, nbytes / size, 2 * phases * nbytes, crossing)}

    folds = {name: _chain_of_runs(name, senders, nbytes) for name in RUNS}
    if everyone is None:  # a scan, whose results go back the way that the inputs came
        return costs | {(name, DIRECT): _then(cost, cost._replace(local_hops=1, remote_hops=0, peers=0), False)
                        for name, cost in folds.items()}  # fmt: skip
    if is_exact:
        folds |= {name: _relay(name.split()[-1], senders, nbytes, nbytes) for name in UNORDERED}
    relays = {name: _relay(name, everyone, nbytes, nbytes) for name in PATTERNS}
    shares_links = len(topology.hosts) > 2 and len(everyone.hosts) > 1  # between two hosts, one flow goes each way
    return costs | {
        (fold, relay): _then(folds[fold], relays[relay], shares_links) for fold in folds for relay in relays
    }


def _direct(topology: Topology, hops: int, unit: float, copied: float, crossing: float) -> Cost:
    is_remote = len(topology.hosts) > 1
    return Cost(0 if is_remote else hops, hops if is_remote else 0, unit, copied, crossing, len(topology.ranks) - 1)


def _relay(pattern: str, receivers: Topology, total: int, largest: int) -> Cost:
    local, remote = receivers.most_on_a_host - 1, len(receivers.hosts) - 1
    if pattern == "tree":  # a node has as many children as the tree has levels
        local_hops = local_fan = local.bit_length()
        remote_hops = remote_fan = remote.bit_length()
    else:
        local_hops, remote_hops, local_fan, remote_fan = local, remote, min(local, 1), min(remote, 1)
    crossing = max(total * remote / (remote + 1), largest * remote_fan)
    copied = total + max(total * min(local, 1), largest * local_fan) + crossing
    return Cost(local_hops, remote_hops, largest, copied, crossing, 2 * (local_fan + remote_fan))


def _chain_of_runs(name: str, senders: Topology, nbytes: int) -> Cost:
    size, runs, changes = len(senders.ranks), len(RUNS[name](senders)), len(senders.stretches) - 1
    if name == "wide chain":  # a run may have all its inputs on other hosts
        longest, remote_hops = min(LONGEST_RUN, size), min(runs, changes)
        crossing = max(longest, senders.most_stretches) if changes else 0
    else:
        longest = 1 if runs == size else min(LONGEST_RUN, senders.most_on_a_host)
        remote_hops, crossing = changes, senders.most_stretches
    local_hops = runs - remote_hops - (longest == 1)
    return Cost(local_hops, remote_hops, nbytes, (longest + 1) * nbytes, crossing * nbytes, longest + 1)


def _then(first: Cost, second: Cost, shares_links: bool) -> Cost:
    crossings = first.crossing_bytes, second.crossing_bytes
    return Cost(
        first.local_hops + second.local_hops,
        first.remote_hops + second.remote_hops,
        first.unit_bytes,
        first.copied_bytes + second.copied_bytes,
        sum(crossings) if shares_links else max(crossings),
        max(first.peers, second.peers),
    )
