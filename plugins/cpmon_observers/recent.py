"""The observer that gives each segment, class and group its recent figures."""

from typing import Any

from cpmon.plugin import Issued, Observer, Review, Setup, hookimpl, prose
from cpmon_observers.columns import OUTCOME, SEGMENT, Columns
from cpmon_observers.tallies import CLASSES, GROUPS, SEGMENTS, Rise, Tallies

TOPIC = "recent"
CAUSE = "Something has changed for these rows alone: their inputs, their labels, or their outcomes."
ADVICE = "Look at the examples, and find what changed for these rows at that time. If their data are sound, retrain."


class Recent(Observer):
    """Counts the latest labels of each segment, class and group, by which the summary ranks them. It always runs.

    A segment or class may be too rare for the sample that `slices` searches. Then this opens its incident.
    """

    name = "recent"
    summary_keys = ("recent",)
    state = {"tallies": "tallies", "cases": "cases"}

    def __init__(self, setup: Setup, options: Any) -> None:
        super().__init__(setup, options)
        self.tallies = Tallies(setup)
        self._columns = Columns(setup)
        self.cases: list[dict[str, Any]] = []
        """Each open incident's `id`, whether it `is_class`, and the `codes` of its values."""

    @hookimpl
    def observe(self, issued: Issued) -> None:
        self.tallies.observe(issued)

    @hookimpl
    def forget(self, part: int) -> None:
        self.tallies.forget(part)

    @hookimpl
    def review(self, facts: Review) -> None:
        incidents = self.setup.incidents
        for case in self.cases:
            if not (codes := self.tallies.suspects(CLASSES if case["is_class"] else SEGMENTS, case["codes"])):
                incidents.revise(case["id"], advice="Nothing is urgent, since it is over.")
                incidents.close(case["id"])
            case["codes"] = codes
        self.cases = [each for each in self.cases if each["codes"]]
        risen = self.tallies.risen()
        for is_class in False, True:
            own = [each for each in risen if each.is_class == is_class]
            fresh = [each for each in own if not self._is_told(each)]
            for case in (each for each in self.cases if each["is_class"] == is_class):
                # One fault may show in several values, and in some sooner than in others.
                case["codes"] += [each.code for each in fresh if each.since_position <= case["found_at"]]
                fresh = [each for each in fresh if each.code not in case["codes"]]
                rises = [each for each in own if each.code in case["codes"]]
                if len(rises) == len(case["codes"]) and incidents.holders(case["id"]) == 1:
                    incidents.revise(case["id"], **self._details(rises))
            if fresh:
                id = incidents.open("slice", topic=TOPIC, **self._details(fresh))
                case = {"id": id, "is_class": is_class, "codes": [each.code for each in fresh]}
                self.cases.append(case | {"found_at": self.tallies.position()})

    def _condition(self, rises: list[Rise]) -> dict[str, Any]:
        column = OUTCOME if rises[0].is_class else SEGMENT
        return {
            "column": self._columns.names[column],
            "values": [self._columns.text(column, x.code) for x in rises],
        }

    def _is_told(self, rise: Rise) -> bool:
        """Whether an incident has this value already, or may be its cause since it speaks of other columns."""
        if any(x["is_class"] == rise.is_class and rise.code in x["codes"] for x in self.cases):
            return True
        incidents, (column, [name]) = self.setup.incidents, self._condition([rise]).values()
        for each in map(incidents.standing, incidents.listed):
            if each["kind"] in ("slice", "coverage") and each["topic"] != TOPIC:
                named = [x.get("values", ()) for x in each["where"] if x["column"] == column]
                lasts = each["holders"] or (prose.iso(rise.since_time) or "never") < (each["closed"] or "")
                if lasts and all(name in values for values in named):
                    return True
        return False

    def _details(self, rises: list[Rise]) -> dict[str, Any]:
        first, where = rises[0], [self._condition(rises)]
        shown = _described(first)
        return {
            "since": first.since_time,
            "since_row": first.since_position,
            "where": where,
            "what": f"Coverage has been failing since {prose.moment(first.since_time, first.since_position)} where "
            f"{prose.conditions(where)}. For {where[0]['values'][0]}, the served sets covered "
            f"{prose.percent(shown['coverage'])} of {first.labels:,} labels, against "
            f"{prose.percent(shown['coverage_before'])} before.",
            "cause": CAUSE,
            "advice": ADVICE,
        }

    def report(self) -> dict[str, Any]:
        """The summary spreads `recent` over its lists. `counts` runs over codes, methods, and labels and misses."""
        found = {
            name: {
                "counts": self.tallies.recent(kind).ravel().tolist(),
                "rises": [[each.code, _described(each)] for each in self.tallies.rising(kind)],
            }
            for name, kind in (("segments", SEGMENTS), ("classes", CLASSES), ("groups", GROUPS))
        }
        return {"recent": found | {"group_names": self.tallies.groups}}


def _described(rise: Rise) -> dict[str, Any]:
    return {
        "since": prose.iso(rise.since_time),
        "since_row": rise.since_position,
        "labelled": rise.labels,
        "coverage": 1 - rise.misses / rise.labels,
        "coverage_before": 1 - rise.past_misses / rise.past_labels,
    }
