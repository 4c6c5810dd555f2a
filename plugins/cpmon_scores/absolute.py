"""The absolute residual."""

import numpy as np

from cpmon.plugin import HIGH, LOW, SCALE, Block, Floats, Score, hookimpl, kernel


class Absolute(Score):
    """|y - prediction|, which gives intervals of one width around the prediction."""

    name = "absolute"
    tasks = ("regression",)
    pure = True

    @hookimpl
    def score(self, block: Block) -> Floats:
        return _centred(block.outputs)


@kernel
def _centred(outputs: Floats) -> Floats:
    fit = np.empty((len(outputs), 3))
    for i in range(len(outputs)):
        fit[i, LOW], fit[i, HIGH], fit[i, SCALE] = outputs[i, 0], outputs[i, 0], 1.0
    return fit
