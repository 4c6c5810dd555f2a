"""The residual as a share of the prediction."""

import numpy as np
from pydantic import Field

from cpmon.plugin import Floats, Ints, Options, interval_fit
from cpmon_scores.outputs import OutputScore


class RelativeOptions(Options):
    floor: float = Field(1e-12, gt=0)
    """The least divisor. Where predictions come near 0, set it to the size of the errors there."""


class Relative(OutputScore):
    """|y - prediction| / |prediction|, for errors that grow with the quantity, such as prices and durations.

    >>> import cpmon
    >>> monitor = cpmon.Monitor(method="split", score="relative")
    >>> _ = monitor.calibrate({"prediction": [8] * 19, "label": [10] * 19})
    >>> monitor.predict_one({"prediction": 100}).upper
    125.0
    """

    name = "relative"
    Options = RelativeOptions
    tasks = ("regression",)

    def fit(self, outputs: Floats, row: Ints) -> Floats:
        prediction = outputs[:, 0].copy()
        return interval_fit(prediction, prediction, np.maximum(np.abs(prediction), self.options.floor))
