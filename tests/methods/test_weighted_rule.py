import math

import numpy as np
import pytest

import cpmon
import plain
from traffic import DELAYS, arrivals, figures, hostile_scores, live_thresholds, reloaded

pytestmark = pytest.mark.filterwarnings("ignore::cpmon.CalibrationWarning")


def weighted(scores, weights, ratio="w", **settings):
    monitor = cpmon.Monitor(method="weighted", options={"ratio": ratio}, **settings)
    monitor.calibrate({"prediction": [0] * len(scores), "label": scores, "w": weights})
    return monitor


def test_golden_thresholds(golden):
    for case in golden("weighted")["thresholds"]["cases"]:
        given = case["inputs"]
        monitor = weighted(given["scores"], given["weights"], alpha=given["alpha"])
        issued = monitor.predict_one({"prediction": 0, "w": given["test_weight"]})
        assert issued.threshold == case["expected"]["threshold"], case


@pytest.mark.parametrize("delay", DELAYS)
@pytest.mark.parametrize("window", [None, 40, 100])
def test_it_equals_the_weighted_rule(delay, window):
    rng = np.random.default_rng(1)
    scores, order = hostile_scores(400), arrivals(340, delay)
    ratios = (rng.lognormal(size=400) * (rng.random(400) > 0.1)).tolist()
    expected = plain.thresholds(plain.FixedLevel(0.2), scores, 60, order, window, ratios)
    options = {"ratio": "w", "window": window}
    assert (
        live_thresholds(scores, 60, order, ratios, method="weighted", alpha=0.2, options=options) == expected
    )


@pytest.mark.parametrize("unit", [1e-300, 0.1, 1, 1e6, 1e200])
@pytest.mark.parametrize(("n", "alpha", "rank"), [(19, 0.1, 18), (149, 0.18, 123), (9, 0.7, 3)])
def test_equal_weights_of_any_size_give_the_rank_rule(unit, n, alpha, rank):
    monitor = weighted(range(1, n + 1), [unit] * n, alpha=alpha)
    assert monitor.predict_one({"prediction": 0, "w": unit}).threshold == rank


@pytest.mark.parametrize("bad", [-1.0, math.nan, None, "heavy"])
def test_a_row_with_a_bad_weight_is_set_aside(bad):
    monitor = weighted([*range(1, 20), 99], [1] * 19 + [bad])
    sets = monitor.predict({"prediction": [0, 0], "w": [bad, 1]})
    assert sets["threshold"].to_list() == [None, 18]
    assert figures(monitor, "rejected", "predictions") == (2, 1)


def test_rows_without_the_ratio_are_refused():
    with pytest.raises(cpmon.InputError, match="'w'"):
        weighted(range(1, 20), [1] * 19).predict([{"prediction": 0}])


def test_the_ratio_may_be_a_function_which_is_given_again_at_a_load():
    def ratio(rows):
        return rows["w"] ** 2

    monitor = weighted(range(1, 20), [1] * 19, ratio)
    with pytest.raises(cpmon.InputError, match="ratio"):
        reloaded(monitor)
    for each in (monitor, reloaded(monitor, options={"ratio": ratio})):
        assert [each.predict_one({"prediction": 0, "w": w}).threshold for w in (1, 1.4, 2)] == [
            18,
            19,
            math.inf,
        ]


def test_the_effective_sample_size_is_reported():
    monitor = weighted([4, 3, 2, 1], [1, 2, 3, 4])
    monitor.predict_one({"prediction": 0, "w": 1})
    assert monitor.status()["details"]["weighted"]["effective_size"] == pytest.approx(100 / 30)
