"""The summary of one part at one alpha."""

import copy
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from cpmon.engine.records import NONE
from cpmon.labels.selection_bias import FAIR, speaks_of
from cpmon.pipeline.forecaster import Forecaster, WarmUp
from cpmon.pipeline.pipeline import Pipeline
from cpmon.pipeline.router import Part
from cpmon.plugin.kinds import Plugin, Regime
from cpmon.plugin.observers import LISTED, Assessment
from cpmon.watch.figures import Summary, blank, headline, method_names, of_methods, of_slices
from cpmon.watch.incidents import as_json, verdict_of, worst

if TYPE_CHECKING:
    from cpmon.flow import Flow


class PartSummary(NamedTuple):
    figures: Summary
    judged: bool
    ended: bool
    unsure: list[bool]
    """For each watched method, whether something keeps it from being `ok`."""
    errors: list[str]


def of_part(flow: "Flow", part: Part, level: int, incidents: list[Summary]) -> PartSummary:
    """`incidents` are the open ones that concern it."""
    layout, watchers, labels = flow.layout, flow.watch.levels[level], flow.gate.findings(part.number)
    counters, names = watchers.counters, method_names(layout.config)
    assessments, errors = watchers.assess(part.number)
    unsure = [bool(errors) or not speaks_of(method, labels.bias) for method in names]
    methods = of_methods(layout.config, counters.totals[part.number], assessments, unsure, layout)
    row, groups = flow.ledger.parts.rows[part.number], flow.ledger.groups.rows[list({NONE, part.group})]
    counts = {key: row[key] for key in ("predictions", "pending", "expired", "repeats")}
    counts |= {key: groups[key].sum() for key in ("waiting", "orphans")}
    result = blank(layout.config) | headline(counts, methods, names[watchers.served(part.number)])
    result |= {
        "verdict": worst([result["verdict"], verdict_of(incidents)]),
        "incidents": incidents,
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
        "alarms": alarms_of(assessments, names, result["served"])[-LISTED:],
    }
    if part.pipelines:
        result |= _of_pipeline(part.pipelines[level], layout.schema.classes)
    result |= of_slices(layout, counters.classes[part.number], counters.segments[part.number], result)
    judged, ended = any(each.judged for each in assessments), any(each.ended for each in assessments)
    return PartSummary(result, judged, ended, unsure, errors)


def alarms_of(assessments: list[Assessment], names: dict[int, str], served: str) -> list[Summary]:
    return [
        {**alarm, "method": names.get(alarm["method"], served)}
        for each in assessments
        for alarm in each.alarms
    ]


def _number(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _of_pipeline(pipeline: Pipeline, classes: tuple[str, ...]) -> Summary:
    warming_up = pipeline.warm_up is not None or not pipeline.calibration_rows
    result: Summary = {
        "calibration": pipeline.calibration_rows,
        "calibration_needed": pipeline.quota.wanted if warming_up else None,
        "warming_up": warming_up,
        "regime_changes": copy.deepcopy(pipeline.changes),
    }
    if pipeline.forecaster:
        result |= _of_plugins(pipeline.forecaster, classes)
        result["details"] |= reports([pipeline.answering.plugin] if pipeline.answering else [])
        return result
    return result | ({"method": WarmUp.method} if pipeline.warm_up else {})


def _of_plugins(forecaster: Forecaster, classes: tuple[str, ...]) -> Summary:
    """Return the regime, the method that makes the sets now, its promise, and what the plugins report."""
    selector, active, details = forecaster.selector, forecaster.active(), reports(forecaster.plugins())
    alarm = forecaster.alarm()
    shifted = (
        details.get(detector.name, {}).get("shifted_features", {}) for detector in forecaster.detectors()
    )
    return {
        "regime": selector and Regime(Regime.adversarial if alarm else selector.regime).name,
        "method": forecaster.screen.name if forecaster.screen and alarm else active.name,
        "guarantee": _asked(active.name, lambda: forecaster.promise()._asdict()),
        "calibration_needed": active.shortfall(),
        "few_batches": forecaster.few_batches,
        "lacking_labels": {classes[k]: count for k, count in active.lacking().items()},
        "calibrated_per": forecaster.per,
        "class_clusters": [[classes[k] for k in members] for members in active.sharing()],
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
