"""Follows the failing slices of one watched method, from their finding to their end."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypedDict

import numpy as np

from cpmon.plugin import Array, Bools
from cpmon_observers.columns import VERSION, Columns, Where
from cpmon_observers.slices.course import course
from cpmon_observers.slices.sample import Mark, Sample, Spell
from cpmon_observers.slices.search import Finding, Search


class Case(TypedDict):
    method: int
    where: Where
    also: list[Where]
    """Other slices that began to fail with it."""
    since: Mark
    raised: Mark
    came: Mark
    """Its newest prediction, labelled or not."""
    inherited: Mark | None
    """From here on its version serves no more, and the others' rows stand for it."""
    figures: dict[str, Any]
    """A `Weighed`, and the miss rate of the `rest`."""
    over: str
    """Empty, or else `healed`, `gone` or `accepted`."""
    until: Mark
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
    ended: list[Spell]


def look(
    sample: Sample,
    columns: Columns,
    alpha: float,
    method: int,
    cases: list[Case],
    spells: list[Spell],
    is_whole: bool,
) -> Look:
    """Revise a method's cases, and add the new ones to them. Unless the sample `is_whole`, no slice is gone."""
    earlier = [each for each in spells if each["method"] == method]
    earliest = max((sample.place_of(each["until"]) for each in earlier if each["accepted"]), default=0)
    findings = list(Search(sample, columns, alpha, earliest).findings())
    rows, revised = [(case, _rows_of(case, sample, columns)) for case in cases], set[int]()
    for finding in (each for each in findings if not each.of_parts):
        place = next((k for k, each in enumerate(rows) if _is_same(sample, finding, *each)), len(rows))
        if place == len(rows):
            new: Any = dict.fromkeys(("raised", "came"), sample.mark_of(len(sample.missed) - 1))
            new |= {"method": method, "over": "", "incident": None, "is_news": True}
            cases.append(new | {"holds": False, "accepted": False})
            rows.append((cases[-1], finding.inside))
        case = rows[place][0]
        if place in revised:
            case["also"].append(finding.where)
        # A failure that has grown worse since it was found keeps its start, and what was usual before that.
        elif case["over"] or finding.start <= sample.place_of(case["raised"]):
            case["since"] = case["since"] if case["over"] else sample.mark_of(finding.start)
            case["where"], case["also"], case["over"], case["inherited"] = finding.where, [], "", None
            case["figures"], rows[place] = finding.weighed._asdict(), (case, finding.inside)
            revised.add(place)
    ended = [spell for case in cases for spell in _follow(case, sample, columns, earlier, is_whole)]
    rows = [(case, _rows_of(case, sample, columns)) for case in cases]
    return Look(sample, rows, any(each.of_parts for each in findings), ended)


def _rows_of(case: Case, sample: Sample, columns: Columns) -> Bools:
    inside = columns.matches(sample.values, case["where"])
    if case["inherited"]:
        start = sample.place_of(case["inherited"])
        inside[start:] = columns.matches(sample.values[start:], columns.without(case["where"], VERSION))
    return inside


def _follow(
    case: Case, sample: Sample, columns: Columns, earlier: list[Spell], is_whole: bool
) -> Iterator[Spell]:
    """Renew a case's figures, and yield each of its slices that has ended."""
    while not case["over"]:
        inside, start, figures = (
            _rows_of(case, sample, columns),
            sample.place_of(case["since"]),
            case["figures"],
        )
        stop, healed, gone = course(sample, inside, start, figures, case["came"])
        figures |= _counts(sample, inside, start, stop)
        if not (healed or (gone and is_whole) or case["accepted"]):
            return
        until, wider = sample.mark_of(min(stop, len(inside) - 1)), columns.without(case["where"], VERSION)
        if gone and not case["inherited"] and wider != case["where"]:
            case["inherited"] = until
            continue
        # A new slice that comes and goes has shown how it usually does.
        accepted = not healed and bool(np.isnan(figures["past_rate"]))
        if healed and _recurs(sample.values[start:stop][inside[start:stop]], columns, earlier):
            accepted = True
        where = wider if case["inherited"] else case["where"]
        yield {
            "method": case["method"],
            "where": where,
            "since": case["since"],
            "until": until,
            "accepted": accepted,
        }
        if case["also"]:
            case["where"], case["inherited"] = case["also"].pop(0), None
        else:
            case["over"] = "healed" if healed else "gone" if gone else "accepted"
            case["until"], case["accepted"] = until, False


def _recurs(values: Array, columns: Columns, earlier: list[Spell]) -> bool:
    """Whether these rows have failed and recovered before, as weekends may. If so, accept the earlier time too."""
    same = [x for x in earlier if x["where"] and 2 * columns.matches(values, x["where"]).sum() > len(values)]
    for spell in same:
        spell["accepted"] = True
    return bool(same)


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
