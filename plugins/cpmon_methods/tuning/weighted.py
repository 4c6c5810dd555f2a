"""`weighted` as `auto` runs it: no row is heavy enough to make its set infinite, and noise is allowed for."""

from typing import Any, Self

import numpy as np
import pydantic

from cpmon.plugin import Array, Block, Bools, Floats, Setup, Weights, Window, hookimpl
from cpmon_methods.density_ratio import DensityRatio
from cpmon_methods.tuning.shortfall import Shortfall
from cpmon_methods.weighted import Weighted, WeightedOptions
from cpmon_shared import watched


class TunedWeightedOptions(WeightedOptions):
    finite: bool = False
    """Whether to cap estimated weights at alpha / 2 of their sum, so that none makes its set infinite."""
    cautious: bool = False
    """Whether to allow for the noise that estimated weights add, while no labels enter the window."""
    joint: bool = False
    """Whether to match the model's output too and, while labels are late, allow for hard combinations of inputs."""

    @pydantic.model_validator(mode="after")
    def _estimated(self) -> Self:
        if self.ratio is not None and (self.finite or self.cautious):
            raise ValueError("finite and cautious are for an estimated ratio; drop them or ratio")
        if self.joint and (self.ratio is not None or self.target is not None):
            raise ValueError(
                "joint is for a ratio that follows the predicted rows; drop it, or ratio and target"
            )
        return self


class TunedWeighted(Weighted):
    """Each score counts as much as its row's density ratio, and so does the test point.

    With `finite`, estimated weights are capped. With `cautious`, a `margin` is added to the weight of each
    test point, which lowers the level by as much as the weights raised the standard error of coverage. With
    `joint`, the margin also makes up for the `Shortfall`.
    """

    Options = TunedWeightedOptions
    state = (*Weighted.state, "margin", "shortfall")

    def __init__(self, setup: Setup, options: TunedWeightedOptions) -> None:
        super().__init__(setup, options)
        self.margin, self.shortfall = 0.0, Shortfall()
        self._window: Window | None = None
        """That of the running hook. Its scores are in step with the ratio's rows only until the block is weighed."""

    def restore(self, saved: dict[str, Any]) -> None:
        """Release 0.1.0 had no shortfall. Its ratio goes on without the outputs, which are the last columns."""
        super().restore({"shortfall": Shortfall().export()} | saved)

    def inputs(self, block: Block) -> Array:
        return watched.values(block) if self.options.joint else super().inputs(block)

    def categorical(self) -> Bools:
        return watched.described(self.setup)[1] if self.options.joint else super().categorical()

    @hookimpl
    def weight(self, block: Block, window: Window) -> Weights:  # type: ignore[override]
        self._window = window
        weights = super().weight(block)
        if self.shortfall.rounds and self.estimate:
            self.shortfall.see(self.estimate, self.inputs(block)[~block.is_label])
        if not self.margin:
            return weights
        return Weights(weights.test + self.margin * ~block.is_label, weights.calibration)

    def cap(self, weights: Floats) -> float:
        return _cap_at_share(weights, self.setup.alpha / 2) if self.options.finite else super().cap(weights)

    def refit(self, estimate: DensityRatio) -> Floats:
        unchecked = self.options.cautious and estimate.stands_still()
        self.shortfall.count(estimate.taken, int(estimate.entered[0]) - estimate.fitted)
        weights, alpha = super().refit(estimate), self.setup.alpha
        noise = (alpha * (1 - alpha)) ** 0.5 * max(self.effective_size**-0.5 - len(weights) ** -0.5, 0.0)
        self.margin = float(min(noise, alpha / 4) * weights.sum()) if unchecked else 0.0
        if self.options.joint and self._window:
            self.shortfall.refit(estimate, self._window.scores, weights, alpha)
            # The level falls by the factor by which misses are expected to rise, but to no less than half.
            short, total = max(self.shortfall.value, 0.0), float(weights.sum())
            self.margin = min(self.margin + alpha * short / (alpha + short) * total, alpha / 2 * total)
        return weights


def _cap_at_share(weights: Floats, share: float) -> float:
    """Return about the largest cap that is at most this share of the capped weights, or else their least."""
    cap = min(share * weights.sum(), weights.max())
    while (lower := share * np.minimum(weights, cap).sum()) < 0.95 * cap and cap > weights.min():
        cap = lower
    return float(max(cap, weights.min()))
