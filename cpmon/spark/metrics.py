"""A stream's Prometheus metrics, on the driver.

Tasks send each monitor's whole summary, never an increment, and the driver keeps the newest. So a task or a
micro-batch that runs twice changes nothing.
"""

import json
from typing import Any, NamedTuple
from wsgiref.simple_server import WSGIServer

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from pyspark.accumulators import AccumulatorParam
from pyspark.errors import SparkRuntimeException
from pyspark.sql import SparkSession

from cpmon.errors import InputError
from cpmon.watch.metrics import families


class Report(NamedTuple):
    time: int
    """That of the micro-batch, which Spark records, so that a repeat has the same."""
    summary: str | None
    """As JSON, or None if the key has expired."""


Reports = dict[str, Report]


class Newest(AccumulatorParam):  # type: ignore[misc]
    def zero(self, value: Reports) -> Reports:
        return {}

    def addInPlace(self, known: Reports, new: Reports) -> Reports:
        known.update({name: each for name, each in new.items() if each.time >= known.get(name, each).time})
        return known


def _urgency(summary: dict[str, Any]) -> tuple[bool, bool]:
    """Order monitors: the failing ones, then those with any open incident, then the rest."""
    return summary["verdict"] != "failing", all(each["closed"] for each in summary.get("incidents", ()))


class Metrics(Collector):
    """The monitors of `stream(..., metrics=)`, as a Prometheus collector.

    It shows whole monitors, those in trouble first, while they fit within `max_series`.
    """

    def __init__(self, spark: SparkSession, max_series: int = 70_000) -> None:
        if not (isinstance(max_series, int) and max_series >= 0):
            raise InputError(f"max_series must be a whole number, 0 or more, but it is {max_series!r}")
        self._spark, self._max_series = spark, max_series
        self.reports = spark.sparkContext.accumulator({}, Newest())

    def load(self, checkpoint: str) -> None:
        """Take the summaries in a query's checkpoint, if any, so that quiet keys show after a restart."""
        try:
            state = self._spark.read.format("statestore").load(str(checkpoint))
        except SparkRuntimeException as error:
            if error.getCondition() == "STDS_COMMITTED_BATCH_UNAVAILABLE":
                return
            raise
        rows = state.select(*(f"value.groupState.{name}" for name in ("name", *Report._fields))).collect()
        self.reports.add({name: Report(*report) for name, *report in rows})

    def summaries(self) -> dict[str, dict[str, Any]]:
        """Return the latest summary of every monitor, by name."""
        reports = self.reports.value.copy()
        return {name: json.loads(summary) for name, (_, summary) in sorted(reports.items()) if summary}

    def serve(self, port: int, host: str = "127.0.0.1") -> WSGIServer:
        """Answer scrapes from a thread of the driver, until the returned server's `shutdown` is called."""
        registry = prometheus.CollectorRegistry()
        registry.register(self)
        return prometheus.start_http_server(port, host, registry)[0]

    def collect(self) -> list[Metric]:
        ranked = sorted(self.summaries().values(), key=_urgency)
        shown, room = [], self._max_series
        for summary in ranked:
            room -= sum("monitor" in sample.labels for each in families([summary]) for sample in each.samples)
            if room < 0:
                break
            shown.append(summary)
        hidden = GaugeMetricFamily(
            "cpmon_hidden_monitors", "Monitors past the cap on series.", len(ranked) - len(shown)
        )
        return [*families(shown), hidden]
