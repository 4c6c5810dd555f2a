"""`weighted` as `auto` runs it: no row is heavy enough to make its set infinite, and noise is allowed for."""

from typing import Self

import numpy as np
import pydantic

from cpmon.plugin import Block, Floats, Setup, Weights, hookimpl
from cpmon_methods.density_ratio import DensityRatio
from cpmon_methods.weighted import Weighted, WeightedOptions


class TunedWeightedOptions(WeightedOptions):
    finite: bool = False
    """Whether to cap estimated weights at alpha / 2 of their sum, so that none makes its set infinite."""
    cautious: bool = False
    """Whether to allow for the noise that estimated weights add, while no labels enter the window."""

    @pydantic.model_validator(mode="after")
    def _estimated(self) -> Self:
        if self.ratio is not None and (self.finite or self.cautious):
            raise ValueError("finite and cautious are for an estimated ratio; drop them or ratio")
        return self


class TunedWeighted(Weighted):
    """Each score counts as much as its row's density ratio, and so does the test point.

    With `finite`, estimated weights are capped. With `cautious`, a `margin` is added to the weight of each
    test point, which lowers the level by as much as the weights raised the standard error of coverage.
    """

    Options = TunedWeightedOptions
    state = (*Weighted.state, "margin")

    def __init__(self, setup: Setup, options: TunedWeightedOptions) -> None:
        super().__init__(setup, options)
        self.margin = 0.0

    @hookimpl
    def weight(self, block: Block) -> Weights:
        weights = super().weight(block)
        if not self.margin:
            return weights
        return Weights(weights.test + self.margin * ~block.is_label, weights.calibration)

    def cap(self, weights: Floats) -> float:
        return _cap_at_share(weights, self.setup.alpha / 2) if self.options.finite else super().cap(weights)

    def refit(self, estimate: DensityRatio) -> Floats:
        unchecked = self.options.cautious and estimate.stands_still()
        weights, alpha = super().refit(estimate), self.setup.alpha
        noise = (alpha * (1 - alpha)) ** 0.5 * max(self.effective_size**-0.5 - len(weights) ** -0.5, 0.0)
        self.margin = float(min(noise, alpha / 4) * weights.sum()) if unchecked else 0.0
        return weights


def _cap_at_share(weights: Floats, share: float) -> float:
    """Return about the largest cap that is at most this share of the capped weights, or else their least."""
    cap = min(share * weights.sum(), weights.max())
    while (lower := share * np.minimum(weights, cap).sum()) < 0.95 * cap and cap > weights.min():
        cap = lower
    return float(max(cap, weights.min()))
