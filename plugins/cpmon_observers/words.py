"""What a `coverage` or `degraded` incident says: what the labels show, the likely cause, and what to do."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cpmon.plugin import BASELINE, OWN, SERVED_ALREADY, Setup, Standing, prose
from cpmon_observers.evidence import Span
from cpmon_observers.standing import interval
from cpmon_observers.timeline import RARE

REPAIR = "Repair that input, and do not calibrate or retrain on these rows."
_USABLE = 5.0
"""The monitor's own sets are offered as a stopgap if they are at most so many times as large as the served ones."""


class Finding(NamedTuple):
    kind: str
    track: int
    served: int
    span: Span
    since: float
    since_row: int
    is_over: bool
    where: Mapping[str, Sequence[str]]
    others: bool
    """Whether `where` names more groups than the one whose `span` this is."""
    standings: Sequence[Standing]
    """Those of the own sets and the baseline."""
    sizes: Sequence[float]
    broken_input: str | None
    """What a `data` incident of the same time says."""
    strays: int
    """How many labels were none of the classes."""
    versions: str
    """Whether the versions in `where` are `new`, `old` or `gone`."""
    changes: Sequence[Mapping[str, Any]] | None
    """The changes of regime around its start, the likeliest cause first, or None if none are sought."""


def describe(finding: Finding, setup: Setup) -> dict[str, str]:
    cause, advice = _diagnosis(finding, setup)
    if finding.is_over:
        advice = "Nothing is urgent, since later labels show that it is over."
    elif finding.kind == "coverage" and setup.monitor.config.model_version not in finding.where:
        advice = _stopgap(finding, setup) + advice
    return {"what": _what(finding, setup), "cause": cause, "advice": advice}


def place_of(finding: Finding, setup: Setup) -> str:
    config = setup.monitor.config
    names = {config.by: "group", config.model_version: "version", config.label: "the class"}
    return ", ".join(f"{names[column]} {prose.some(values)}" for column, values in finding.where.items())


def strays_of(finding: Finding) -> tuple[str, str] | None:
    """Return the cause and its remedy, if labels that are none of the classes are most of the misses."""
    if 2 * finding.strays <= finding.span.misses:
        return None
    return (
        f"{finding.strays:,} labels are none of the model's classes.",
        "Check how the labels are spelt. If a class is new, retrain with it.",
    )


def _what(finding: Finding, setup: Setup) -> str:
    span, config, place = finding.span, setup.monitor.config, place_of(finding, setup)
    start = prose.moment(finding.since, finding.since_row)
    method = {SERVED_ALREADY: "logged", BASELINE: "baseline"}.get(finding.track, config.method)
    shown = ""
    if span.labels:
        low, high = interval(span)
        until = f" up to {end}" if (end := prose.moment(span.last)) else ""
        shown = (
            f"{'In the first group, ' * finding.others}{prose.sets_of(method)} covered "
            f"{prose.coverage(1 - span.misses / span.labels, 1 - high, 1 - low)} of {span.labels:,.0f} labels{until}, "
            f"against a target of {prose.target(setup.alpha)}."
        )
    if finding.kind == "coverage":
        trouble = (
            f"Coverage failed from {start}" if finding.is_over else f"Coverage has been failing since {start}"
        )
        return f"{trouble}{f' for {place}' * bool(place)}. {prose.capital(shown)}".strip()
    trouble = (
        f"The model was worse from {start}" if finding.is_over else f"The model has been worse since {start}"
    )
    own, frozen = finding.sizes[finding.served], finding.sizes[BASELINE]
    growth = f", at {_times(own / frozen)}" if 1.1 * frozen < own < 1e27 and frozen else ""
    held = "" if finding.is_over else f", and the served sets hold only by adapting{growth}"
    return f"{trouble}{f' for {place}' * bool(place)}{held}. {prose.capital(shown)}".strip()


def _diagnosis(finding: Finding, setup: Setup) -> tuple[str, str]:
    """Return the likely cause of a failure, and its remedy."""
    config, baseline = setup.monitor.config, finding.standings[BASELINE]
    if finding.broken_input:
        return finding.broken_input, REPAIR
    if strays := strays_of(finding):
        return strays
    if versions := finding.where.get(config.model_version):
        named = f"version {prose.some(versions)}"
        advice = {
            "new": f"Roll back {named}.",
            "old": f"Find what changed for {named}, and meanwhile move its traffic to a healthy one.",
            "gone": f"{prose.capital(named)} serves no more.",
        }
        cause = f"It began with {named}." if finding.versions == "new" else f"The failure was in {named}."
        return cause, f"{advice[finding.versions]} This closes once later labels are healthy."
    if finding.track == SERVED_ALREADY and baseline.verdict == "ok":
        return (
            "The served sets are too small or misplaced: on the same traffic, sets frozen at calibration cover "
            f"{prose.percent(1 - baseline.misses / baseline.labels)}.",
            f"Calibrate the model's own sets again, and check that their target is {prose.target(setup.alpha)}.",
        )
    if shifts := [each for each in finding.changes or () if each["regime"] in prose.REMEDIES]:
        # Rows that may be corrupted must never be advised as calibration rows.
        change = next((each for each in shifts if each["regime"] == "adversarial"), shifts[0])
        return prose.shift(change), prose.REMEDIES[change["regime"]]
    if finding.changes is not None:
        return (
            "No shift has been found. It may be a small one, or the calibration rows may not be typical.",
            "Check that the inputs and labels are sound. If they are, calibrate on recent labelled rows.",
        )
    if not setup.monitor.forecasts:
        return (
            "Not known, since the rows hold the served sets but not the model's outputs.",
            "Find what changed at that time. If the rows also hold the prediction or the probabilities, cpmon can "
            "name the regime and issue sets.",
        )
    return (
        "Not known, since a pinned method detects no regimes unless asked.",
        "Find what changed at that time. To have the regime named, turn on detect or use the method auto.",
    )


def _times(ratio: float) -> str:
    return "about the same size" if 0.9 < ratio < 1.1 else f"{prose.number(round(ratio, 1))} times the size"


def _stopgap(finding: Finding, setup: Setup) -> str:
    """Point to the monitor's own sets, if they hold where the served ones do not, and are of any use."""
    own, size, served = finding.standings[OWN], finding.sizes[OWN], finding.sizes[finding.served]
    if finding.track in (OWN, RARE) or own.verdict != "ok" or not size <= _USABLE * served:
        return ""
    return (
        f"For now, serve the sets of {setup.monitor.config.method}, which have lately covered "
        f"{prose.percent(1 - own.misses / own.labels)} at {_times(size / served)}. "
    )
