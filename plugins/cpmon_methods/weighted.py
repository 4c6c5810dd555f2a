"""Weighted conformal prediction, for covariate shift."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import polars as pl
import pydantic

from cpmon.plugin import (
    Array,
    Block,
    Bools,
    Floats,
    Guarantee,
    InputError,
    Method,
    MethodOptions,
    Need,
    Schema,
    Setup,
    Weights,
    category,
    hookimpl,
    read_only,
)
from cpmon_methods import refits
from cpmon_methods.density_ratio import DensityRatio
from cpmon_shared import bins

RATIO = "density ratio"


def _columns(rows: Any) -> dict[str, list[Any]] | None:
    if rows is None:
        return None
    try:
        table = pl.DataFrame(rows, strict=False)
    except (TypeError, ValueError, pl.exceptions.PolarsError) as error:
        raise ValueError(f"give rows as a frame, a dict of arrays or a list of dicts ({error})") from None
    if table.height < 2:
        raise ValueError("give at least two rows")
    return {name.strip().lower(): table[name].to_list() for name in table.columns}


class WeightedOptions(MethodOptions):
    ratio: str | Callable[..., Any] | None = None
    """The ratio of the live to the calibration input density, up to a constant: a column's name, or a
    function of a Polars frame of rows. Without it, the ratio is estimated from the features."""
    target: Annotated[dict[str, list[Any]] | None, pydantic.BeforeValidator(_columns)] = None
    """Unlabelled rows to estimate the ratio from. Without them, it follows the rows that are predicted."""

    @pydantic.model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.ratio is not None and self.target is not None:
            raise ValueError("target rows are for an estimated ratio; drop them or ratio")
        return self


class Weighted(Method):
    """Each score counts as much as its row's density ratio, and so does the test point.

    An estimated ratio is refitted every 128 predictions. Without features, it reads the model's output.

    Reference: Tibshirani, Barber, Candès and Ramdas (2019), Conformal Prediction Under Covariate Shift.
    """

    name = "weighted"
    Options = WeightedOptions
    state: ClassVar[tuple[str, ...]] = ("initial", "estimate", "effective_size")
    guarantee = Guarantee(
        "Coverage is at least 1 - alpha.",
        "Rows are independent, the label given the inputs is unchanged, and the density ratio is exact.",
    )

    def __init__(self, setup: Setup, options: WeightedOptions) -> None:
        super().__init__(setup, options)
        self.initial: Floats | None = None
        self.estimate = DensityRatio() if options.ratio is None else None
        self.effective_size = 0.0
        self._learns = options.ratio is None and options.target is None

    @classmethod
    def needs(cls, options: WeightedOptions, schema: Schema) -> list[Need]:
        if options.target is not None:
            missing = [name for name in schema.features if name.strip().lower() not in options.target]
            if missing or not schema.features:
                lacking = f"lacks {', '.join(missing)}" if missing else "needs rows that have features"
                raise InputError(f"weighted: target {lacking}; give it the features of the calibration rows")
        ratio = options.ratio
        if callable(ratio):
            return [Need(RATIO, low=0, high=np.inf, derive=lambda rows: {RATIO: ratio(rows)})]
        return [Need(ratio, "the density ratio of each row", low=0, high=np.inf)] if ratio else []

    @classmethod
    def uses_window_features(cls, options: WeightedOptions) -> bool:
        return False

    @classmethod
    def uses_features(cls, options: WeightedOptions) -> bool:
        return options.ratio is None

    def span(self, block: Block) -> int:
        return refits.span(block) if self._learns else len(block)

    def calibrate(self, block: Block, score: Floats) -> None:
        if not len(block):
            self.estimate = None
            return
        window = self.setup.window
        weights = np.ones(min(window or len(block), len(block)))
        if self.estimate is None:
            weights = self._supplied(block)[-len(weights) :]
        else:
            self.estimate.fit(self.inputs(block), self.categorical(), window)
            if not self._learns:
                self.estimate.aim(self._target())
                weights = self.refit(self.estimate)
        self.initial = self._noted(weights)

    @hookimpl
    def weight(self, block: Block) -> Weights:
        calibration, self.initial = self.initial, None
        if self.estimate is None and self.options.ratio is None:
            # There were no calibration rows to estimate a ratio to, as for a new segment.
            return Weights(np.ones(len(block)))
        if self.estimate is None:
            return Weights(self._supplied(block), calibration)
        if refits.due(block) and self.estimate.catch_up():
            calibration = self.refit(self.estimate)
        inputs, slides = self.inputs(block), self.setup.window is not None
        return Weights(self.estimate.weigh(inputs, block.is_label, slides, self._learns), calibration)

    def promise(self) -> Guarantee:
        if self.estimate is None:
            return self.guarantee
        return Guarantee(
            "Coverage is at least 1 - alpha, less half the ratio's mean error, which is unknown.",
            "Rows are independent, the label given the inputs is unchanged, and the ratio was fitted on "
            "other rows. Here it is fitted on the window itself, so the bound is approximate.",
        )

    def report(self) -> dict[str, Any]:
        return {"effective_size": self.effective_size}

    def inputs(self, block: Block) -> Array:
        """Return the columns that the ratio is estimated on."""
        return bins.inputs(block.features, block.outputs)

    def categorical(self) -> Bools:
        return bins.inputs_of(self.setup)[1]

    def refit(self, estimate: DensityRatio) -> Floats:
        """Estimate the ratio anew, and return the window's weights."""
        return self._noted(estimate.refit(self.cap))

    def cap(self, weights: Floats) -> float:
        """Return the most that a row may weigh. A fit is not trusted beyond the heaviest row it was made on."""
        return float(weights.max())

    def _noted(self, weights: Floats) -> Floats:
        """Keep the effective sample size of the weights that the whole window was last given."""
        top = min(weights.max(), 1e290)
        scaled = np.minimum(weights, top) / (top or 1.0)
        self.effective_size = float(scaled.sum() ** 2 / max((scaled**2).sum(), 1.0))
        return weights

    def _supplied(self, block: Block) -> Floats:
        ratio = self.options.ratio
        return block.columns[:, self.setup.index(RATIO if callable(ratio) else ratio)].copy()

    def _target(self) -> Array:
        """Return the target rows as a block holds features."""
        columns = []
        for name, categorical in zip(self.setup.features, self.setup.categorical, strict=True):
            values = pl.Series(self.options.target[name.strip().lower()], strict=False)
            if categorical:
                values = pl.Series([category(text) for text in values.cast(pl.String)])
            try:
                columns.append(values.cast(pl.Float32).to_numpy())
            except pl.exceptions.PolarsError:
                raise InputError(f"weighted: {name} holds numbers, but not in target; give numbers") from None
        return read_only(np.column_stack(columns))
