import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cpmon
import plain
from cpmon.plugin import Method, hookimpl
from traffic import DELAYS, arrivals, calibrated, figures, hostile_scores, live_thresholds

pytestmark = pytest.mark.filterwarnings("ignore::cpmon.CalibrationWarning")


def threshold(monitor):
    return monitor.predict_one({"prediction": 0}).threshold


def test_golden_thresholds(golden):
    for case in golden("split")["thresholds"]["cases"]:
        scores, alpha = case["inputs"]["scores"], case["inputs"]["alpha"]
        # With both bounds at 0, a label y scores |y|. With these, it scores y, which may be negative.
        bounds = {"lower": -100.0, "upper": 0.0, "prediction": 0.0}
        monitor = cpmon.Monitor(method="split", score="cqr", alpha=alpha)
        monitor.calibrate([bounds | {"label": score} for score in scores])
        assert monitor.predict_one(bounds).threshold == case["expected"]["threshold"], case


def test_golden_ranks(golden):
    for case in golden("split")["ranks"]["cases"]:
        monitor = calibrated(range(1, case["inputs"]["n"] + 1), alpha=case["inputs"]["alpha"])
        assert threshold(monitor) == case["expected"]["rank"], case


@pytest.mark.parametrize("per_event", [False, True])
def test_golden_limits(golden, per_event):
    for case in golden("split")["limits"]["cases"]:

        class Level(Method):
            name, level = "level", case["inputs"]["alpha"]

            @hookimpl
            def level_update(self, block):
                return np.full(len(block), self.level) if per_event else self.level

        monitor = calibrated(case["inputs"]["scores"], "level", plugins=[Level])
        assert threshold(monitor) == case["expected"]["threshold"], case


def test_golden_p_values(golden):
    seen = []

    class Listener(Method):
        name = "listener"

        @hookimpl
        def level_update(self, p_value):
            seen.extend(p_value[~np.isnan(p_value)])
            return 0.1

    for case in golden("split")["p_values"]["cases"]:
        monitor = calibrated(case["inputs"]["scores"], "listener", plugins=[Listener])
        monitor.predict_one({"prediction": 0, "label": case["inputs"]["test_score"]})
        assert seen.pop() == pytest.approx(case["expected"]["p"], abs=1e-9)


@given(st.integers(1, 999), st.integers(1, 4), st.integers(-1, 1))
def test_the_rank_is_exact_where_the_product_is_whole_or_nearly(thousandths, multiple, offset):
    alpha = Fraction(thousandths, 1000)
    n = max(alpha.denominator * multiple - 1 + offset, 1)
    k = math.ceil((n + 1) * (1 - alpha))
    for method in ("split", "aci"):
        monitor = calibrated(range(1, n + 1), method, alpha=thousandths / 1000, options={"window": n})
        assert threshold(monitor) == (k if k <= n else math.inf)
        assert monitor.status()["methods"]["baseline"]["mean_size"] == (2 * k if k <= n else None)


@pytest.mark.parametrize(("alpha", "expected"), [(0.1, 18), (0.09999999999, 19), (np.float64(0.1), 18)])
def test_a_configured_alpha_is_an_exact_decimal(alpha, expected):
    assert threshold(calibrated(alpha=alpha)) == expected


def test_every_order_of_exchangeable_scores_covers_k_of_n_plus_one():
    hits = 0
    for left_out in range(1, 26):
        monitor = calibrated([score for score in range(1, 26) if score != left_out])
        hits += threshold(monitor) >= left_out
    assert hits == math.ceil(25 * 0.9)


def test_the_calibration_set_stays_and_is_used_whole():
    monitor = calibrated(range(1, 5000))
    assert threshold(monitor) == 4500
    monitor.predict({"prediction": [0] * 3000, "label": [1e6] * 3000})
    assert threshold(monitor) == 4500
    assert figures(monitor, "method", "regime", "regime_changes") == ("split", None, [])


@pytest.mark.parametrize("delay", DELAYS)
@pytest.mark.parametrize("window", [1, 9, 40, 200])
def test_a_window_slides(delay, window):
    scores, order = hostile_scores(400), arrivals(340, delay)
    expected = plain.thresholds(plain.FixedLevel(0.1), scores, 60, order, window)
    assert live_thresholds(scores, 60, order, method="split", options={"window": window}) == expected


def test_cqr_moves_both_bounds_and_may_give_an_empty_interval():
    monitor = cpmon.Monitor(method="split", score="cqr")
    monitor.calibrate([{"lower": -50, "upper": 20, "label": label} for label in range(1, 20)])
    wide = monitor.predict_one({"lower": 0, "upper": 10})
    narrow = monitor.predict_one({"lower": 0, "upper": 2, "label": 1})
    assert (wide.threshold, wide.lower, wide.upper) == (-2, 2, 8)
    assert (narrow.lower, narrow.upper) == (2, 0)
    assert figures(monitor, "coverage", "mean_size") == (0, 3)
