"""Runs the schedules of all the ranks without sockets. What travels is the list of the ranks whose inputs it holds.

Each function checks what every rank ends up with, and returns what that cost each of them. `python -m
tests.benchmarks.schedules` prints those figures.
"""

import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from rpcdist._collectives.schedules import check, costs, folds, relays
from rpcdist._collectives.schedules.topology import Topology

CHUNK_BYTES = 512 << 10


@dataclass
class Report:
    topology: Topology
    host_of: dict
    algorithm: tuple = ()
    steps: int = 0  # hops on the longest path
    sent: Counter = field(default_factory=Counter)  # bytes, by rank
    leaving: Counter = field(default_factory=Counter)  # bytes, by host
    peers: defaultdict = field(default_factory=lambda: defaultdict(set))
    seconds: dict = field(default_factory=dict)  # of planning, by rank

    def count(self, source, target, nbytes):
        assert source != target
        self.sent[source] += nbytes
        self.leaving[self.host_of[source]] += nbytes * (self.host_of[source] != self.host_of[target])
        self.peers[source].add(target)
        self.peers[target].add(source)

    def plan(self, function):
        """Return the result of `function` for each rank."""
        plans = {}
        for rank in self.topology.ranks:
            began = time.perf_counter()
            plans[rank] = function(rank)
            self.seconds[rank] = time.perf_counter() - began
        return plans


def report_for(hosts):
    """`hosts` names the host of each rank."""
    host_of = dict(enumerate(hosts))
    return Report(Topology(tuple(host_of), host_of), host_of)


def argument_check(hosts, item_bytes=1):
    report = report_for(hosts)
    plans = report.plan(lambda rank: check.schedule(report.topology, rank))
    leaders = {rank: plan for rank, plan in plans.items() if plan.leader == rank}
    known = {rank: [rank, *plan.followers] for rank, plan in leaders.items()}
    for turn in zip(*(plan.steps for plan in leaders.values()), strict=True):
        sent = {(rank, step.to): known[rank][: step.items] for rank, step in zip(leaders, turn, strict=True)}
        for rank, step in zip(leaders, turn, strict=True):
            known[rank] += (items := sent.pop((step.source, rank)))
            report.count(step.source, rank, len(items) * item_bytes)
        report.steps += 1
    for rank, plan in plans.items():
        assert known[plan.leader] == list(plan.order)
        if rank != plan.leader:
            assert rank in leaders[plan.leader].followers
            report.count(rank, plan.leader, item_bytes)
            report.count(plan.leader, rank, len(hosts) * item_bytes)
    assert all(sorted(items) == list(plans) for items in known.values())
    assert all(plan.partners(rank) == report.peers[rank] for rank, plan in plans.items())
    report.steps += 2 * (len(leaders) < len(plans))
    return report


def spreading(hosts, origins, receivers, part_bytes, pattern=None):
    """A broadcast or an all-gather. Origins that always travel together are followed as one."""
    report = report_for(hosts)

    def plan(rank):
        everyone = report.topology.part(receivers)
        choices = costs.of_spreading(everyone, part_bytes * len(origins), part_bytes)
        report.algorithm = (pattern,) if pattern else costs.cheapest(choices, CHUNK_BYTES)
        return relays.hops(relays.PATTERNS[report.algorithm[0]], everyone, rank, origins)

    plans, wanted = report.plan(plan), set(receivers)
    by_first = {rank: {hop.origins[0]: hop for hop in hops} for rank, hops in plans.items()}
    arriving = defaultdict(list)
    for rank, hops in plans.items():
        for hop in hops:
            assert hop.source is not None or hop.origins == [rank]
            for target in hop.targets:
                arriving[target].append((rank, hop))
                report.count(rank, target, part_bytes * len(hop.origins))
    for rank, hops in plans.items():
        came = {origin: (source, hop.depth + 1) for source, hop in arriving[rank] for origin in hop.origins}
        assert len(came) == sum(len(hop.origins) for _, hop in arriving[rank]), "something arrives twice"
        assert came == {origin: (h.source, h.depth) for h in hops if h.source is not None for origin in h.origins}
        assert came.keys() == (set(origins) - {rank} if rank in wanted else set())
        assert (rank in origins) == (rank in by_first[rank] and by_first[rank][rank].source is None)
    depths = [hop.depth for hops in plans.values() for hop in hops]
    report.steps = max(depths) - min(depths)
    return report


def reduction(hosts, senders, receivers, nbytes, is_exact=False, is_scattered=False, algorithm=None):
    """After k of `senders`, the result goes to `receivers[k]`."""
    report = report_for(hosts)
    counts = {rank: count for count, ranks in receivers.items() for rank in ranks}

    def plan(rank):
        choices = costs.of_reduction(report.topology, senders, receivers, nbytes, is_exact, is_scattered)
        report.algorithm = algorithm or costs.cheapest(choices, CHUNK_BYTES)
        return folds.stages(*report.algorithm, report.topology, senders, receivers, rank, counts.get(rank, 0))

    work = [(stage, rank) for rank, stages in report.plan(plan).items() for stage in stages]
    queues, results = defaultdict(list), {}

    def send(source, target, depth, value):
        if source == target:
            assert results.setdefault(target, value) is value
        else:
            queues[source, target].append((depth + 1, value))
            report.count(source, target, nbytes)

    def receive(source, target, depth):
        due, value = queues[source, target].pop(0)
        assert due == depth
        return value

    for stage, rank in sorted(work, key=lambda item: item[0].depth):
        if isinstance(stage, relays.Hop):
            value = receive(stage.source, rank, stage.depth)
            for target in (rank, *stage.targets):
                send(rank, target, stage.depth, value)
            continue
        inputs = [(rank,) if source == rank else receive(source, rank, stage.depth) for source in stage.inputs]
        if not is_exact:  # ((a + b) + c), and never a + (b + c)
            assert len(inputs[0]) == max(stage.before, 1) and all(len(each) == 1 for each in inputs[1:])
        if stage.parent is not None:
            send(rank, stage.parent, stage.depth, sum(inputs, ()))
        for taken, (count, takers) in stage.results.items():
            value = sum(inputs[:taken], ())
            assert len(value) == count
            for target in takers:
                send(rank, target, stage.depth, value)
    assert not any(queues.values()) and results.keys() == counts.keys()
    for count, value in {(counts[rank], id(value)): (counts[rank], value) for rank, value in results.items()}.values():
        assert sorted(value) == sorted(senders[:count]) if is_exact else value == tuple(senders[:count])
    depths = [stage.depth for stage, _ in work]
    report.steps = max(depths) - min(depths)
    return report


def operations(hosts, nbytes):
    """Yield the name and the report of each operation on all the ranks, with the algorithm that it would choose."""
    everyone = tuple(range(len(hosts)))
    whole, root = {len(hosts): everyone}, len(hosts) // 2 + 1
    yield "broadcast", spreading(hosts, [root], everyone, nbytes)
    yield "all_gather", spreading(hosts, everyone, everyone, nbytes // len(hosts))
    yield "all_reduce", reduction(hosts, everyone, whole, nbytes)
    yield "all_reduce of integers", reduction(hosts, everyone, whole, nbytes, is_exact=True)
    yield "reduce", reduction(hosts, everyone, {len(hosts): [root]}, nbytes)
    yield "reduce_scatter", reduction(hosts, everyone, whole, nbytes, is_scattered=True)
    yield "scan", reduction(hosts, everyone, {rank + 1: [rank] for rank in everyone}, nbytes)
