"""A worker's Prometheus metrics."""

from collections.abc import Callable, Iterator, Mapping
from time import perf_counter
from typing import Any

from rpcdist._base.config import Address
from rpcdist._base.members import is_client
from rpcdist._base.metrics import LATENCY_BUCKETS, Exporter, prometheus
from rpcdist._membership.peer_table import PeerTable
from rpcdist._rpc.interceptors import CallDetails, Interceptor
from rpcdist._runtime import promise

_GAUGES = {
    "calls_in_flight": "Calls that this worker made, and that have not ended",
    "calls_being_served": "Calls that this worker got, and that have not ended",
    "owned_rrefs": "Values kept for remote references",
    "held_rrefs": "Remote references held",
}


class WorkerMetrics(Interceptor):
    """Times the worker's calls, and reads its counters when it is scraped. Any thread may touch it."""

    def __init__(self, bind: Address) -> None:
        self.exporter = Exporter("RPCDIST_METRICS", bind)
        shared: dict[str, Any] = {"namespace": "rpcdist", "registry": self.exporter.registry}
        self._made = prometheus.Counter("calls_made", "Calls that this worker made", **shared)
        self._errors = prometheus.Counter("call_errors", "Calls that this worker made, and that failed", **shared)
        self._seconds = prometheus.Histogram(
            "call_seconds", "From the start of a call to its end", buckets=LATENCY_BUCKETS, **shared
        )

    def intercept_client(self, call: CallDetails, proceed: Callable[[], Any], blocking: bool) -> Any:
        began, failed = perf_counter(), False
        if not blocking:
            future = proceed()
            self._made.inc()
            promise.listen(future, lambda: self._record(began, promise.has_failed(future)))
            return future
        self._made.inc()
        try:
            return proceed()
        except Exception:
            failed = True
            raise
        finally:
            self._record(began, failed)

    def _record(self, began: float, failed: bool) -> None:
        self._seconds.observe(perf_counter() - began)
        if failed:
            self._errors.inc()

    def watch(self, peers: PeerTable, stats: Callable[[], Mapping[str, int]], received: Callable[[], int]) -> None:
        """Export the worker's counters. `received` returns how many calls it ever got."""

        def collect() -> Iterator[prometheus.Metric]:
            now, got, live = stats(), received(), len(peers.live())
            for name, meaning in _GAUGES.items():
                yield prometheus.GaugeMetricFamily(f"rpcdist_{name}", meaning, now[name])
            yield prometheus.CounterMetricFamily("rpcdist_calls_received", "Calls that this worker got", got)
            yield prometheus.CounterMetricFamily("rpcdist_sent_bytes", "Bytes sent to workers", now["bytes_sent"])
            yield prometheus.CounterMetricFamily(
                "rpcdist_received_bytes", "Bytes received from workers", now["bytes_received"]
            )
            members = prometheus.GaugeMetricFamily(
                "rpcdist_members", "The job's workers, as this one sees them", labels=["state"]
            )
            members.add_metric(["live"], live)
            members.add_metric(["lost"], sum(not is_client(rank) for rank in peers.lost))
            yield members

        self.exporter.on_scrape(collect)
