"""The summary of one part at one alpha."""

import copy
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cpmon.engine.jit import Floats
from cpmon.engine.records import NONE
from cpmon.engine.sets import METHODS
from cpmon.labels.selection_bias import FAIR, speaks_of
from cpmon.pipeline.forecaster import Forecaster, WarmUp
from cpmon.pipeline.pipeline import Pipeline
from cpmon.pipeline.router import Part
from cpmon.plugin.kinds import Plugin, Regime
from cpmon.watch.figures import Summary, blank, headline, method_names, of_methods, of_slices
from cpmon.watch.incidents import as_json, worst

if TYPE_CHECKING:
    from cpmon.flow import Flow


class PartSummary(NamedTuple):
    figures: Summary
    recent: Floats
    """The latest labels and misses of each watched method."""
    judged: bool
    errors: list[str]


def of_part(flow: "Flow", part: Part, level: int, serves: bool) -> PartSummary:
    layout, watchers, labels = flow.layout, flow.watch.levels[level], flow.gate.findings(part.number)
    counters, names = watchers.counters, method_names(layout.config)
    assessments, errors = watchers.assess(part.number)
    # The first observer that speaks gives the recent figures, and the worst verdict stands.
    standings = assessments[0].standings if assessments else []
    recent = np.array([(each.labels, each.misses) for each in standings] or [(0, 0)] * len(METHODS), float)
    methods = of_methods(layout.config, counters.totals[part.number], recent, layout.forecasts)
    for method, name in names.items():
        if name in methods:
            unsure = ["unknown"] if errors or not speaks_of(method, labels.bias) else []
            verdict = worst([each.standings[method].verdict for each in assessments] + unsure)
            tolerated = 1 - standings[method].tolerated if standings else None
            methods[name] |= {
                "verdict": verdict,
                "alarm": verdict == "failing",
                "tolerated_coverage": tolerated,
            }

    row, groups = flow.ledger.parts.rows[part.number], flow.ledger.groups.rows[list({NONE, part.group})]
    counts = {key: row[key] for key in ("predictions", "pending", "expired", "repeats")}
    counts |= {key: groups[key].sum() for key in ("waiting", "orphans")}
    result = blank(layout.config) | headline(counts, methods, serves, counters.still_logged(part.number))
    result |= {
        "verdict": worst([result["verdict"], *flow.watch.incidents.verdicts(part.number)]),
        "incidents": copy.deepcopy(flow.watch.incidents.open_on(part.number)),
        "alpha": layout.config.alpha[level],
        "task": "classification" if layout.classes else "regression",
        "method": result["own"],
        "warming_up": False,
        "labelled_share": result["labelled"] / result["predictions"] if result["predictions"] else None,
        "labelled_only": labels.bias != FAIR,
        "label_delay_rows": _number(labels.delay_rows),
        "label_delay_seconds": _number(labels.delay_seconds),
        "label_horizon_seconds": _number(labels.horizon_seconds),
        "last_label_time": _number(labels.last_label_time),
        "alarms": [
            {**alarm, "method": names.get(alarm["method"], result["served"])}
            for each in assessments
            for alarm in each.alarms
        ],
    }
    if part.pipelines:
        result |= _of_pipeline(part.pipelines[level], layout.schema.classes)
    result |= of_slices(layout, counters.classes[part.number], counters.segments[part.number], result)
    return PartSummary(result, recent, any(each.judged for each in assessments), errors)


def _number(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _of_pipeline(pipeline: Pipeline, classes: tuple[str, ...]) -> Summary:
    warming_up = pipeline.warm_up is not None or not pipeline.calibration_rows
    result = {
        "calibration": pipeline.calibration_rows,
        "calibration_needed": pipeline.quota.wanted if warming_up else None,
        "warming_up": warming_up,
        "regime_changes": copy.deepcopy(pipeline.changes),
    }
    if pipeline.forecaster:
        return result | _of_plugins(pipeline.forecaster, classes)
    return result | ({"method": WarmUp.method} if pipeline.warm_up else {})


def _of_plugins(forecaster: Forecaster, classes: tuple[str, ...]) -> Summary:
    """Return the regime, the method that makes the sets now, its promise, and what the plugins report."""
    selector, active, details = forecaster.selector, forecaster.active(), reports(forecaster.plugins())
    shifted = (
        details.get(detector.name, {}).get("shifted_features", {}) for detector in forecaster.detectors()
    )
    return {
        "regime": selector and Regime(selector.regime).name,
        "method": active.name,
        "guarantee": _asked(active.name, lambda: forecaster.promise()._asdict()),
        "calibration_needed": active.shortfall(),
        "few_batches": forecaster.few_batches,
        "lacking_labels": {classes[k]: count for k, count in active.lacking().items()},
        "shifted_features": next(filter(None, shifted), {}),
        "details": details,
    }


def reports(plugins: list[Plugin]) -> dict[str, Summary]:
    return {plugin.name: report for plugin in plugins if (report := _asked(plugin.name, plugin.report))}


def _asked(name: str, question: Callable[[], Summary]) -> Summary:
    """Return a plugin's answer as JSON values, or else what went wrong, since the counts must still be had."""
    try:
        return as_json(question())
    except Exception as error:
        return {"error": f"plugin {name!r} failed to report: {error!r}"}
