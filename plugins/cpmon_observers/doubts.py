"""Notices, before any label, that a classifier is far less sure than at calibration, and so must defer more."""

import math

import numpy as np

from cpmon.plugin import ISSUED_AT, Block, Bools, Floats, Issued, Setup, Stateful, grown, prose
from cpmon_observers.timeline import DAY

_BINS = 10
_ROWS = 1000
"""A stretch has at least so many predictions. If they have times it also spans a day, which evens out its hours."""
_HARDER, _RECOVERED, _SURE = 1.5, 1.25, 4.0
"""An incident takes the first multiple of the calibration's error, and so many standard errors. It ends below the
second multiple."""
_CALM, _BRIEF, _REMEMBERED = 2, 4, 35 * DAY
"""A spell of hard stretches ends after so many calm ones. If they have times, one of up to so many may be part of a
cycle, such as a long weekend. Its height is remembered for so long after it was last seen."""
_DAY_ROWS = 100
"""So many calibration rows tell how hard their day was."""

_REFERENCE = np.dtype(
    [
        ("edges", "f8", _BINS - 1),
        ("risks", "f8", _BINS),
        *((name, "f8") for name in ("error", "hardest", "variance", "rows")),
    ]
)
"""A part's calibration rows: their error in each tenth by confidence, in all and on their hardest day, and the
variance between tenths."""
_SUMS = ("expected", "usual", "hardest", "variance", "luck", "answered")
_NO_SPELL = {"stretches": 0, "calm": 0, "height": 0.0, "time": math.nan, "position": 0, "calibrated": False}


class Doubts(Stateful):
    """Holds each stretch of predictions against the calibration rows, by the error that their confidences imply.

    A *height* is that error over the calibration's. One that has come and gone before, as at each weekend, opens no
    incident unless it lasts.
    """

    state = {name: f"_{name}" for name in ("references", "sums", "stretch", "spell", "cycle", "incident")}

    def __init__(self, setup: Setup) -> None:
        """`setup.alpha` is `max_error`."""
        self._setup, self._references = setup, np.zeros(0, _REFERENCE)
        self._sums, self._stretch = np.zeros(len(_SUMS)), {"rows": 0, "time": math.nan, "position": 0}
        self._spell, self._incident = dict(_NO_SPELL), 0
        self._cycle = {"stretches": 0, "height": 0.0, "time": math.nan}
        """The last spell that opened an incident and passed by itself, and when one like it last ended."""

    def restart(self, part: int, rows: Block | None) -> None:
        self._references = grown(self._references, part + 1)
        self._references[part], self._spell["calibrated"] = 0, bool(self._spell["stretches"])
        if rows:
            confidence, wrong = rows.outputs.max(axis=1), rows.outputs.argmax(axis=1) != rows.label
            edges = np.quantile(confidence, np.arange(1, _BINS) / _BINS, method="lower")
            place = edges.searchsorted(confidence)
            risks = np.bincount(place, wrong, _BINS) / np.maximum(np.bincount(place, None, _BINS), 1)
            hardest = _hardest_day(risks[place], rows.columns[:, ISSUED_AT])
            self._references[part] = edges, risks, wrong.mean(), hardest, risks[place].var(), len(rows)

    def observe(self, issued: Issued, given: Bools) -> None:
        made = np.flatnonzero(~issued.block.is_label & (self._references["rows"][issued.part] > 0))
        own, times = self._references[issued.part[made]], issued.time[made]
        place = (issued.block.outputs.max(axis=1)[made, None] > own["edges"]).sum(axis=1)
        risk, variance = own["risks"][np.arange(len(made)), place], own["variance"]
        terms = np.column_stack(
            [risk, own["error"], own["hardest"], variance, variance / own["rows"], given[made]]
        )
        start, stretch = 0, self._stretch
        while start < len(made):
            if not stretch["rows"]:
                stretch |= {"time": float(times[start]), "position": int(issued.made_at[made[start]])}
            end = self._end(times, start)
            self._sums += terms[start:end].sum(axis=0)
            stretch["rows"] += len(terms[start:end])
            if end < len(made):
                self._judge(float(times[end]), int(issued.made_at[made[end]]))
                self._sums[:] = stretch["rows"] = 0
            start = end

    def _end(self, times: Floats, start: int) -> int:
        """Return the place of the first prediction that begins a new stretch, or else their number."""
        first = start + max(_ROWS - int(self._stretch["rows"]), 0)
        later = np.flatnonzero(~(abs(times[first:] - self._stretch["time"]) < DAY))
        return first + int(later[0]) if len(later) else len(times)

    def _judge(self, time: float, position: int) -> None:
        incidents, stretch, spell, target = (
            self._setup.incidents,
            self._stretch,
            self._spell,
            self._setup.alpha,
        )
        expected, usual, hardest, variance, luck, answered = (self._sums / stretch["rows"]).tolist()
        if expected <= max(_RECOVERED * usual, target):
            spell["calm"] += 1
            if spell["calm"] >= _CALM:
                self._end_spell(time)
            return
        if not spell["stretches"]:
            spell |= {"time": stretch["time"], "position": stretch["position"]}
        height = expected / usual
        spell |= {"stretches": spell["stretches"] + 1, "calm": 0, "height": max(spell["height"], height)}
        chance = _SURE * math.sqrt(variance / stretch["rows"] + luck)
        is_hard = expected > max(_HARDER * usual, usual + chance)
        what = (
            f"The model is far less sure than at calibration. Its likeliest class is expected to be wrong on "
            f"{prose.percent(expected)} of the latest rows, against {prose.percent(usual)} then, and "
            f"{prose.percent(1 - answered)} of them were deferred."
        )
        if self._incident:
            incidents.revise(self._incident, what=what)
        elif (
            is_hard
            and not self._is_explained(position)
            and not self._is_familiar(height, hardest / usual, time)
        ):
            self._incident = incidents.open(
                "estimate",
                what,
                at=time,
                since=spell["time"],
                since_row=int(spell["position"]),
                cause="The requests have become harder, or are of a new kind.",
                advice="Read some deferred rows, and warn those who take them over. If this traffic is here to "
                "stay, calibrate on recent labels, or retrain.",
            )

    def _is_explained(self, position: int) -> bool:
        """Whether another incident tells of this spell. Its observer may have seen later rows, and closed it."""
        first = self._spell["position"] - self._stretch["rows"]
        return any(
            (each["since_row"] or 0) < position
            and (each["holders"] or (each["since_row"] or -math.inf) > first)
            for each in self._setup.incidents.listed
            if each["kind"] in ("data", "estimate")
        )

    def _is_familiar(self, height: float, at_calibration: float, time: float) -> bool:
        """Whether the spell is so far no higher and no longer than those that have passed by themselves."""
        cycle = self._cycle
        known = max(at_calibration, 0 if time - cycle["time"] > _REMEMBERED else cycle["height"])
        longest = 2 * cycle["stretches"] if math.isnan(time) else _BRIEF
        return height <= _RECOVERED * known and self._spell["stretches"] <= longest

    def _end_spell(self, time: float) -> None:
        spell, cycle, self._spell = self._spell, self._cycle, dict(_NO_SPELL)
        passed = not spell["calibrated"] and (math.isnan(time) or spell["stretches"] <= _BRIEF)
        if self._incident:
            self._setup.incidents.revise(self._incident, advice="Nothing is urgent, since it is over.")
            self._setup.incidents.close(self._incident, time)
            self._incident = 0
            if passed:
                cycle |= {"stretches": spell["stretches"], "height": spell["height"], "time": time}
        elif (
            passed and _RECOVERED * spell["height"] >= cycle["height"] and time - cycle["time"] <= _REMEMBERED
        ):
            cycle["time"] = time


def _hardest_day(risk: Floats, times: Floats) -> float:
    """Return the highest mean risk of a day that lies beyond chance above that of all rows, or else 0."""
    dated = np.isfinite(times)
    _, day, rows = np.unique(times[dated] // DAY, return_inverse=True, return_counts=True)
    means = np.bincount(day, risk[dated]) / rows
    sure = (rows >= _DAY_ROWS) & (means > risk.mean() + _SURE * risk.std() / np.sqrt(rows))
    return float(means[sure].max(initial=0))
