"""Conformal PID control, and quantile tracking with a decaying step."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
import pydantic
from pydantic import Field

from cpmon.plugin import (
    Array,
    Block,
    Floats,
    Guarantee,
    Ints,
    Method,
    Need,
    Schema,
    Setup,
    SlidingOptions,
    covers,
    hookimpl,
    inline,
    read_only,
    scan,
)
from cpmon_shared.kernels import Packed

RECENT = 100
"""How many of the latest scores the step takes its range from."""
_CONTROL = np.dtype(
    [
        ("labels", "i8"),
        ("excess", "f8"),  # the misses so far, less alpha for each label
        ("offset", "f8"),  # what the steps add up to
        ("integral", "f8"),
        ("range", "f8"),  # of the calibration scores
        ("scores", "i8"),  # how many have entered the ring of recent ones
    ]
)
_ISSUE = np.dtype([("threshold", "f8"), ("labels", "i8")])


class _Settings(NamedTuple):
    """The options as numbers. A range or gain of 0 is to be measured, and a decay of NaN is none."""

    classify: bool
    alpha: float
    eta: float
    score_range: float
    k_i: float
    c_sat: float
    patience: float
    decay: float


class PIDOptions(SlidingOptions):
    eta: float = Field(0.1, ge=0)
    """The step, as a share of the scores' range."""
    score_range: float | None = Field(None, gt=0)
    """Fixes that range. Otherwise it is the last 100 scores', or with `decay` the calibration's."""
    k_i: float | None = Field(None, gt=0)
    """The integrator's gain, in the score's units. By default it is the calibration scores' range."""
    c_sat: float = Field(1.0, gt=0)
    """The smaller it is, the sooner the integrator saturates, and the tighter the guarantee."""
    patience: float | None = Field(10, gt=0)
    """A label's step is halved if this many others came since its prediction. None keeps full steps."""
    scorecast: str | None = None
    """A column with a forecast of each row's threshold, to use in place of the window's quantile."""
    decay: float | None = Field(None, ge=0, lt=1)
    """Selects plain tracking, whose t-th step is divided by t ** decay; its authors use 0.6. It has no
    integrator, and starts from the calibration quantile unless given a window."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _frozen_for_tracking(cls, values: dict[str, Any]) -> dict[str, Any]:
        return values if values.get("decay") is None else {"window": None} | values

    @pydantic.model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.decay is not None and (self.model_fields_set & {"k_i", "c_sat", "patience"} or not self.eta):
            raise ValueError("with decay, give an eta above 0, and none of k_i, c_sat and patience")
        return self


class PID(Method):
    """The threshold is a forecast, plus an offset that tracks the misses, plus an integrator that saturates.

    The forecast (D) is the window's quantile. Each label moves the offset (P) by a step times (miss - alpha).
    After t labels with E more misses than alpha t, the integrator (I) is k_i * tan(E ln t / (c_sat t)), and
    infinite past pi / 2. A late label is held against the set that was issued for it.

    >>> import cpmon
    >>> monitor = cpmon.Monitor(method="pid", options={"decay": 0.6, "eta": 0.5, "score_range": 20})
    >>> _ = monitor.calibrate({"prediction": [0] * 19, "label": range(1, 20)})
    >>> monitor.predict({"prediction": [0, 0], "label": [50, 50]})["threshold"].to_list()
    [18.0, 27.0]

    References: Angelopoulos, Candès and Tibshirani (2023), Conformal PID Control for Time Series Prediction.
    Angelopoulos, Barber and Bates (2024), Online Conformal Prediction with Decaying Step Sizes.
    """

    name = "pid"
    Options = PIDOptions
    state = ("control", "recent")
    guarantee = Guarantee(
        "Over T >= 4 labels the miss rate is within pi c_sat / (2 ln T) + (D + 2) / T of alpha.",
        "Labels of no class are left out. At most D predictions await their label when another is issued.",
    )

    def __init__(self, setup: Setup, options: PIDOptions) -> None:
        super().__init__(setup, options)
        self.control, self.recent = np.zeros(1, _CONTROL), np.zeros(RECENT)
        self._issued = setup.column("issue", dtype=_ISSUE)
        settings = _Settings(
            classify=setup.classify,
            alpha=setup.alpha,
            eta=options.eta,
            score_range=options.score_range or 0.0,
            k_i=options.k_i or 0.0,
            c_sat=options.c_sat,
            patience=float(options.patience or np.inf),
            decay=np.nan if options.decay is None else options.decay,
        )
        self._settings = tuple(settings)

    @classmethod
    def needs(cls, options: PIDOptions, schema: Schema) -> list[Need]:
        return [Need(options.scorecast, "a forecast of each row's threshold")] if options.scorecast else []

    def calibrate(self, block: Block, score: Floats) -> None:
        finite = score[np.isfinite(score)]
        latest = finite[-RECENT:]
        self.recent[: len(latest)], self.control["scores"] = latest, len(latest)
        # Scores that are all equal have no range, and a step of 0 would never move.
        measured = (np.ptp(finite) or abs(finite[0])) if len(finite) else 0.0
        self.control["range"] = self.options.score_range or measured or 1.0

    @hookimpl
    def threshold_correction(self, block: Block, threshold: Floats, score: Floats, fit: Floats) -> Floats:
        if self.options.scorecast:
            threshold = read_only(block.columns[:, self.setup.index(self.options.scorecast)].copy())
        arrays = self.control, self.recent, self._issued.values, block.slot, block.label
        result = np.zeros(len(threshold))
        _steer(self._settings, *arrays, fit, score, threshold, result)
        return result

    def promise(self) -> Guarantee:
        if self.options.decay is None:
            return self.guarantee
        return Guarantee(
            "Over T labels the miss rate is within (B + first step * (D + 1)) / (last step * T) of alpha.",
            "0 and each score less its forecast lie in one range of width B. "
            "At most D predictions await their label when another is issued.",
        )

    def report(self) -> dict[str, float]:
        return {"offset": float(self.control["offset"][0]), "excess_misses": float(self.control["excess"][0])}


@inline
def _range(recent: Floats, count: int) -> float:
    low, high = recent[0], recent[0]
    for j in range(min(count, len(recent))):
        low, high = min(low, recent[j]), max(high, recent[j])
    return float(high - low)


@scan
def _steer(
    packed_settings: Packed,
    controls: Array,
    recent: Floats,
    issued: Array,
    slot: Ints,
    label: Floats,
    fit: Floats,
    score: Floats,
    forecast: Floats,
    result: Floats,
) -> None:
    settings, control = _Settings(*packed_settings), controls[0]
    alpha, eta = settings.alpha, settings.eta
    for i in range(len(slot)):
        issue = issued[slot[i]]
        if np.isnan(label[i]):
            # A saturated integrator overrules an infinite forecast of the other sign.
            integral = control["integral"]
            result[i] = integral if np.isinf(integral) else forecast[i] + control["offset"] + integral
            issue["threshold"], issue["labels"] = result[i], control["labels"]
            continue

        error = -alpha if covers(fit, i, issue["threshold"], label[i], settings.classify) else 1 - alpha
        lag = control["labels"] - issue["labels"]
        control["labels"] += 1
        control["excess"] += error
        t = control["labels"]
        if np.isnan(settings.decay):
            scale = settings.score_range or _range(recent, control["scores"]) or control["range"]
            step = eta * scale / (1 + lag / settings.patience)
            angle = control["excess"] * math.log(t) / (settings.c_sat * t)
            tangent = math.tan(angle) if abs(angle) < math.pi / 2 else angle * np.inf
            control["integral"] = (settings.k_i or control["range"]) * tangent
        else:
            step = eta * control["range"] / t**settings.decay
        offset = control["offset"] + step * error
        if math.isfinite(offset):
            control["offset"] = offset
        if np.isfinite(score[i]):
            recent[control["scores"] % len(recent)] = score[i]
            control["scores"] += 1
