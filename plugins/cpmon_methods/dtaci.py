"""Dynamically tuned adaptive conformal inference."""

import math
from typing import Annotated, ClassVar, NamedTuple

import numpy as np
from pydantic import Field

from cpmon.plugin import Block, Column, Floats, Guarantee, Ints, Method, Setup, SlidingOptions, hookimpl, scan
from cpmon_shared.kernels import Packed


class Rule(NamedTuple):
    """The constants of the update, by their names in the paper."""

    alpha: float
    eta: float
    sigma: float


class Experts(NamedTuple):
    """Each expert's step, its level, and its share in the level that is issued."""

    gammas: Floats
    levels: Floats
    probabilities: Floats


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

    Reference: Gibbs and Candès (2024), Conformal Inference for Online Prediction with Arbitrary
    Distribution Shifts.
    """

    name = "dtaci"
    Options: ClassVar[type[DtACIOptions]] = DtACIOptions
    state: ClassVar[tuple[str, ...]] = ("levels", "probabilities")
    guarantee = Guarantee(
        "None on coverage. On each stretch of `horizon` labels its pinball loss is near the best expert's.",
        "Labels arrive before the next prediction.",
    )

    def __init__(self, setup: Setup, options: DtACIOptions) -> None:
        super().__init__(setup, options)
        experts = len(options.gammas)
        self.levels, self.probabilities = np.full(experts, setup.alpha), np.full(experts, 1 / experts)
        self._gammas, self.issued = np.array(options.gammas), self.pending_levels()
        rule = Rule(
            alpha=setup.alpha,
            eta=options.eta or default_eta(setup.alpha, experts, options.horizon),
            sigma=1 / (2 * options.horizon) if options.sigma is None else options.sigma,
        )
        self.rule = tuple(rule)

    def pending_levels(self) -> Column:
        """Declare the column in which a prediction keeps the experts' levels until its label comes."""
        return self.setup.column("levels", len(self.levels))

    def experts(self) -> Packed:
        """Return the fields of `Experts`."""
        return self._gammas, self.levels, self.probabilities

    @hookimpl
    def level_update(self, block: Block, p_value: Floats) -> Floats:
        result = np.zeros(len(p_value))
        _follow(self.rule, self.experts(), self.issued.values, block.slot, p_value, result)
        return result

    def report(self) -> dict[str, float]:
        return {"level": float(self.levels @ self.probabilities)}


def default_eta(alpha: float, experts: int, horizon: int) -> float:
    return math.sqrt(3 * (math.log(2 * experts * horizon) + 1) / horizon) / (alpha * (1 - alpha))


@scan
def mean_level(experts: Experts) -> float:
    mean = 0.0
    for j in range(len(experts.levels)):
        mean += experts.probabilities[j] * experts.levels[j]
    return mean


@scan
def _pinball_loss(alpha: float, p_value: float, level: float) -> float:
    return alpha * (p_value - level) - min(p_value - level, 0.0)


@scan
def update(rule: Rule, experts: Experts, issued: Floats, p_value: float) -> None:
    """Learn from one label, whose p-value is the paper's beta. `issued` holds the levels at its prediction."""
    count, probabilities = len(issued), experts.probabilities
    # Taking off the least loss changes no ratio, and keeps a large eta from rounding all to 0.
    least, total = np.inf, 0.0
    for j in range(count):
        least = min(least, _pinball_loss(rule.alpha, p_value, issued[j]))
    for j in range(count):
        loss = _pinball_loss(rule.alpha, p_value, issued[j]) - least
        probabilities[j] = max(probabilities[j] * math.exp(-rule.eta * loss), 1e-300)
        total += probabilities[j]
    for j in range(count):
        probabilities[j] = (1 - rule.sigma) * probabilities[j] / total + rule.sigma / count
        miss = issued[j] >= p_value
        experts.levels[j] += experts.gammas[j] * (rule.alpha - miss)


@scan
def _follow(
    packed_rule: Packed, packed_experts: Packed, issued: Floats, slot: Ints, p_value: Floats, result: Floats
) -> None:
    rule, experts = Rule(*packed_rule), Experts(*packed_experts)
    for i in range(len(slot)):
        if np.isnan(p_value[i]):
            result[i] = mean_level(experts)
            for j, level in enumerate(experts.levels):
                issued[slot[i], j] = level
        else:
            update(rule, experts, issued[slot[i]], p_value[i])
