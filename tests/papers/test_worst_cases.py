"""The shifts that attain the bounds of `lp_robust` (Aolaritei et al. 2025) and test that of `rscp`."""

import numpy as np
import pytest

import cpmon
from cpmon_methods.smoothing import noised_outputs

TRIALS, DELTA, SIGMA = 300, 0.125, 0.25


def mean_coverage(trial, method, options):
    rng, coverages = np.random.default_rng(0), []
    for _ in range(TRIALS):
        calibration, log = trial(rng)
        coverages.append(
            cpmon.replay(log, calibration=calibration, method=method, options=options).summary["coverage"]
        )
    print(f"coverage {np.mean(coverages):.4f}")
    return np.mean(coverages)


@pytest.mark.parametrize(
    ("method", "options", "coverage"),
    [("lp_robust", {"epsilon": 0.1, "rho": 0.05}, 0.900), ("split", {}, 0.750)],
)
@pytest.mark.slow
def test_levy_prokhorov_shift(method, options, coverage):
    def trial(rng):
        u = rng.random(1000)
        scores = rng.random(1000), np.where(u < 0.05, 10, u + 0.1)
        return ({"prediction": np.zeros(1000), "label": each} for each in scores)

    assert mean_coverage(trial, method, options) == pytest.approx(coverage, abs=0.003)


@pytest.mark.parametrize(
    ("delta", "coverage"), [(DELTA, 0.918), (0, 0.817)], ids=["corrected", "uncorrected"]
)
@pytest.mark.slow
def test_single_draw_smoothing_under_attack(delta, coverage):
    def rows(rng, budget):
        x = rng.normal(size=500)
        y = x + rng.normal(0, 0.1, len(x))
        x += budget * np.sign(x - y)
        return {"prediction": x, "label": y} | noised_outputs(lambda x: x, x, sigma=SIGMA, rng=rng)

    measured = mean_coverage(
        lambda rng: (rows(rng, 0), rows(rng, DELTA)), "rscp", {"delta": delta, "sigma": SIGMA}
    )
    assert measured == pytest.approx(coverage, abs=0.005)
