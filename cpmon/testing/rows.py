"""The rows on which plugins are tried."""

import numpy as np
import polars as pl

from cpmon.plugin.kinds import Task

CLASSES = ("a", "b", "c")


def example_rows(task: Task, rows: int, seed: int = 0, change: int | None = None) -> pl.DataFrame:
    """Return a model's labelled rows. They are i.i.d. until row `change`, where inputs and errors move.

    The features are the numbers `x_a` and `x_b`, the second with nulls, and the categories `x_kind`.

    >>> example_rows("classification", 5).columns
    ['id', 'x_a', 'x_b', 'x_kind', 'p_a', 'p_b', 'p_c', 'label']
    """
    rng = np.random.default_rng(seed)
    after = np.arange(rows) >= (rows if change is None else change)
    x = rng.normal(size=(rows, 2)) + after[:, None] * [1.5, 0]
    inputs = pl.DataFrame(
        {
            "id": "r" + pl.int_range(rows, eager=True).cast(pl.String),
            "x_a": x[:, 0],
            "x_b": pl.Series(np.where(rng.random(rows) < 0.05, np.nan, x[:, 1]), nan_to_null=True),
            "x_kind": rng.choice(["north", "south", "east"], rows),
        }
    )
    if task == "regression":
        noise = rng.normal(size=rows) * np.exp(0.3 * x[:, 0])
        return inputs.with_columns(prediction=x[:, 1], label=x[:, 1] + noise + 4 * after)
    logits = 2 * np.column_stack([x[:, 1], -x[:, 1], rng.normal(size=rows)])
    chances = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    truth = (np.where(after[:, None], -logits, logits) + rng.gumbel(size=logits.shape)).argmax(axis=1)
    outputs = pl.DataFrame(chances, [f"p_{name}" for name in CLASSES], orient="row")
    return inputs.hstack(outputs).with_columns(label=pl.Series(CLASSES).gather(truth))
