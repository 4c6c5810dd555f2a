"""Conformal prediction beyond exchangeability."""

import numpy as np
from pydantic import Field

from cpmon.plugin import Block, Guarantee, InputError, Method, SlidingOptions, Weights, hookimpl


class NexCPOptions(SlidingOptions):
    rho: float = Field(0.99, gt=0, le=1)
    """The weight of the newest score. Each older one has rho times the weight of the next."""


class NexCP(Method):
    """Of n scores, oldest first, the i-th has weight rho ** (n + 1 - i), and the test point has weight 1.

    It follows slow drift without feedback, so late labels cannot make it oscillate.

    >>> import cpmon
    >>> monitor = cpmon.Monitor(method="nexcp", options={"rho": 0.95})
    >>> _ = monitor.calibrate({"prediction": [0] * 200, "label": [9] * 100 + [1] * 100})
    >>> monitor.predict_one({"prediction": 0}).threshold
    1.0

    Reference: Barber, Candès, Ramdas and Tibshirani (2023), Conformal Prediction Beyond Exchangeability.
    """

    name = "nexcp"
    Options = NexCPOptions
    guarantee = Guarantee(
        "Coverage is at least 1 - alpha, less a weighted mean of total-variation distances that cannot be measured.",
        "None for that bound; the distances vanish if rows are exchangeable.",
    )

    @classmethod
    def check(cls, options: NexCPOptions, alpha: float) -> None:
        if options.rho + alpha <= 1:
            raise InputError(
                f"nexcp: rho = {options.rho} makes every set infinite; choose it above {1 - alpha:g}"
            )

    @hookimpl
    def weight(self, block: Block) -> Weights:
        return Weights(np.ones(len(block)), decay=self.options.rho)
