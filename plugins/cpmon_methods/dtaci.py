"""Dynamically tuned adaptive conformal inference."""

import math
from typing import Annotated

import numpy as np
from pydantic import Field

from cpmon.plugin import (
    Array,
    Block,
    Floats,
    Guarantee,
    Ints,
    Method,
    Setup,
    SlidingOptions,
    hookimpl,
    scan,
)

_PROGRESS = np.dtype([(name, "f8") for name in ("row", "labels", "scores", "delay")])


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
    patience: float | None = Field(None, gt=0)
    """The label delay, in predictions, at which the steps are halved. Without it, they ignore the delay."""
    leeway: float | None = Field(None, ge=1)
    """Keeps each level within this factor of alpha, and its set finite if that of alpha is."""
    coarse: bool = False
    """With `leeway`, a pending row keeps each expert's level in one byte, and not exactly in eight."""


class DtACI(Method):
    """Runs ACI with several steps and issues their mean level, weighted by recent pinball loss.

    Each expert moves by its own miss. A late label is held against the levels that the experts had when it
    was issued. With late labels the paper's steps oscillate. `patience` and `leeway` depart from the paper
    to mend that.

    >>> import cpmon
    >>> monitor = cpmon.Monitor(method="dtaci")
    >>> _ = monitor.calibrate({"prediction": [0] * 19, "label": range(1, 20)})
    >>> _ = monitor.predict([{"prediction": 0, "label": 5}])
    >>> round(monitor.status()["details"]["dtaci"]["level"], 7)
    0.1031875

    Reference: Gibbs and Candès (2024), Conformal Inference for Online Prediction with Arbitrary
    Distribution Shifts.
    """

    name = "dtaci"
    reliable = True
    Options = DtACIOptions
    state = ("levels", "probabilities", "progress")
    guarantee = Guarantee(
        "None on coverage. On each stretch of `horizon` labels its pinball loss is near the best expert's.",
        "Labels arrive before the next prediction.",
    )

    def __init__(self, setup: Setup, options: DtACIOptions) -> None:
        super().__init__(setup, options)
        experts = len(options.gammas)
        self.levels, self.probabilities = np.full(experts, setup.alpha), np.full(experts, 1 / experts)
        self._gammas, self._losses = np.array(options.gammas), np.empty(experts)
        coarse = options.coarse and options.leeway
        self._issued = setup.column("levels", experts, np.uint8 if coarse else np.float64)
        grain = min(setup.alpha * coarse, 1) / 254 if coarse else 1.0
        self.progress = np.zeros(1, _PROGRESS)
        self._settings = (
            setup.alpha,
            options.eta or default_eta(setup.alpha, experts, options.horizon),
            1 / (2 * options.horizon) if options.sigma is None else options.sigma,
            options.patience or np.inf,
            options.leeway or np.inf,
            float(options.window or 0),
            grain,
            0.5 if coarse else 0.0,
        )

    def calibrate(self, block: Block, score: Floats) -> None:
        self.progress["scores"] = min(len(score), self.options.window or len(score))

    @hookimpl
    def level_update(self, block: Block, p_value: Floats) -> Floats:
        experts = self.levels, self.probabilities, self._gammas, self._losses, self._issued.values
        mean = np.zeros(len(p_value))
        _follow(*experts, self.progress, block.slot, block.row, p_value, mean, *self._settings)
        return mean

    def report(self) -> dict[str, float]:
        return {"level": float(self.levels @ self.probabilities)}


def default_eta(alpha: float, experts: int, horizon: int) -> float:
    return math.sqrt(3 * (math.log(2 * experts * horizon) + 1) / horizon) / (alpha * (1 - alpha))


@scan
def _follow(
    levels: Floats,
    probabilities: Floats,
    gammas: Floats,
    losses: Floats,
    issued: Array,
    progresses: Array,
    slot: Ints,
    row: Ints,
    p_value: Floats,
    mean: Floats,
    alpha: float,
    eta: float,
    sigma: float,
    patience: float,
    leeway: float,
    window: float,
    grain: float,
    rounding: float,
) -> None:
    progress = progresses[0]
    for i in range(len(slot)):
        if np.isnan(p_value[i]):
            progress["row"] = row[i]
            for j in range(len(levels)):
                issued[slot[i], j] = levels[j] / grain + rounding
                mean[i] += probabilities[j] * levels[j]
            continue
        progress["delay"] += (progress["row"] - row[i] - progress["delay"]) / min(progress["labels"] + 1, 100)
        progress["labels"] += 1
        progress["scores"] += progress["scores"] < window
        pace = 1 / (1 + progress["delay"] / patience)
        lowest, highest, least = -np.inf, np.inf, np.inf
        if leeway < np.inf:
            lowest = max(alpha / leeway, min(alpha, 1 / progress["scores"]))
            highest = min(alpha * leeway, (1 + alpha) / 2)
        for j in range(len(levels)):
            margin = p_value[i] - issued[slot[i], j] * grain
            losses[j] = alpha * margin - min(margin, 0.0)
            least = min(least, losses[j])
            levels[j] = min(max(levels[j] + pace * gammas[j] * (alpha - (margin <= 0)), lowest), highest)
        total = 0.0
        for j in range(len(levels)):
            # Taking off the least loss changes no ratio, and keeps a large eta from rounding all to 0.
            probabilities[j] = max(probabilities[j] * math.exp(-eta * (losses[j] - least)), 1e-300)
            total += probabilities[j]
        for j in range(len(levels)):
            probabilities[j] = (1 - sigma) * probabilities[j] / total + sigma / len(levels)
