"""What `/metrics` shows: the monitors' metrics, and the service's own."""

from collections.abc import Iterable, Iterator

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily, Metric

from cpmon.service.registry import Registry
from cpmon.service.sources.runner import Sources
from cpmon.watch import metrics

BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 5, 30)
OUTCOMES = ("ok", "refused", "unavailable", "failed")


class Telemetry:
    def __init__(self, registry: Registry, routes: Iterable[str], sources: Sources) -> None:
        """`routes` are those that take rows."""
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry, self._metrics = registry, prometheus.CollectorRegistry()
        self._metrics.register(self)
        self._metrics.register(sources)
        prometheus.ProcessCollector(registry=self._metrics)
        requests = prometheus.Counter(
            "cpmon_ingest_requests",
            "Requests that brought rows, since the service started.",
            ["route", "outcome"],
            registry=self._metrics,
        )
        durations = prometheus.Histogram(
            "cpmon_ingest_duration_seconds",
            "Time from a request's arrival until its rows were durable.",
            ["route"],
            registry=self._metrics,
            buckets=BUCKETS,
        )
        self._durations = {route: durations.labels(route) for route in routes}
        self._requests = {
            (route, outcome): requests.labels(route, outcome) for route in routes for outcome in OUTCOMES
        }

    def count(self, route: str, status: int, seconds: float) -> None:
        """Note a request. Those that bring no rows are passed over."""
        if route in self._durations:
            outcome = {200: "ok", 500: "failed", 503: "unavailable"}.get(status, "refused")
            self._requests[route, outcome].inc()
            if outcome == "ok":
                self._durations[route].observe(seconds)

    def collect(self) -> Iterator[Metric]:
        yield from metrics.families(self._registry.summaries())
        writable = self._registry.store.writable
        yield GaugeMetricFamily("cpmon_state_writable", "0 if the latest write to disk failed.", writable)

    def render(self) -> bytes:
        return prometheus.generate_latest(self._metrics)
