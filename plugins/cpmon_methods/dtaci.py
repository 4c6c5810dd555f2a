"""Dynamically tuned adaptive conformal inference."""

import math
from typing import Annotated

import numpy as np
from pydantic import Field

from cpmon.plugin import Block, Floats, Guarantee, Ints, Method, Setup, SlidingOptions, hookimpl, kernel


class DtACIOptions(SlidingOptions):
    gammas: tuple[Annotated[float, Field(gt=0)], ...] = Field(
        tuple(0.001 * 2**i for i in range(8)), min_length=1
    )
    """The step of each expert."""
    horizon: int = Field(500, ge=1)
    """The length of the stretches on which it should do well, from which eta and sigma follow."""
    eta: float | None = Field(None, gt=0)
    """How strongly an expert's loss lowers its probability."""
    sigma: float | None = Field(None, ge=0, le=1)
    """The share of probability that is spread evenly at each label."""


class DtACI(Method):
    """Runs ACI with several steps and issues their mean level, weighted by recent pinball loss.

    Each expert moves by its own miss. A late label is held against the levels that the experts had when it
    was issued.

    >>> import cpmon
    >>> monitor = cpmon.Monitor(method="dtaci")
    >>> _ = monitor.calibrate({"prediction": [0] * 19, "label": range(1, 20)})
    >>> _ = monitor.predict([{"prediction": 0, "label": 5}])
    >>> round(monitor.status()["details"]["dtaci"]["level"], 7)
    0.1031875

    Reference: Gibbs and Candès (2024), Conformal Inference for Online Prediction with Arbitrary Distribution Shifts.
    """

    name = "dtaci"
    Options = DtACIOptions
    state = ("levels", "probabilities")
    guarantee = Guarantee(
        "None on coverage. On each stretch of `horizon` labels its pinball loss is near the best expert's.",
        "Labels arrive before the next prediction.",
    )

    def __init__(self, setup: Setup, options: DtACIOptions) -> None:
        super().__init__(setup, options)
        experts = len(options.gammas)
        self.levels, self.probabilities = np.full(experts, setup.alpha), np.full(experts, 1 / experts)
        self._issued = setup.column("levels", experts)
        self._gammas = np.array(options.gammas)
        self._eta = options.eta or default_eta(setup.alpha, experts, options.horizon)
        self._sigma = 1 / (2 * options.horizon) if options.sigma is None else options.sigma

    @hookimpl
    def level_update(self, block: Block, p_value: Floats) -> Floats:
        return _follow(
            self.levels,
            self.probabilities,
            self._issued.values,
            block.slot,
            p_value,
            self._gammas,
            self.setup.alpha,
            self._eta,
            self._sigma,
        )

    def report(self) -> dict[str, float]:
        return {"level": float(self.levels @ self.probabilities)}


def default_eta(alpha: float, experts: int, horizon: int) -> float:
    return math.sqrt(3 * (math.log(2 * experts * horizon) + 1) / horizon) / (alpha * (1 - alpha))


@kernel
def _follow(
    levels: Floats,
    probabilities: Floats,
    issued: Floats,
    slot: Ints,
    p_value: Floats,
    gammas: Floats,
    alpha: float,
    eta: float,
    sigma: float,
) -> Floats:
    mean, losses = np.zeros(len(slot)), np.empty(len(levels))
    for i in range(len(slot)):
        if np.isnan(p_value[i]):
            for j in range(len(levels)):
                issued[slot[i], j] = levels[j]
                mean[i] += probabilities[j] * levels[j]
            continue
        least = np.inf
        for j in range(len(levels)):
            margin = p_value[i] - issued[slot[i], j]
            losses[j] = alpha * margin - min(margin, 0.0)
            least = min(least, losses[j])
            levels[j] += gammas[j] * (alpha - (margin <= 0))
        total = 0.0
        for j in range(len(levels)):
            # Taking off the least loss changes no ratio, and keeps a large eta from rounding all to 0.
            probabilities[j] = max(probabilities[j] * math.exp(-eta * (losses[j] - least)), 1e-300)
            total += probabilities[j]
        for j in range(len(levels)):
            probabilities[j] = (1 - sigma) * probabilities[j] / total + sigma / len(levels)
    return mean
