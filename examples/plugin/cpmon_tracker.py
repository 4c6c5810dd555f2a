"""A method for cpmon, in plain NumPy."""

import numpy as np
from pydantic import Field

from cpmon.plugin import Block, Floats, Guarantee, Method, Setup, SlidingOptions, covers, hookimpl


class TrackerOptions(SlidingOptions):
    step: float = Field(0.05, gt=0)


class Tracker(Method):
    """Adds an offset to the threshold, which each label moves by step * (miss - alpha)."""

    name = "tracker"
    Options = TrackerOptions
    state = ("offset",)
    guarantee = Guarantee(
        "Over T labels the miss rate is at most alpha + (B + step (D + 1)) / (step T).",
        "Scores lie in a range of width B. At most D predictions await their label when another is issued.",
    )

    def __init__(self, setup: Setup, options: TrackerOptions) -> None:
        super().__init__(setup, options)
        self.offset = 0.0
        self.issued = setup.column("threshold")

    @hookimpl
    def threshold_correction(self, block: Block, threshold: Floats, fit: Floats) -> Floats:
        issued, result = self.issued.values, np.zeros(len(block))
        for i, slot in enumerate(block.slot):
            if block.is_label[i]:
                miss = not covers(fit, i, issued[slot], block.label[i], self.setup.classify)
                self.offset += self.options.step * (miss - self.setup.alpha)
            else:
                result[i] = issued[slot] = threshold[i] + self.offset
        return result

    def report(self) -> dict[str, float]:
        return {"offset": self.offset}
