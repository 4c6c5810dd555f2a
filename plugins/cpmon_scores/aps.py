"""Adaptive prediction sets and their two refinements: scores that add up mass from the likeliest class down.

U is one uniform number per row, from the monitor's seed. Classes of equal probability share a score, as one
class with their joint mass and the last of their ranks, so the order of the columns changes nothing.
"""

import numpy as np
from pydantic import Field

from cpmon.plugin import Floats, Ints, Options, kernel, uniform
from cpmon_scores.outputs import OutputScore


class APS(OutputScore):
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

    def fit(self, outputs: Floats, row: Ints) -> Floats:
        return _fit(outputs, row, self.setup.seed)


class RAPSOptions(Options):
    penalty: float = Field(0.01, ge=0)
    """What each rank past `free_ranks` adds: the paper's lambda."""
    free_ranks: int = Field(5, ge=0, le=10**9)
    """How many of the likeliest classes bear no penalty: the paper's k."""


class RAPS(OutputScore):
    """The APS score plus penalty * max(rank - free_ranks, 0), which keeps a long tail out of the set.

    Reference: Angelopoulos, Bates, Malik and Jordan (2021), Uncertainty Sets for Image Classifiers using
    Conformal Prediction.
    """

    name = "raps"
    Options = RAPSOptions
    tasks = ("classification",)

    def fit(self, outputs: Floats, row: Ints) -> Floats:
        return _fit(outputs, row, self.setup.seed, self.options.penalty, self.options.free_ranks)


class SAPSOptions(Options):
    rank_weight: float = Field(0.1, gt=0)
    """The mass that stands in for each probability but the largest: the paper's lambda."""


class SAPS(OutputScore):
    """U * p_max for the likeliest class, and p_max + (rank - 2 + U) * rank_weight for the others.

    It trusts the order of the small probabilities, and not their values.

    Reference: Huang, Xi, Zhang, Yao, Qiu and Wei (2024), Conformal Prediction for Deep Classifier via
    Label Ranking.
    """

    name = "saps"
    Options = SAPSOptions
    tasks = ("classification",)

    def fit(self, outputs: Floats, row: Ints) -> Floats:
        return _fit(outputs, row, self.setup.seed, rank_weight=self.options.rank_weight)


def _fit(
    outputs: Floats, row: Ints, seed: int, penalty: float = 0.0, free_ranks: int = 0, rank_weight: float = 0.0
) -> Floats:
    # Each key carries its class in its last bits, so a plain sort does the work of argsort. That saves 29% of
    # the benchmark "`aps`, 100 classes" in tests/benchmarks/peers.py.
    mask = (1 << outputs.shape[1].bit_length()) - 1
    fit = np.empty(outputs.shape)
    keys = _keys(outputs, mask)
    keys.sort(axis=1)
    _accumulate(fit, keys, mask, row, seed, penalty, free_ranks, rank_weight)
    return fit


@kernel
def _keys(outputs: Floats, mask: int) -> Ints:
    """Return whole numbers in the order of the probabilities, of which they keep 11 digits or more."""
    keys = np.empty(outputs.shape, np.int64)
    for i in range(len(outputs)):
        for k in range(outputs.shape[1]):
            keys[i, k] = max(np.float64(outputs[i, k]).view(np.int64), np.int64(0)) & ~mask | k
    return keys


@kernel
def _accumulate(
    fit: Floats,
    keys: Ints,
    mask: int,
    row: Ints,
    seed: int,
    penalty: float,
    free_ranks: int,
    rank_weight: float,
) -> None:
    classes = keys.shape[1]
    # By rank: the probability, the mass above those that tie with it, and the mass down to it.
    p, above, through = np.empty(classes), np.empty(classes), np.empty(classes)
    for i in range(len(keys)):
        total = before = 0.0
        for k in range(classes):
            p[k] = np.int64(keys[i, classes - 1 - k] & ~mask).view(np.float64)
            before = before if k and p[k] == p[k - 1] else total
            total += rank_weight if rank_weight and k else p[k]
            above[k], through[k] = before, total

        chance, score, last = uniform(seed, row[i]), 0.0, -1.0
        for place in range(classes):
            j = classes - 1 - place
            if p[j] != last:
                last, score = p[j], above[j] + chance * (through[j] - above[j])
                if not rank_weight:
                    # Logged probabilities seldom sum to 1, which must not decide on an impossible class.
                    score = min(score, 1.0) if last > 0 else 1.0
                    score += penalty * max(classes - place - free_ranks, 0)
            fit[i, keys[i, place] & mask] = score
