"""Randomly smoothed conformal prediction, for inputs that an attacker may move."""

from fractions import Fraction
from typing import Any

import numpy as np
import polars as pl
from scipy.special import ndtr, ndtri

from cpmon.plugin import Floats, Guarantee, InputError, Method, MethodOptions, Need, Schema, Setup, hookimpl
from cpmon_shared.noise import NoiseOptions, noised_example


class RSCPOptions(NoiseOptions, MethodOptions):
    """The options of the score `noised`, which the method hands down."""


class RSCP(Method):
    """Scores the model on inputs with Gaussian noise, and allows for any move of length delta.

    `single_draw` asks for the level Phi(Phi^-1(alpha) - delta / sigma). It is a certificate, costs one model
    call a row, and serves regression too. `smoothed` averages 1 - p over many draws, and moves the threshold
    q to Phi(Phi^-1(q) + delta / sigma). Its proof needs the exact average, which no number of draws gives.

    >>> import cpmon
    >>> monitor = cpmon.Monitor(method="rscp", options={"delta": 0.125})
    >>> _ = monitor.calibrate({"prediction": [0] * 99, "noised_prediction": [0] * 99, "label": range(1, 100)})
    >>> monitor.predict_one({"prediction": 0, "noised_prediction": 0.5}).upper
    97.5

    References: Gendler, Weng, Daniel and Romano (2022), Adversarially Robust Conformal Prediction.
    Zargarbashi, Akhondzadeh and Bojchevski (2025), One Sample is Enough to Make Conformal Prediction Robust.
    """

    name = "rscp"
    Options = RSCPOptions
    guarantee = Guarantee(
        "Coverage is at least 1 - alpha under any attack that moves an input by at most delta.",
        "Calibration rows are clean, and exchangeable with live rows before the attack, which keeps the "
        "label. The attacker cannot predict the noise.",
    )

    def __init__(self, setup: Setup, options: RSCPOptions) -> None:
        super().__init__(setup, options)
        self._smoothed, self._shift = options.variant == "smoothed", (options.delta or 0.0) / options.noise
        moved = self._shift and not self._smoothed
        self._level = Fraction(repr(float(ndtr(ndtri(setup.alpha) - self._shift)) if moved else setup.alpha))

    @classmethod
    def score_name(cls, options: RSCPOptions) -> str:
        return "noised"

    @classmethod
    def check(cls, options: RSCPOptions, alpha: float) -> None:
        if options.delta is None:
            raise InputError("rscp needs the option delta: how far an attacker may move an input")
        if not options.noise:
            raise InputError("rscp: with delta = 0 there is no default for the noise; give sigma")

    @classmethod
    def example(cls, rows: pl.DataFrame) -> tuple[dict[str, Any], dict[str, Any]]:
        return noised_example(rows)

    @classmethod
    def needs(cls, options: RSCPOptions, schema: Schema) -> list[Need]:
        # Only 1 - p is bounded, and has an average that follows from the averaged outputs.
        if options.variant == "smoothed" and (not schema.classify or options.base not in (None, "lac")):
            raise InputError("rscp: the variant smoothed is for classes and the score lac; use single_draw")
        return []

    @hookimpl
    def level_update(self) -> Fraction:
        return self._level

    @hookimpl
    def threshold_correction(self, threshold: Floats) -> Floats:
        if not (self._smoothed and self._shift):
            return threshold
        # Outside 0 to 1 the map gives NaN, which fmax passes over. It also keeps rounding from lowering q.
        moved: Floats = np.fmax(threshold, ndtr(ndtri(threshold) + self._shift))
        return moved

    def promise(self) -> Guarantee:
        if self.options.window:
            return Guarantee("None under attack: live rows enter the window, and those may be attacked.", "")
        if self._smoothed:
            return Guarantee(
                "No certificate: coverage under attack is at least 1 - alpha only with endless draws.",
                self.guarantee.assumption,
            )
        return self.guarantee

    def report(self) -> dict[str, Any]:
        return {"level": float(self._level), "delta": self.options.delta, "sigma": self.options.noise}
