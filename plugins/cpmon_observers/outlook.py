"""What the sets of the latest predictions are expected to miss.

It is the miss rate of recent labelled rows, plus how much riskier the trees find the predictions than those rows.
"""

import math
from typing import NamedTuple

import numpy as np

from cpmon.plugin import BASELINE, OWN, Array, Bools, Floats, Stateful, kernel, read_only
from cpmon_observers.samples import (
    EPOCH,
    KIND,
    MISSED,
    OF_CLASSES,
    PACE,
    PART,
    RISK,
    SIZE,
    STAMP,
    TIME,
    Sample,
)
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
_SLOW, _HURDLE = 0.3, 16.0
"""Cuts on noise cancel out over many predictions, unless those share the input's value, as with the day's weather.
So where successive rows differ by under this share of the usual gap, a cut must gain this much."""
_BELIEF = 1.0
"""The weight of the belief that misses go in proportion to a classifier's own idea of them."""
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
    chance_error: float
    """The part of `move_error` that comes from which predictions happen to have been made."""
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

    state = ("pace", "labelled", "predicted", "trees", "slope", "gaps", "slow", "spread")

    def __init__(self, features: int, classes: int, grouped: bool) -> None:
        width = features + 1 + (OF_CLASSES if classes > 1 else 1)
        self.pace = np.zeros(1, PACE)
        self.pace["needed"] = FEWEST
        self.labelled = Sample(min(_CELLS // width, _LABELS), width, labelled=True, grouped=grouped)
        self.predicted = Sample(_PREDICTIONS, width, labelled=False, grouped=grouped)
        self.trees, self.slope = Trees(), 0.0
        """`slope` is how far a classifier's own idea of a miss holds. It reaches beyond the labelled rows."""
        self.gaps, self.slow = np.zeros(0), np.zeros(0, np.bool_)
        """How far apart each input's values are in unrelated rows, and whether successive rows are far closer."""
        self._classes = classes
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
            if self._classes > 1 and kind == BASELINE:
                mean = inputs[:, -1].mean(dtype=np.float64)
                idea, prior = inputs[:, -1] - mean, min(missed.mean() / max(mean, 1e-9), 1.0)
                slope = ((idea * missed).sum() + _BELIEF * prior) / ((idea**2).sum() + _BELIEF)
                self.slope = float(np.clip(slope, 0, 1.25))
                missed -= self.slope * idea
            self.gaps = _gaps(inputs, len(inputs) * 3 // 8)
            self.slow = self._slow(inputs) | self._slow(self.predicted.inputs)
            hurdles: Floats = np.where(self.slow, _HURDLE, 0.0)
            if self.slope and self._classes > 2:
                # The slope speaks for the outputs, also where labelled rows are too few for trees.
                hurdles[-OF_CLASSES:] = _HURDLE
            self.trees.fit(inputs, missed, hurdles)
            for sample in (labelled, self.predicted):
                sample.set_risks(self._risks(sample.inputs))
        self.pace["unfitted"], self.pace["needed"] = 0, max(own.sum(), FEWEST)

    def _slow(self, inputs: Array) -> Bools:
        """Return which inputs change little from each of these rows to the next."""
        return _gaps(inputs[-_LATEST:], 1) < _SLOW * self.gaps * (len(inputs) >= FEWEST)

    def end_stretch(self) -> None:
        """Compare the predictions since the last look with as many before them. One large step counts for little."""
        facts, pace, spread = self.predicted.facts, self.pace[0], self.spread
        step = _step(facts, int(pace["unseen"]), float(pace["looked"]))
        pace["unseen"], pace["looked"] = 0, facts[-1, TIME]
        # Calibration rows are often shuffled, so that only the first predictions show which inputs are slow.
        if (
            len(self.gaps)
            and spread["looks"] < _PRIOR
            and (self._slow(self.predicted.inputs) > self.slow).any()
        ):
            self.pace["needed"] = 0
        if not math.isnan(step):
            spread["looks"] = min(spread["looks"] + 1, _MEMORY)
            step = min(step, 8 * self._dispersion())
            spread["dispersion"] += float(step - spread["dispersion"]) / spread["looks"]

    def rise(self) -> float:
        """Return roughly how much riskier the latest predictions are than the labelled rows, at little cost."""
        live, known = (
            self.predicted.facts[-_LATEST // 4 :, RISK],
            self.labelled.facts[-_RECENT_LABELS::4, RISK],
        )
        return float(live.sum() / max(len(live), 1) - known.sum() / max(len(known), 1))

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
        latest, (strange, doubt) = risks[-rows:], self.trees.doubts(inputs[-rows:])
        learned = (live[-rows:, RISK].mean() - risk) * (_LEFT if kind == OWN else 1.0)
        if self.slope:
            learned -= self.slope * (inputs[-rows:, -1].mean() - self.labelled.inputs[-labels:, -1].mean())
        # What a single bad week or a few rows have taught the trees may not come again.
        unsure = max(_OVERFIT * strange * variance, doubt * learned**2)
        chance_variance = dispersion * latest.var() / rows
        errors = math.sqrt(variance / labels), math.sqrt(chance_variance + unsure), math.sqrt(chance_variance)
        move = float(latest.mean() - doubt * learned)
        return Outlook(rows, level, move, *errors, risks, live, kind == OWN)

    def _dispersion(self) -> float:
        prior, looks = 2 + _ALIKE * _batch_size(self.predicted.facts), self.spread["looks"]
        return float(max((_PRIOR * prior + looks * self.spread["dispersion"]) / (_PRIOR + looks), 1.0))


@kernel
def _batch_size(facts: Floats) -> float:
    batches = 1
    for i in range(1, len(facts)):
        batches += facts[i, STAMP] != facts[i - 1, STAMP]
    return len(facts) / batches


@kernel
def _step(facts: Floats, unseen: int, looked: float) -> float:
    """Return the squared t statistic between the new rows' risks and as many before them, or NaN for too few.

    Those that a replay has sent late, and so are older than the time of the last look, are not new.
    """
    risks = facts[:, RISK].copy()
    rows = min(unseen, len(risks) - int(np.count_nonzero(facts[:, TIME] < looked)), len(risks) // 2)
    variance = risks.var()
    if 2 * rows < 3 * FEWEST or variance <= 0:
        return np.nan
    return float((risks[-rows:].mean() - risks[-2 * rows : -rows].mean()) ** 2 * rows / 2 / variance)


@kernel
def _gaps(inputs: Array, lag: int) -> Floats:
    """Return each input's mean distance between rows that are so far apart. Nulls add nothing."""
    total = np.zeros(inputs.shape[1])
    for i in range(lag, len(inputs)):
        for j in range(len(total)):
            gap = abs(float(inputs[i, j]) - inputs[i - lag, j])
            total[j] += gap if gap < np.inf else 0.0
    return total / max(len(inputs) - lag, 1)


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
