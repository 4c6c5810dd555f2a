"""Conformal prediction under label shift."""

from typing import Any

import numpy as np
from pydantic import Field, NonNegativeFloat

from cpmon.plugin import (
    Block,
    Floats,
    Guarantee,
    InputError,
    Method,
    Options,
    Setup,
    Window,
    hookimpl,
    read_only,
)
from cpmon_methods import refits

MOST_ESTIMATED = 2000
"""The most classes whose ratios are estimated, which takes a matrix of their number squared."""
_SPREAD = 2.0
"""How far from 1 a ratio is expected to lie before any output is seen."""
_SHOWN = 10


class LabelShiftOptions(Options):
    ratios: dict[str | int, NonNegativeFloat] | list[NonNegativeFloat] | None = None
    """Each class's share of live rows over its share of the calibration rows: by name, with 1 for those left out,
    or in the order of the classes. By default they are estimated."""
    memory: int = Field(2000, ge=refits.EVERY)
    """About how many of the latest predictions the estimate rests on."""


class LabelShift(Method):
    """Weighs each calibration row by the ratio of its class, and the test point by that of the class that is tried.

    So each class has a threshold of its own. Unless they are given, the ratios w are estimated without labels:
    the mean output is C w, where C[j, k] is the calibration rows' mean of p_j if the label is k, and else 0. That
    holds whether or not the probabilities are calibrated. It is solved by least squares that lean towards w = 1,
    as far as the mean is uncertain or the classes look alike.

    Nine scores hold 0.9 of all weight beside a test point of weight 1, and too little beside one of 2:

    >>> import cpmon
    >>> monitor = cpmon.Monitor(method="label_shift", options={"ratios": {"b": 2}})
    >>> _ = monitor.calibrate([{"p_a": 0.8, "p_b": 0.1, "p_c": 0.1, "label": "a"}] * 9)
    >>> monitor.predict_one({"p_a": 0.9, "p_b": 0.0, "p_c": 0.1}).set
    ['a', 'b']

    References: Podkopaev and Ramdas (2021), Distribution-free uncertainty quantification for classification
    under label shift. Lipton, Wang and Smola (2018), Detecting and Correcting for Label Shift with Black Box
    Predictors.
    """

    name, tasks, Options = "label_shift", ("classification",), LabelShiftOptions
    class_thresholds = True
    guarantee = Guarantee(
        "Coverage is at least 1 - alpha.",
        "Only the shares of the classes change, by the given ratios, and not what the rows of a class look like.",
    )
    state = ("ratios", "thresholds", "usual", "gain", "total", "count")

    def __init__(self, setup: Setup, options: LabelShiftOptions) -> None:
        super().__init__(setup, options)
        count, self._estimates = len(setup.classes), options.ratios is None
        if self._estimates and count > MOST_ESTIMATED:
            raise InputError(
                f"label_shift: give ratios, since there are more than {MOST_ESTIMATED:,} classes"
            )
        self.ratios = np.ones(count) if options.ratios is None else _in_order(options.ratios, setup.classes)
        self.thresholds = np.zeros(0)
        self.usual, self.gain = np.zeros(count), np.zeros((0, count))
        """The calibration rows' mean output, and the matrix that turns a move away from it into one of the ratios."""
        self.total, self.count = np.zeros(count), 0.0
        """The sum and the number of the predictions' outputs, in which the old ones have faded."""

    def calibrate(self, block: Block, score: Floats) -> None:
        known = block.label >= 0
        if not self._estimates or np.count_nonzero(known) < 2:
            return
        outputs, label = block.outputs[known], block.label[known].astype(np.int64)
        rows, sums = len(label), np.zeros((len(self.ratios),) * 2)
        np.add.at(sums, label, outputs)
        self.usual = outputs.mean(axis=0)
        within = outputs - sums[label] / np.bincount(label)[label, None]
        noise = np.cov(outputs.T) / self.options.memory + within.T @ within / rows**2
        joint = _SPREAD * sums.T / rows
        self.gain = read_only(_SPREAD * joint.T @ np.linalg.pinv(joint @ joint.T + noise, hermitian=True))

    def span(self, block: Block) -> int:
        return refits.span(block) if self._estimates else len(block)

    @hookimpl
    def threshold_correction(self, block: Block, window: Window) -> Floats:
        if len(self.gain):
            if refits.due(block) and self.count:
                self._estimate()
            outputs = block.outputs[~block.is_label]
            # Adding row after row keeps the sum the same however the rows are cut.
            self.total = np.cumsum(np.vstack([self.total, outputs]), axis=0)[-1].copy()
            self.count += len(outputs)
        if not len(self.thresholds):
            self.thresholds = class_thresholds(window.scores, window.labels, self.ratios, self.setup.alpha)
        return np.tile(self.thresholds, (len(block), 1))

    def _estimate(self) -> None:
        ratios = 1 + self.gain @ (self.total / self.count - self.usual)
        self.ratios, self.thresholds = np.maximum(ratios, 0), np.zeros(0)
        if self.count > self.options.memory:
            self.total = self.total * (self.options.memory / self.count)
            self.count = float(self.options.memory)

    def promise(self) -> Guarantee:
        if not self._estimates:
            return self.guarantee
        return Guarantee(
            "None, since the ratios are estimated: coverage nears 1 - alpha as they near the true ones.",
            "Only the shares of the classes change, and the model's outputs tell the classes apart.",
        )

    def report(self) -> dict[str, Any]:
        highest = np.argsort(-self.ratios, kind="stable")[:_SHOWN].tolist()
        return {"ratios": {self.setup.classes[k]: round(float(self.ratios[k]), 3) for k in highest}}


def class_thresholds(scores: Floats, labels: Floats, ratios: Floats, alpha: float) -> Floats:
    """Return `weighted_quantile` with each class's ratio as the test weight, from one sort.

    A label that is none of the classes weighs 1.
    """
    order = np.argsort(scores, kind="stable")
    held = np.cumsum(np.append(ratios, 1.0)[np.nan_to_num(labels[order], nan=-1).astype(np.int64)])
    if not len(held) or not held[-1]:
        return np.full(len(ratios), np.inf)
    wanted = (1 - alpha) * (held[-1] + ratios) * (1 - 1e-12)
    return np.asarray(np.append(scores[order], np.inf)[np.searchsorted(held, wanted)])


def _in_order(ratios: dict[str | int, float] | list[float], classes: tuple[str, ...]) -> Floats:
    if isinstance(ratios, list):
        if len(ratios) != len(classes):
            raise InputError(f"label_shift: there are {len(classes)} classes, but {len(ratios)} ratios")
        return np.array(ratios, np.float64)
    named = {str(name): ratio for name, ratio in ratios.items()}
    if unknown := [name for name in named if name not in classes]:
        raise InputError(
            f"label_shift: ratios names {unknown[0]!r}, which is none of the classes, such as {classes[0]!r}"
        )
    return np.array([named.get(name, 1.0) for name in classes], np.float64)
