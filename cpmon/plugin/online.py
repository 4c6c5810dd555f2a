"""A base class for methods that take one event at a time, and need no arrays."""

from typing import Any, ClassVar, NamedTuple

import numpy as np

from cpmon.engine.block import Block
from cpmon.engine.jit import Floats
from cpmon.engine.sets import covers
from cpmon.plugin.hookspecs import hookimpl
from cpmon.plugin.kinds import Method, Options, Setup, SlidingOptions


class Event(NamedTuple):
    """One prediction, or its label."""

    row: int
    """How many predictions came before this one."""
    outputs: list[float]
    """The prediction, or the probability of each class."""
    features: list[float]
    """In the order of `setup.features`. It may be empty unless the method `uses_features`."""
    threshold: float
    """In `predict`, the window's quantile at alpha, which may be infinite. In `update`, what `predict` returned."""
    label: float | None = None
    score: float | None = None
    missed: bool | None = None
    """Whether the label lay outside the set of that threshold."""


class OnlineMethod(Method):
    """Override `predict` and `update`. They run in Python for each event, which is slower than a compiled loop."""

    Options: ClassVar[type[Options]] = SlidingOptions

    def __init__(self, setup: Setup, options: Any) -> None:
        super().__init__(setup, options)
        self.__issued = setup.column("threshold")

    def predict(self, event: Event) -> float:
        """Return the threshold of a prediction."""
        return event.threshold

    def update(self, event: Event) -> None:
        """Learn from a label. Labels come late, in any order, or never."""

    @hookimpl
    def threshold_correction(self, block: Block, threshold: Floats, score: Floats, fit: Floats) -> Floats:
        issued, result = self.__issued.values, np.zeros(len(block))
        arrays = block.slot, block.row, block.outputs, block.features, block.label
        for i, (slot, row, outputs, features, label) in enumerate(
            zip(*(each.tolist() for each in arrays), strict=True)
        ):
            if label != label:
                result[i] = issued[slot] = self.predict(Event(row, outputs, features, threshold.item(i)))
            else:
                missed = not covers(fit, i, issued.item(slot), label, self.setup.classify)
                self.update(Event(row, outputs, features, issued.item(slot), label, score.item(i), missed))
        return result
