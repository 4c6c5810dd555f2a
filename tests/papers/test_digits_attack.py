"""Gendler, Weng, Daniel and Romano (2022): a gradient attack on a network, here for scikit-learn's digits."""

import runpy
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(Path(__file__).parents[2] / "examples" / "digits_attack.py")


def test_split_fails_under_attack_and_rscp_holds_with_small_sets(example):
    results = example["experiment"]()
    print(results)
    assert results["split"]["clean"][0] == pytest.approx(0.9, abs=0.015)
    assert results["split"]["attacked"][0] < 0.8
    for method in ("rscp", "rscp, smoothed"):
        coverage, size = results[method]["attacked"]
        assert 0.9 <= coverage < results[method]["clean"][0]
        assert size <= 3


@pytest.mark.parametrize("sigma", [0, 0.4])
def test_the_attack_keeps_to_its_budget_and_uses_it(example, sigma):
    rng = np.random.default_rng(0)
    images, labels = (each[:100] for each in example["load_digits"](return_X_y=True))
    images = images / 16
    moved = example["attack"](example["train"](images, labels, rng), images, labels, rng, sigma)
    lengths = np.linalg.norm(moved - images, axis=1)
    assert 0.18 < lengths.mean() <= lengths.max() <= 0.2 + 1e-12
    assert 0 <= moved.min() <= moved.max() <= 1
