"""Gives segments, classes and parts their recent figures, and puts them worst first.

First come those that an open incident names, then those whose misses have risen, and then the rest. Within each of
these, the surest rise leads, and then the strongest evidence that recent coverage is below target.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

from cpmon.engine.jit import Floats
from cpmon.engine.sets import METHODS
from cpmon.inputs.layout import Layout
from cpmon.plugin.observers import surprise
from cpmon.watch.figures import OVERFLOW, Summary, method_names, rest

_URGENCY = {"failing": 0, "at_risk": 1, "unknown": 2, "ok": 2}
_NO_LABELS = [[0, 0]] * len(METHODS)


class _Recent:
    """What the observer `recent` reports of one kind of value, by name."""

    def __init__(self, report: Mapping[str, Any], names: Sequence[str]) -> None:
        counts = np.reshape(report.get("counts", []), (-1, len(METHODS), 2))
        self.counts: dict[str, list[list[int]]] = dict(zip(names, counts.tolist(), strict=False))
        self.rises: dict[str, Summary] = {names[code]: rise for code, rise in report.get("rises", ())}
        self._places: dict[str | None, int] = {name: place for place, name in enumerate(self.rises)}

    def place(self, name: str | None) -> int:
        """Return a value's place among the rises, or the one after them."""
        return self._places.get(name, len(self._places))


def arrange(summary: Summary, parts: list[Summary], layout: Layout, report: Mapping[str, Any]) -> None:
    """Complete the lists of a summary and of its parts, in place. `report` is that of the observer `recent`."""
    config = layout.config
    current = [each for each in summary["incidents"] if not each["closed"]]
    methods = {name: method for method, name in method_names(config).items()}
    for kind, column, names in (
        ("segments", config.segment, [OVERFLOW, *layout.segments.names]),
        ("classes", config.label, layout.classes.names if layout.classes else []),
    ):
        if table := summary[kind]:
            recent, named = _Recent(report.get(kind, {}), names), _named(current, column)
            for name, figures in table.items():
                for method, each in figures.items():
                    labels, misses = recent.counts.get(name, _NO_LABELS)[methods[method]]
                    each["recent_labelled"], each["recent_coverage"] = labels, rest(misses, labels)
                figures[summary["served"]].update(rise=recent.rises.get(name), named_by=named.get(name, []))
            for each in (summary, *parts):
                each[kind] = _worst_first(each, kind, recent, named)
    for each in (summary, *parts):
        weak = set(each["weak_classes"])
        each["weak_classes"] = [name for name in each["classes"] if name in weak]
    groups = _Recent(report.get("groups", {}), report.get("group_names", ()))
    _rank(parts, summary["alpha"], groups, methods, _naming(current, config.by, config.model_version))


def _named(incidents: Sequence[Summary], column: str | None) -> dict[str, list[int]]:
    """Return the ids of the incidents whose `where` names each value of a column. A plugin's may be of any shape."""
    found = defaultdict[str, list[int]](list)
    for incident in incidents:
        for condition in incident["where"] if isinstance(incident["where"], list) else ():
            match condition:
                case {"column": str(name), "values": list(values)} if name == column:
                    for value in values:
                        found[str(value)].append(incident["id"])
    return found


def _shortfalls(figures: Sequence[tuple[int, float | None]], alpha: float | Floats) -> Floats:
    """Return the evidence that each coverage, with its number of labels, is below target. With none it is least."""
    labels, coverage = np.array(figures, float).reshape(-1, 2).T
    return np.where(labels > 0, surprise(labels, labels * (1 - np.nan_to_num(coverage)), alpha), -np.inf)


def _worst_first(summary: Summary, kind: str, recent: _Recent, named: Mapping[str, list[int]]) -> Summary:
    """Only the whole monitor has recent figures, so a part's table goes by all of the part's labels."""
    table, served = summary[kind], summary["served"]
    names, rows = list(table), [each[served] for each in table.values()]
    ever = _shortfalls([(x["labelled"], x["coverage"]) for x in rows], summary["alpha"])
    keys: list[Any] = [-ever]
    if rows and "recent_labelled" in rows[0]:
        keys += [-_shortfalls([(x["recent_labelled"], x["recent_coverage"]) for x in rows], summary["alpha"])]
    if not summary.get("retired"):
        keys += [[recent.place(name) for name in names]] if recent.rises else []
        keys += [[name not in named for name in names]] if named else []
    return {names[place]: table[names[place]] for place in np.lexsort([*keys, np.isinf(ever)]).tolist()}


def _naming(incidents: Sequence[Summary], by: str | None, version: str) -> dict[Any, list[int]]:
    """Return the ids of the incidents that name each group and version. None stands for any."""
    found = defaultdict[Any, list[int]](list)
    for incident in incidents:
        groups, versions = _named([incident], by), _named([incident], version)
        for key in product(groups or [None], versions or [None]) if groups or versions else ():
            found[key].append(incident["id"])
    return found


def _rank(
    parts: list[Summary],
    alpha: float,
    groups: _Recent,
    methods: Mapping[str, int],
    naming: Mapping[Any, list[int]],
) -> None:
    """Give each part its `rank`, from 1. A group's rise and labels speak for its versions, which may be too new to."""
    served = [part["methods"][part["served"]] for part in parts]
    own = _shortfalls(
        [(each["recent"]["labelled"], each["recent_coverage"]) for each in served],
        np.array([part["alpha"] for part in parts]),
    )
    counts = (groups.counts.get(part["group"], _NO_LABELS)[methods[part["served"]]] for part in parts)
    shared = _shortfalls([(labels, rest(misses, labels)) for labels, misses in counts], alpha)
    keys = []
    for place, part in enumerate(parts):
        group, version, is_first = part["group"], part["model_version"], part["alpha"] == alpha
        ids = {id for key in ((group, version), (group, None), (None, version)) for id in naming.get(key, ())}
        part["named_by"] = [each["id"] for each in part["incidents"] if each["id"] in ids]
        rise, end = groups.rises.get(group), served[place]["recent"]["end"]
        predates = rise and rise["since"] and end and end < rise["since"]
        part["rise"] = rise if is_first and not (part["retired"] or predates) else None
        trouble = not part["named_by"], groups.place(group if part["rise"] else None)
        standing = part["retired"], _URGENCY[part["verdict"]], *trouble, not is_first
        keys.append((*standing, -max(own[place], shared[place]), -own[place], -place))
    for rank, key in enumerate(sorted(keys), 1):
        parts[-key[-1]]["rank"] = rank
