"""The score of `rscp`: another score, taken on the model's outputs for noised inputs."""

from functools import partial
from typing import Any

import numpy as np
import polars as pl

from cpmon.plugin import Array, Block, Floats, InputError, Need, Schema, Score, Setup, hookimpl, read_only
from cpmon_scores.absolute import Absolute
from cpmon_scores.aps import APS, RAPS, SAPS
from cpmon_scores.lac import LAC
from cpmon_scores.outputs import OutputScore
from cpmon_scores.relative import Relative
from cpmon_shared.noise import NoiseOptions, noised_example
from cpmon_shared.smoothing import DRAWS, SIGMA, noised_columns, noised_outputs

_BASES: dict[str, type[OutputScore]] = {
    base.name: base for base in (Absolute, Relative, LAC, APS, RAPS, SAPS)
}
_ROUNDING = 1e-6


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
        self._places = [setup.index(name) for name in noised_columns(setup.classes) if name in setup.indices]

    @classmethod
    def example(cls, rows: pl.DataFrame) -> tuple[dict[str, Any], dict[str, Any]]:
        return noised_example(rows)

    @classmethod
    def needs(cls, options: NoiseOptions, schema: Schema) -> list[Need]:
        task = "classification" if schema.classify else "regression"
        if task not in _base(options, schema.classify).tasks:
            raise InputError(f"rscp: the base score {options.base!r} does not serve {task}; choose another")
        columns, available = (
            noised_columns(schema.classes),
            {name.strip().casefold() for name in schema.available},
        )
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
        return self._base.fit(read_only(outputs), block.row)


def _base(options: NoiseOptions, classify: bool) -> type[OutputScore]:
    return _BASES[options.base or ("lac" if classify else "absolute")]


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
