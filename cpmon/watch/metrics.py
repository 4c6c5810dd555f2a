"""Prometheus metrics, made from monitors' summaries alone."""

import re
import time
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from itertools import islice
from typing import TYPE_CHECKING, Any

from prometheus_client import registry
from prometheus_client.core import Metric

from cpmon.errors import InputError
from cpmon.plugin.kinds import Regime
from cpmon.watch.incidents import KINDS, VERDICTS, severity_of

if TYPE_CHECKING:
    from cpmon.monitor import Monitor

Summary = Mapping[str, Any]
Sample = tuple[str, Mapping[str, str], float | None]
"""A metric, its labels and its value. None leaves the series out, since no figure is made up."""

MOST = 100
"""A monitor shows at most this many segments, classes, parts and open incidents, the worst first."""
CLOSED = 10
"""This many closed incidents keep their series, by which a rule tells their end from a failed scrape."""

_COVERAGE = {
    "target_coverage_ratio": "The coverage aimed at, 1 - alpha.",
    "predictions_total": "Predictions taken in.",
    "served": "1 for the watched method that stands for what the model's users get.",
    "labels_total": "Labels held against the method's sets.",
    "misses_total": "Labels that lay outside their set.",
    "coverage_ratio": "Coverage of the latest labels.",
    "coverage_alarm": "1 while there is strong evidence that coverage is below target.",
}
HELP = {
    "monitors": "Monitors in this process.",
    **_COVERAGE,
    "failing": "1 while the served method of the monitor, or of any version or group, has its alarm up.",
    "verdict": "1 for the monitor's verdict.",
    "verified_until_timestamp_seconds": "The prediction time up to which labels are in.",
    "open_incidents": "Incidents that are open.",
    "incident_open": "1 while the incident is open, and 0 once it has closed.",
    "incident_since_timestamp_seconds": "When an open incident's trouble began, in prediction time.",
    "last_run_timestamp_seconds": "When a batch job wrote these metrics.",
    "warming_up": "1 until the monitor is calibrated.",
    "calibration_rows": "Rows of the present calibration.",
    "regime": "1 for the regime that the traffic is in.",
    "active_method": "1 for the method that makes the sets now.",
    "feature_shift_ratio": "How far the most moved features lie from calibration, from 0 to 1.",
    "sets_total": "Sets issued.",
    "infinite_sets_total": "Sets of infinite size.",
    "sized_sets_total": "Sets that have a size: finite intervals, and all sets of classes.",
    "set_size_total": "Summed size of the sets that have one: width of intervals, or number of classes.",
    "segment_coverage_ratio": "The served method's coverage of a segment.",
    "segment_labels": "Labels behind a segment's coverage.",
    "class_coverage_ratio": "The served method's coverage of a true class.",
    "class_labels": "Labels behind a class's coverage.",
    **{
        f"{kind}_{name}": text.format(kind)
        for kind in ("segment", "class")
        for name, text in {
            "recent_coverage_ratio": "The served method's coverage of a {}'s latest labels.",
            "recent_labels": "Labels behind a {}'s recent coverage.",
            "rank": "A {}'s place by the evidence against it, from 1 for the worst.",
        }.items()
    },
    "part_rank": "The place of a model version, group and alpha, from 1 for the worst.",
    "weak_classes": "Classes whose coverage is far below target.",
    "pending_predictions": "Predictions that await their label.",
    "expired_predictions_total": "Predictions given up for their age or number.",
    "waiting_labels": "Labels that came before their prediction.",
    "unmatched_labels_total": "Labels whose prediction had expired or never came.",
    "label_delay_seconds": "Recent mean time from a prediction to its label.",
    "last_label_timestamp_seconds": "When a label last joined its prediction.",
    "repeated_rows_total": "Rows that had been sent before.",
    "rejected_rows_total": "Rows set aside.",
    "rejected_rows_by_reason_total": "Rows set aside, for each reason that has occurred.",
    **{f"part_{name}": f"{text} By model version, group and alpha." for name, text in _COVERAGE.items()},
}
"""Each metric's meaning, by its name after `cpmon_`. Those that end in `_total` are counters."""


class Collector(registry.Collector):
    """Shows monitors in a Prometheus registry. Their figures are read at each scrape.

    A job that writes or pushes its metrics and then ends passes `batch=True`, so that a missed run alerts.

    >>> import cpmon, prometheus_client
    >>> metrics = prometheus_client.CollectorRegistry()
    >>> metrics.register(cpmon.Collector(cpmon.Monitor("eta", alpha=0.2)))
    >>> metrics.get_sample_value("cpmon_target_coverage_ratio", {"monitor": "eta"})
    0.8
    """

    def __init__(self, *monitors: "Monitor", batch: bool = False) -> None:
        self._batch = batch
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
        summaries = (monitor.status() for monitor in self._monitors.copy().values())
        return families(summaries, time.time() if self._batch else None)


def families(summaries: Iterable[Summary], last_run: float | None = None) -> list[Metric]:
    """Return the metrics of some monitors, whose names must differ."""
    found = {
        name: Metric(f"cpmon_{stem}", text, "gauge" if stem == name else "counter")
        for name, text in HELP.items()
        for stem in [name.removesuffix("_total")]
    }
    count = 0
    for summary in summaries:
        count += 1
        for name, labels, value in (*_samples(summary), ("last_run_timestamp_seconds", {}, last_run)):
            if value is not None:
                found[name].add_sample(f"cpmon_{name}", {"monitor": summary["name"], **labels}, float(value))
        for gauge in summary.get("gauges", ()):
            # Prometheus allows few characters in a name, and an observer must not take one of cpmon's own.
            name = re.sub("[^a-zA-Z0-9_]", "_", gauge["name"])
            name = f"observer_{name}" if {name, f"{name}_total"} & HELP.keys() else name
            family = found.setdefault(name, Metric(f"cpmon_{name}", gauge["help"], "gauge"))
            family.add_sample(f"cpmon_{name}", {"monitor": summary["name"]}, float(gauge["value"]))
    found["monitors"].add_sample("cpmon_monitors", {}, count)
    return list(found.values())


def _samples(summary: Summary) -> Iterator[Sample]:
    yield from _coverage(summary)
    yield from _flow(summary)
    yield from _incidents(summary)
    yield "failing", {}, summary["verdict"] == "failing"
    for verdict in VERDICTS:
        yield "verdict", {"verdict": verdict}, verdict == summary["verdict"]
    yield "verified_until_timestamp_seconds", {}, _seconds(summary.get("verified_until"))
    yield "warming_up", {}, summary["warming_up"]
    yield "calibration_rows", {}, summary["calibration"]
    for regime in Regime.__members__:
        yield "regime", {"regime": regime}, regime == summary["regime"]
    yield "active_method", {"method": summary["method"]}, 1
    for feature, distance in summary["shifted_features"].items():
        yield "feature_shift_ratio", {"feature": feature}, distance
    for method, figures in summary["methods"].items():
        yield "sets_total", {"method": method}, figures["predictions"]
        yield "infinite_sets_total", {"method": method}, figures["infinite_sets"]
        unsized = 0 if summary["task"] == "classification" else figures["infinite_sets"]
        yield "sized_sets_total", {"method": method}, figures["predictions"] - unsized
        yield "set_size_total", {"method": method}, figures["size_sum"]

    yield from _slices("segment", summary["segments"], summary["served"])
    yield from _slices("class", summary["classes"], summary["served"])
    yield "weak_classes", {}, len(summary["weak_classes"]) if summary["classes"] else None
    parts = (part for part in summary["parts"] if not part["retired"])
    # A summary of 0.1.0 has no ranks.
    for part in sorted(parts, key=lambda part: part.get("rank", part["verdict"] != "failing"))[:MOST]:
        key = {
            name: str(part[name]) for name in ("model_version", "group", "alpha") if part[name] is not None
        }
        yield "part_rank", key, part.get("rank")
        for name, labels, value in _coverage(part):
            yield f"part_{name}", {**key, **labels}, value


def _coverage(summary: Summary) -> Iterator[Sample]:
    """Yield the figures that a monitor and each of its parts have alike."""
    yield "target_coverage_ratio", {}, round(1 - summary["alpha"], 15)
    yield "predictions_total", {}, summary["predictions"]
    for method, figures in summary["methods"].items():
        labels = {"method": method}
        yield "served", labels, method == summary["served"]
        yield "labels_total", labels, figures["labelled"]
        yield "misses_total", labels, figures["misses"]
        yield "coverage_ratio", labels, figures["recent_coverage"]
        yield "coverage_alarm", labels, figures["alarm"]


def _incidents(summary: Summary) -> Iterator[Sample]:
    """Prometheus tells alerts apart by their labels, so nothing that can be revised is a label."""
    listed = summary.get("incidents", ())  # a Spark checkpoint may hold a summary of 0.1.0
    current = sorted((each for each in listed if not each["closed"]), key=lambda each: each["severity"])
    closed = sorted((each for each in listed if each["closed"]), key=lambda each: each["closed"])
    for kind in KINDS:
        count = sum(each["kind"] == kind for each in current)
        yield "open_incidents", {"kind": kind, "severity": severity_of(kind)}, count
    for each in (*current[:MOST], *closed[-CLOSED:]):
        labels = {"incident": str(each["id"]), "kind": each["kind"], "severity": each["severity"]}
        yield "incident_open", labels, not each["closed"]
        yield "incident_since_timestamp_seconds", labels, None if each["closed"] else _seconds(each["since"])


def _seconds(moment: str | None) -> float | None:
    return datetime.fromisoformat(moment).timestamp() if moment else None


def _flow(summary: Summary) -> Iterator[Sample]:
    yield "pending_predictions", {}, summary["pending"]
    yield "expired_predictions_total", {}, summary["expired"]
    yield "waiting_labels", {}, summary["waiting_labels"]
    yield "unmatched_labels_total", {}, summary["late_labels"] + summary["orphan_labels"]
    yield "label_delay_seconds", {}, summary["label_delay_seconds"]
    yield "last_label_timestamp_seconds", {}, summary["last_label_time"]
    yield "repeated_rows_total", {}, summary["repeats"]
    yield "rejected_rows_total", {}, summary["rejected"]
    for reason, count in summary["rejected_reasons"].items():
        yield "rejected_rows_by_reason_total", {"reason": reason}, count


def _slices(kind: str, table: Mapping[str, Summary], served: str) -> Iterator[Sample]:
    """Yield the first segments or classes that have labels, which are the worst."""
    seen = ((name, each[served]) for name, each in table.items() if each[served]["coverage"] is not None)
    for rank, (name, figures) in enumerate(islice(seen, MOST), 1):
        yield f"{kind}_rank", {kind: name}, rank
        yield f"{kind}_coverage_ratio", {kind: name}, figures["coverage"]
        yield f"{kind}_labels", {kind: name}, figures["labelled"]
        yield f"{kind}_recent_coverage_ratio", {kind: name}, figures.get("recent_coverage")
        yield f"{kind}_recent_labels", {kind: name}, figures.get("recent_labelled")
