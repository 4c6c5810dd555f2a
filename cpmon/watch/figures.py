"""The figures that follow from counts, whether they are one part's or a sum over many."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cpmon.config import Config
from cpmon.engine.jit import Floats
from cpmon.engine.sets import BASELINE, OWN, SERVED_ALREADY
from cpmon.engine.tables import grown
from cpmon.inputs.layout import Layout
from cpmon.plugin.observers import Assessment, Standing
from cpmon.plugin.prose import iso
from cpmon.watch.incidents import worst

OVERFLOW = "(other)"
"""The name of the segments past the cap."""

Summary = dict[str, Any]


def blank(config: Config) -> Summary:
    """Return the keys that a part fills, as they are before any row."""
    return {
        "name": config.name,
        "alpha": config.alpha[0],
        "task": None,
        "regime": None,
        "method": config.method,
        "guarantee": None,
        "estimate": None,
        "performance": None,
        "answers": None,
        "calibration": 0,
        "calibration_needed": None,
        "calibrated_per": None,
        "warming_up": True,
        "labelled_share": None,
        "labelled_only": False,
        "few_batches": False,
        **dict.fromkeys(
            ("label_delay_rows", "label_delay_seconds", "label_horizon_seconds", "last_label_time")
        ),
        **{name: {} for name in ("classes", "segments", "lacking_labels", "shifted_features", "details")},
        **{name: [] for name in ("weak_classes", "class_clusters", "regime_changes", "alarms")},
    }


def method_names(config: Config) -> dict[int, str]:
    return {OWN: config.method, BASELINE: "baseline", SERVED_ALREADY: "logged"}


def of_methods(
    config: Config,
    totals: Floats,
    assessments: Sequence[Assessment],
    unsure: Sequence[bool],
    layout: Layout | None,
) -> dict[str, Summary]:
    """`totals` has the `counters.TOTALS` of each method, and `unsure` says for each that it cannot be `ok`."""
    methods, forecasts = {}, layout is None or layout.forecasts
    classes = len(layout.schema.classes) if layout else 0
    for method, name in method_names(config).items():
        issued, infinite, size, labels, misses, weight, weighted_misses = totals[method].tolist()
        # An infinite interval has no size, but an infinite set of classes holds them all.
        sized, size = issued if classes else issued - infinite, size + infinite * classes
        if (issued or not forecasts or config.served == name) if method == SERVED_ALREADY else forecasts:
            methods[name] = {
                "coverage": rest(weighted_misses, weight),
                "mean_size": size / sized if sized else None,
                "infinite": infinite / issued if issued else 0.0,
                "predictions": int(issued),
                "labelled": int(labels),
                "misses": int(misses),
                "size_sum": size,
                "infinite_sets": int(infinite),
                **_of_standings([each.standings[method] for each in assessments], unsure[method]),
            }
    return methods


def _of_standings(standings: list[Standing], unsure: bool) -> Summary:
    """The first observer that speaks gives the recent figures, and the worst verdict stands."""
    verdict = worst([each.verdict for each in standings] + ["unknown"] * unsure)
    first = standings[0] if standings else Standing(verdict, 0, 0, np.nan)
    low, high = (1 - rate for rate in reversed(first.interval)) if first.interval else (None, None)
    start, end = map(iso, first.period)
    return {
        "verdict": verdict,
        "alarm": verdict == "failing",
        "recent_coverage": rest(first.misses, first.labels),
        "recent": {"labelled": int(first.labels), "low": low, "high": high, "start": start, "end": end},
        "tolerated_coverage": 1 - first.tolerated if standings else None,
        "verified_until": iso(first.verified_until),
    }


def rest(part: float, whole: float) -> float | None:
    return float((whole - part) / whole) if whole else None


def headline(counts: Mapping[str, Any], methods: dict[str, Summary], served: str) -> Summary:
    own = next(iter(methods))
    return {
        "verdict": methods[served]["verdict"],
        "verified_until": methods[served]["verified_until"],
        "served": served,
        "own": own,
        **{key: methods[own][key] for key in ("coverage", "labelled", "mean_size", "infinite")},
        **{key: int(counts[key]) for key in ("predictions", "pending", "expired", "repeats")},
        "waiting_labels": int(counts["waiting"]),
        "orphan_labels": int(counts["orphans"]),
        "methods": methods,
    }


def of_slices(layout: Layout, by_class: Floats, by_segment: Floats, summary: Summary) -> Summary:
    """Return each watched method's coverage of each class and segment, and the classes far below target."""
    watched = {
        name: method for method, name in method_names(layout.config).items() if name in summary["methods"]
    }

    def table(names: list[str], counts: Floats) -> Summary:
        counts = grown(counts, len(names))[: len(names), list(watched.values())]
        return {
            name: {
                method: {"labelled": int(labels), "coverage": rest(missed, weight)}
                for method, (labels, weight, missed) in zip(watched, row, strict=True)
            }
            for name, row in zip(names, counts.tolist(), strict=True)
        }

    classes = table(layout.classes.names if layout.classes else [], by_class)
    segments = table([OVERFLOW, *layout.segments.names] if layout.config.segment else [], by_segment)
    if segments and not any(each["labelled"] for each in segments[OVERFLOW].values()):
        del segments[OVERFLOW]
    weak = [name for name, each in classes.items() if _far_below(each[summary["served"]], summary["alpha"])]
    return {"classes": classes, "segments": segments, "weak_classes": weak}


def _far_below(figures: Summary, alpha: float) -> bool:
    """Whether coverage is three standard errors below the level at which misses have 2.25 times the odds of alpha."""
    low = (1 - alpha) / (1 + 1.25 * alpha)
    labels = figures["labelled"]
    return bool(labels and figures["coverage"] < low - 3 * np.sqrt(low * (1 - low) / labels))
