"""Conformal prediction that is robust within a Lévy–Prokhorov ball."""

from fractions import Fraction
from functools import lru_cache
from typing import Any

import numpy as np
from pydantic import Field

from cpmon.plugin import Block, Floats, Guarantee, Method, MethodOptions, Setup, Window, hookimpl
from cpmon_methods import refits, transport
from cpmon_shared import bins


class LPRobustOptions(MethodOptions):
    """If neither epsilon nor rho is given, both are estimated. If one is, the other is 0."""

    epsilon: float | None = Field(None, ge=0)
    """How far every score may have moved, in the score's units."""
    rho: float | None = Field(None, ge=0, lt=1)
    """The share of scores that may have moved anywhere."""
    recent: int = Field(500, ge=10, le=100_000)
    """How many of the latest labels an estimate is made from."""


class LPRobust(Method):
    """The threshold is the quantile at level alpha - rho, plus epsilon.

    An estimate is renewed every 128 predictions: of the balls around the window that hold the latest
    scores, it is the one with the lowest threshold. It is made in `level_update`, so a composition must
    include that hook.

    Reference: Aolaritei, Wang, Zhu, Jordan and Marzouk (2025), Conformal Prediction under Lévy-Prokhorov
    Distribution Shifts.
    """

    name = "lp_robust"
    Options = LPRobustOptions
    state = ("epsilon", "rho", "recent")
    guarantee = Guarantee(
        "Coverage is at least 1 - alpha.",
        "Calibration scores are i.i.d., and a live score moves by more than epsilon with chance at most rho.",
    )

    def __init__(self, setup: Setup, options: LPRobustOptions) -> None:
        super().__init__(setup, options)
        self.epsilon, self.rho, self.recent = options.epsilon or 0.0, options.rho or 0.0, np.zeros(0)
        self._learns = options.epsilon is None and options.rho is None

    def span(self, block: Block) -> int:
        return refits.span(block) if self._learns else len(block)

    def calibrate(self, block: Block, score: Floats) -> None:
        if self._learns:
            self.recent = score[-self.options.recent :].copy()

    @hookimpl
    def level_update(self, block: Block, score: Floats, window: Window) -> Fraction:
        if self._learns:
            if block.start and refits.due(block):
                reference, recent = np.sort(window.scores[bins.sample(window.size)]), np.sort(self.recent)
                self.epsilon, self.rho = transport.tightest(reference, recent, self.setup.alpha)
            if len(labelled := score[block.is_label]):
                self.recent = np.concatenate((self.recent, labelled))[-self.options.recent :]
        return _level(self.setup.alpha, self.rho)

    @hookimpl
    def threshold_correction(self, threshold: Floats) -> Floats:
        return threshold + self.epsilon

    def promise(self) -> Guarantee:
        if self._learns:
            return Guarantee("None: epsilon and rho are estimated from the latest labels.", "")
        return self.guarantee

    def report(self) -> dict[str, Any]:
        return {"epsilon": self.epsilon, "rho": self.rho}


@lru_cache(maxsize=1024)
def _level(alpha: float, rho: float) -> Fraction:
    """Subtract as exact decimals: floats can be one rank off."""
    return Fraction(repr(alpha)) - Fraction(repr(rho))
