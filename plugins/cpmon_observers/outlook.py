"""What the sets of the latest predictions are expected to miss.

It is the miss rate of recent labelled rows, plus how much riskier the trees find the predictions than those rows.
"""

import math
from typing import NamedTuple

import numpy as np

from cpmon.plugin import BASELINE, OWN, Array, Bools, Floats, Stateful, kernel, read_only
from cpmon_observers.samples import EPOCH, KIND, MISSED, PACE, PART, RISK, SIZE, STAMP, Sample
from cpmon_shared.trees import Trees

FEWEST = 100
"""The labelled rows that an estimate takes, and the predictions that can show a change."""
_LATEST, _PREDICTIONS, _RECENT_LABELS = 1000, 2048, 4000
_LABELS, _CELLS = 8192, 2**18
"""The most labelled rows that are kept, and the most values of theirs."""
_CHANGE = 25.0
"""The squared t statistic at which the latest predictions, or labels, are taken apart from those before them."""
_OVERFIT = 4.0
"""All trees together vary about this much more than one."""
_UNSEEN = 0.25
"""The share of a move that the trees may have missed."""
_LEFT = 0.5
"""Sets that learn also react to moved inputs. About this share of a move is left, and it may be none or all."""
_ALIKE, _PRIOR, _MEMORY = 0.03, 2, 30
"""Until some looks have shown better, rows with one timestamp are taken to have this share of their risk in common."""
_TAIL = 1.5
"""The logarithm of the chance of a miss goes with this power of the set's size: between exponential and normal."""


class Outlook(NamedTuple):
    rows: int
    level: float
    """The miss rate of the recent labelled rows."""
    move: float
    """How much more the latest predictions are expected to miss."""
    level_error: float
    move_error: float
    risks: Floats
    """The same difference for each kept prediction."""
    facts: Floats
    reacts: bool

    def lasted(self) -> int:
        """Return how many of the latest predictions are best taken for moved ones."""
        return 1 + int(np.argmax(np.cumsum(self.risks[::-1] - self.move / 2)))

    @property
    def missed(self) -> float:
        return min(max(self.level + self.move, 0.0), 1.0)

    def bounds(self) -> tuple[float, float]:
        """Return the range of the miss rate. Trees find less than there is, so it leans the way of the move."""
        half, unseen = 1.96 * math.hypot(self.level_error, self.move_error), _UNSEEN * self.move
        half = math.hypot(half, self.move) if self.reacts else half
        least, most = self.missed - half + min(unseen, 0.0), self.missed + half + max(unseen, 0.0)
        return max(least, 0.0), min(most, 1.0)


class Risks(Stateful):
    """The kept rows of all parts, and the trees that say how likely each set is to miss."""

    state = ("pace", "labelled", "predicted", "trees", "slope", "spread")

    def __init__(self, width: int, classify: bool) -> None:
        self.pace = np.zeros(1, PACE)
        self.pace["needed"] = FEWEST
        self.labelled = Sample(min(_CELLS // width, _LABELS), width, labelled=True)
        self.predicted = Sample(_PREDICTIONS, width, labelled=False)
        self.trees, self.slope = Trees(), 0.0
        """`slope` is how far a classifier's own idea of a miss holds. It reaches beyond the labelled rows."""
        self._classify = classify
        self.spread = {"looks": 0, "dispersion": 0.0}
        """How many times more the mean risk has varied from look to look than that of independent rows would."""

    def add(self, sample: Sample, inputs: Array, facts: Floats) -> None:
        if len(facts):
            facts[:, RISK] = self._risks(inputs)
            sample.add(inputs, facts)

    def _risks(self, inputs: Array) -> Floats:
        risks = self.trees.predict(inputs)
        return risks + self.slope * inputs[:, -1] if self.slope else risks

    def fit(self, kind: int) -> None:
        """Fit the trees anew. The next fit follows when the labels have doubled, or have all been replaced."""
        labelled = self.labelled
        own = labelled.facts[:, KIND] == kind
        if own.sum() >= FEWEST:
            inputs, missed = read_only(labelled.inputs[own]), labelled.facts[own, MISSED].astype(np.float64)
            self.slope = 0.0
            if self._classify and kind == BASELINE:
                idea = inputs[:, -1] - inputs[:, -1].mean(dtype=np.float64)
                self.slope = float(np.clip((idea * missed).sum() / ((idea**2).sum() + 0.1), 0, 1.25))
                missed -= self.slope * idea
            self.trees.fit(inputs, missed)
            for sample in (labelled, self.predicted):
                sample.set_risks(self._risks(sample.inputs))
        self.pace["unfitted"], self.pace["needed"] = 0, max(own.sum(), FEWEST)

    def end_stretch(self) -> None:
        """Compare the predictions since the last look with as many before them. One large step counts for little."""
        risks, spread = self.predicted.facts[:, RISK], self.spread
        rows = min(int(self.pace["unseen"][0]), len(risks) // 2)
        self.pace["unseen"] = 0
        if len(risks) >= 2 * rows >= 3 * FEWEST and (variance := risks.var()) > 0:
            step = (risks[-rows:].mean() - risks[-2 * rows : -rows].mean()) ** 2 * rows / 2 / variance
            spread["looks"] = min(spread["looks"] + 1, _MEMORY)
            step = min(step, 8 * self._dispersion())
            spread["dispersion"] += float(step - spread["dispersion"]) / spread["looks"]

    def outlook(self, kind: int, most: int = _PREDICTIONS, parts: Bools | None = None) -> Outlook | None:
        """Judge at `most` so many of the latest predictions, or those of them that some `parts` have made.

        They are compared with the labels of their own calibration where that decides the sets, or sets parts apart.
        """
        live, inputs = self.predicted.facts[-most:], self.predicted.inputs[-most:]
        if parts is not None:
            own = parts[live[:, PART].astype(np.int64)]
            live, inputs = live[own], read_only(inputs[own])
        if len(live) < (1 if parts is None else FEWEST) or not len(self.trees.columns):
            return None
        known, epochs = self.labelled.facts, np.unique(live[-FEWEST:, EPOCH])
        found = _reference(known, kind, epochs[: None if kind == BASELINE or parts is not None else 0])
        if found[0] < FEWEST and parts is None:
            found = _reference(known, kind, epochs[:0])
        labels, level, risk, variance, low, high = found
        if labels < FEWEST:
            return None
        risks = (live[:, RISK] - risk) * (_LEFT if kind == OWN else 1.0)
        if kind == BASELINE and (beyond := live[:, SIZE] - live[:, SIZE].clip(low, high)).any():
            chance = (level + risks).clip(1e-3, 0.999)
            risks += chance ** np.exp(_TAIL * beyond.clip(-9, 9)) - chance
        dispersion = self._dispersion()
        rows = min(_unchanged(risks, live[:, STAMP].copy(), _CHANGE * dispersion), _LATEST)
        latest, strange = risks[-rows:], self.trees.strangeness(inputs[-rows:])
        move_variance = dispersion * latest.var() / rows + _OVERFIT * strange * variance
        errors = math.sqrt(variance / labels), math.sqrt(move_variance)
        return Outlook(rows, level, float(latest.mean()), *errors, risks, live, kind == OWN)

    def _dispersion(self) -> float:
        times, looks = self.predicted.facts[:, STAMP], self.spread["looks"]
        prior = 2 + _ALIKE * len(times) / (1 + np.count_nonzero(times[1:] != times[:-1]))
        return float(max((_PRIOR * prior + looks * self.spread["dispersion"]) / (_PRIOR + looks), 1.0))


@kernel
def _reference(known: Array, kind: int, epochs: Floats) -> tuple[int, float, float, float, float, float]:
    """Return the recent labelled rows' count, miss rate, mean risk and variance, and their least and greatest size.

    They are of these `epochs`, if any are named. The variance is one miss's, raised as far as misses come in runs.
    """
    rows, count, epoch, serves = np.empty(_RECENT_LABELS, np.int64), 0, np.nan, True
    for i in range(len(known) - 1, -1, -1):
        if len(epochs) and known[i, EPOCH] != epoch:
            epoch = known[i, EPOCH]
            serves = epochs[min(np.searchsorted(epochs, epoch), len(epochs) - 1)] == epoch
        if serves and count < len(rows) and known[i, KIND] == kind:
            rows[count] = i
            count += 1
    if count > _LATEST:
        missed = known[rows[:count][::-1], MISSED].astype(np.float64)
        count = max(_unchanged(missed, np.full(count, np.nan), _CHANGE), _LATEST)
    misses, risk, low, high, runs = 0.0, 0.0, np.inf, -np.inf, np.zeros(20)
    for k in range(count):
        row = known[rows[k]]
        misses, risk, low, high = (
            misses + row[MISSED],
            risk + row[RISK],
            min(low, row[SIZE]),
            max(high, row[SIZE]),
        )
        runs[k * len(runs) // count] += row[MISSED]
    rate, total = (misses + 1) / (count + 2), max(count, 1)
    return (
        count,
        misses / total,
        risk / total,
        max(rate * (1 - rate), runs.var() * len(runs) / total),
        low,
        high,
    )


@kernel
def _unchanged(risks: Floats, times: Floats, hurdle: float) -> int:
    """Return how many of the latest rows come after the last clear change, or else how many there are."""
    rows = len(risks)
    while True:
        rest = risks[len(risks) - rows :]
        best, most, mean, total = rows, hurdle * rest.var() + 1e-12, rest.mean(), 0.0
        for later in range(1, rows - FEWEST):
            total += risks[-later] - mean
            merit = total * total * rows / (later * (rows - later))
            if merit > most and later >= FEWEST and times[-later] != times[-later - 1]:
                best, most = later, merit
        if best == rows:
            return rows
        rows = best
