"""A candidate: the methods that turn one score into thresholds, and their window."""

from dataclasses import replace
from fractions import Fraction

import numpy as np

from cpmon.engine.block import Block
from cpmon.engine.jit import Bools, Floats, read_only, scan
from cpmon.engine.quantiles import LOOKBACK, scores_needed
from cpmon.engine.state import Stateful
from cpmon.engine.window import Weights, Window
from cpmon.errors import blame, guarded
from cpmon.plugin.adjusters import Adjuster
from cpmon.plugin.hosting import Pacer, build, floats, register, sole
from cpmon.plugin.kinds import Guarantee, Setup
from cpmon.plugin.recipe import HOOKS, CandidateSpec

_ARRAYS = (np.ndarray, list)
Issue = tuple[Floats, Floats, Bools | None]
"""A candidate's fits and thresholds, and which of those are pooled ones for want of a segment's own."""


@scan
def _numbers(corrected: Floats, before: Floats) -> bool:
    """Whether every event that had a threshold still has. `corrected` has one, or one for each class, per event."""
    usable, width = True, len(corrected) // len(before)
    for i in range(len(before)):
        for k in range(width):
            usable &= np.isnan(before[i]) or not np.isnan(corrected[i * width + k])
    return usable


@scan
def _weighable(weights: Floats) -> bool:
    usable = True
    for weight in weights:
        usable &= weight >= 0
    return usable


def adjusted(adjuster: Adjuster, block: Block, fit: Floats, threshold: Floats) -> Floats:
    """Return the thresholds as a policy's adjuster has moved them."""
    try:
        moved = floats(adjuster.run(block, fit, read_only(threshold)), threshold.shape)
        if not _numbers(moved, threshold):
            raise ValueError("it returned NaN for a prediction")
        return moved
    except Exception as error:
        blame(adjuster.name, "run", error)


def by_class(fit: Floats, own: Floats, common: Floats) -> Issue:
    """Express a threshold for each class as one `common` threshold, by shifting each class's score by the gap.

    With more than two classes, gaps below 1 are scaled too. Widening shrinks a threshold's distance from 1 by a
    factor, and must do so for each class: the common threshold's step would take a high one past every score.
    """
    threshold = np.where(np.isfinite(common), common, 0.0)[:, None]
    with np.errstate(invalid="ignore", divide="ignore"):
        gap = fit - own
        if fit.shape[1] > 2:
            gap *= np.where((own < 1) & (threshold < 1) & np.isfinite(own), (1 - threshold) / (1 - own), 1.0)
        shifted = threshold + np.nan_to_num(gap, posinf=1e300, neginf=-1e300)
    inside, outside = np.minimum(shifted, threshold), np.maximum(shifted, np.nextafter(threshold, np.inf))
    threshold = np.where((own == np.inf).all(axis=1), np.inf, threshold[:, 0])
    return read_only(np.where(fit <= own, inside, outside)), threshold, None


def highest(own: Floats) -> Floats:
    """Return each event's threshold or, if it has one for each class, the highest that is finite."""
    return own if own.ndim == 1 else np.where(np.isfinite(own), own, -np.inf).max(axis=1)


class Candidate(Stateful):
    state = {"plugins": "plugins", "window": "window", "pacer": "pacer"}

    def __init__(self, spec: CandidateSpec, setup: Setup) -> None:
        self.name, self.why = spec.name, spec.why
        self.plugins = [build(method, replace(setup, window=spec.window)) for method in spec.methods]
        relay = register(
            HOOKS, [(plugin, method.hooks) for plugin, method in zip(self.plugins, spec.methods, strict=True)]
        )
        self._providers = {hook: method.plugin for method in spec.methods for hook in method.hooks}
        self._weight, self._level, self._correction = (sole(getattr(relay, hook)) for hook in HOOKS)
        # P-values are costly, and a hook that does not take them cannot tell that there are none.
        self._feedback = any("p_value" in each.argnames for each in relay.level_update.get_hookimpls())
        self._skips = spec.idles and not self._feedback
        corrector = self._providers.get("threshold_correction")
        self.class_thresholds = bool(setup.classify and corrector and corrector.class_thresholds)
        self._alpha = Fraction(repr(setup.alpha))
        kept = any(guarded(each.name, each.uses_window_features, each.options) for each in self.plugins)
        declare = setup.column if self._feedback else None
        self.window = Window(
            spec.window, setup.classify, kept * len(setup.features), bool(self._weight), declare
        )
        self.pacer = Pacer(self.plugins, LOOKBACK) if self._feedback else Pacer(self.plugins)

    def calibrate(self, block: Block, score: Floats) -> None:
        self.window.fill(block, score)
        for plugin in self.plugins:
            guarded(plugin.name, plugin.calibrate, block, read_only(score))

    def run(self, block: Block, fit: Floats, score: Floats, wanted: Bools | None) -> Issue:
        """Return the threshold of each prediction. A candidate that idles may leave those not `wanted` NaN."""
        threshold = self.thresholds(block, fit, score, wanted)
        return (
            by_class(fit, threshold, highest(threshold)) if self.class_thresholds else (fit, threshold, None)
        )

    def thresholds(self, block: Block, fit: Floats, score: Floats, wanted: Bools | None) -> Floats:
        """Call the hooks in their order. With `class_thresholds` the result has a column for each class."""
        if self.pacer.takes_whole(block):
            return self._thresholds(block, fit, score, wanted)
        return self.pacer.run(self._thresholds, block, fit, score, wanted)

    def _thresholds(self, block: Block, fit: Floats, score: Floats, wanted: Bools | None) -> Floats:
        window, weights, hook = self.window, None, "weight"
        try:
            if self._weight is not None:
                weights = self._checked(self._weight(block, score, window), block)
            weighting = window.prepare(block, weights)

            level: Fraction | Floats = self._alpha
            if self._level is not None:
                hook = "level_update"
                p_value = window.p_values(block, fit, score, weighting) if self._feedback else None
                asked = self._level(block, p_value, score, window)
                if isinstance(asked, _ARRAYS):
                    level = floats(asked, score.shape)
                else:
                    level = asked if isinstance(asked, Fraction) else Fraction(repr(float(asked)))
            threshold, usable = window.advance(
                block, score, level, weighting, wanted if self._skips else None
            )

            if usable and self._correction is not None:
                hook, before, window.advanced = "threshold_correction", read_only(threshold), True
                moved, window.advanced = self._correction(block, before, score, fit, window), False
                threshold = floats(moved, fit.shape if self.class_thresholds else score.shape)
                usable = _numbers(threshold.ravel(), before)
            if not usable:
                raise ValueError("it returned NaN for a prediction")
            return threshold
        except Exception as error:
            blame(self._providers[hook].name if hook in self._providers else self.name, hook, error)

    def _checked(self, weights: Weights, block: Block) -> Weights:
        test, calibration, mix, decay, scores = weights
        test = floats(test, block.slot.shape)
        usable = _weighable(test) and 0 < decay <= 1
        if scores is not None and (self.window.slides or np.isnan(scores).any()):
            raise ValueError("it replaced the scores with NaN, or those of a sliding window; set no window")
        mix = None if mix is None or calibration is None else floats(mix, (len(block), mix.shape[-1]))
        if calibration is not None:
            size = self.window.size if scores is None else len(scores)
            calibration = floats(calibration, (size,) if mix is None else (size, mix.shape[1]))
            usable &= _weighable(calibration.ravel()) and (mix is None or _weighable(mix.ravel()))
        if not usable:
            raise ValueError("it returned a weight that is negative or NaN, or a decay outside (0, 1]")
        return Weights(test, calibration, mix, float(decay), scores)

    def needed(self) -> int:
        """Return how many equally weighted scores a finite set takes."""
        level = self.window.constant_level or self._alpha
        return scores_needed(level) if level > 0 else 0

    def shortfall(self) -> int | None:
        """Return that number if the window holds fewer."""
        return self.needed() if self.window.size < self.needed() else None

    def lacking(self) -> dict[int, int]:
        """Return how many more scores each class needs for a finite threshold of its own."""
        return {}

    def sharing(self) -> list[list[int]]:
        """Return the clusters of classes that share a threshold, though each is to have its own."""
        return []

    def scoped(self, promise: Guarantee, overall: bool) -> Guarantee:
        """Add for which classes a promise holds. One that is `overall` is a policy's, and never holds for each."""
        return promise

    def promise(self) -> Guarantee:
        if len(self.plugins) == 1 and ":" not in self.name:
            return self.plugins[0].promise()
        return Guarantee("None: the guarantees of its parts need not survive their composition.", "")
