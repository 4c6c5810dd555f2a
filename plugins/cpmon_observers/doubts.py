"""Notices, before any label, that a classifier is far less sure than at calibration, and so must defer more."""

import math

import numpy as np

from cpmon.plugin import Block, Bools, Floats, Issued, Setup, Stateful, grown, prose
from cpmon_observers.timeline import DAY

_BINS = 10
_ROWS = 1000
"""A stretch has at least so many predictions. If they have times it also spans a day, which evens out its hours."""
_HARDER, _RECOVERED, _SURE = 1.5, 1.25, 4.0
"""An incident takes the first multiple of the calibration's error, and so many standard errors. It ends below the
second multiple."""

_REFERENCE = np.dtype(
    [("edges", "f8", _BINS - 1), ("risks", "f8", _BINS), *((x, "f8") for x in ("error", "variance", "rows"))]
)
"""A part's calibration rows: their error in each tenth by confidence and in all, and the variance between tenths."""
_SUMS = ("expected", "usual", "variance", "luck", "answered")


class Doubts(Stateful):
    """Holds each stretch of predictions against the calibration rows, by the error that their confidences imply."""

    state = {"references": "_references", "sums": "_sums", "stretch": "_stretch", "incident": "_incident"}

    def __init__(self, setup: Setup) -> None:
        """`setup.alpha` is `max_error`."""
        self._setup, self._references = setup, np.zeros(0, _REFERENCE)
        self._sums, self._stretch = np.zeros(len(_SUMS)), {"rows": 0, "time": math.nan, "position": 0}
        self._incident = 0

    def restart(self, part: int, rows: Block | None) -> None:
        self._references = grown(self._references, part + 1)
        self._references[part] = 0
        if rows:
            confidence, wrong = rows.outputs.max(axis=1), rows.outputs.argmax(axis=1) != rows.label
            edges = np.quantile(confidence, np.arange(1, _BINS) / _BINS, method="lower")
            place = edges.searchsorted(confidence)
            risks = np.bincount(place, wrong, _BINS) / np.maximum(np.bincount(place, None, _BINS), 1)
            self._references[part] = edges, risks, wrong.mean(), risks[place].var(), len(rows)

    def observe(self, issued: Issued, given: Bools) -> None:
        made = np.flatnonzero(~issued.block.is_label & (self._references["rows"][issued.part] > 0))
        own, times = self._references[issued.part[made]], issued.time[made]
        place = (issued.block.outputs.max(axis=1)[made, None] > own["edges"]).sum(axis=1)
        risk, variance = own["risks"][np.arange(len(made)), place], own["variance"]
        terms = np.column_stack([risk, own["error"], variance, variance / own["rows"], given[made]])
        start, stretch = 0, self._stretch
        while start < len(made):
            if not stretch["rows"]:
                stretch |= {"time": float(times[start]), "position": int(issued.made_at[made[start]])}
            end = self._end(times, start)
            self._sums += terms[start:end].sum(axis=0)
            stretch["rows"] += len(terms[start:end])
            if end < len(made):
                self._judge(float(times[end]))
                self._sums[:] = stretch["rows"] = 0
            start = end

    def _end(self, times: Floats, start: int) -> int:
        """Return the place of the first prediction that begins a new stretch, or else their number."""
        first = start + max(_ROWS - int(self._stretch["rows"]), 0)
        later = np.flatnonzero(~(abs(times[first:] - self._stretch["time"]) < DAY))
        return first + int(later[0]) if len(later) else len(times)

    def _judge(self, time: float) -> None:
        incidents, stretch, target = self._setup.incidents, self._stretch, self._setup.alpha
        expected, usual, variance, luck, answered = (self._sums / stretch["rows"]).tolist()
        chance = _SURE * math.sqrt(variance / stretch["rows"] + luck)
        explained = any(each["holders"] and each["kind"] in ("data", "estimate") for each in incidents.listed)
        what = (
            f"The model is far less sure than at calibration. Its likeliest class is expected to be wrong on "
            f"{prose.percent(expected)} of the latest rows, against {prose.percent(usual)} then, and "
            f"{prose.percent(1 - answered)} of them were deferred."
        )
        if self._incident and expected <= max(_RECOVERED * usual, target):
            incidents.revise(self._incident, advice="Nothing is urgent, since it is over.")
            incidents.close(self._incident, time)
            self._incident = 0
        elif self._incident:
            incidents.revise(self._incident, what=what)
        elif expected > max(_HARDER * usual, usual + chance, target) and not explained:
            self._incident = incidents.open(
                "estimate",
                what,
                at=time,
                since=stretch["time"],
                since_row=stretch["position"],
                cause="The requests have become harder, or are of a new kind.",
                advice="Read some deferred rows, and warn those who take them over. If this traffic is here to "
                "stay, calibrate on recent labels, or retrain.",
            )
