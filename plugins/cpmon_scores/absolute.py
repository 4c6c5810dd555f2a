"""The absolute residual."""

import numpy as np

from cpmon.plugin import HIGH, LOW, SCALE, Floats, Ints, scan
from cpmon_scores.outputs import OutputScore


class Absolute(OutputScore):
    """|y - prediction|, which gives intervals of one width around the prediction."""

    name = "absolute"
    tasks = ("regression",)

    def fit(self, outputs: Floats, row: Ints) -> Floats:
        fit = np.empty((len(outputs), 3))
        _centre(outputs, fit)
        return fit


@scan
def _centre(outputs: Floats, fit: Floats) -> None:
    for i in range(len(outputs)):
        fit[i, LOW], fit[i, HIGH], fit[i, SCALE] = outputs[i, 0], outputs[i, 0], 1.0
