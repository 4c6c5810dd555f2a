"""What the method `rscp` and its score `noised` agree on."""

from collections.abc import Callable
from typing import Any, Literal

import polars as pl
from pydantic import Field

from cpmon.plugin import Options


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


def noised_example(rows: pl.DataFrame) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the options and the noised outputs with which the conformance suite runs both."""
    outputs = rows.select("^(prediction|p_.*)$")
    return {"delta": 0.1}, {f"noised_{column.name}": 0.9 * column + 0.1 / 3 for column in outputs}
