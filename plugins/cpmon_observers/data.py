"""The observer that says when an input, or the model's output, is broken."""

from typing import Any

import numpy as np

from cpmon.plugin import Calibration, Issued, Observer, Review, Setup, hookimpl, prose
from cpmon_shared.faults import Fault, Inspector

_TOGETHER_ROWS, _TOGETHER_SECONDS = 200, 3600.0
"""Faults that begin within either of these are taken for one."""
_ADVICE = "Repair the job that supplies it. If the new values are right, calibrate on rows that have them."


class Data(Observer):
    """Opens a `data` incident while an input is stuck, null, in another unit, a sentinel or renamed. It always runs.

    Each group is watched apart, and its versions together.
    """

    name = "data"
    state = {"groups": "groups", "group_of": "group_of", "cases": "cases"}

    def __init__(self, setup: Setup, options: Any) -> None:
        super().__init__(setup, options)
        self.groups: list[str | None] = []
        self.group_of = np.zeros(0, np.int64)
        """Each part's place in `groups`, or -1."""
        self.cases: list[dict[str, Any]] = []
        """Each open incident's `id`, its first `time` and `position`, the broken `inputs` of each group, and
        whether its words are `final`, as they are once only outputs have yet to recover."""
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
            pieces = [block]
        else:
            rows = np.flatnonzero(~block.is_label)
            rows = rows[np.argsort(self.group_of[issued.part[rows]], kind="stable")]
            groups, starts = np.unique(self.group_of[issued.part[rows]], return_index=True)
            pieces = [block.take(each) for each in np.split(rows, starts[1:])]
        broken, categorical = np.zeros(len(block), np.bool_), self.setup.monitor.categorical
        for group, piece in zip(groups.tolist(), pieces, strict=False):
            inspector, event = self._inspectors[group], -1
            while (event := inspector.advance(piece, event + 1, broken, categorical)) < len(piece):
                self._settle(group, float(piece.tags["time"][event]))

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
                self._revise([] if by_calibration else [case])
                case["final"] = True
            inputs[key] = left
            if not left:
                del inputs[key]
        for j in sorted(fresh):
            fault = inspector.fault(j)
            if same := next((each for each in self.cases if self._belongs(each, group, j, fault)), None):
                same["inputs"][key] = sorted([*same["inputs"].get(key, ()), j])
                same["final"] = same["final"] and not inspector.name(j)
            else:
                case = {"time": fault.time, "position": fault.position, "inputs": {key: [j]}, "final": False}
                id = incidents.open("data", at=time, topic=self.name, **self._details(case))
                self.cases.append(case | {"id": id})
        for case in (each for each in self.cases if not each["inputs"]):
            incidents.revise(case["id"], advice="Nothing is urgent, since it is over.")
            incidents.close(case["id"], time)
        self.cases = [each for each in self.cases if each["inputs"]]

    def _belongs(self, case: dict[str, Any], group: int, j: int, fault: Fault) -> bool:
        """Whether it is the same input in another group, began at the same moment, or is the output that follows."""
        if any(j in inputs for inputs in case["inputs"].values()):
            return True
        near = abs(fault.position - case["position"]) <= _TOGETHER_ROWS
        if str(group) in case["inputs"] and (near or not self._inspectors[group].name(j)):
            return True
        return bool(abs(fault.time - case["time"]) <= _TOGETHER_SECONDS)

    def _details(self, case: dict[str, Any]) -> dict[str, Any]:
        groups, config = sorted(map(int, case["inputs"])), self.setup.monitor.config
        inspector, broken = self._inspectors[groups[0]], case["inputs"][str(groups[0])]
        # An output that an input has broken is not worth a word.
        first, *others = [j for j in broken if inspector.name(j)] or broken
        fault, name = inspector.fault(first), inspector.name(first)
        output = config.probabilities + self.setup.classes[-1] if self.setup.classify else config.prediction
        subject = name or ("the model's top probability" if self.setup.classify else output)
        what = f"Since {prose.moment(fault.time, fault.position)}, {subject} {fault.words}."
        if len(others) == 1 and inspector.look_swapped(first, others[0]):
            what += f" It seems to have been swapped with {inspector.name(others[0])}."
        elif others:
            what += f" {prose.some([str(inspector.name(j)) for j in others])} broke with it."
        named = [each for group in groups if (each := self.groups[group])]
        return {
            "since": fault.time,
            "since_row": fault.position,
            "where": [{"column": name or output}],
            "parts": np.flatnonzero(np.isin(self.group_of, groups)) if config.by else None,
            "what": what + f" This concerns group {prose.some(named)}." * bool(named),
            "advice": _ADVICE,
        }
