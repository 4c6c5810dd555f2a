import itertools

import pytest

import plain
from traffic import DELAYS, arrivals, from_p_values, hostile_scores, live_thresholds

P_VALUES = [0.5, 0.001, 0.9, 0.03, 0.001, 0.7, 0.2, 0.004] * 3


def run(given):
    options = {name: given[name] for name in ("gammas", "eta", "sigma")}
    return from_p_values(given["betas"], "dtaci", alpha=given["alpha"], options=options)


def test_golden_levels(golden):
    for case in golden("dtaci")["averaged"]["cases"]:
        levels, misses = run(case["inputs"])
        expected = case["expected"]
        last = zip(expected["final_expert_levels"], expected["final_probabilities"], strict=True)
        assert levels == pytest.approx([*expected["levels"], sum(a * p for a, p in last)], abs=1e-9)
        assert misses == expected["errors"]


def test_golden_tie_is_a_miss(golden):
    for case in golden("dtaci")["tie"]["cases"]:
        levels, misses = run(case["inputs"])
        assert misses == case["expected"]["errors"]
        assert levels[-1] == pytest.approx(case["expected"]["next_level"], abs=1e-9)


def test_golden_default_eta(golden):
    for case in golden("dtaci")["eta"]["cases"]:
        alpha, eta = case["inputs"]["alpha"], case["expected"]["eta"]
        default, stated, other = (
            from_p_values(P_VALUES, "dtaci", 999, alpha=alpha, options=options)[0]
            for options in ({}, {"eta": eta, "sigma": 0.001}, {"eta": 1.001 * eta, "sigma": 0.001})
        )
        assert default == pytest.approx(stated, abs=1e-12)
        assert default != pytest.approx(other, abs=1e-12)


@pytest.mark.parametrize("delay", DELAYS)
@pytest.mark.parametrize(("alpha", "window"), [(0.1, 99), (0.05, 250), (0.3, None)])
def test_it_equals_its_definition(delay, alpha, window):
    scores, order = hostile_scores(700), arrivals(640, delay)
    expected = plain.thresholds(plain.DtACI(alpha), scores, 60, order, window)
    assert (
        live_thresholds(scores, 60, order, method="dtaci", alpha=alpha, options={"window": window})
        == expected
    )


@pytest.mark.slow
@pytest.mark.parametrize(("window", "forgotten"), [(50, 5000), (None, float("inf"))])
def test_todays_p_value_stands_in_only_where_the_window_is_gone(window, forgotten):
    scores, order = hostile_scores(12_050), arrivals(12_000, "stragglers")
    order = order[: order.index((False, 11_999)) + 1]
    gammas = (0.001, 0.004, 0.016)
    expected = plain.thresholds(plain.DtACI(0.1, gammas), scores, 50, order, window, forgotten=forgotten)
    settings = {"method": "dtaci", "options": {"window": window, "gammas": gammas}}
    assert live_thresholds(scores, 50, order, None, itertools.repeat(50), **settings) == expected
