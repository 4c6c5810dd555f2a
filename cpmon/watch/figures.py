"""The figures that follow from counts, whether they are one track's or a sum over many."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from cpmon.config import Config
from cpmon.inputs.layout import Layout
from cpmon.pipeline.alarms import with_odds
from cpmon.pipeline.audit import BASELINE, OWN, SERVED_ALREADY
from cpmon.pipeline.tally import Tally

OVERFLOW = "(other)"
"""The name of the segments past the cap."""

Summary = dict[str, Any]


def blank(config: Config) -> Summary:
    """Return the keys that a track fills, as they are before any row."""
    return {
        "name": config.name,
        "alpha": config.alpha[0],
        "task": None,
        "regime": None,
        "method": config.method,
        "guarantee": None,
        "calibration": 0,
        "calibration_needed": None,
        "warming_up": True,
        "labelled_share": None,
        "labelled_only": False,
        "few_batches": False,
        **dict.fromkeys(
            ("label_delay_rows", "label_delay_seconds", "label_horizon_seconds", "last_label_time")
        ),
        **{name: {} for name in ("classes", "segments", "lacking_labels", "shifted_features", "details")},
        **{name: [] for name in ("weak_classes", "regime_changes", "alarms")},
    }


def method_names(config: Config) -> dict[int, str]:
    return {OWN: config.method, BASELINE: "baseline", SERVED_ALREADY: "logged"}


def of_methods(config: Config, counts: Tally, forecasts: bool) -> dict[str, Summary]:
    methods = {}
    for method, name in method_names(config).items():
        count = {key.split()[1]: value for key, value in counts.items() if key.startswith(f"{method} ")}
        issued, infinite = int(count.get("issued", 0)), int(count.get("infinite", 0))
        if (issued or not forecasts) if method == SERVED_ALREADY else forecasts:
            methods[name] = {
                "coverage": rest(count.get("weighted_misses", 0), count.get("weight", 0)),
                "recent_coverage": rest(count.get("recent_misses", 0), count.get("recent", 0)),
                "mean_size": count.get("size", 0) / (issued - infinite) if issued > infinite else None,
                "infinite": infinite / issued if issued else 0.0,
                "predictions": issued,
                "labelled": int(count.get("labels", 0)),
                "misses": int(count.get("misses", 0)),
                "size_sum": float(count.get("size", 0)),
                "infinite_sets": infinite,
            }
    return methods


def rest(part: float, whole: float) -> float | None:
    return float((whole - part) / whole) if whole else None


def headline(counts: Tally, methods: dict[str, Summary], serves: bool, logged: bool) -> Summary:
    own = next(iter(methods))
    served = "logged" if logged or own == "logged" else own if serves else "baseline"
    return {
        "verdict": methods[served]["verdict"],
        "served": served,
        "own": own,
        **{key: methods[own][key] for key in ("coverage", "labelled", "mean_size", "infinite")},
        **{key: int(counts[key]) for key in ("predictions", "pending", "expired", "repeats")},
        "waiting_labels": int(counts["waiting"]),
        "orphan_labels": int(counts["orphans"]),
        "methods": methods,
    }


def of_slices(layout: Layout, slices: Any, summary: Summary) -> Summary:
    """Return each watched method's coverage of each class and segment, and the classes far below target."""
    watched = {
        name: method for method, name in method_names(layout.config).items() if name in summary["methods"]
    }

    def table(names: Iterable[str], first: int) -> Summary:
        return {
            name: {
                method: {"labelled": int(labels), "coverage": rest(missed, weight)}
                for method, (labels, weight, missed) in zip(watched, row, strict=True)
            }
            for name, row in zip(names, slices[first:, list(watched.values())].tolist(), strict=False)
        }

    classes = table(layout.classes.names if layout.classes else (), 0)
    segments = table([OVERFLOW, *layout.segments.names], layout.classes.most if layout.classes else 0)
    if segments and not any(each["labelled"] for each in segments[OVERFLOW].values()):
        del segments[OVERFLOW]
    weak = [name for name, each in classes.items() if _far_below(each[summary["served"]], summary["alpha"])]
    return {"classes": classes, "segments": segments, "weak_classes": weak}


def _far_below(figures: Summary, alpha: float) -> bool:
    """Whether coverage is three standard errors below the level at which misses have twice the odds of alpha."""
    low = 1 - with_odds(alpha, 2.25)
    labels = figures["labelled"]
    return bool(labels and figures["coverage"] < low - 3 * np.sqrt(low * (1 - low) / labels))
