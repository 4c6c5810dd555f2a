"""Which classes have grown, among the latest predictions and labels. It explains a regime, and never sets one."""

import math

import numpy as np
from scipy.special import xlogy

from cpmon.plugin import Block, Floats, Ints, Stateful

SPANS = (64, 256, 1024)
"""The numbers of latest rows that are looked at, since it is not known when a change began."""
_BAR = math.log(len(SPANS) / 0.005)
"""The log-likelihood ratio that names a class, less the logarithm of their number."""
_LOW_BAR = 2.5
"""The same where the mix is known to have changed, and the question is only which classes lead."""
_LEAST_GROWTH = 1.25

Grown = dict[int, tuple[float, float]]
"""Classes, the clearest first, with their share of the calibration rows and of the latest ones."""


class Mix(Stateful):
    """The classes of the calibration rows, counted, and those of the latest rows."""

    state = ("usual", "latest")

    def __init__(self) -> None:
        self.usual, self.latest = np.zeros(0, np.int64), np.zeros(0, np.int16)

    def fit(self, classes: Ints, count: int) -> None:
        self.usual = np.bincount(classes[classes >= 0], minlength=count)

    def add(self, classes: Ints) -> None:
        if len(classes):
            self.latest = np.concatenate([self.latest, classes.astype(np.int16)])[-SPANS[-1] :]

    def grown(self, changed: bool = False) -> Grown:
        """Return the classes that surely grew or, if the mix is known to have `changed`, those that seem to."""
        found: dict[int, tuple[float, float, float]] = {}
        for span in SPANS if self.usual.any() else ():
            latest = self.latest[-span:]
            if not (now := np.bincount(latest[latest >= 0], minlength=len(self.usual))).any():
                continue
            ratio = _fit(self.usual) + _fit(now) - _fit(self.usual + now)
            before, after = self.usual / self.usual.sum(), now / now.sum()
            named = (ratio > (_LOW_BAR if changed else _BAR + math.log(len(now)))) & (
                after > _LEAST_GROWTH * before
            )
            for k in np.flatnonzero(named).tolist():
                found[k] = max(found.get(k, (0.0, 0.0, 0.0)), (ratio[k], float(before[k]), float(after[k])))
        return {k: found[k][1:] for k in sorted(found, key=found.__getitem__, reverse=True)}


def _fit(counts: Ints) -> Floats:
    """Return the log-likelihood of each class against the rest, at its own share."""
    total = counts.sum()
    return np.asarray(xlogy(counts, counts / total) + xlogy(total - counts, 1 - counts / total))


class Mixes(Stateful):
    """The mix of the predictions' top classes, and that of the labels."""

    state = ("predictions", "labels")

    def __init__(self) -> None:
        self.predictions, self.labels = Mix(), Mix()

    def calibrate(self, block: Block) -> None:
        self.predictions.fit(block.outputs.argmax(axis=1), block.outputs.shape[1])
        self.labels.fit(block.label.astype(np.int64), block.outputs.shape[1])

    def add(self, block: Block, events: slice) -> None:
        is_label = block.is_label[events]
        self.predictions.add(block.outputs[events].argmax(axis=1)[~is_label])
        self.labels.add(block.label[events][is_label].astype(np.int64))

    def grown(self) -> tuple[str, Grown]:
        """Return the rows that show more classes to have grown, and those classes."""
        seen = ("labels", self.labels.grown()), ("predictions", self.predictions.grown())
        return max(seen, key=lambda each: len(each[1]))
