"""Barber, Candès, Ramdas and Tibshirani (2023): ELEC2, with one-step-ahead residuals as the scores."""

import numpy as np
import polars as pl
import pytest

import cpmon


@pytest.fixture(scope="module")
def log(shared):
    """The rows from the 21st on, each predicted by least squares on all before it."""
    table = pl.read_parquet(shared / "data" / "papers" / "elec2.parquet")[17_760:]
    table = table.filter((pl.int_range(pl.len()) % 48 + 1).is_between(19, 24))
    assert len(table) == 3444
    x, y = (
        table.select("nswprice", "nswdemand", "vicprice", "vicdemand").to_numpy(),
        table["transfer"].to_numpy(),
    )
    return {
        "prediction": [x[t] @ np.linalg.lstsq(x[:t], y[:t])[0] for t in range(20, len(y))],
        "label": y[20:],
    }


@pytest.mark.parametrize(("method", "coverage", "width"), [("split", 0.865, 0.580), ("nexcp", 0.898, 0.615)])
def test_coverage_and_width_from_row_101(log, method, coverage, width):
    summary = cpmon.replay(log, warmup=80, method=method, options={"window": 3444}).summary
    print(f"coverage {summary['coverage']:.4f}, mean width {summary['mean_size']:.4f}")
    assert (summary["coverage"], summary["mean_size"]) == pytest.approx((coverage, width), abs=0.0005)
