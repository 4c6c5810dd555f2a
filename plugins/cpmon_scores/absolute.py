"""The absolute residual."""

import numpy as np

from cpmon.plugin import HIGH, LOW, SCALE, Block, Floats, Score, hookimpl, scan


class Absolute(Score):
    """|y - prediction|, which gives intervals of one width around the prediction."""

    name = "absolute"
    reliable = True
    tasks = ("regression",)
    pure = True

    @hookimpl
    def score(self, block: Block) -> Floats:
        fit = np.empty((len(block.outputs), 3))
        _centre(block.outputs, fit)
        return fit


@scan
def _centre(outputs: Floats, fit: Floats) -> None:
    for i in range(len(outputs)):
        fit[i, LOW], fit[i, HIGH], fit[i, SCALE] = outputs[i, 0], outputs[i, 0], 1.0
