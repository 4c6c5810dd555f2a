"""A monitor's summary. The terminal, the pages and the metrics all read this one dict."""

from collections import Counter
from collections.abc import Mapping
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from cpmon.config import Config
from cpmon.engine.jit import Array
from cpmon.engine.records import NONE
from cpmon.engine.sets import METHODS
from cpmon.pipeline.results import rejections
from cpmon.pipeline.router import Part, is_left_behind
from cpmon.plugin.observers import LISTED
from cpmon.watch import notes, ranking
from cpmon.watch.counters import TOTALS
from cpmon.watch.figures import Summary, blank, headline, method_names, of_methods, of_slices
from cpmon.watch.incidents import verdict_of, worst
from cpmon.watch.part_summary import PartSummary, alarms_of, of_part, reports
from cpmon.watch.watch import served

if TYPE_CHECKING:
    from cpmon.flow import Flow

__all__ = ["Summary", "summarise"]

_KEYS = ("group", "model_version")


def summarise(
    config: Config, flow: "Flow | None", reasons: Counter[str], serves: bool, early: int
) -> Summary:
    """Return the figures of the first alpha over all parts, and in `parts` those of each part and alpha."""
    errors: list[str] = []
    if flow:
        result = _of_parts(flow, errors)
    else:
        nothing = np.zeros((len(METHODS), len(TOTALS)))
        methods = of_methods(config, nothing, [], [True] * len(METHODS), None)
        name = method_names(config)[served(config, True, serves, False)]
        result = blank(config) | headline(Counter(waiting=early), methods, name)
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


def _of_parts(flow: "Flow", errors: list[str]) -> Summary:
    """Counts are summed over all parts, and all their labels give the verdict. The rest is the latest part's."""
    config, ledger, counters = flow.layout.config, flow.ledger, flow.watch.levels[0].counters
    shown, levels, rows = shown_parts(flow), len(config.alpha), ledger.parts.rows
    concerning, found = flow.watch.incidents.open_by_part(), {}
    for part in shown:
        incidents = sorted(concerning[None] + concerning[part.number], key=lambda each: each["id"])
        found[part.number] = [of_part(flow, part, level, incidents) for level in range(levels)]
    judged = {number: each[0].judged for number, each in found.items()}
    parts: list[Summary] = []
    in_use: list[list[PartSummary]] = []
    for part in shown:
        own = found[part.number]
        retired = part.number in flow.router.retired or any(each.ended for each in own)
        retired |= _is_retired(part, flow.router.groups[part.group], rows, judged)
        key = dict(zip(_KEYS, flow.names(part.number), strict=True), retired=retired)
        parts += [key | each.figures for each in own]
        in_use += [] if retired else [own]
        errors += [error for each in own for error in each.errors]

    numbers, main = list(found), parts[::levels]
    counts = Counter({key: int(rows[key][numbers].sum()) for key in ("predictions", "pending", "expired")})
    counts.update(flow.router.dropped, repeats=ledger.count("repeats"), waiting=ledger.count("waiting"))
    counts["orphans"] = ledger.groups.rows["orphans"].sum()
    by_age = [main[place] for place in np.argsort(rows["last_row"][numbers], kind="stable")]
    latest = ([part for part in by_age if not part["retired"]] or main)[-1]
    result = {name: value for name, value in latest.items() if name not in (*_KEYS, "retired")}
    totals = counters.totals[numbers].sum(axis=0) + counters.dropped
    result |= _of_all_traffic(flow, counts, totals, in_use or list(found.values()), latest["served"])
    if len(main) > 1:
        slices = (table[numbers].sum(axis=0) for table in (counters.classes, counters.segments))
        result |= of_slices(flow.layout, next(slices), next(slices), result)
        result["labelled_share"] = (
            result["labelled"] / result["predictions"] if result["predictions"] else None
        )
        changes = [change | _key(part) for part in main for change in part["regime_changes"]]
        result["regime_changes"] = _latest(changes)
    found_by_observers, lifted = _of_observers(flow, result["details"], errors)
    recent = lifted.pop("recent", None) or {}
    result |= found_by_observers | {key: value for key, value in lifted.items() if result.get(key) is None}
    result["verdict"] = worst([result["verdict"], verdict_of(chain(*concerning.values()))])
    ranking.arrange(result, parts, flow.layout, recent)
    return result | {"parts": parts if len(parts) > 1 or _key(parts[0]) else []}


def _of_all_traffic(
    flow: "Flow", counts: Mapping[str, Any], totals: Array, in_use: list[list[PartSummary]], served: str
) -> Summary:
    """Return the watched methods' figures and alarms. A method fails if it does so on a part in use, at any alpha."""
    config, names, parts = flow.layout.config, method_names(flow.layout.config), [*chain(*in_use)]
    served = "logged" if any(part.figures["served"] == "logged" for part in parts) else served
    assessed = [watchers.assess(None) for watchers in flow.watch.levels]
    unsure = [bool(assessed[0][1]) or all(part.unsure[method] for part in parts) for method in names]
    methods = of_methods(config, totals, assessed[0][0], unsure, flow.layout)
    failing = {name for part in parts for name, each in part.figures["methods"].items() if each["alarm"]}
    for name in failing & methods.keys():
        methods[name] |= {"verdict": "failing", "alarm": True}
    # The first alpha's alarms are the monitor's own; the others say whose they are.
    alarms = [
        alarm | ({} if alpha == config.alpha[0] else {"alpha": alpha})
        for alpha, (assessments, _) in zip(config.alpha, assessed, strict=True)
        for alarm in alarms_of(assessments, names, served)
    ]
    return headline(counts, methods, served) | {"alarms": _latest(alarms)}


def _is_retired(part: Part, versions: Mapping[int, Part], rows: Array, judged: Mapping[int, bool]) -> bool:
    """Whether a version that has taken over from this one has labels enough to be judged in its place."""
    own = rows[part.number]
    for other in (each.number for each in versions.values() if each is not part):
        if is_left_behind(own, rows[other]) and (judged.get(other) or not judged[part.number]):
            return True
    return False


def _of_observers(flow: "Flow", details: Summary, errors: list[str]) -> tuple[Summary, Summary]:
    """Return the incidents with what the observers of the first alpha report, and their keys for the top level."""
    observers = flow.watch.levels[0].observers
    reported = reports(list(observers.values()))
    errors += [error for watchers in flow.watch.levels for error in watchers.failures.values()]
    gauges = [
        {"name": f"{name}_{key}", "help": meaning, "value": value}
        for name, report in reported.items()
        for key, meaning in observers[name].gauges.items()
        if isinstance(value := report.get(key), int | float)
    ]
    lifted = {
        key: reported.get(name, {}).pop(key, None)
        for name, each in observers.items()
        for key in each.summary_keys
    }
    details = details | {name: report for name, report in reported.items() if report}
    return {"incidents": flow.watch.incidents.shown(), "details": details, "gauges": gauges}, lifted


def _key(part: Summary) -> Summary:
    return {name: part[name] for name in _KEYS if part[name] is not None}


def _latest(items: list[Summary]) -> list[Summary]:
    return sorted(items, key=lambda item: item["row"])[-LISTED:]
