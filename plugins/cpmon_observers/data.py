"""The observer that says when an input, or the model's output, is broken."""

from typing import Any

import numpy as np

from cpmon.plugin import Calibration, Issued, Observer, Review, Setup, hookimpl, prose
from cpmon_shared.faults import Fault, Inspector

_TOGETHER_ROWS, _TOGETHER_SECONDS = 200, 3600.0
"""Faults that begin within either of these are taken for one."""
_FEWEST_ROWS = 100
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
        """Each open incident's `id`, its first `time` and `position`, and its `faults` as pairs of group and input."""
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
        if rows is not None and len(rows) >= _FEWEST_ROWS:
            self._inspectors[group].learn(rows.features, rows.outputs, self.setup.monitor.categorical)
        self._settle(group, np.nan)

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
        broken = np.zeros(len(block), np.bool_)
        for group, piece in zip(groups.tolist(), pieces, strict=False):
            for event in self._inspectors[group].run(piece, broken, self.setup.monitor.categorical):
                self._settle(group, float(piece.tags["time"][event]))

    @hookimpl
    def review(self, facts: Review) -> None:
        for case in self.cases:
            self.setup.incidents.revise(case["id"], **self._details(case))

    def _enrol(self, part: int, name: str | None) -> int:
        if name not in self._places:
            self._places[name] = len(self.groups)
            self.groups.append(name)
            self._inspectors.append(Inspector(self.setup))
        self.group_of = np.append(self.group_of, np.full(max(part + 1 - len(self.group_of), 0), -1))
        self.group_of[part] = self._places[name]
        return self._places[name]

    def _settle(self, group: int, time: float) -> None:
        """Bring the incidents in line with a group's faults."""
        incidents, faults = (
            self.setup.incidents,
            {each.input: each for each in self._inspectors[group].faults()},
        )
        for case in self.cases:
            case["faults"] = [[g, j] for g, j in case["faults"] if g != group or j in faults]
        for fault in faults.values():
            if any([group, fault.input] in each["faults"] for each in self.cases):
                continue
            if same := next((each for each in self.cases if self._belongs(each, group, fault)), None):
                same["faults"].append([group, fault.input])
            else:
                case = {"time": fault.time, "position": fault.position, "faults": [[group, fault.input]]}
                id = incidents.open("data", at=time, topic=self.name, **self._details(case))
                self.cases.append(case | {"id": id})
        for case in self.cases:
            if not case["faults"]:
                incidents.revise(case["id"], advice="Nothing is urgent, since it is over.")
                incidents.close(case["id"], time)
            elif len(case["faults"]) <= 3 and any(g == group for g, _ in case["faults"]):
                incidents.revise(case["id"], **self._details(case))
        self.cases = [each for each in self.cases if each["faults"]]

    def _belongs(self, case: dict[str, Any], group: int, fault: Fault) -> bool:
        """Whether it is the same input in another group, began at the same moment, or is the output that follows."""
        if any(j == fault.input for _, j in case["faults"]):
            return True
        near = abs(fault.position - case["position"]) <= _TOGETHER_ROWS
        if any(g == group for g, _ in case["faults"]) and (near or fault.name is None):
            return True
        return bool(abs(fault.time - case["time"]) <= _TOGETHER_SECONDS)

    def _details(self, case: dict[str, Any]) -> dict[str, Any]:
        groups = list(dict.fromkeys(group for group, _ in case["faults"]))
        inspector = self._inspectors[groups[0]]
        own = {j for group, j in case["faults"] if group == groups[0]}
        faults = [each for each in inspector.faults() if each.input in own]
        # An output that an input has broken is not worth a word.
        first, *others = [each for each in faults if each.name] or faults
        config, named = self.setup.monitor.config, [name for g in groups if (name := self.groups[g])]
        output = config.probabilities + self.setup.classes[-1] if self.setup.classify else config.prediction
        subject = first.name or ("the model's top probability" if self.setup.classify else output)
        what = f"Since {prose.moment(first.time, first.position)}, {subject} {first.words}."
        if len(others) == 1 and inspector.look_swapped(first.input, others[0].input):
            what += f" It seems to have been swapped with {others[0].name}."
        elif others:
            what += f" {prose.some([str(each.name) for each in others])} broke with it."
        return {
            "since": first.time,
            "since_row": first.position,
            "where": [{"column": first.name or output}],
            "parts": np.flatnonzero(np.isin(self.group_of, groups)) if config.by else None,
            "what": what + f" This concerns group {prose.some(named)}." * bool(named),
            "advice": _ADVICE,
        }
