"""A worker's Prometheus metrics."""

from collections.abc import Callable, Iterator, Mapping

from rpcdist._base.config import Address
from rpcdist._base.metrics import Exporter, prometheus
from rpcdist._transport.peers import Peers

_GAUGES = {
    "calls_in_flight": "Calls that this worker made, and that have not ended",
    "calls_being_served": "Calls that this worker got, and that have not ended",
    "owned_rrefs": "Values kept for remote references",
    "held_rrefs": "Remote references held",
}


class WorkerMetrics:
    """Reads the worker's counters when it is scraped. Any thread may touch it."""

    def __init__(self, bind: Address) -> None:
        self.exporter = Exporter("RPCDIST_METRICS", bind)

    def watch(self, peers: Peers, stats: Callable[[], Mapping[str, int]], calls: Callable[[], tuple[int, int]]) -> None:
        """`calls` gives how many calls the worker ever made, and how many it got."""

        def collect() -> Iterator[prometheus.Metric]:
            now, (made, got), live = stats(), calls(), len(peers.live())
            for name, meaning in _GAUGES.items():
                yield prometheus.GaugeMetricFamily(f"rpcdist_{name}", meaning, now[name])
            yield prometheus.CounterMetricFamily("rpcdist_calls_made", "Calls that this worker made", made)
            yield prometheus.CounterMetricFamily("rpcdist_calls_received", "Calls that this worker got", got)
            yield prometheus.CounterMetricFamily("rpcdist_sent_bytes", "Bytes sent to workers", now["bytes_sent"])
            yield prometheus.CounterMetricFamily(
                "rpcdist_received_bytes", "Bytes received from workers", now["bytes_received"]
            )
            members = prometheus.GaugeMetricFamily(
                "rpcdist_members", "The job's workers, as this one sees them", labels=["state"]
            )
            members.add_metric(["live"], live)
            members.add_metric(["lost"], len(peers.infos) - live)
            yield members

        self.exporter.on_scrape(collect)
