import itertools
import math

import pytest

import cpmon
import plain
from traffic import DELAYS, arrivals, calibrated, hostile_scores, live_thresholds


def test_golden_thresholds(golden):
    for case in golden("nexcp")["thresholds"]["cases"]:
        given, expected = case["inputs"], case["expected"]["threshold"]
        settings = {"alpha": given["alpha"], "options": {"rho": given["decay"]}}
        if given["decay"] + given["alpha"] <= 1:
            # No number of scores could make such a set finite, so the setting is refused.
            assert expected == math.inf
            with pytest.raises(cpmon.InputError, match="infinite"):
                cpmon.Monitor(method="nexcp", **settings)
        else:
            monitor = calibrated(given["scores_oldest_first"], "nexcp", **settings)
            assert monitor.predict_one({"prediction": 0}).threshold == expected, case


@pytest.mark.filterwarnings("ignore::cpmon.CalibrationWarning")
def test_golden_test_masses_are_where_sets_turn_infinite(golden):
    for case in golden("nexcp")["thresholds"]["cases"]:
        given, mass = case["inputs"], case["expected"]["test_mass"]
        for alpha in (mass - 1e-9, mass + 1e-9):
            options = {"rho": given["decay"]}
            monitor = calibrated(given["scores_oldest_first"], "nexcp", alpha=alpha, options=options)
            assert math.isinf(monitor.predict_one({"prediction": 0}).threshold) == (alpha < mass)


@pytest.mark.parametrize("delay", DELAYS)
@pytest.mark.parametrize(("rho", "window"), [(0.99, 150), (0.93, 40), (1, 40)])
def test_it_equals_the_weighted_rule_with_decaying_weights(delay, rho, window):
    scores, order = hostile_scores(500), arrivals(440, delay)
    expected = plain.thresholds(plain.FixedLevel(0.1), scores, 60, order, window, decay=rho)
    assert (
        live_thresholds(scores, 60, order, method="nexcp", options={"rho": rho, "window": window}) == expected
    )


def test_the_defaults_are_a_decay_of_099_in_a_window_of_1000():
    scores, order = hostile_scores(1500), arrivals(300, "bursts")
    expected = plain.thresholds(plain.FixedLevel(0.1), scores, 1200, order, 1000, decay=0.99)
    assert live_thresholds(scores, 1200, order, sizes=itertools.repeat(60), method="nexcp") == expected


@pytest.mark.parametrize(("alpha", "rho"), [(0.1, 0.9), (0.07, 0.93), (0.01, 0.99), (0.1, 1.01), (0.1, 0)])
def test_a_decay_that_cannot_serve_is_refused(alpha, rho):
    with pytest.raises(cpmon.InputError, match="rho"):
        cpmon.Monitor(method="nexcp", alpha=alpha, options={"rho": rho})
