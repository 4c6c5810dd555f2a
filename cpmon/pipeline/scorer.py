"""A score plugin at work: it gives each prediction a fit, and each label a score."""

import numpy as np

from cpmon.engine.block import Block
from cpmon.engine.jit import Direct, Floats, read_only
from cpmon.engine.sets import as_issued, label_scores
from cpmon.engine.state import Stateful
from cpmon.errors import blame, guarded
from cpmon.plugin.hosting import Pacer, build, floats, register, sole
from cpmon.plugin.kinds import Score, Setup
from cpmon.plugin.recipe import PluginSpec

_LABEL_SCORES = Direct(label_scores)


class Scorer(Stateful):
    """A score plugin, and the fits that it issued."""

    state = {"plugin": "plugin", "pacer": "pacer"}

    def __init__(self, spec: PluginSpec[Score], setup: Setup) -> None:
        self.spec, self.plugin = spec, build(spec, setup)
        self._hook = sole(register(("score",), [(self.plugin, ("score",))]).score)
        self.pacer, self._classify = Pacer([self.plugin]), setup.classify
        self._width = len(setup.classes) if setup.classify else 3
        self._kept = None if self.plugin.pure else self.plugin.setup.column("issued fit", self._width)

    def calibrate(self, block: Block) -> Floats:
        """Return the scores of the calibration rows."""
        try:
            return self._scored(self.plugin.calibrate(block), block)[1]
        except Exception as error:
            blame(self.plugin.name, "calibrate", error)

    def run(self, block: Block) -> tuple[Floats, Floats]:
        """Return each event's fit as issued, and each label's score."""
        try:
            fit = self._hook(block) if self.pacer.takes_whole(block) else self.pacer.run(self._fit, block)
            if self._kept is not None:
                fit = floats(fit, (len(block.slot), self._width))
                fit = as_issued(fit, block.is_label, block.slot, self._kept.values)
            return self._scored(fit, block)
        except Exception as error:
            blame(self.plugin.name, "score", error)

    def issued(self, block: Block) -> Floats:
        """Return the fits that were issued for these events' rows, and learn nothing."""
        if self._kept is not None:
            return read_only(self._kept.values[block.slot])
        return read_only(guarded(self.plugin.name, self._fit, block).view())

    def _fit(self, block: Block) -> Floats:
        return floats(self._hook(block), (len(block.slot), self._width))

    def _scored(self, answer: Floats, block: Block) -> tuple[Floats, Floats]:
        # The plugin may keep its array, so it is a view that is locked.
        fit, scores = floats(answer, (len(block.slot), self._width)).view(), np.empty(len(block.slot))
        fit.setflags(False)  # type: ignore[call-arg]
        if not _LABEL_SCORES.call(fit, block.label, self._classify, scores):
            raise ValueError("it returned NaN, an infinite bound, or a scale that is not above 0")
        scores.setflags(False)  # type: ignore[call-arg]
        return fit, scores
