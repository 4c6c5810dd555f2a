"""The observer that says where in the traffic misses have risen."""

from typing import Any

import numpy as np

from cpmon.plugin import BASELINE, Calibration, Ints, Issued, Observer, Review, Setup, hookimpl, uniforms
from cpmon_observers.columns import OUTCOME, VERSION, Columns
from cpmon_observers.reservoir import Reservoir, Rows
from cpmon_observers.slices.cases import Case, look
from cpmon_observers.slices.sample import NO_SET, PICKED, Spell, sample_of
from cpmon_observers.slices.telling import Teller

_DENSE, _LEAST_DENSE, _CELLS = 4096, 1024, 2**19
"""So many of the latest labels are all kept, or fewer if they would have more than so many cells."""
_ACCEPTING = 10
"""So many calibration rows of a new slice end its incident."""
_SPELLS = 32
"""So many past failures are remembered."""


class Slices(Observer):
    """Opens a `slice` incident, or says where a `coverage` or `degraded` one is. It always runs."""

    name = "slices"
    state = {name: name for name in ("labels", "cases", "spells", "latest_part", "looked_at")}
    state |= {"unsampled_until": "unsampled_until", "is_sampling": "is_sampling", "teller": "_teller"}

    def __init__(self, setup: Setup, options: Any) -> None:
        super().__init__(setup, options)
        self._columns = Columns(setup)
        self._dense = min(max(_CELLS // len(self._columns.names), _LEAST_DENSE), _DENSE)
        self.labels = Reservoir(self._dense, setup.seed)
        self.cases: list[Case] = []
        self.spells: list[Spell] = []
        self._teller = Teller(setup, self._columns)
        self.latest_part = self.looked_at = 0
        self.unsampled_until, self.is_sampling = -np.inf, False
        """Labels with unequal propensities are sampled only once the rarest have begun to come. Earlier predictions
        lack the others, which would then look like a new slice."""

    @classmethod
    def uses_features(cls, options: Any) -> bool:
        return True

    @hookimpl
    def restart(self, calibration: Calibration) -> None:
        """The first calibration rows are the baseline's first past, unless each group has its own.

        Later ones are the user's word that a new slice belongs to the traffic, if they have rows of it.
        """
        rows = calibration.rows
        if rows and (new := [each for each in self.cases if np.isnan(each["figures"]["past_rate"])]):
            values = self._columns.values(rows, np.arange(len(rows)), np.zeros((len(rows), 2), np.int64))
            for case in new:
                case["accepted"] |= bool(self._columns.matches(values, case["where"]).sum() >= _ACCEPTING)
        if rows and calibration.missed is not None and not self.setup.grouped and not self.labels.rows():
            events = np.unique(np.linspace(0, len(rows) - 1, self._dense).astype(np.int64))
            missed = np.full((len(events), 3), NO_SET, np.int8)
            missed[:, BASELINE] = calibration.missed[events]
            page = {"time": np.full(len(events), -np.inf), "position": events - len(rows), "missed": missed}
            page["values"] = self._columns.values(rows, events, np.zeros((len(events), 2), np.int64))
            self.labels.add(page, uniforms(self.setup.seed, -1 - events), 1.0)

    @hookimpl
    def forget(self, part: int) -> None:
        self._teller.forget(part)

    @hookimpl
    def observe(self, issued: Issued) -> None:
        self._teller.enrol(issued)
        self.latest_part = int(issued.part[-1])

        def rows_of(events: Ints) -> Rows:
            missed = np.where(issued.evidence[events], issued.missed[events], PICKED).astype(np.int8)
            missed[np.isnan(issued.size[events])] = NO_SET
            values = self._columns.values(issued.block, events, issued.codes[issued.part[events]])
            return {
                "time": issued.time[events],
                "position": issued.made_at[events],
                "missed": missed,
                "values": values,
            }

        if self.cases:
            self._note_predictions(issued)
        if not self.is_sampling:
            before = (issued.weight > 0) & (np.cumsum(issued.sampled) == 0)
            self.unsampled_until = float(np.fmax.reduce(issued.time[before], initial=self.unsampled_until))
            self.is_sampling = bool(issued.sampled.any())
        events = np.flatnonzero(issued.matured)
        for event in self.labels.offer(events[~(issued.time[events] < self.unsampled_until)], rows_of):
            # A replay sends one group after the other, so one may be far behind the rest, or ahead of them.
            if not (
                self.setup.grouped
                and issued.time[event] < np.fmax.reduce(self.labels.rows().get("time", [0]))
            ):
                self._look(float(np.fmax.reduce(issued.time[: event + 1])), is_review=False)

    def _note_predictions(self, issued: Issued) -> None:
        """A slice whose labels have stopped is not gone. Before its label, a row's class is not known."""
        columns, made = self._columns, np.flatnonzero(~issued.block.is_label)
        values = columns.values(issued.block, made, issued.codes[issued.part[made]])
        for case in self.cases:
            where = columns.without(
                case["where"], *[OUTCOME] * self.setup.classify, *[VERSION] * bool(case["inherited"])
            )
            if where and len(events := made[columns.matches(values, where)]):
                case["came"] = [float(issued.time[events[-1]]), int(issued.made_at[events[-1]])]

    @hookimpl
    def review(self, facts: Review) -> None:
        if self.cases or self.looked_at != self.labels.seen:
            self.looked_at = self.labels.seen
            self._look(np.nan, is_review=True)

    def _look(self, time: float, is_review: bool) -> None:
        served, is_whole = self.setup.monitor.served(self.latest_part), is_review or not self.setup.grouped
        methods = dict.fromkeys([served, *[BASELINE] * self.setup.monitor.forecasts])
        for case in (each for each in self.cases if each["method"] not in methods):
            self._teller.withdraw(case, time)
        cases, self.cases = self.cases, []
        rows = self.labels.rows()
        for method in methods:
            own = [each for each in cases if each["method"] == method]
            # A slice that the served sets hold can wait for a summary.
            if rows and (method == served or own or is_review):
                self.spells += self._teller.ended(method, method == served, rows)
                if sample := sample_of(rows, method, self.spells, self._columns):
                    seen = look(sample, self._columns, self.setup.alpha, method, own, self.spells, is_whole)
                    self._teller.tell(seen, method == served, time)
                    self.spells = [*self.spells, *seen.ended][-_SPELLS:]
            # One that is over goes on to say whether it explains an incident that others still hold.
            self.cases += [
                x for x in own if not x["over"] or self.setup.incidents.holders(x["incident"] or 0)
            ]
