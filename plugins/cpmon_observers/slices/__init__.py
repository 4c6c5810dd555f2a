"""The observer that says where in the traffic misses have risen."""

from typing import Any

import numpy as np

from cpmon.plugin import (
    BASELINE,
    Bools,
    Calibration,
    Ints,
    Issued,
    Observer,
    Review,
    Setup,
    grown,
    hookimpl,
    prose,
    uniforms,
)
from cpmon_observers.cases import TOPIC
from cpmon_observers.columns import GROUP, VERSION, Columns
from cpmon_observers.evidence import with_odds
from cpmon_observers.recent import TOPIC as OF_VALUES
from cpmon_observers.reservoir import Reservoir, Rows
from cpmon_observers.slices import words
from cpmon_observers.slices.cases import Case, Look, look
from cpmon_observers.slices.sample import NO_SET, PICKED, sample_of
from cpmon_observers.slices.weighing import rest_holds

_DENSE, _LEAST_DENSE, _CELLS = 4096, 1024, 2**19
"""So many of the latest labels are all kept, or fewer if they would have more than so many cells."""
_OVERALL = 1.6
"""Where a slice takes the odds of a miss on all rows to this multiple of alpha's, coverage as a whole fails."""


class Slices(Observer):
    """Opens a `slice` incident, or says where a `coverage` or `degraded` one is. It always runs."""

    name = "slices"
    state = {name: name for name in ("labels", "cases", "ended", "codes", "latest_part", "looked_at")}
    state |= {"unsampled_until": "unsampled_until", "is_sampling": "is_sampling"}

    def __init__(self, setup: Setup, options: Any) -> None:
        super().__init__(setup, options)
        self._columns = Columns(setup)
        self._dense = min(max(_CELLS // len(self._columns.names), _LEAST_DENSE), _DENSE)
        self.labels = Reservoir(self._dense, setup.seed)
        self.cases: list[Case] = []
        self.ended = [[0.0, 0]] * 3
        """For each watched method, the time and position at which the last failing slice ended."""
        self.codes = np.zeros((0, 2), np.int64)
        """Those of each part's group and version."""
        self.latest_part = self.looked_at = 0
        self.unsampled_until, self.is_sampling = -np.inf, False
        """Labels with unequal propensities are sampled only once the rarest have begun to come. Earlier predictions
        lack the others, which would then look like a new slice."""

    @classmethod
    def uses_features(cls, options: Any) -> bool:
        return True

    @hookimpl
    def restart(self, calibration: Calibration) -> None:
        """The first calibration rows are the baseline's first past, unless each group has its own."""
        rows = calibration.rows
        if rows and calibration.missed is not None and not self.setup.grouped and not self.labels.rows():
            events = np.unique(np.linspace(0, len(rows) - 1, self._dense).astype(np.int64))
            missed = np.full((len(events), 3), NO_SET, np.int8)
            missed[:, BASELINE] = calibration.missed[events]
            page = {"time": np.full(len(events), -np.inf), "position": events - len(rows), "missed": missed}
            page["values"] = self._columns.values(rows, events, np.zeros((len(events), 2), np.int64))
            self.labels.add(page, uniforms(self.setup.seed, -1 - events), 1.0)

    @hookimpl
    def forget(self, part: int) -> None:
        self.codes = grown(self.codes, part + 1)
        self.codes[part] = -1

    @hookimpl
    def observe(self, issued: Issued) -> None:
        self.codes, self.latest_part = grown(self.codes, len(issued.codes)), int(issued.part[-1])
        parts = issued.events_by_part()[0]
        self.codes[parts] = issued.codes[parts]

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
                self._look(float(np.fmax.reduce(issued.time[: event + 1])), is_whole=not self.setup.grouped)

    @hookimpl
    def review(self, facts: Review) -> None:
        if self.cases or self.looked_at != self.labels.seen:
            self._look(np.nan, is_whole=True)

    def _look(self, time: float, is_whole: bool) -> None:
        """Search and follow the slices. Unless the sample `is_whole`, no slice is taken for gone."""
        self.looked_at, served = self.labels.seen, self.setup.monitor.served(self.latest_part)
        methods = dict.fromkeys([served, *[BASELINE] * self.setup.monitor.forecasts])
        for case in (each for each in self.cases if each["method"] not in methods):
            self._let_go(case, time, advice="Other sets are served now.")
        cases, self.cases = self.cases, []
        excused = np.zeros(len(self.labels.rows().get("draw", ())), np.bool_)
        for method in methods:
            own = [each for each in cases if each["method"] == method]
            if len(excused) and (sample := sample_of(self.labels.rows(), method)):
                seen = look(
                    sample, self._columns, self.setup.alpha, method, own, self.ended[method], is_whole
                )
                for case, inside in seen.rows:
                    self._settle(case, inside, seen, method == served, time)
                self.ended[method] = seen.ended or self.ended[method]
                excused[sample.places[seen.excused]] |= method == [*methods][-1]
            # One that is over goes on to say whether it explains an incident that others still hold.
            self.cases += [
                x for x in own if not x["over"] or self.setup.incidents.holders(x["incident"] or 0)
            ]
        if excused.any():
            self.labels.drop(excused)

    def _settle(self, case: Case, inside: Bools, seen: Look, is_served: bool, time: float) -> None:
        """Bring a case's incident in line with it."""
        incidents, kind = self.setup.incidents, "coverage" if is_served else "degraded"
        details = words.describe(case, is_served, self.setup)
        details["parts"] = self._parts(case, inside, seen)
        if incidents.kind(case["incident"] or 0) not in (None, kind, *["slice"] * is_served):
            self._let_go(case, time, advice="Other sets are served now.")
        if case["incident"] is None:
            if wide := self._wider(case, inside, seen, kind):
                if wide["kind"] == kind and not self._explains(case, inside, seen, wide["where"]):
                    return
                incidents.join(wide["id"])
                case["incident"] = wide["id"]
            elif self._is_told(case) and not is_served:
                return
            elif self._fails_overall(case) and not self._explains(case, inside, seen, []):
                return  # it is only the worst of a wider failure, which is for the alarms to tell
            elif is_served and not self._fails_overall(case):
                case["incident"] = incidents.open("slice", at=time, topic=self.name, **details)
            else:
                case["incident"] = incidents.open(kind, at=time, topic=TOPIC, **details | {"where": []})
            case["holds"] = True

        id = case["incident"] or 0
        incident = next(each for each in incidents.listed if each["id"] == id)
        alone = incident["holders"] <= case["holds"]
        if incident["kind"] == "slice":
            incidents.revise(id, **details, explains=self._explains(case, inside, seen, []))
        elif alone or self._explains(case, inside, seen, incident["where"]):
            incidents.revise(id, narrowed=details)
        else:
            self._let_go(case, time, narrowed=None)
        if case["over"] and case["holds"]:
            incidents.close(id, time)
            case["holds"] = False

    def _let_go(self, case: Case, time: float, **details: Any) -> None:
        self.setup.incidents.revise(case["incident"] or 0, **details, explains=False)
        if case["holds"]:
            self.setup.incidents.close(case["incident"] or 0, time)
        case["incident"], case["holds"] = None, False

    def _wider(self, case: Case, inside: Bools, seen: Look, kind: str) -> dict[str, Any] | None:
        """Return another observer's incident that has much of the slice's failure, and that no other slice explains."""
        start = seen.sample.place_of(case["since"])
        missed = (seen.sample.missed * inside)[start:]
        for each in (x for x in self.setup.incidents.listed if x["holders"] and not x["narrowed"]):
            shared = missed @ self._columns.matches(seen.sample.values[start:], each["where"])
            topics = [(kind, TOPIC), *[("slice", OF_VALUES)] * (kind == "coverage")]
            if (each["kind"], each["topic"]) in topics and shared >= missed.sum() / 10:
                return each
        return None

    def _explains(self, case: Case, inside: Bools, seen: Look, where: Any) -> bool:
        """Whether the rows in `where` fail only through this slice, and those of other cases."""
        among = self._columns.matches(seen.sample.values, where)
        for other, rows in seen.rows:
            among &= ~rows | inside | (other is case)
        start = seen.sample.place_of(case["since"])
        return not seen.parts_fail and rest_holds(seen.sample, inside, among, start, self.setup.alpha)

    def _is_told(self, case: Case) -> bool:
        """Whether the baseline's failure is no news, since the served sets fail or an input is broken."""
        since = prose.iso(case["since"][0]) or ""
        return any(
            each["kind"] in ("slice", "coverage", "data")
            and (each["holders"] or (case["over"] and (each["closed"] or "") >= since))
            for each in self.setup.incidents.listed
        )

    def _fails_overall(self, case: Case) -> bool:
        figures, share = case["figures"], case["figures"].get("share", 0.0)
        overall = share * figures["misses"] / figures["labels"] + (1 - share) * figures.get("rest", 0.0)
        return bool(overall >= with_odds(self.setup.alpha, _OVERALL))

    def _parts(self, case: Case, inside: Bools, seen: Look) -> list[int] | None:
        """Return the parts of the groups that have rows in a slice, and of its versions if it names any."""
        concerned, values = np.ones(len(self.codes), np.bool_), seen.sample.values[inside]
        named = any(each["column"] == self._columns.names[VERSION] for each in case["where"])
        columns = [GROUP] * self.setup.grouped + [VERSION] * named
        for column in columns:
            concerned &= np.isin(self.codes[:, column], np.nan_to_num(values[:, column]))
        return np.flatnonzero(concerned).tolist() if columns else None
