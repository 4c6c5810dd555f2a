"""Adaptive prediction sets and their two refinements: scores that add up mass from the likeliest class down.

U is one uniform number per row, from the monitor's seed. Classes of equal probability share a score, as one
class with their joint mass and the last of their ranks, so the order of the columns changes nothing.
"""

import numpy as np
from pydantic import Field

from cpmon.plugin import Block, Floats, Ints, Options, Score, hookimpl, kernel, uniform


class APS(Score):
    """The mass of the classes ranked above y, plus U times that of y.

    If the probabilities are right, it covers hard and easy rows alike. A class of probability 0 scores 1.

    >>> import cpmon
    >>> monitor = cpmon.Monitor(method="split", score="aps")
    >>> row = {"p_cat": 0.5, "p_dog": 0.3, "p_eel": 0.2}
    >>> _ = monitor.calibrate([row | {"label": "dog"}] * 999)
    >>> monitor.predict_one({"p_cat": 0.1, "p_dog": 0.1, "p_eel": 0.8}).set
    ['eel']

    Reference: Romano, Sesia and Candès (2020), Classification with Valid and Adaptive Coverage.
    """

    name = "aps"
    tasks = ("classification",)
    pure = True

    @hookimpl
    def score(self, block: Block) -> Floats:
        return _fit(block, self.setup.seed)


class RAPSOptions(Options):
    penalty: float = Field(0.01, ge=0)
    """What each rank past `free_ranks` adds: the paper's lambda."""
    free_ranks: int = Field(5, ge=0, le=10**9)
    """How many of the likeliest classes bear no penalty: the paper's k."""


class RAPS(Score):
    """The APS score plus penalty * max(rank - free_ranks, 0), which keeps a long tail out of the set.

    Reference: Angelopoulos, Bates, Malik and Jordan (2021), Uncertainty Sets for Image Classifiers using
    Conformal Prediction.
    """

    name = "raps"
    Options = RAPSOptions
    tasks = ("classification",)
    pure = True

    @hookimpl
    def score(self, block: Block) -> Floats:
        return _fit(block, self.setup.seed, self.options.penalty, self.options.free_ranks)


class SAPSOptions(Options):
    rank_weight: float = Field(0.1, gt=0)
    """The mass that stands in for each probability but the largest: the paper's lambda."""


class SAPS(Score):
    """U * p_max for the likeliest class, and p_max + (rank - 2 + U) * rank_weight for the others.

    It trusts the order of the small probabilities, and not their values.

    Reference: Huang, Xi, Zhang, Yao, Qiu and Wei (2024), Conformal Prediction for Deep Classifier via
    Label Ranking.
    """

    name = "saps"
    Options = SAPSOptions
    tasks = ("classification",)
    pure = True

    @hookimpl
    def score(self, block: Block) -> Floats:
        return _fit(block, self.setup.seed, rank_weight=self.options.rank_weight)


def _fit(
    block: Block, seed: int, penalty: float = 0.0, free_ranks: int = 0, rank_weight: float = 0.0
) -> Floats:
    # NumPy sorts with vector instructions, which numba's sort lacks.
    ascending = block.outputs.argsort(axis=1)
    return _accumulate(block.outputs, ascending, block.row, seed, penalty, free_ranks, rank_weight)


@kernel
def _accumulate(
    outputs: Floats,
    ascending: Ints,
    row: Ints,
    seed: int,
    penalty: float,
    free_ranks: int,
    rank_weight: float,
) -> Floats:
    fit, classes = np.empty(outputs.shape), outputs.shape[1]
    for i in range(len(outputs)):
        chance, above, mass, first = uniform(seed, row[i]), 0.0, 0.0, 1
        for rank in range(1, classes + 1):
            p = outputs[i, ascending[i, classes - rank]]
            mass += rank_weight if rank_weight and rank > 1 else p
            if rank < classes and outputs[i, ascending[i, classes - rank - 1]] == p:
                continue
            score = above + chance * mass
            if not rank_weight:
                # Logged probabilities seldom sum to 1 exactly, which must not decide on an impossible class.
                score = (min(score, 1.0) if p > 0 else 1.0) + penalty * max(rank - free_ranks, 0)
            for tied in range(first, rank + 1):
                fit[i, ascending[i, classes - tied]] = score
            above, mass, first = above + mass, 0.0, rank + 1
    return fit
