"""Follows the failing slices of one watched method, from their finding to their end."""

from typing import Any, NamedTuple, TypedDict

import numpy as np

from cpmon.plugin import Bools
from cpmon_observers.columns import Columns, Where
from cpmon_observers.slices.sample import Sample
from cpmon_observers.slices.search import Finding, Search
from cpmon_observers.slices.weighing import course

_AT_ONCE = 4
"""How many slices one look can find."""


class Case(TypedDict):
    method: int
    where: Where
    also: list[Where]
    """Other slices that began to fail with it."""
    since: list[float]
    raised: list[float]
    """Each is a prediction's time and position."""
    figures: dict[str, Any]
    """A `Weighed`, and the miss rate of the `rest`."""
    over: str
    """Empty, or else `healed`, `gone` or `accepted`."""
    until: list[float]
    accepted: bool
    """Whether it is a new slice that the user has since calibrated on."""
    incident: int | None
    holds: bool
    is_news: bool
    """Whether it has been found in this look."""


class Look(NamedTuple):
    """What one look at a method's sample has shown."""

    sample: Sample
    rows: list[tuple[Case, Bools]]
    """Each case, with the rows of its slice."""
    parts_fail: bool
    """Whether some groups or versions fail, apart from these slices. They are left to the alarms."""
    excused: Bools
    """The rows of failures that have healed, which are no part of a slice's usual past."""
    ended: list[float] | None
    """Where the last failure has ended, if one has in this look."""


def look(
    sample: Sample,
    columns: Columns,
    alpha: float,
    method: int,
    cases: list[Case],
    earliest: list[float],
    is_whole: bool,
) -> Look:
    """Revise a method's cases, and add the new ones to them. None begins before `earliest`."""
    search, findings = Search(sample, columns, alpha, sample.place_of(earliest)), list[Finding]()
    while len(findings) < _AT_ONCE and (finding := search.next()):
        findings.append(finding)
    rows = [(case, columns.matches(sample.values, case["where"])) for case in cases]
    revised: list[Case] = []
    for finding in (each for each in findings if not each.of_parts):
        place = next((k for k, each in enumerate(rows) if _is_same(sample, finding, *each)), len(rows))
        if place == len(rows):
            new: Any = {"method": method, "raised": sample.mark_of(len(sample.missed) - 1), "over": ""}
            cases.append(new | {"incident": None, "holds": False, "accepted": False, "is_news": True})
            rows.append((cases[-1], finding.inside))
        if any(each is (case := rows[place][0]) for each in revised):
            case["also"].append(finding.where)
            continue
        case = rows[place][0]
        case["where"], case["since"], case["also"] = finding.where, sample.mark_of(finding.start), []
        case["over"] = ""
        case["figures"], rows[place] = finding.weighed._asdict(), (case, finding.inside)
        revised.append(case)

    excused, stops = np.zeros(len(sample.missed), np.bool_), list[int]()
    for place, (case, inside) in enumerate(rows):
        while not case["over"]:
            start, figures = sample.place_of(case["since"]), case["figures"]
            rate = figures["misses"] / figures["labels"]
            stop, healed, gone = course(sample, inside, start, figures["usual"], rate, figures["dispersion"])
            figures |= _counts(sample, inside, start, stop)
            if not (healed or (gone and is_whole) or case["accepted"]):
                break
            excused[start:stop] |= inside[start:stop] & healed
            stops.append(min(stop, len(inside) - 1))
            if case["also"]:
                case["where"] = case["also"].pop(0)
                rows[place] = case, (inside := columns.matches(sample.values, case["where"]))
            else:
                case["over"] = "healed" if healed else "gone" if gone else "accepted"
                case["until"], case["accepted"] = sample.mark_of(stops[-1]), False
    ended = sample.mark_of(max(stops)) if stops else None
    return Look(sample, rows, any(each.of_parts for each in findings), excused, ended)


def _is_same(sample: Sample, finding: Finding, case: Case, inside: Bools) -> bool:
    """Whether a finding shares many misses with a case, or had begun when that was found."""
    missed = sample.missed[finding.start :] * finding.inside[finding.start :]
    shared = 2 * missed @ inside[finding.start :] >= missed.sum()
    return bool(shared or finding.start <= sample.place_of(case["raised"]))


def _counts(sample: Sample, inside: Bools, start: int, stop: int) -> dict[str, Any]:
    missed, inside, weight = sample.missed[start:stop], inside[start:stop], sample.weight[start:stop]
    if not inside.any() or inside.all():
        return {}
    return {
        "labels": int(inside.sum()),
        "misses": int(missed @ inside),
        "rest": float(missed[~inside].mean()),
        "share": float(weight @ inside / weight.sum()),
    }
