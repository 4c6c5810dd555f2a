"""Prometheus metrics, made from monitors' summaries alone."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from prometheus_client import registry
from prometheus_client.core import Metric

from cpmon.errors import InputError
from cpmon.kinds import Regime

if TYPE_CHECKING:
    from cpmon.monitor import Monitor

Summary = Mapping[str, Any]
Sample = tuple[str, Mapping[str, str], float | None]
"""A metric, its labels and its value. None leaves the series out, since no figure is made up."""

HELP = {
    "monitors": "Monitors in this process.",
    "target_coverage_ratio": "The coverage aimed at, 1 - alpha.",
    "predictions_total": "Predictions taken in.",
    "pending_predictions": "Predictions that await their label.",
    "expired_predictions_total": "Predictions given up for their age or number.",
    "waiting_labels": "Labels that came before their prediction.",
    "unmatched_labels_total": "Labels whose prediction had expired or never came.",
    "repeated_rows_total": "Rows that had been sent before.",
    "rejected_rows_total": "Rows set aside.",
    "rejected_rows_by_reason_total": "Rows set aside, for each reason that has occurred.",
    "calibration_rows": "Rows of the present calibration.",
    "regime": "1 for the regime that the traffic is in.",
    "active_method": "1 for the method that makes the sets now.",
    "served": "1 for the watched method that stands for what the model's users get.",
    "labels_total": "Labels held against the method's sets.",
    "misses_total": "Labels that lay outside their set.",
    "coverage_ratio": "Coverage of the latest labels.",
    "coverage_alarm": "1 while there is strong evidence that coverage is below target.",
    "sets_total": "Sets issued.",
    "infinite_sets_total": "Sets of infinite size.",
    "set_size_total": "Summed size of the finite sets: width of intervals, or number of classes.",
}
"""Each metric's meaning, by its name after `cpmon_`. Those that end in `_total` are counters."""


class Collector(registry.Collector):
    """Shows monitors in a Prometheus registry. Their figures are read at each scrape.

    >>> import cpmon, prometheus_client
    >>> metrics = prometheus_client.CollectorRegistry()
    >>> metrics.register(cpmon.Collector(cpmon.Monitor("eta", alpha=0.2)))
    >>> metrics.get_sample_value("cpmon_target_coverage_ratio", {"monitor": "eta"})
    0.8
    """

    def __init__(self, *monitors: "Monitor") -> None:
        self._monitors: dict[str, Monitor] = {}
        for monitor in monitors:
            self.add(monitor)

    def add(self, monitor: "Monitor") -> None:
        if self._monitors.setdefault(monitor.name, monitor) is not monitor:
            raise InputError(f"two monitors are named {monitor.name!r}; give each its own name=")

    def remove(self, name: str) -> None:
        self._monitors.pop(name, None)

    def describe(self) -> list[Metric]:
        return families([])

    def collect(self) -> list[Metric]:
        return families(monitor.status() for monitor in self._monitors.copy().values())


def families(summaries: Iterable[Summary]) -> list[Metric]:
    """Return the metrics of some monitors, whose names must differ."""
    found = {
        name: Metric(f"cpmon_{stem}", text, "gauge" if stem == name else "counter")
        for name, text in HELP.items()
        for stem in [name.removesuffix("_total")]
    }
    count = 0
    for summary in summaries:
        count += 1
        for name, labels, value in _samples(summary):
            if value is not None:
                found[name].add_sample(f"cpmon_{name}", {"monitor": summary["name"], **labels}, float(value))
    found["monitors"].add_sample("cpmon_monitors", {}, count)
    return list(found.values())


def _samples(summary: Summary) -> Iterator[Sample]:
    yield "target_coverage_ratio", {}, round(1 - summary["alpha"], 15)
    yield "predictions_total", {}, summary["predictions"]
    yield "pending_predictions", {}, summary["pending"]
    yield "expired_predictions_total", {}, summary["expired"]
    yield "waiting_labels", {}, summary["waiting_labels"]
    yield "unmatched_labels_total", {}, summary["late_labels"] + summary["orphan_labels"]
    yield "repeated_rows_total", {}, summary["repeats"]
    yield "rejected_rows_total", {}, summary["rejected"]
    for reason, count in summary["rejected_reasons"].items():
        yield "rejected_rows_by_reason_total", {"reason": reason}, count
    yield "calibration_rows", {}, summary["calibration"]
    for regime in Regime.__members__:
        yield "regime", {"regime": regime}, regime == summary["regime"]
    yield "active_method", {"method": summary["method"]}, 1

    for method, figures in summary["methods"].items():
        labels = {"method": method}
        infinite = round(figures["infinite"] * figures["predictions"])
        yield "served", labels, method == summary["served"]
        yield "labels_total", labels, figures["labelled"]
        yield "misses_total", labels, figures["misses"]
        yield "coverage_ratio", labels, figures["recent_coverage"]
        yield "coverage_alarm", labels, figures["alarm"]
        yield "sets_total", labels, figures["predictions"]
        yield "infinite_sets_total", labels, infinite
        yield "set_size_total", labels, (figures["mean_size"] or 0) * (figures["predictions"] - infinite)
