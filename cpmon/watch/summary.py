"""A monitor's summary. The terminal, the pages and the metrics all read this one dict."""

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cpmon.config import Config
from cpmon.engine.jit import Array, Floats
from cpmon.engine.records import NONE
from cpmon.engine.sets import METHODS
from cpmon.pipeline.results import rejections
from cpmon.pipeline.router import Part, is_left_behind
from cpmon.plugin.observers import LISTED
from cpmon.watch import notes
from cpmon.watch.counters import TOTALS
from cpmon.watch.figures import Summary, blank, headline, of_methods, of_slices
from cpmon.watch.incidents import worst
from cpmon.watch.part_summary import of_part, reports

if TYPE_CHECKING:
    from cpmon.flow import Flow

__all__ = ["Summary", "summarise"]

_ACROSS_PARTS = ("failing", "at_risk", "ok", "unknown")
"""Of several parts' verdicts, the first of these that any has is the monitor's."""
_KEYS = ("group", "model_version")


def summarise(
    config: Config, flow: "Flow | None", reasons: Counter[str], serves: bool, early: int
) -> Summary:
    """Return the figures of the first alpha over all parts, and in `parts` those of each part and alpha."""
    errors: list[str] = []
    if flow:
        result = _of_parts(flow, serves, errors)
    else:
        nothing = np.zeros((len(METHODS), len(TOTALS)))
        result = blank(config) | _pooled(config, Counter(waiting=early), nothing, nothing, [], serves, True)
        result |= {"parts": [], "incidents": [], "gauges": []}
    rejected = rejections(reasons)
    result |= {"rejected": sum(rejected.values()), "rejected_reasons": rejected}
    result |= {"late_labels": reasons["too_late"], "unknown_classes": reasons["unknown_class"]}
    return result | {"notes": [*notes.write(config, result), *dict.fromkeys(errors)]}


def shown_parts(flow: "Flow") -> list[Part]:
    """Return the parts, but for those that only hold a calibration for others."""
    predictions, groups = flow.ledger.parts.rows["predictions"], flow.router.groups
    used = [part for part in flow.router.parts() if part.version or predictions[part.number]]
    silent = groups.keys() - {part.group for part in used} - {NONE}
    return used + [groups[group][NONE] for group in sorted(silent)] or [groups[NONE][NONE]]


def _of_parts(flow: "Flow", serves: bool, errors: list[str]) -> Summary:
    """Counts are summed over all parts. The verdict is the worst of those in use, and the rest the latest one's."""
    config, ledger, counters = flow.layout.config, flow.ledger, flow.watch.levels[0].counters
    shown, levels, rows = shown_parts(flow), len(config.alpha), ledger.parts.rows
    found = {part.number: [of_part(flow, part, level, serves) for level in range(levels)] for part in shown}
    judged = {number: each[0].judged for number, each in found.items()}
    parts: list[Summary] = []
    recent = np.zeros((len(METHODS), 2))
    for part in shown:
        retired = _is_retired(part, flow.router.groups[part.group], rows, judged)
        key = dict(zip(_KEYS, flow.names(part.number), strict=True), retired=retired)
        parts += [key | each.figures for each in found[part.number]]
        recent += 0 if retired else found[part.number][0].recent
        errors += [error for each in found[part.number] for error in each.errors]

    numbers, main = list(found), parts[::levels]
    counts = Counter({key: int(rows[key][numbers].sum()) for key in ("predictions", "pending", "expired")})
    counts.update(flow.router.dropped, repeats=ledger.count("repeats"), waiting=ledger.count("waiting"))
    counts["orphans"] = ledger.groups.rows["orphans"].sum()
    by_age = [main[place] for place in np.argsort(rows["last_row"][numbers], kind="stable")]
    latest = ([part for part in by_age if not part["retired"]] or main)[-1]
    result = {name: value for name, value in latest.items() if name not in (*_KEYS, "retired")}
    totals = counters.totals[numbers].sum(axis=0) + counters.dropped
    in_use = [p for p in parts if not p["retired"]]
    result |= _pooled(config, counts, totals, recent, in_use or parts, serves, flow.layout.forecasts)
    live = (number for number, part in zip(numbers, main, strict=True) if not part["retired"])
    incidents = (verdict for number in (None, *live) for verdict in flow.watch.incidents.verdicts(number))
    result["verdict"] = worst([result["verdict"], *incidents])
    for name, figures in result["methods"].items():
        figures["tolerated_coverage"] = latest["methods"].get(name, {}).get("tolerated_coverage")
    if len(main) > 1:
        slices = (table[numbers].sum(axis=0) for table in (counters.classes, counters.segments))
        result |= of_slices(flow.layout, next(slices), next(slices), result)
        result["labelled_share"] = (
            result["labelled"] / result["predictions"] if result["predictions"] else None
        )
        result["regime_changes"] = _merged(main, "regime_changes")
    if len(parts) > 1:
        # The first alpha's alarms are the monitor's own; the others say whose they are.
        result["alarms"] = _merged(parts, "alarms", config.alpha[0])
    result |= _of_observers(flow, result["details"], errors)
    return result | {"parts": parts if len(parts) > 1 or _key(parts[0]) else []}


def _is_retired(part: Part, versions: Mapping[int, Part], rows: Array, judged: Mapping[int, bool]) -> bool:
    """Whether a version that has taken over from this one has labels enough to be judged in its place."""
    own = rows[part.number]
    for other in (each.number for each in versions.values() if each is not part):
        if is_left_behind(own, rows[other]) and (judged.get(other) or not judged[part.number]):
            return True
    return False


def _of_observers(flow: "Flow", details: Summary, errors: list[str]) -> Summary:
    """Return the incidents, and what the observers of the first alpha report."""
    observers = flow.watch.levels[0].observers
    reported = reports(list(observers.values()))
    errors += [error for watchers in flow.watch.levels for error in watchers.failures.values()]
    gauges = [
        {"name": f"{name}_{key}", "help": meaning, "value": value}
        for name, report in reported.items()
        for key, meaning in observers[name].gauges.items()
        if isinstance(value := report.get(key), int | float)
    ]
    return {
        "incidents": copy.deepcopy(flow.watch.incidents.shown()),
        "details": details | reported,
        "gauges": gauges,
    }


def _key(part: Summary) -> Summary:
    return {name: part[name] for name in _KEYS if part[name] is not None}


def _merged(parts: Sequence[Summary], name: str, alpha: float | None = None) -> list[Summary]:
    items = [
        item | _key(part) | ({} if alpha in (None, part["alpha"]) else {"alpha": part["alpha"]})
        for part in parts
        for item in part[name]
    ]
    return sorted(items, key=lambda item: item["row"])[-LISTED:]


def _pooled(
    config: Config,
    counts: Mapping[str, Any],
    totals: Floats,
    recent: Floats,
    parts: Sequence[Summary],
    serves: bool,
    forecasts: bool,
) -> Summary:
    """Return the figures that these counts give, with the worst verdict of the parts."""
    methods = of_methods(config, totals, recent, forecasts)
    for name, figures in methods.items():
        figures["verdict"] = _across([part["methods"][name] for part in parts if name in part["methods"]])
        figures["alarm"] = figures["verdict"] == "failing"
    logged = any(part["served"] == "logged" for part in parts)
    return headline(counts, methods, serves, logged) | {"verdict": _across(parts)}


def _across(figures: Sequence[Summary]) -> str:
    return str(min((each["verdict"] for each in figures), key=_ACROSS_PARTS.index, default="unknown"))
