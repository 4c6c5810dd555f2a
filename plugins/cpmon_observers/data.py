"""The observer that says when an input, or the model's output, is broken."""

from typing import Any

import numpy as np

from cpmon.plugin import Calibration, Ints, Issued, Observer, Review, Setup, hookimpl, prose
from cpmon_observers import examples
from cpmon_observers.columns import Columns
from cpmon_shared.faults import Fault, Inspector

_TOGETHER_ROWS, _TOGETHER_SECONDS = 200, 3600.0
"""Faults that begin within either of these are taken for one."""
_APART_SECONDS = 3 * 86_400.0
"""Where rows are few, faults that begin so far apart are two all the same."""
_PAST = 50
_ADVICE = "Repair the job that supplies it. If the new values are right, calibrate on rows that have them."


class Data(Observer):
    """Opens a `data` incident while an input is stuck, null, in another unit, a sentinel or renamed. It always runs.

    Each group is watched apart, and its versions together.
    """

    name = "data"
    state = {"groups": "groups", "group_of": "group_of", "cases": "cases", "past": "past"}

    def __init__(self, setup: Setup, options: Any) -> None:
        super().__init__(setup, options)
        self.groups: list[str | None] = []
        self.group_of = np.zeros(0, np.int64)
        """Each part's place in `groups`, or -1."""
        self.cases: list[dict[str, Any]] = []
        """Each open incident's `id`, its first `time` and `position`, the broken `inputs` of each group, all
        `groups` and `columns` that it has held, and whether its words are `final`, as they are once only outputs
        have yet to recover."""
        self.past: list[dict[str, Any]] = []
        """The latest closed ones, and `until` when each lasted. A replay may yet send other groups' rows of then."""
        self._places: dict[str | None, int] = {}
        self._inspectors: list[Inspector] = []

    @classmethod
    def uses_features(cls, options: Any) -> bool:
        return True

    def export(self) -> dict[str, Any]:
        return super().export() | {"inspectors": [each.export() for each in self._inspectors]}

    def restore(self, saved: dict[str, Any]) -> None:
        if "release" in saved:
            return
        super().restore(saved)
        self._places = {name: place for place, name in enumerate(self.groups)}
        self._inspectors = [Inspector(self.setup) for _ in self.groups]
        for inspector, state in zip(self._inspectors, saved["inspectors"], strict=True):
            inspector.restore(state)

    @hookimpl
    def restart(self, part: int, calibration: Calibration) -> None:
        group, rows = self._enrol(part, calibration.group), calibration.rows
        if rows is not None:
            self._revise([each for each in self.cases if str(group) in each["inputs"]])
            self._inspectors[group].calibrate(rows, self.setup.monitor.categorical)
            self._settle(group, np.nan, by_calibration=True)

    @hookimpl
    def forget(self, part: int) -> None:
        self.group_of[part : part + 1] = -1

    @hookimpl
    def observe(self, issued: Issued) -> None:
        parts = issued.events_by_part()[0]
        for part in parts.tolist():
            if part >= len(self.group_of) or self.group_of[part] < 0:
                self._enrol(part, issued.names(part)[0])
        block, groups = issued.block, self.group_of[parts]
        if (groups == groups[0]).all():
            pieces, places = [block], [np.arange(len(block))]
        else:
            rows = np.flatnonzero(~block.is_label)
            rows = rows[np.argsort(self.group_of[issued.part[rows]], kind="stable")]
            groups, starts = np.unique(self.group_of[issued.part[rows]], return_index=True)
            places = np.split(rows, starts[1:])
            pieces = [block.take(each) for each in places]
        categorical = self.setup.monitor.categorical
        for group, piece, events in zip(groups.tolist(), pieces, places, strict=False):
            inspector, broken, start = self._inspectors[group], np.zeros(len(piece), np.bool_), 0
            while start <= len(piece):
                event = inspector.advance(piece, start, broken, categorical)
                if self.cases:
                    self._show(group, issued, events[start : event + 1][broken[start : event + 1]])
                if event < len(piece):
                    self._settle(group, float(piece.tags["time"][event]))
                start = event + 1

    def _show(self, group: int, issued: Issued, events: Ints) -> None:
        """Give a group's incidents their first broken rows for examples."""
        incidents, monitor = self.setup.incidents, self.setup.monitor
        for case in (each for each in self.cases if str(group) in each["inputs"] and monitor.config.examples):
            if len(some := events[: examples.MOST - case.get("shown", 0)][::-1]):
                incident = next(each for each in incidents.listed if each["id"] == case["id"])
                columns, names = Columns(self.setup), [incident["where"][0]["column"], monitor.config.by]
                rows, method = (
                    examples.rows_of(issued, some, columns),
                    monitor.served(int(issued.part[some[0]])),
                )
                found = examples.examples_of(rows, method, [*filter(None, names)], columns, self.setup)
                incidents.revise(case["id"], examples=found + incident["examples"][: case.get("shown", 0)])
                case["shown"] = case.get("shown", 0) + len(some)

    @hookimpl
    def review(self, facts: Review) -> None:
        self._revise(self.cases)

    def _revise(self, cases: list[dict[str, Any]]) -> None:
        for case in cases:
            if not case["final"]:
                self.setup.incidents.revise(case["id"], **self._details(case))

    def _enrol(self, part: int, name: str | None) -> int:
        if name not in self._places:
            self._places[name] = len(self.groups)
            self.groups.append(name)
            self._inspectors.append(Inspector(self.setup))
        self.group_of = np.append(self.group_of, np.full(max(part + 1 - len(self.group_of), 0), -1))
        self.group_of[part] = self._places[name]
        return self._places[name]

    def _settle(self, group: int, time: float, by_calibration: bool = False) -> None:
        """Bring the incidents in line with a group's faults."""
        incidents, inspector, key = self.setup.incidents, self._inspectors[group], str(group)
        broken = set(inspector.broken())
        fresh = set(broken)
        for case in (each for each in self.cases if key in each["inputs"]):
            inputs = case["inputs"]
            left = [j for j in inputs[key] if j in broken]
            fresh -= set(left)
            if len(inputs) == 1 and left != inputs[key] and not any(map(inspector.name, left)):
                if not (by_calibration or case["final"]):
                    incidents.revise(case["id"], **self._details(case, case["groups"]))
                case["final"] = True
            inputs[key] = left
            if not left:
                del inputs[key]
        for j in sorted(fresh):
            self._enter(group, j, time)
        for case in (each for each in self.cases if not each["inputs"]):
            incidents.revise(case["id"], advice="Nothing is urgent, since it is over.")
            incidents.close(case["id"], time)
            if self.setup.grouped and not np.isnan(time):
                self.past = [*self.past, case | {"until": max(time, case.get("until", time))}][-_PAST:]
        self.cases = [each for each in self.cases if each["inputs"]]

    def _enter(self, group: int, j: int, time: float) -> None:
        """Add an input that was found broken at this time to the incident that it belongs to, or open one."""
        incidents, fault, key = self.setup.incidents, self._inspectors[group].fault(j), str(group)
        earlier = [each for each in self.past if time <= each["until"] and group not in each["groups"]]
        case = next(
            (each for each in self.cases + earlier if self._belongs(each, group, j, fault, time)), None
        )
        if case is None:
            case = {"time": fault.time, "position": fault.position, "inputs": {key: [j]}, "final": False}
            id = incidents.open("data", at=time, topic=self.name, **self._details(case))
            self.cases.append(case | {"id": id, "groups": [group], "columns": [j]})
            return
        if case in earlier:
            self.past.remove(case)
            self.cases.append(case)
            incidents.join(case["id"])
            case["final"] = False
        case["inputs"][key] = sorted([*case["inputs"].get(key, ()), j])
        case["groups"], case["columns"] = sorted({*case["groups"], group}), sorted({*case["columns"], j})
        case["final"] = case["final"] and not self._inspectors[group].name(j)
        if fault.time < case["time"]:
            case["time"], case["position"] = fault.time, fault.position

    def _belongs(self, case: dict[str, Any], group: int, j: int, fault: Fault, time: float) -> bool:
        """Whether it is the same input in another group, began at the same moment, or is the output that follows."""
        if j in case["columns"] and not time < case["time"] - _APART_SECONDS:
            return True
        near = abs(fault.position - case["position"]) <= _TOGETHER_ROWS
        near = near and not abs(fault.time - case["time"]) > _APART_SECONDS
        if str(group) in case["inputs"] and (near or not self._inspectors[group].name(j)):
            return True
        return bool(abs(fault.time - case["time"]) <= _TOGETHER_SECONDS)

    def _details(self, case: dict[str, Any], concerned: list[int] | None = None) -> dict[str, Any]:
        """The words name the `concerned` groups, or else those that are still broken."""
        groups, config = sorted(map(int, case["inputs"])), self.setup.monitor.config
        inspector, broken = self._inspectors[groups[0]], case["inputs"][str(groups[0])]
        # An output that an input has broken is not worth a word.
        first, *others = [j for j in broken if inspector.name(j)] or broken
        fault, name = inspector.fault(first, self.setup.monitor.category), inspector.name(first)
        output = config.output_prefix + self.setup.classes[-1] if self.setup.classify else config.prediction
        subject = name or ("the model's top probability" if self.setup.classify else output)
        what = f"Since {prose.moment(fault.time, fault.position)}, {subject} {fault.words}."
        if len(others) == 1 and inspector.look_swapped(first, others[0]):
            what += f" It seems to have been swapped with {inspector.name(others[0])}."
        elif others:
            what += f" {prose.some([str(inspector.name(j)) for j in others])} broke with it."
        # Whichever input it now speaks of, the incident began with the first.
        since, row = (case["time"], case["position"]) if fault.time > case["time"] else fault[1:]
        named = sorted(each for group in concerned or groups if (each := self.groups[group]))
        return {
            "since": since,
            "since_row": row,
            "where": [{"column": name or output}],
            "parts": np.flatnonzero(np.isin(self.group_of, groups)) if config.by else None,
            "what": what + f" This concerns group {prose.some(named)}." * bool(named),
            "advice": _ADVICE,
        }
