"""The observer of the model's ordinary figures, such as its mean error or its accuracy."""

import math
from typing import Any

import numpy as np

from cpmon.plugin import OWN, Calibration, Floats, Issued, Observer, Setup, hookimpl, prose

_RECENT, _POSITIVES, _KEPT = 1000, 100, 5000
"""Recent labels are so many, or as many more as hold so many of each of two classes, up to the last number."""
_POINTS, _FIRST_STEP = 48, 225.0
"""The timeline has at most so many steps. They span so many seconds or rows at first, and then ever twice as many."""
_OUTCOME, _OUTPUT, _TIME = range(3)
_MEANINGS = {
    "mae": "The mean absolute error",
    "bias": "The mean of the prediction less the label",
    "accuracy": "How often the likeliest class is right",
    "precision": "How often the positive class is right where it is the likelier one",
    "recall": "How often the positive class is the likelier one where it is right",
    "auc": "The chance that a positive row gets a higher probability than a negative one",
}


class Performance(Observer):
    """Reports the model's error or accuracy: on recent labels, at calibration, and over time. It always runs."""

    name = "performance"
    summary_keys = ("performance",)
    gauges = {
        f"{prefix}{key}": f"{meaning}, {when}."
        for key, meaning in _MEANINGS.items()
        for prefix, when in (("", "on recent labels"), ("calibration_", "at the latest calibration"))
    }
    state = {"latest": "_latest", "start": "_start", "steps": "_steps", "step": "_step", "dated": "_dated"}

    def __init__(self, setup: Setup, options: Any) -> None:
        super().__init__(setup, options)
        self._binary = len(setup.classes) == 2
        self._keys = [*_MEANINGS][2 : 6 if self._binary else 3] if setup.classify else [*_MEANINGS][:2]
        self._latest, self._start = np.zeros((3, 0)), np.full(len(self._keys), np.nan)
        """The newest labels of a fair sample, and the figures at calibration."""
        self._steps = np.zeros((1 + len(self._terms(np.zeros(0), np.zeros(0))), 0))
        """The number of each step of the timeline that has labels, above the sums of their `_terms`."""
        self._step, self._dated = _FIRST_STEP, False

    @hookimpl
    def restart(self, calibration: Calibration) -> None:
        if rows := calibration.rows:
            self._start = np.array(self._figures(*self._reduced(rows.label, rows.outputs)))

    @hookimpl
    def observe(self, issued: Issued) -> None:
        block, places = issued.block, np.flatnonzero(issued.evidence[:, OWN])
        if not len(places):
            return
        reduced, time = self._reduced(block.label[places], block.outputs.take(places, 0)), issued.time[places]
        latest = np.hstack([self._latest, [*reduced, time]])
        # A replay sends one group after the other.
        if (np.diff(latest[_TIME]) < 0).any() and not np.isnan(latest[_TIME]).any():
            latest = latest[:, np.argsort(latest[_TIME], kind="stable")]
        self._latest = latest[:, -(_KEPT if self._binary else _RECENT) :].copy()

        self._dated = self._dated if self._steps.size else not math.isnan(time[0])
        numbers = np.floor((time if self._dated else issued.made_at[places]) / self._step)
        runs = np.flatnonzero(np.diff(numbers, prepend=np.nan) != 0)
        with np.errstate(all="ignore"):
            sums = [np.add.reduceat(terms, runs, dtype=float) for terms in self._terms(*reduced)]
        steps = np.vstack([numbers[runs], *sums])
        self._steps = _summed(np.hstack([self._steps, steps]))
        while self._steps.shape[1] > _POINTS:
            self._steps[0] //= 2
            self._steps, self._step = _summed(self._steps), 2 * self._step

    def _reduced(self, label: Floats, outputs: Floats) -> tuple[Floats, Floats]:
        """Return the labels, and the prediction, the positive class's probability or else the likeliest class."""
        return label, outputs.argmax(axis=1).astype(float) if outputs.shape[1] > 2 else outputs[:, -1]

    def _recent(self, labels: Floats) -> Floats:
        count = _RECENT
        for wanted in (0, 1) if self._binary else ():
            back = np.flatnonzero(labels[_OUTCOME, ::-1] == wanted)
            count = max(count, back[_POSITIVES - 1] + 1 if len(back) >= _POSITIVES else _KEPT)
        return labels[:, -min(count, _KEPT) :]

    @np.errstate(all="ignore")
    def _terms(self, label: Floats, output: Floats) -> list[Any]:
        """Return for each label the terms whose sums give the figures. The first is 1."""
        if not self.setup.classify:
            return [np.ones(len(label)), np.abs(output - label), output - label]
        said, positive = output > 0.5, label == 1
        more = [said & positive, said, positive] if self._binary else []
        return [np.ones(len(label)), (said if self._binary else output) == label, *more]

    @np.errstate(all="ignore")
    def _ratios(self, sums: Floats) -> list[Any]:
        return (
            [sums[1] / sums[0], sums[2] / sums[3], sums[2] / sums[4]]
            if self._binary
            else [*sums[1:] / sums[0]]
        )

    @np.errstate(all="ignore")
    def _figures(self, label: Floats, output: Floats) -> list[float]:
        figures = self._ratios(np.sum(self._terms(label, output), axis=1))
        if self._binary:
            others, own = np.sort(output[label != 1]), output[label == 1]
            below = np.searchsorted(others, own, "left").sum() + np.searchsorted(others, own, "right").sum()
            figures.append(below / np.float64(2 * len(own) * len(others)))
        return figures

    def _named(self, figures: Any) -> dict[str, float | None]:
        """Sums that are taken in another order differ in their last digits, which are left out."""
        return {
            key: float(f"{x:.8g}") if math.isfinite(x) else None
            for key, x in zip(self._keys, figures, strict=False)
        }

    def report(self) -> dict[str, Any]:
        recent, start = self._recent(self._latest), self._named(self._start)
        if not recent.shape[1] and np.isnan(self._start).all():
            return {}
        now, points = self._named(self._figures(recent[_OUTCOME], recent[_OUTPUT])), []
        steps = np.vstack([self._steps[0] * self._step, self._steps[1], *self._ratios(self._steps[1:])])
        for first, labels, *figures in steps.T.tolist():
            place = {"time": prose.iso(first)} if self._dated else {"row": int(first)}
            points.append(place | {"labelled": int(labels)} | self._named(figures))
        found = now | {"labelled": recent.shape[1], "calibration": start, "timeline": points}
        positive = {"positive": self.setup.classes[1]} if self._binary else {}
        gauges = dict.fromkeys(self.gauges) | now | {f"calibration_{key}": x for key, x in start.items()}
        return gauges | {"performance": found | positive}


def _summed(steps: Floats) -> Floats:
    """Sum the columns that have the same first entry. One without is dropped."""
    numbers = np.unique(steps[0])
    places, numbers = np.searchsorted(numbers, steps[0]), numbers[~np.isnan(numbers)]
    return np.vstack([numbers, *(np.bincount(places, row)[: len(numbers)] for row in steps[1:])])
