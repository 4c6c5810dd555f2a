"""Weighted conformal prediction, for covariate shift."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cpmon.plugin import Block, Floats, Guarantee, Method, MethodOptions, Need, Schema, Weights, Window, hookimpl

RATIO = "density ratio"


class WeightedOptions(MethodOptions):
    ratio: str | Callable[..., Any] | None = None
    """The ratio of the live to the calibration input density, up to a constant: a column's name, or a
    function of a Polars frame of rows. Without it, the ratio is estimated from the features."""


class Weighted(Method):
    """Each score counts as much as its row's density ratio, and so does the test point.

    Reference: Tibshirani, Barber, Candès and Ramdas (2019), Conformal Prediction Under Covariate Shift.
    """

    name = "weighted"
    Options = WeightedOptions
    state = ("initial",)
    guarantee = Guarantee(
        "Coverage is at least 1 - alpha.",
        "Rows are independent, the label given the inputs is unchanged, and the density ratio is exact.",
    )

    @classmethod
    def needs(cls, options: WeightedOptions, schema: Schema) -> list[Need]:
        ratio = options.ratio
        if callable(ratio):
            return [Need(RATIO, low=0, high=np.inf, derive=lambda rows: {RATIO: ratio(rows)})]
        return [Need(ratio, "the density ratio of each row", low=0, high=np.inf)] if ratio else []

    def calibrate(self, block: Block, score: Floats) -> None:
        self.initial = self._ratio(block)[-(self.options.window or len(block)) :]

    @hookimpl
    def weight(self, block: Block, window: Window) -> Weights:
        return Weights(self._ratio(block), self.initial if block.start == 0 else None)

    def _ratio(self, block: Block) -> Floats:
        ratio = self.options.ratio
        if ratio is None:
            return np.ones(len(block))
        return block.columns[:, self.setup.index(RATIO if callable(ratio) else ratio)].copy()
