"""A monitor's summary. The terminal, the service and the metrics all read this one dict."""

import contextlib
import copy
from collections.abc import Mapping
from fractions import Fraction
from typing import TYPE_CHECKING, Any

from cpmon.config import Config
from cpmon.engine.quantiles import scores_needed
from cpmon.errors import PluginError
from cpmon.forecaster import Forecaster, WarmUp
from cpmon.kinds import Regime
from cpmon.regime.audit import BASELINE, OWN, RECENT, SERVED_ALREADY

if TYPE_CHECKING:
    from cpmon.monitor import Binding

EXPECTED_MISSES = 5
"""The verdict is `unknown` until a healthy method would have missed this many labels."""
_LEDGER = {
    "predictions": "predictions",
    "pending": "pending",
    "expired": "expired",
    "repeats": "repeats",
    "waiting_labels": "waiting",
    "orphan_labels": "orphans",
}
_NOT_REJECTED = ("unknown_class", "too_late")


def rejections(reasons: Mapping[str, int]) -> dict[str, int]:
    """Return the reasons for which rows were set aside, as opposed to taken and reported."""
    return {reason: count for reason, count in sorted(reasons.items()) if reason not in _NOT_REJECTED}


def summarise(
    config: Config, binding: "Binding | None", reasons: Mapping[str, int], serves: bool, early_labels: int
) -> dict[str, Any]:
    names = {OWN: config.method, BASELINE: "baseline", SERVED_ALREADY: "logged"}
    watches: dict[int, Any] = {OWN: None, BASELINE: None}
    counts = dict.fromkeys(_LEDGER, 0) | {"waiting_labels": early_labels}
    if binding:
        counts = {key: binding.track.ledger.count(name) for key, name in _LEDGER.items()}
        watches = {method: binding.track.audit.watches[method] for method in names}
        if not binding.layout.forecasts:
            del watches[OWN], watches[BASELINE]
        elif not watches[SERVED_ALREADY]["issued"]:
            del watches[SERVED_ALREADY]
    methods = {names[method]: _figures(watch, config.alpha) for method, watch in watches.items()}
    own = names[min(watches)]
    served = "logged" if "logged" in methods else own if serves else "baseline"

    rejected = rejections(reasons)
    result = {
        "name": config.name,
        "alpha": config.alpha,
        "task": binding and ("classification" if binding.layout.classes else "regression"),
        "verdict": methods[served]["verdict"],
        "served": served,
        "own": own,
        **{key: methods[own][key] for key in ("coverage", "labelled", "mean_size", "infinite")},
        **counts,
        "late_labels": reasons.get("too_late", 0),
        "unknown_classes": reasons.get("unknown_class", 0),
        "rejected": sum(rejected.values()),
        "rejected_reasons": rejected,
        "calibration": binding.track.calibration if binding else 0,
        **_plugins(binding, own),
        "methods": methods,
        "regime_changes": copy.deepcopy(binding.track.changes) if binding else [],
        "alarms": [each | {"method": names[each["method"]]} for each in binding.track.audit.alarms]
        if binding
        else [],
    }
    return result | {"notes": _notes(config, binding, result)}


def _figures(watch: Any, alpha: float) -> dict[str, Any]:
    issued, infinite, labels, misses, seen, recent_misses, alarm = (
        0 if watch is None else int(watch[name])
        for name in ("issued", "infinite", "labels", "misses", "seen", "recent_misses", "alarm")
    )
    recent = min(seen, RECENT)
    return {
        "coverage": (labels - misses) / labels if labels else None,
        "recent_coverage": (recent - recent_misses) / recent if recent else None,
        "mean_size": float(watch["size"]) / (issued - infinite) if issued > infinite else None,
        "infinite": infinite / issued if issued else 0.0,
        "predictions": issued,
        "labelled": labels,
        "misses": misses,
        "alarm": bool(alarm),
        "verdict": "failing" if alarm else "ok" if seen * alpha >= EXPECTED_MISSES else "unknown",
    }


def _plugins(binding: "Binding | None", own: str) -> dict[str, Any]:
    """Return the regime, the method that makes the sets now, its promise, and what the plugins report."""
    forecaster = binding.track.forecaster if binding else None
    if binding is None or not isinstance(forecaster, Forecaster):
        return {
            "regime": None,
            "method": WarmUp.method if forecaster else own,
            "guarantee": None,
            "details": {},
        }
    # A plugin that still fails must not hide the counts.
    with contextlib.suppress(PluginError):
        binding.track.mend()
    regime = forecaster.current["regime"]
    return {
        "regime": None if regime < 0 else Regime(regime).name,
        "method": forecaster.active().name,
        "guarantee": forecaster.promise()._asdict(),
        "details": {plugin.name: report for plugin in forecaster.plugins() if (report := plugin.report())},
    }


def _notes(config: Config, binding: "Binding | None", summary: Mapping[str, Any]) -> list[str]:
    """Return what a person should know of these figures."""
    notes = []
    have, needed = summary["calibration"], scores_needed(Fraction(repr(config.alpha)))
    forecaster = binding.track.forecaster if binding else None
    if binding and (shortfall := binding.track.shortfall()):
        notes.append(shortfall)
    elif isinstance(forecaster, WarmUp) or not (have or summary["own"] == "logged"):
        notes.append(
            f"Warming up: no calibration rows were given, so the first {config.warmup:,} labels calibrate it, and "
            f"{have:,} have come. Until then sets are split conformal on those, and infinite below {needed:,}."
        )
    elif 0 < have < needed and forecaster is None:
        notes.append(f"There are too few calibration rows for finite sets: at least {needed:,} are needed.")

    if summary["unknown_classes"]:
        notes.append(
            f"{summary['unknown_classes']:,} labels were none of the classes; each counts as a miss."
        )
    gone = summary["late_labels"] + summary["orphan_labels"]
    if gone > 0.01 * (summary["labelled"] + gone):
        notes.append(
            f"{gone:,} labels found no prediction. If theirs expired, raise max_age_days or max_pending; "
            "otherwise check that the ids agree."
        )
    return notes
