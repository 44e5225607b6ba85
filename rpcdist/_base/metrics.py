"""Serving Prometheus metrics. Importing this module imports prometheus-client, so do it only on need."""

from collections.abc import Callable, Iterable
from typing import Any

from rpcdist._base.config import Address
from rpcdist._base.errors import ConfigError

try:
    from prometheus_client import ProcessCollector, start_http_server
    from prometheus_client import core as prometheus
except ImportError:
    raise ConfigError("Metrics need prometheus-client: pip install 'rpcdist[metrics]'") from None

__all__ = ["LATENCY_BUCKETS", "Exporter", "prometheus"]

LATENCY_BUCKETS = (2.5e-5, 1e-4, 2.5e-4, 1e-3, 2.5e-3, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0)


class Exporter:
    """An HTTP server with a registry of its own, apart from the program's. Any thread may touch it."""

    def __init__(self, source: str, bind: Address) -> None:
        """`source` names the variable or option that gave the address, for errors."""
        self.registry = prometheus.CollectorRegistry()
        ProcessCollector(registry=self.registry)
        try:
            self._server, self._thread = start_http_server(bind.port, bind.host, self.registry)
        except OSError as error:
            raise ConfigError(
                f"Cannot serve metrics on {bind}: {error.strerror}. Give {source} an address of this host and a "
                "free port.",
                variables=[source],
            ) from None
        self._thread.name = "rpcdist-metrics"
        self.address = Address(bind.host, self._server.server_port)

    def on_scrape(self, collect: Callable[[], Iterable[Any]]) -> None:
        """Have the server's threads ask `collect` for metric families."""
        collector: Any = _Collector(collect)
        self.registry.register(collector)

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
        self._thread.join()


class _Collector:
    def __init__(self, collect: Callable[[], Iterable[Any]]) -> None:
        self.collect = collect
