"""A threshold for each class: the core of the built-in `label_shift`, for given ratios."""

import numpy as np
from pydantic import NonNegativeFloat

from cpmon.plugin import Block, Floats, Guarantee, Method, Options, Window, hookimpl, weighted_quantile


class ByClassOptions(Options):
    ratios: dict[str, NonNegativeFloat] = {}
    """Each class's share of live rows over its share of the calibration rows. It is 1 if not given."""


class ByClass(Method):
    """Weighs each calibration row, and each class that a prediction may have, by the class's ratio."""

    name, tasks, Options = "by_class", ("classification",), ByClassOptions
    class_thresholds = True
    guarantee = Guarantee(
        "Coverage is at least 1 - alpha.", "Only the shares of the classes change, and by the given ratios."
    )

    @hookimpl
    def threshold_correction(self, block: Block, window: Window) -> Floats:
        ratios = [self.options.ratios.get(name, 1.0) for name in self.setup.classes]
        weights = np.array([*ratios, 1.0])[window.labels.astype(int)]  # -1 is none of the classes
        thresholds = [weighted_quantile(window.scores, weights, ratio, self.setup.alpha) for ratio in ratios]
        return np.tile(thresholds, (len(block), 1))
