"""Adaptive conformal inference."""

import numpy as np
from pydantic import Field

from cpmon.plugin import Block, Floats, Guarantee, Ints, Method, Setup, SlidingOptions, hookimpl, scan


class ACIOptions(SlidingOptions):
    gamma: float = Field(0.005, gt=0)
    """The step by which the level follows its misses."""


class ACI(Method):
    """The level starts at alpha, and each label moves it by gamma * (alpha - miss).

    A late label is held against the level that was issued for it. The level is never clipped: at 0 or below
    the set is everything, and at 1 or above it is empty. The guarantee rests on both.

    >>> import cpmon
    >>> monitor = cpmon.Monitor(method="aci", options={"gamma": 0.01})
    >>> _ = monitor.calibrate({"prediction": [0] * 19, "label": range(1, 20)})
    >>> _ = monitor.predict([{"prediction": 0, "label": 50}])
    >>> round(monitor.status()["details"]["aci"]["level"], 6)
    0.091

    Reference: Gibbs and Candès (2021), Adaptive Conformal Inference Under Distribution Shift.
    """

    name = "aci"
    Options = ACIOptions
    state = ("level",)
    guarantee = Guarantee(
        "Over T labels the miss rate is within (max(alpha, 1 - alpha) + gamma (D + 1)) / (gamma T) of alpha.",
        "None on the data. At most D predictions await their label when another is issued.",
    )

    def __init__(self, setup: Setup, options: ACIOptions) -> None:
        super().__init__(setup, options)
        self.level = np.array([setup.alpha])
        self._issued = setup.column("level")

    @hookimpl
    def level_update(self, block: Block, p_value: Floats) -> Floats:
        levels = np.empty(len(p_value))
        _follow(
            self.level, self._issued.values, block.slot, p_value, self.setup.alpha, self.options.gamma, levels
        )
        return levels

    def report(self) -> dict[str, float]:
        return {"level": float(self.level[0])}


@scan
def _follow(
    level: Floats, issued: Floats, slot: Ints, p_value: Floats, alpha: float, gamma: float, levels: Floats
) -> None:
    for i in range(len(slot)):
        if np.isnan(p_value[i]):
            issued[slot[i]] = level[0]
        else:
            level[0] += gamma * (alpha - (issued[slot[i]] >= p_value[i]))
        levels[i] = level[0]
