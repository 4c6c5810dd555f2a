"""Tibshirani, Barber, Candès and Ramdas (2019): covariate shift on the airfoil data."""

import numpy as np
import polars as pl
import pytest

import cpmon

pytestmark = pytest.mark.slow
TRIALS = 2000


def trials(shared, shifted):
    """Yield calibration and test rows, around a least-squares fit on a further quarter of the data."""
    table = pl.read_csv(shared / "data" / "papers" / "airfoil.csv").to_numpy()
    x, y = table[:, :5].copy(), table[:, 5]
    x[:, [0, 4]] = np.log(x[:, [0, 4]])
    design, ratio = np.column_stack([np.ones(len(y)), x]), np.exp(x[:, 4] - x[:, 0])
    rows = pl.DataFrame({f"x_{k + 1}": x[:, k] for k in range(5)} | {"ratio": ratio, "label": y})
    rng = np.random.default_rng(0)
    for _ in range(TRIALS):
        training, calibration, test = np.split(rng.permutation(len(y)), [376, 752])
        if shifted:
            test = rng.choice(test, len(test) // 4, p=ratio[test] / ratio[test].sum())
        fitted = rows.with_columns(prediction=design @ np.linalg.lstsq(design[training], y[training])[0])
        yield fitted[calibration], fitted[test]


@pytest.mark.parametrize(
    ("shifted", "weights", "coverage", "width"),
    [
        (False, None, 0.902, 16.1),
        (True, None, 0.822, 16.1),
        (True, "true", 0.909, 20.9),
        (True, "estimated", 0.910, 20.9),
    ],
)
def test_published_coverage_and_width(shared, shifted, weights, coverage, width):
    figures = []
    for calibration, test in trials(shared, shifted):
        options = {None: {}, "true": {"ratio": "ratio"}, "estimated": {"target": test.select("^x_.*$")}}
        monitor = cpmon.Monitor(method="weighted" if weights else "split", options=options[weights])
        monitor.calibrate(calibration)
        sets = monitor.predict(test.drop("label"))
        covered = test["label"].is_between(sets["lower"], sets["upper"])
        figures.append((covered.mean(), (sets["upper"] - sets["lower"]).median()))
    coverages, widths = np.transpose(figures)
    print(f"coverage {coverages.mean():.4f}, median width {np.median(widths):.2f}")
    assert coverages.mean() == pytest.approx(coverage, abs=0.005)
    assert np.median(widths) == pytest.approx(width, rel=0.06)
