"""Conformalised quantile regression."""

from typing import Any

import numpy as np
import polars as pl

from cpmon.plugin import Block, Floats, Need, Options, Schema, Score, hookimpl, interval_fit


class CQR(Score):
    """max(lower - y, y - upper), which moves both of the model's own bounds outwards or inwards.

    Reference: Romano, Patterson and Candès (2019), Conformalized Quantile Regression.
    """

    name = "cqr"
    tasks = ("regression",)
    pure = True

    @classmethod
    def example(cls, rows: pl.DataFrame) -> tuple[dict[str, Any], dict[str, Any]]:
        return {}, {"lower": rows["prediction"] - 1, "upper": rows["prediction"] + rows["x_a"].exp()}

    @classmethod
    def needs(cls, options: Options, schema: Schema) -> list[Need]:
        return [
            Need(bound, f"the model's {bound} quantile, for the score cqr") for bound in ("lower", "upper")
        ]

    @hookimpl
    def score(self, block: Block) -> Floats:
        lower, upper = (block.columns[:, self.setup.index(bound)].copy() for bound in ("lower", "upper"))
        return interval_fit(lower, upper, np.ones(len(block)))
