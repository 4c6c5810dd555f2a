"""Gibbs and Candès: the bound of ACI (2021) on hostile streams, and the jump design of DtACI (2024)."""

import numpy as np
import pytest
from scipy.special import ndtr, ndtri

import cpmon

STEPS = np.arange(6000)
HOSTILE = {
    "rising": STEPS + 1.0,
    "falling": 1 / (STEPS + 1.0),
    "constant": np.ones(len(STEPS)),
    "bursts": np.where(STEPS // 300 % 2, STEPS, 0.0),
    "sawtooth": STEPS % 700.0,
    "heavy tails": np.abs(np.random.default_rng(0).standard_cauchy(len(STEPS))) * 10.0 ** (STEPS // 500),
}


def assert_bound_at_every_prefix(misses, alpha, gamma, delay=0):
    excess = np.abs(np.cumsum(np.asarray(misses) - alpha))
    assert excess.max() <= (max(alpha, 1 - alpha) + gamma * (delay + 1)) / gamma


@pytest.mark.parametrize("delay", [0, 50])
@pytest.mark.parametrize(("alpha", "gamma"), [(0.1, 0.005), (0.1, 0.2), (0.7, 0.05)])
@pytest.mark.parametrize("stream", HOSTILE)
def test_aci_keeps_its_bound_on_a_fixed_stream(stream, alpha, gamma, delay):
    log = {"prediction": np.zeros(len(STEPS)), "label": HOSTILE[stream]}
    rows = cpmon.replay(
        log, warmup=100, label_delay=delay, alpha=alpha, method="aci", options={"gamma": gamma}
    ).rows
    assert_bound_at_every_prefix(~rows["covered"].to_numpy(), alpha, gamma, delay)


@pytest.mark.parametrize("aim", ["miss", "hit"])
def test_aci_keeps_its_bound_against_an_opponent_who_sees_each_set(aim):
    monitor, misses = cpmon.Monitor(method="aci", options={"gamma": 0.02}), []
    monitor.calibrate({"prediction": [0] * 99, "label": range(1, 100)})
    for step in range(3000):
        issued = monitor.predict_one({"id": step, "prediction": 0.0})
        label = issued.upper + 1 if aim == "miss" and np.isfinite(issued.upper) else 0.0
        monitor.observe_one(step, label)
        misses.append(not issued.lower <= label <= issued.upper)
    assert_bound_at_every_prefix(misses, 0.1, 0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "expected"),
    [("dtaci", (0.906, 0.039, 0.101)), ("aci", (0.900, 0.052, 0.022)), ("split", (0.835, 0.106, 0))],
)
def test_the_jump_design(method, expected):
    """The score is Phi(Y) and the calibration an even grid, so a p-value is the design's 1 - Phi(Y)."""
    mean = np.repeat([0.075, 1.5, 0.075], 2000) * np.where(STEPS // 500 % 2, 1, -1)
    grid = {"prediction": np.zeros(9999), "label": np.arange(1, 10_000) / 10_000}
    rng, figures = np.random.default_rng(0), []
    for _ in range(20):
        log = {"prediction": np.zeros(len(STEPS)), "label": ndtr(rng.normal(mean))}
        result = cpmon.replay(log, calibration=grid, method=method, options={"window": None})
        chance = ndtr(ndtri(result.rows["threshold"].to_numpy().clip(0, 1)) - mean)
        figures.append((result.summary["coverage"], np.abs(chance - 0.9).mean(), result.summary["infinite"]))
    print("coverage, gap and infinite sets", np.mean(figures, axis=0).round(4))
    assert np.mean(figures, axis=0) == pytest.approx(expected, abs=0.005)
