"""Conformal prediction that is robust within a Lévy–Prokhorov ball."""

from fractions import Fraction

from pydantic import Field

from cpmon.plugin import Floats, Guarantee, Method, MethodOptions, hookimpl


class LPRobustOptions(MethodOptions):
    epsilon: float = Field(0.0, ge=0)
    """How far every score may have moved, in the score's units."""
    rho: float = Field(0.0, ge=0, lt=1)
    """The share of scores that may have moved anywhere."""


class LPRobust(Method):
    """The threshold is the quantile at level alpha - rho, plus epsilon.

    Reference: Aolaritei, Wang, Zhu, Jordan and Marzouk (2025), Conformal Prediction under Lévy-Prokhorov
    Distribution Shifts.
    """

    name = "lp_robust"
    Options = LPRobustOptions
    guarantee = Guarantee(
        "Coverage is at least 1 - alpha.",
        "Calibration scores are i.i.d., and a live score moves by more than epsilon with chance at most rho.",
    )

    @hookimpl
    def level_update(self) -> Fraction:
        return Fraction(repr(self.setup.alpha)) - Fraction(repr(self.options.rho))

    @hookimpl
    def threshold_correction(self, threshold: Floats) -> Floats:
        return threshold + float(self.options.epsilon)
