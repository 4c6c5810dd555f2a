"""What a page draws, copied out of a monitor so that drawing does not hold it up."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

from cpmon.engine.jit import Array, Floats
from cpmon.engine.sets import BASELINE, OWN, SERVED_ALREADY
from cpmon.flow import Flow
from cpmon.monitor import Monitor, runtime_of
from cpmon.pipeline.router import Part
from cpmon.watch import explanation
from cpmon.watch.counters import LABELS, WEIGHT
from cpmon.watch.explanation import Summary

MISSES = 50
"""A rolling window holds enough labels for this many misses at the target, or else an eighth of all."""
ONSETS = 10
"""A chart marks the start of this many incidents."""
_FEWEST = 20
_SPREAD = 2.576
"""Standard errors on each side that hold 99%."""
_DATES = 1e8, 1e10
"""Timestamps outside these seconds, 1973 to 2286, are taken for counters."""


class Rolling(NamedTuple):
    """Coverage at the end of each bucket, and the band in which chance alone would put it."""

    coverage: Floats
    low: Floats
    high: Floats
    labels: int
    """How many labels a typical window holds."""


@dataclass(frozen=True)
class Series:
    """One model at one alpha, bucket by bucket."""

    part: Summary
    timeline: Array
    totals: Floats
    edges: Floats
    """The row at which each bucket starts, and at which the last one ends."""
    first_method: str
    """What made the sets before the first change of regime."""

    @classmethod
    def of(cls, figures: Summary, flow: Flow, part: Part) -> "Series":
        level = flow.layout.config.alpha.index(figures["alpha"])
        counters, row = flow.watch.levels[level].counters, flow.ledger.parts.rows[part.number]
        starts = np.arange(0, row["predictions"], counters.bucket_rows(part.number))
        timeline = counters.timeline.of(part.number)[: len(starts)].copy()
        edges = np.append(starts + timeline["others"], row["last_row"]).astype(np.float64)
        forecaster = part.pipelines[level].forecaster if part.pipelines else None
        first = forecaster.candidates[0].name if forecaster else ""
        return cls(figures, timeline, counters.totals[part.number].copy(), edges, first)

    @property
    def end(self) -> int:
        return int(self.edges[-1])

    @property
    def methods(self) -> list[str]:
        """The watched methods, the served one first."""
        return sorted(self.part["methods"], key=lambda name: name != self.part["served"])

    def spells(self) -> list[explanation.Spell]:
        return [
            each._replace(start=max(each.start, int(self.edges[0])), method=each.method or self.first_method)
            for each in explanation.spells(self.part, self.end)
        ]

    def rolling(self, method: str) -> Rolling:
        totals, alpha = self.totals[_place(method)], self.part["alpha"]
        weight, missed = (np.append(0, self._of(name, method).cumsum()) for name in ("labels", "misses"))
        # A label counts by the inverse of its propensity, but the noise goes by their number.
        count = weight * totals[LABELS] / max(totals[WEIGHT], 1)
        window = max(min(MISSES / alpha, count[-1] / 8), _FEWEST)
        first = np.maximum(np.searchsorted(count, count[1:] - window + 1e-6, "right") - 1, 0)
        labels = count[1:] - count[first]
        labels[(labels < max(window / 4, _FEWEST)) | (np.diff(weight) == 0)] = np.nan
        coverage = 1 - _ratio(missed[1:] - missed[first], (weight[1:] - weight[first]) * (labels > 0))
        noise = _SPREAD * np.sqrt(alpha * (1 - alpha) / labels)
        typical = np.nanmedian(labels) if np.isfinite(labels).any() else 0
        return Rolling(
            coverage, np.maximum(1 - alpha - noise, 0), np.minimum(1 - alpha + noise, 1), round(typical)
        )

    def tolerated(self, method: str) -> float:
        """Return the lowest coverage that raises no alarm, however long it lasts."""
        return float(self.part["methods"][method]["tolerated_coverage"] or np.nan)

    def size(self, method: str) -> Floats:
        """Return the mean size of each bucket's sets. An infinite interval is left out."""
        size, issued, infinite = self._of("size", method), self._of("issued", method), self.infinite(method)
        classes = len(self.part["classes"])
        return _ratio(size + classes * infinite, issued if classes else issued - infinite)

    def infinite(self, method: str) -> Floats:
        return self._of("infinite", method)

    def examples(self) -> Floats:
        """Return the row, the bounds and the label of one prediction of each bucket that has a label."""
        middles = (self.edges[:-1] + self.edges[1:]) / 2
        return np.column_stack([middles, self.timeline["example"]])[self.timeline["examples"] > 0].T

    def features(self) -> list[tuple[str, float | None, int | None]]:
        """Return each feature that has moved, by how much now, and the row of the last change to name it."""
        now = self.part["shifted_features"]
        named = {name: spell.start for spell in self.spells() for name in spell.change.get("features", ())}
        names = dict.fromkeys([*now, *sorted(named, key=lambda name: -named[name])])
        return [(name, now.get(name), named.get(name)) for name in names]

    def onsets(self) -> list[float]:
        """Return the rows at which the part's latest incidents began."""
        rows = (self._onset(each) for each in self.part["incidents"][-ONSETS:])
        return [row for row in rows if row is not None and self.edges[0] <= row <= self.end]

    def _onset(self, incident: Summary) -> float | None:
        # Each group counts its own rows, so only the time places an incident in all of them.
        if incident["since_row"] is not None and not (incident["since"] and self.part.get("group")):
            return float(incident["since_row"])
        rows, times = self._dated()
        if not (incident["since"] and len(rows)):
            return None
        # Of rows that share the time, as a batch does, this finds the first.
        since = datetime.fromisoformat(incident["since"]).timestamp()
        return float(np.interp(since - 1e-3, np.maximum.accumulate(times), rows))

    def _dated(self) -> tuple[Floats, Floats]:
        """Return the first row and its time, of each bucket that has a date."""
        times = self.timeline["time"]
        known = (times > _DATES[0]) & (times < _DATES[1])
        return self.edges[:-1][known], times[known]

    def time(self, row: float) -> datetime | None:
        """Return about when a row was predicted, if the rows say."""
        rows, times = self._dated()
        return datetime.fromtimestamp(np.interp(row, rows, times), UTC) if len(rows) else None

    def when(self, row: float) -> list[str]:
        """Return the day of a row, and its year or else, if the rows span only days, its time in UTC."""
        first, moment, last = (self.time(each) for each in (0, row, self.end))
        if not (first and moment and last):
            return []
        rest = f"{moment:%Y}" if abs(last - first).days >= 7 else f"{moment:%H:%M}"
        return [f"{moment.day} {moment:%b}", rest]

    def _of(self, name: str, method: str) -> Floats:
        return np.asarray(self.timeline[name][:, _place(method)])


class Snapshot(NamedTuple):
    """A monitor's summary, and the series of the parts that are drawn."""

    summary: Summary
    drawn: list[Series]


def capture(monitor: Monitor, most: int, wanted: str | None = None) -> Snapshot:
    """Copy the `most` worst parts of a monitor. The part with the title `wanted` goes first."""
    runtime = runtime_of(monitor)
    with runtime.lock:
        summary, flow = runtime.summary(), runtime.flow
        if flow is None:
            return Snapshot(summary, [])
        named = {flow.names(part.number): part for part in flow.router.parts()}
        parts = sorted(explanation.ranked(summary), key=lambda part: explanation.title(part) != wanted)
        drawn = [
            Series.of(part, flow, named[part.get("group"), part.get("model_version")])
            for part in parts[:most]
            if part["predictions"]
        ]
        return Snapshot(summary, drawn)


def _place(method: str) -> int:
    return {"baseline": BASELINE, "logged": SERVED_ALREADY}.get(method, OWN)


def _ratio(part: Floats, whole: Floats) -> Floats:
    return np.asarray(np.divide(part, whole, out=np.full(len(part), np.nan), where=whole > 0))
