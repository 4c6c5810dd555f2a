"""Prinster, Stanton, Liu and Saria (2024): a small design loop whose policies seek ever larger errors."""

import numpy as np
import pytest

import cpmon

POOL = np.linspace(0, 1, 20)
POLICIES = np.exp(np.r_[0, np.linspace(1, 4, 8)][:, None] * POOL)
VERSIONS = np.r_[[0] * 12, 1:9]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "options", "coverage"),
    [("split", {"window": 19}, 0.59), ("known_acquisition", {"policies": POLICIES}, 0.87)],
)
def test_coverage_in_the_last_round(method, options, coverage):
    rng, last = np.random.default_rng(0), []
    chances = (POLICIES / POLICIES.sum(axis=1, keepdims=True))[VERSIONS]
    for _ in range(4000):
        items = rng.multinomial(1, chances).argmax(axis=1)
        log = {
            "policy": VERSIONS,
            "pool_index": items,
            "to_calibration": np.ones(len(items), bool),
            "prediction": np.zeros(len(items)),
            "label": POOL[items] + 0.1 * np.abs(rng.normal(size=len(items))),
        }
        rows = cpmon.replay(log, warmup=12, alpha=0.2, method=method, options=options).rows
        last.append((rows["covered"][-1], np.isinf(rows["threshold"][-1])))
    measured, infinite = np.mean(last, axis=0)
    print(f"coverage {measured:.4f}, infinite {infinite:.4f}")
    assert measured == pytest.approx(coverage, abs=0.02)
