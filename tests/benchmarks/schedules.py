"""Steps, bytes, connections and planning time of collectives among 1,024 and 8,192 simulated ranks on hosts of 8."""

import gc
import statistics
import time

from rpcdist._collectives.schedules import costs
from tests.collectives import simulation

SIZES = {1024: (1 << 20, 256 << 20), 8192: (256 << 20,)}


def seconds_to_open(hosts):
    """What a member works out once for a group: its topology, with all that the cost model reads from it."""
    began = time.perf_counter()
    topology = simulation.report_for(hosts).topology
    costs.of_reduction(topology, topology.ranks, {len(hosts): topology.ranks}, 1, True, False)
    return time.perf_counter() - began


def main():
    gc.disable()  # the plans of all the ranks are in this one process, which makes a collection long
    print(
        "| Ranks | Operation | Size | Algorithm | Steps | Most sent by a rank | by a host | Most connections "
        "| Planning: median, 99th percentile |\n" + "|---" * 9 + "|"
    )
    for size, sizes in SIZES.items():
        hosts = [rank // 8 for rank in range(size)]
        check = simulation.argument_check(hosts)
        rows = [("argument check", size, check)]
        rows += [(name, nbytes, report) for nbytes in sizes for name, report in simulation.operations(hosts, nbytes)]
        for name, nbytes, report in rows:
            connections = max(len(peers | check.peers[rank]) for rank, peers in report.peers.items())
            percentiles = statistics.quantiles(report.seconds.values(), n=100)
            print(
                f"| {size:,} | {name} | {f'{nbytes >> 20} MiB' if nbytes >> 20 else ''} "
                f"| {', '.join(report.algorithm)} | {report.steps} | {max(report.sent.values()) / nbytes:.1f} n "
                f"| {max(report.leaving.values()) / nbytes:.1f} n | {connections} "
                f"| {percentiles[49] * 1e3:.2f}, {percentiles[98] * 1e3:.2f} ms |",
                flush=True,
            )
        print(f"| {size:,} | once for the group |{' |' * 6} {min(map(seconds_to_open, [hosts] * 5)) * 1e3:.2f} ms |")


if __name__ == "__main__":
    main()
