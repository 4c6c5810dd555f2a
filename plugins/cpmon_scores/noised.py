"""The score of `rscp`: another score, taken on the model's outputs for noised inputs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
import polars as pl
from pydantic import Field

from cpmon.plugin import Array, Block, Floats, InputError, Need, Options, Schema, Score, Setup, hookimpl
from cpmon_methods.smoothing import DRAWS, PREDICTION, PROBABILITY, SIGMA, noised_outputs
from cpmon_scores.absolute import Absolute
from cpmon_scores.aps import APS, RAPS, SAPS
from cpmon_scores.lac import LAC
from cpmon_scores.relative import Relative

_BASES: dict[str, type[Score]] = {base.name: base for base in (Absolute, Relative, LAC, APS, RAPS, SAPS)}
_ROUNDING = 1e-6


class NoiseOptions(Options):
    delta: float | None = Field(None, ge=0)
    """The attacker's budget: how far an input may be moved, in Euclidean length."""
    sigma: float | None = Field(None, gt=0)
    """The standard deviation of the noise on each input. By default it is twice delta."""
    variant: Literal["single_draw", "smoothed"] = "single_draw"
    """`single_draw` noises each row once. `smoothed` averages many draws, as Gendler et al. do."""
    draws: int = Field(256, ge=1, le=1_000_000)
    """How many draws the variant `smoothed` asks of `model`."""
    model: Callable[..., Any] | None = None
    """Takes an array of shape (rows, features), with the features in the order of the first rows' columns,
    and returns what the rows hold as outputs, in their order too. Without it, the noised outputs must be
    logged."""
    base: Literal["absolute", "relative", "lac", "aps", "raps", "saps"] | None = None
    """The score of the noised outputs, with its default options. By default it is `absolute` or `lac`."""

    @property
    def noise(self) -> float:
        return self.sigma or 2 * (self.delta or 0.0)


class Noised(Score):
    """Reads `noised_prediction` or `noised_p_<class>`, or gets them by calling the option `model`.

    Rows that also log `noised_sigma` and `noised_draws` are set aside if their noise is too weak for the
    options.
    """

    name = "noised"
    Options = NoiseOptions
    pure = True

    def __init__(self, setup: Setup, options: NoiseOptions) -> None:
        super().__init__(setup, options)
        base = _base(options, setup.classify)
        self._base = base(setup, base.Options())
        self._places = [setup.index(name) for name in _columns(setup.classes) if name in setup.indices]

    @classmethod
    def example(cls, rows: pl.DataFrame) -> tuple[dict[str, Any], dict[str, Any]]:
        outputs = rows.select("^(prediction|p_.*)$")
        return {"delta": 0.1}, {f"noised_{column.name}": 0.9 * column + 0.1 / 3 for column in outputs}

    @classmethod
    def needs(cls, options: NoiseOptions, schema: Schema) -> list[Need]:
        task = "classification" if schema.classify else "regression"
        if task not in _base(options, schema.classify).tasks:
            raise InputError(f"rscp: the base score {options.base!r} does not serve {task}; choose another")
        columns, available = _columns(schema.classes), {name.strip().casefold() for name in schema.available}
        limits: dict[str, Any] = {"low": -_ROUNDING, "high": 1 + _ROUNDING} if schema.classify else {}
        if options.model is not None:
            if not schema.features or not options.noise:
                raise InputError("rscp: the model needs features to noise, and delta or sigma; give both")
            derive = partial(_call_model, options, schema)
            return [Need(name, derive=derive, **limits) for name in columns]

        if len(columns) == 2 and columns[0].casefold() not in available:
            del columns[0]
        if missing := [name for name in columns if name.casefold() not in available]:
            raise InputError(
                "rscp needs the model's outputs on noised inputs, since plain outputs cannot be certified. "
                f"Log {', '.join(missing[:5])}{', ...' * (len(missing) > 5)} in every row, as "
                "cpmon_methods.smoothing.noised_outputs returns them, or pass the model as the option model"
            )
        needs = [Need(name, "the model's output on noised inputs", **limits) for name in columns]
        settings = [Need(SIGMA, low=options.noise * (1 - _ROUNDING), optional=True)]
        if options.variant == "single_draw":
            settings.append(Need(DRAWS, low=1, high=1, optional=True))
        return needs + [need for need in settings if need.name in available]

    @hookimpl
    def score(self, block: Block) -> Floats:
        outputs = block.columns.take(self._places, axis=1)
        if self.setup.classify:
            outputs = outputs.clip(0, 1)
            if len(self._places) < len(self.setup.classes):
                outputs = np.hstack([1 - outputs, outputs])
        return self._base.score(replace(block, outputs=outputs))


def _base(options: NoiseOptions, classify: bool) -> type[Score]:
    return _BASES[options.base or ("lac" if classify else "absolute")]


def _columns(classes: tuple[str, ...]) -> list[str]:
    return [PROBABILITY + name for name in classes] or [PREDICTION]


def _call_model(options: NoiseOptions, schema: Schema, rows: pl.DataFrame) -> dict[str, Floats]:
    def outputs(inputs: Array) -> Array:
        assert options.model is not None
        answer = np.asarray(options.model(inputs), np.float64)
        lone = len(schema.classes) == 2 and answer.size == len(inputs)
        return np.column_stack([1 - answer, answer]) if lone else answer

    spellings = {name.strip().casefold(): name for name in rows.columns}
    features = {name.casefold() for name in schema.features}
    ordered = [plain for name in schema.available if (plain := name.strip().casefold()) in features]
    if missing := [name for name in ordered if name not in spellings]:
        raise InputError(f"no column {missing[0]!r}, which is an input of the model; add it")
    inputs = pl.DataFrame([rows[spellings[name]] for name in ordered])
    draws = options.draws if options.variant == "smoothed" else 1
    return noised_outputs(
        outputs,
        inputs.cast(pl.Float64, strict=False).to_numpy(),
        sigma=options.noise,
        classes=schema.classes,
        draws=draws,
    )
