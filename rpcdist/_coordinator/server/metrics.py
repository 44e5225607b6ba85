"""The daemon's Prometheus metrics."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from rpcdist._base.metrics import LATENCY_BUCKETS, Exporter, prometheus
from rpcdist._coordinator.protocol.member_states import MEMBER_STATES, member_states
from rpcdist._coordinator.v1 import coordinator_pb2 as pb


class RequestMeter(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    """Measures every gRPC call. Belongs to the coordinator's loop."""

    def __init__(self, exporter: Exporter) -> None:
        shared: dict[str, Any] = {"namespace": "rpcdist_coordinator", "registry": exporter.registry}
        self._calls = prometheus.Counter("calls", "gRPC calls received", ["method"], **shared)
        self._errors = prometheus.Counter("errors", "gRPC calls refused", ["method", "code"], **shared)
        self._received = prometheus.Counter("received_bytes", "Bytes of requests", **shared)
        self._sent = prometheus.Counter("sent_bytes", "Bytes of responses, without streams", **shared)
        self._seconds = prometheus.Histogram(
            "call_seconds", "Time to answer, without streams", ["method"], buckets=LATENCY_BUCKETS, **shared
        )

    async def intercept_service(self, continuation: Any, details: Any) -> Any:
        handler = await continuation(details)
        if handler is None:  # an unknown method name must not become a label
            return None
        method, kind = details.method.rpartition("/")[2], "unary_unary" if handler.unary_unary else "unary_stream"
        serve = getattr(handler, kind)

        async def measured(request: Any, context: Any) -> Any:
            began = time.perf_counter()
            self._calls.labels(method).inc()
            self._received.inc(request.ByteSize())
            try:
                response = await serve(request, context)
            except grpc.aio.AbortError:
                self._errors.labels(method, context.code().name).inc()
                raise
            if response is not None:
                self._sent.inc(response.ByteSize())
                self._seconds.labels(method).observe(time.perf_counter() - began)
            return response

        return handler._replace(**{kind: measured})


def job_metrics(list_jobs: Callable[[], list[pb.JobStatus]]) -> Iterator[prometheus.GaugeMetricFamily]:
    # Prometheus has a label "job" of its own, for what it scrapes.
    jobs = list_jobs()
    members = prometheus.GaugeMetricFamily(
        "rpcdist_coordinator_members", "Ranks by state", labels=["job_name", "state"]
    )
    keys = prometheus.GaugeMetricFamily(
        "rpcdist_coordinator_store_keys", "Keys in the job's store", labels=["job_name"]
    )
    size = prometheus.GaugeMetricFamily(
        "rpcdist_coordinator_store_bytes", "Bytes in the job's store", labels=["job_name"]
    )
    for job in jobs:
        counts = Counter(member_states(job).values())
        for state in MEMBER_STATES:
            members.add_metric([job.name, state], counts[state])
        keys.add_metric([job.name], job.store_keys)
        size.add_metric([job.name], job.store_bytes)
    yield prometheus.GaugeMetricFamily("rpcdist_coordinator_jobs", "Jobs that form or run", len(jobs))
    yield from (members, keys, size)
