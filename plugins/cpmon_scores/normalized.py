"""The residual in units of a scale that the model logs."""

import sys
from typing import Any

import polars as pl

from cpmon.plugin import Block, Floats, Need, Options, Schema, Score, hookimpl, interval_fit


class NormalizedOptions(Options):
    scale: str = "scale"
    """The column that holds each row's expected error, such as a predicted standard deviation."""


class Normalized(Score):
    """|y - prediction| / scale, which gives wide intervals where the model expects to be far off.

    A row whose scale is not a number above 0 is set aside.

    >>> import cpmon
    >>> monitor = cpmon.Monitor(method="split", score="normalized")
    >>> _ = monitor.calibrate({"prediction": [0] * 19, "scale": [2] * 19, "label": range(1, 20)})
    >>> monitor.predict_one({"prediction": 100, "scale": 10}).upper
    190.0

    Reference: Papadopoulos, Gammerman and Vovk (2008), Normalized Nonconformity Measures for Regression
    Conformal Prediction.
    """

    name = "normalized"
    Options = NormalizedOptions
    tasks = ("regression",)
    pure = True

    @classmethod
    def example(cls, rows: pl.DataFrame) -> tuple[dict[str, Any], dict[str, Any]]:
        return {}, {"scale": (0.3 * rows["x_a"]).exp()}

    @classmethod
    def needs(cls, options: NormalizedOptions, schema: Schema) -> list[Need]:
        hint = "each row's expected error, for the score normalized; the option scale names another column"
        return [Need(options.scale, hint, low=sys.float_info.min)]

    @hookimpl
    def score(self, block: Block) -> Floats:
        prediction = block.outputs[:, 0].copy()
        scale = block.columns[:, self.setup.index(self.options.scale)].copy()
        return interval_fit(prediction, prediction, scale)
