"""The observer of the answers that are given under `max_error`."""

from dataclasses import replace
from typing import Any

import numpy as np

from cpmon.plugin import (
    DEFERRED,
    OWN,
    Bools,
    Calibration,
    Issued,
    Review,
    Setup,
    hookimpl,
    prose,
    read_only,
)
from cpmon_observers.alarms import Alarms
from cpmon_observers.cases import Cases
from cpmon_observers.columns import Columns
from cpmon_observers.counting import ALL
from cpmon_observers.doubts import Doubts
from cpmon_observers.episodes import Episode
from cpmon_observers.evidence import RECENT
from cpmon_observers.examples import MOST, examples_of, rows_of
from cpmon_observers.reservoir import Rows, taken
from cpmon_observers.standing import interval, standing_of
from cpmon_observers.words import Finding, place_of, strays_of

_KIND, _KEPT = "answers", 10 * MOST
"""So many of the latest wrong answers are kept for examples."""
_ROWS, _ANSWERED, _LABELS, _WEIGHT, _WRONG = _TOTALS = range(5)


class _Cases(Cases):
    def _kind(self, episode: Episode) -> str:
        return _KIND


class Answers(Alarms):
    """Counts the answers, and opens an incident on strong evidence that more than `max_error` of them are wrong.

    It runs whenever `max_error` is set. The evidence is weighed as that on coverage is: each answered row stands for
    a set of one class, at an alpha of `max_error`.
    """

    name = "answers"
    tasks = ("classification",)
    every_alpha = False
    summary_keys = ("answers",)
    gauges = {
        "share": "The share of all predictions that were answered.",
        "error": "The share of all labelled answers that were wrong.",
        "target": "The share of answers that may be wrong, max_error.",
        "recent_share": "The share of the latest predictions that were answered.",
        "recent_error": "The share of the latest labelled answers that were wrong.",
    }
    state = Alarms.state | {"totals": "_totals", "latest": "_latest", "wrong": "_wrong", "doubts": "_doubts"}

    def __init__(self, setup: Setup, options: Any) -> None:
        self._target = setup.monitor.config.max_error
        super().__init__(replace(setup, alpha=self._target or setup.alpha), options)
        self.cases = _Cases(self.setup, self.timelines, self.episodes)
        self.cases.findings.describe = _describe
        self._columns, self._doubts = Columns(setup), Doubts(self.setup)
        self._totals, self._latest = np.zeros(len(_TOTALS)), np.zeros(0, np.bool_)
        self._wrong: Rows = {}

    @hookimpl
    def restart(self, part: int, calibration: Calibration) -> None:
        super().restart(part, calibration._replace(missed=None, per="pool"))
        self._doubts.restart(part, calibration.rows)

    @hookimpl
    def observe(self, issued: Issued) -> None:
        if issued.answer is None:
            return
        block, given = issued.block, issued.answer != DEFERRED
        wrong, made = given & block.is_label & (issued.answer != block.label), given[~block.is_label]
        weight = issued.weight * given
        self._totals += np.array(
            [len(made), made.sum(), np.count_nonzero(weight), weight.sum(), weight @ wrong]
        )
        self._latest = np.concatenate([self._latest, made])[-RECENT:].copy()
        # A group may well differ from calibration rows that are those of all groups.
        if len(made) and not self.setup.grouped:
            self._doubts.observe(issued, given)
        if given.any():
            super().observe(_as_sets(issued, given, wrong))
        if self.setup.monitor.config.examples and len(new := np.flatnonzero(wrong & (weight > 0))[-_KEPT:]):
            self._wrong = {
                name: read_only(np.concatenate([self._wrong.get(name, rows[:0]), rows])[-_KEPT:])
                for name, rows in rows_of(issued, new, self._columns).items()
            }
        self._give_examples()

    @hookimpl
    def review(self, facts: Review) -> None:
        super().review(facts)
        self._give_examples()

    @hookimpl
    def assess(self, part: int | None) -> None:  # type: ignore[override]
        """It has nothing to say of the sets. Its incidents give the verdict."""

    def _give_examples(self) -> None:
        """An open incident shows its latest wrong answers, and keeps them when it closes."""
        if not (self.setup.monitor.config.examples and self._wrong):
            self._wrong = {}
            return
        incidents, rows = self.setup.incidents, self._wrong
        for each in (
            x for x in incidents.listed if x["kind"] == _KIND and (x["holders"] or not x["examples"])
        ):
            wanted = self._columns.matches(rows["values"], each["where"])
            wanted &= (rows["position"] >= (each["since_row"] or 0)) | self.setup.grouped
            if len(places := np.flatnonzero(wanted)[: -MOST - 1 : -1]):
                names = [condition["column"] for condition in each["where"]]
                examples = examples_of(taken(rows, places), OWN, names, self._columns, self.setup)
                incidents.revise(each["id"], examples=examples)

    def report(self) -> dict[str, Any]:
        if self._target is None:
            return dict.fromkeys(self.gauges)
        totals, recent = self._totals, standing_of(self.timelines, ALL, OWN)
        figures = {
            "share": _ratio(totals[_ANSWERED], totals[_ROWS]),
            "error": _ratio(totals[_WRONG], totals[_WEIGHT]),
            "target": self._target,
            "recent_share": _ratio(self._latest.sum(), len(self._latest)),
            "recent_error": _ratio(recent.misses, recent.labels),
        }
        return figures | {"answers": figures | {"labelled": int(totals[_LABELS])}}


def _ratio(part: float, whole: float) -> float | None:
    """Sums that are taken in another order differ in their last digits, which are left out."""
    return float(f"{part / whole:.12g}") if whole else None


def _as_sets(issued: Issued, given: Bools, wrong: Bools) -> Issued:
    """Return the answered events, with their answers as the own sets and with no others."""
    own = np.arange(issued.size.shape[1]) == OWN
    kept: dict[str, Any] = {
        name: getattr(issued, name)[given] for name in ("part", "position", "time", "weight")
    }
    kept["size"] = np.tile(np.where(own, 1.0, np.nan), (int(given.sum()), 1))
    kept["missed"], kept["evidence"] = wrong[given, None] & own, issued.evidence[given] & own
    kept = {name: read_only(array) for name, array in kept.items()}
    return issued._replace(block=issued.block.take(given), **kept)


def _describe(finding: Finding, setup: Setup) -> dict[str, str]:
    span, start = finding.span, prose.moment(finding.since, finding.since_row)
    what = f"Too many answers {'were wrong from' if finding.is_over else 'have been wrong since'} {start}"
    what += f" for {place}." if (place := place_of(finding, setup)) else "."
    if span.labels:
        what += (
            f" {'In the first group, of' if finding.others else 'Of'} {span.labels:,.0f} labelled answers, "
            f"{prose.coverage(span.misses / span.labels, *interval(span))} were wrong, against a target of "
            f"{100 * setup.alpha:g}%."
        )
    cause, advice = strays_of(finding) or (
        "The model is wrong more often than it was at the same confidence.",
        "Check that the labels are sound. If they are, find what changed, and retrain.",
    )
    if finding.broken_input:
        cause, advice = finding.broken_input, "Repair that input."
    advice = f"Expect more rows to be deferred as labels come. {advice}"
    return {
        "what": what,
        "cause": cause,
        "advice": "Nothing is urgent, since later labels show that it is over."
        if finding.is_over
        else advice,
    }
