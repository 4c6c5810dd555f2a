"""Live plugins behind their hooks: a scorer, and a candidate that turns its scores into thresholds."""

from fractions import Fraction

import numpy as np

from cpmon.engine.block import Block
from cpmon.engine.jit import Bools, Floats, direct, scan
from cpmon.engine.quantiles import ISSUE, REACH, WEIGHTED_ISSUE, scores_needed
from cpmon.engine.sets import as_issued, label_scores
from cpmon.engine.state import Stateful
from cpmon.engine.window import Weights, Window
from cpmon.errors import blame, guarded
from cpmon.plugin.hosting import Pacer, build, floats, register
from cpmon.plugin.kinds import Guarantee, Score, Setup
from cpmon.plugin.recipe import HOOKS, Blend, Part

_ARRAYS = (np.ndarray, list)
Issue = tuple[Floats, Floats, Bools | None]
"""A candidate's fits and thresholds, and which of those are pooled ones for want of a segment's own."""


@scan
def _numbers(corrected: Floats, before: Floats) -> bool:
    usable = True
    for i in range(len(before)):
        usable &= np.isnan(before[i]) or not np.isnan(corrected[i])
    return usable


@scan
def _weighable(weights: Floats) -> bool:
    usable = True
    for weight in weights:
        usable &= weight >= 0
    return usable


class Scorer(Stateful):
    """A score plugin, and the fits that it issued."""

    state = ("plugin", "pacer")

    def __init__(self, part: Part[Score], setup: Setup) -> None:
        self.part, self.plugin = part, build(part, setup)
        self._hook = register([(self.plugin, ("score",))]).score
        self.pacer, self._classify = Pacer([self.plugin]), setup.classify
        self._label_scores = direct(self, "_label_scores", label_scores)
        self._width = len(setup.classes) if setup.classify else 3
        self._kept = None if self.plugin.pure else self.plugin.setup.column("issued fit", self._width)

    def calibrate(self, block: Block) -> Floats:
        """Return the scores of the calibration rows."""
        try:
            return self._scores(floats(self.plugin.calibrate(block), (len(block), self._width)), block)
        except Exception as error:
            blame(self.plugin.name, "calibrate", error)

    def run(self, block: Block) -> tuple[Floats, Floats]:
        """Return each event's fit as issued, and each label's score."""
        try:
            fit = self._fit(block) if self.pacer.takes_whole(block) else self.pacer.run(self._fit, block)
            if self._kept is not None:
                fit = as_issued(fit, block.is_label, block.slot, self._kept.values)
            return fit, self._scores(fit, block)
        except Exception as error:
            blame(self.plugin.name, "score", error)

    def _fit(self, block: Block) -> Floats:
        return floats(self._hook(block=block), (len(block.slot), self._width))

    def _scores(self, fit: Floats, block: Block) -> Floats:
        scores = np.empty(len(fit))
        if not self._label_scores(fit, block.label, self._classify, scores):
            raise ValueError("it returned NaN, an infinite bound, or a scale that is not above 0")
        return scores


class Candidate(Stateful):
    """The methods of one blend, and their window."""

    state = ("plugins", "window", "pacer")

    def __init__(self, blend: Blend, setup: Setup) -> None:
        self.name, self.why = blend.name, blend.why
        self.plugins = [build(part, setup) for part in blend.methods]
        relay = register(
            [(plugin, part.hooks) for plugin, part in zip(self.plugins, blend.methods, strict=True)]
        )
        self._providers = {hook: part.plugin.name for part in blend.methods for hook in part.hooks}
        self._weight, self._level, self._correction = (
            getattr(relay, hook) if hook in self._providers else None for hook in HOOKS
        )
        self._feedback = any("p_value" in each.argnames for each in relay.level_update.get_hookimpls())
        # A method that learns from its own thresholds needs all of them, whichever method issues.
        corrections = relay.threshold_correction.get_hookimpls()
        self._learns = self._feedback or any("block" in each.argnames for each in corrections)
        self._alpha = Fraction(repr(setup.alpha))
        issues = (
            setup.column("issues", dtype=WEIGHTED_ISSUE if self._weight else ISSUE)
            if self._feedback
            else None
        )
        self.window = Window(blend.window, setup.classify, issues)
        self.pacer = Pacer(self.plugins, REACH) if self._feedback else Pacer(self.plugins)

    def calibrate(self, block: Block, score: Floats) -> None:
        self.window.fill(score, self._weight is not None)
        for plugin in self.plugins:
            guarded(plugin.name, plugin.calibrate, block, score)

    def run(self, block: Block, fit: Floats, score: Floats, wanted: Bools | None) -> Issue:
        """Return the threshold of each prediction. Those that are not `wanted` may be left NaN."""
        if self.pacer.takes_whole(block):
            return fit, self._thresholds(block, fit, score, wanted), None
        return fit, self.pacer.run(self._thresholds, block, fit, score, wanted), None

    def _thresholds(self, block: Block, fit: Floats, score: Floats, wanted: Bools | None) -> Floats:
        window, weights, hook = self.window, None, "weight"
        try:
            if self._weight is not None:
                weights = self._checked(self._weight(block=block, score=score, window=window), block)
            weighting = window.prepare(block, weights)

            level: Fraction | Floats = self._alpha
            if self._level is not None:
                hook = "level_update"
                p_value = window.p_values(block, fit, score, weighting) if self._feedback else None
                asked = self._level(block=block, p_value=p_value, score=score, window=window)
                if isinstance(asked, _ARRAYS):
                    level = floats(asked, score.shape)
                else:
                    level = asked if isinstance(asked, Fraction) else Fraction(repr(float(asked)))
            wanted = None if self._learns else wanted
            threshold, usable = window.advance(block, score, level, weighting, wanted)

            if usable and self._correction is not None:
                hook = "threshold_correction"
                moved = self._correction(block=block, threshold=threshold, score=score, fit=fit)
                before, threshold = threshold, floats(moved, score.shape)
                usable = _numbers(threshold, before)
            if not usable:
                raise ValueError("it returned NaN for a prediction")
            return threshold
        except Exception as error:
            blame(self._providers.get(hook, self.name), hook, error)

    def _checked(self, weights: Weights, block: Block) -> Weights:
        test, calibration, mix, decay, scores = weights
        test = floats(test, block.slot.shape)
        usable = _weighable(test) and 0 < decay <= 1
        if scores is not None and (self.window.slides or np.isnan(scores).any()):
            raise ValueError("it replaced the scores with NaN, or those of a sliding window; set no window")
        if calibration is not None:
            mix = None if mix is None else floats(mix, (len(block), mix.shape[-1]))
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

    def promise(self) -> Guarantee:
        if len(self.plugins) == 1 and ":" not in self.name:
            return self.plugins[0].promise()
        return Guarantee("None: the guarantees of its parts need not survive their composition.", "")
