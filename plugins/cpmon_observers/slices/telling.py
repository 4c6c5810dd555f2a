"""Turns failing slices into incidents, so that a slice and the fall in coverage that it causes are one incident."""

from typing import Any

import numpy as np

from cpmon.plugin import Bools, Issued, Setup, Stateful, grown, prose
from cpmon_observers import cases as alarms
from cpmon_observers import recent
from cpmon_observers.columns import GROUP, VERSION, Columns, Where
from cpmon_observers.evidence import with_odds
from cpmon_observers.reservoir import Rows, moments
from cpmon_observers.slices import words
from cpmon_observers.slices.cases import Case, Look
from cpmon_observers.slices.course import holds_from, rest_holds
from cpmon_observers.slices.sample import Spell

_OVERALL = 1.6
"""Where a slice takes the odds of a miss on all rows to this multiple of alpha's, coverage as a whole fails."""


class Teller(Stateful):
    """A case opens an incident of its own, or joins one of the alarms' and narrows it, or waits."""

    state = {"codes": "_codes", "known": "_known"}

    def __init__(self, setup: Setup, columns: Columns) -> None:
        self._setup, self._incidents, self._columns = setup, setup.incidents, columns
        self._codes = np.zeros((0, 2), np.int64)
        """Those of each part's group and version."""
        self._known: dict[str, dict[str, Any]] = {
            kind: {"newest": 0, "open": []} for kind in ("coverage", "degraded")
        }
        """For each kind of the alarms' incidents: the newest id that `ended` has seen, and those that were open."""

    def enrol(self, issued: Issued) -> None:
        self._codes, parts = grown(self._codes, len(issued.codes)), issued.events_by_part()[0]
        self._codes[parts] = issued.codes[parts]

    def forget(self, part: int) -> None:
        self._codes[part : part + 1] = -1

    def tell(self, seen: Look, is_served: bool, time: float) -> None:
        """Bring the incidents of one method's cases in line with them."""
        for case, inside in seen.rows:
            if (self._incidents.kind(case["incident"] or 0) == "degraded") == is_served and case["incident"]:
                self.withdraw(case, time)
            # One that has lasted only while a wider incident told of it needs none afterwards.
            if case["incident"] is None and (case["is_news"] or not case["over"]):
                case["incident"] = self._hold(case, inside, seen, is_served, time)
                case["holds"] = case["incident"] is not None
            if case["incident"] is not None:
                self._revise(case, inside, seen, is_served, time)
            case["is_news"] = False

    def ended(self, method: int, is_served: bool, rows: Rows) -> list[Spell]:
        """Return the failures of all rows, or of whole groups or versions, that have closed since the last call."""
        known, found = self._known[kind := "coverage" if is_served else "degraded"], list[Spell]()
        listed = [x for x in self._incidents.listed if x["id"] > known["newest"] or x["id"] in known["open"]]
        known["newest"] = max([known["newest"], *(each["id"] for each in listed)])
        listed = [each for each in listed if (each["kind"], each["topic"]) == (kind, alarms.TOPIC)]
        known["open"] = [each["id"] for each in listed if each["holders"]]
        for each in (x for x in listed if not (x["holders"] or x["narrowed"])):
            since = [prose.seconds(each["since"]), each["since_row"] or 0]
            until = [np.fmin(prose.seconds(each["until"]), moments(rows)[0].max()), rows["position"].max()]
            where = each["where"]
            found.append(
                {
                    "method": method,
                    "where": where,
                    "since": since,
                    "until": [*map(float, until)],
                    "accepted": False,
                }
            )
        return found

    def withdraw(self, case: Case, time: float) -> None:
        """Let go of the incident of a case whose sets have begun, or ceased, to be the served ones."""
        self._let_go(case, time, advice="Other sets are served now.")

    def _let_go(self, case: Case, time: float, **details: Any) -> None:
        self._incidents.revise(case["incident"] or 0, **details, explains=False, narrowed=None)
        if case["holds"]:
            self._incidents.close(case["incident"] or 0, time)
        case["incident"], case["holds"] = None, False

    def _hold(self, case: Case, inside: Bools, seen: Look, is_served: bool, time: float) -> int | None:
        kind, overall = "coverage" if is_served else "degraded", self._fails_overall(case)
        if wide := self._wider(case, inside, seen, kind):
            if wide["kind"] == kind and not self._explains(case, inside, seen, wide["where"]):
                return None
            self._incidents.join(wide["id"])
            return int(wide["id"])
        # The worst part of a wider failure is for the alarms to tell.
        if (overall and (case["over"] or not self._explains(case, inside, seen))) or (
            self._is_told(case) and not is_served
        ):
            return None
        # A broken input hurts some rows most, and seldom those alone.
        if is_served and not overall and not words.broken_input(self._setup):
            return self._incidents.open("slice", "", at=time, topic="slices")
        return self._incidents.open(kind, "", at=time, topic=alarms.TOPIC)

    def _revise(self, case: Case, inside: Bools, seen: Look, is_served: bool, time: float) -> None:
        incidents, id = self._incidents, case["incident"] or 0
        incident = next(each for each in incidents.listed if each["id"] == id)
        alone = incident["holders"] <= case["holds"]
        details = words.describe(case, self._setup, is_served, alone, explains=True)
        details["parts"] = self._parts(case, inside, seen)
        if incident["kind"] == "slice":
            incidents.revise(id, **details, explains=self._explains(case, inside, seen))
        else:
            explains = self._explains(case, inside, seen, incident["where"])
            if alone:
                incidents.revise(id, **words.describe(case, self._setup, is_served, alone, explains=False))
                explains |= not self._fails_overall(case) or bool(case["over"] and incident["narrowed"])
            elif not explains:
                return self._let_go(case, time)
            incidents.revise(id, narrowed=details if explains else None)
        if case["holds"] == bool(case["over"]):
            incidents.close(id, time) if case["over"] else incidents.join(id)
            case["holds"] = not case["over"]
        return None

    def _wider(self, case: Case, inside: Bools, seen: Look, kind: str) -> dict[str, Any] | None:
        """Return another observer's incident that has some of the slice's failure, and that no slice explains."""
        start = seen.sample.place_of(case["since"])
        missed, values = (seen.sample.missed * inside)[start:], seen.sample.values[start:]
        topics = [(kind, alarms.TOPIC), *[("slice", recent.TOPIC)] * (kind == "coverage")]
        for each in (x for x in self._incidents.listed if x["holders"] and (x["kind"], x["topic"]) in topics):
            if (
                not each["narrowed"]
                and missed @ self._columns.matches(values, each["where"]) >= missed.sum() / 10
            ):
                return each
        return None

    def _explains(self, case: Case, inside: Bools, seen: Look, where: Where = ()) -> bool:
        """Whether the rows in `where` fail only through this slice, and others that have a `slice` incident."""
        sample, alpha = seen.sample, self._setup.alpha
        among = self._columns.matches(sample.values, where)
        for other, rows in seen.rows:
            if other is not case and self._incidents.kind(other["incident"] or 0) == "slice":
                among &= ~rows | inside
        if case["over"]:
            holds = holds_from(sample, among, sample.place_of(case["until"]), alpha)
            holds &= case["figures"].get("rest", 0.0) <= with_odds(alpha, _OVERALL)
        else:
            holds = rest_holds(sample, inside, among, sample.place_of(case["since"]), alpha)
        return holds and not seen.parts_fail and case["over"] != "accepted"

    def _is_told(self, case: Case) -> bool:
        """Whether the baseline's failure is no news, since the served sets fail or an input is broken."""
        since = prose.iso(case["since"][0]) or ""
        return any(
            each["kind"] in ("slice", "coverage", "data")
            and (each["holders"] or (case["over"] and (each["closed"] or "") >= since))
            for each in self._incidents.listed
        )

    def _fails_overall(self, case: Case) -> bool:
        figures, share = case["figures"], case["figures"].get("share", 0.0)
        overall = share * figures["misses"] / figures["labels"] + (1 - share) * figures.get("rest", 0.0)
        return bool(overall >= with_odds(self._setup.alpha, _OVERALL))

    def _parts(self, case: Case, inside: Bools, seen: Look) -> list[int] | None:
        """Return the parts of the groups that have rows in a slice, and of its versions if it names any."""
        concerned, values = np.ones(len(self._codes), np.bool_), seen.sample.values[inside]
        named = self._columns.without(case["where"], VERSION) != case["where"] and not case["inherited"]
        columns = [GROUP] * self._setup.grouped + [VERSION] * named
        for column in columns:
            concerned &= np.isin(self._codes[:, column], np.nan_to_num(values[:, column]))
        return np.flatnonzero(concerned).tolist() if columns else None
