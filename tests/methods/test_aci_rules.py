import itertools
import math

import numpy as np
import pytest

import cpmon
import plain
from traffic import DELAYS, arrivals, calibrated, from_p_values, hostile_scores, live_thresholds, log


def test_golden_levels_from_p_values(golden):
    for case in golden("aci")["from_betas"]["cases"]:
        given, expected = case["inputs"], case["expected"]
        options = {"gamma": given["gamma"]}
        levels, misses = from_p_values(given["betas"], "aci", alpha=given["alpha"], options=options)
        assert levels[:-1] == pytest.approx(expected["levels"], abs=1e-9)
        assert misses == expected["errors"]


def test_golden_levels_from_misses(golden):
    for case in golden("aci")["from_errors"]["cases"]:
        given = case["inputs"]
        p_values = [0.001 if miss else 1 for miss in given["errors"]]
        levels, misses = from_p_values(
            p_values, "aci", alpha=given["alpha"], options={"gamma": given["gamma"]}
        )
        assert misses == given["errors"]
        assert levels[:-1] == pytest.approx(case["expected"]["levels"], abs=1e-9)


def test_golden_thresholds_from_scores(golden):
    for case in golden("aci")["from_scores"]["cases"]:
        given, expected = case["inputs"], case["expected"]
        labels = given["initial_scores"] + given["stream"]
        result = cpmon.replay(
            {"prediction": [0] * len(labels), "label": labels},
            warmup=len(given["initial_scores"]),
            label_delay=given["delay"],
            method="aci",
            alpha=given["alpha"],
            options={"gamma": given["gamma"], "window": given["window"]},
        )
        assert result.rows["threshold"].to_list() == expected["thresholds"], case
        assert [int(not hit) for hit in result.rows["covered"]] == expected["errors"]
        if not given["delay"]:
            assert result.summary["details"]["aci"]["level"] == pytest.approx(
                expected["final_level"], abs=1e-9
            )


@pytest.mark.parametrize("delay", DELAYS)
@pytest.mark.parametrize(("alpha", "gamma", "window"), [(0.1, 0.005, 99), (0.1, 0.05, 19), (0.5, 0.2, None)])
def test_it_equals_its_definition(delay, alpha, gamma, window):
    scores, order = hostile_scores(800), arrivals(740, delay)
    expected = plain.thresholds(plain.ACI(alpha, gamma), scores, 60, order, window)
    options = {"gamma": gamma, "window": window}
    assert live_thresholds(scores, 60, order, method="aci", alpha=alpha, options=options) == expected
    assert math.inf in expected or gamma < 0.01
    assert -math.inf in expected or gamma < 0.1


def test_it_stays_exact_when_labels_come_long_after_their_window_is_gone():
    scores, order = hostile_scores(9050), arrivals(9000, "stragglers")
    expected = plain.thresholds(plain.ACI(0.1, 0.02), scores, 50, order, 50)
    options = {"gamma": 0.02, "window": 50}
    assert (
        live_thresholds(scores, 50, order, None, itertools.repeat(50), method="aci", options=options)
        == expected
    )


@pytest.mark.parametrize("delay", [0, 1, 100, 5000])
def test_a_replay_equals_the_definition(delay):
    scores = hostile_scores(6030 + delay)
    rows = len(scores) - 30
    order = sorted(
        itertools.product((False, True), range(rows)), key=lambda each: (each[1] + delay * each[0], each[0])
    )
    expected = plain.thresholds(plain.ACI(0.1, 0.001), scores, 30, order, 30)
    result = cpmon.replay(
        {"prediction": [0] * len(scores), "label": scores},
        warmup=30,
        label_delay=delay,
        method="aci",
        options={"gamma": 0.001, "window": 30},
    )
    assert result.rows["threshold"].to_list() == expected


def test_the_defaults_on_classes_are_lac_a_step_of_0005_and_a_window_of_1000():
    frame = log("classification", 1600, change=1400)
    scores = [1 - row[f"p_{row['label']}"] for row in frame.to_dicts()]
    expected = plain.thresholds(plain.ACI(0.1, 0.005), scores, 1200, arrivals(400, "none"), 1000)
    assert cpmon.replay(frame, warmup=1200, method="aci").rows["threshold"].to_list() == expected


def test_the_level_follows_the_issued_bounds_where_rounding_parts_them_from_the_score():
    rng = np.random.default_rng(0)
    predictions = np.round(rng.uniform(0, 100, 3000), 1)
    labels = np.round(predictions + rng.choice([-0.3, -0.1, 0.1, 0.2, 0.3], 3000), 1)
    result = cpmon.replay({"prediction": predictions, "label": labels}, warmup=100, method="aci")
    covered = result.rows["covered"].to_numpy()
    assert (covered != (abs(labels - predictions)[100:] <= result.rows["threshold"].to_numpy())).any()
    assert result.summary["details"]["aci"]["level"] == pytest.approx(0.1 + 0.005 * (0.1 - ~covered).sum())


def test_labels_that_never_come_leave_the_level_alone():
    monitor = calibrated(method="aci")
    assert set(monitor.predict({"id": range(500), "prediction": [0] * 500})["threshold"]) == {18}
    assert monitor.status()["details"]["aci"]["level"] == 0.1


@pytest.mark.parametrize("gamma", [0, -0.1, math.nan, math.inf, "fast"])
def test_a_step_that_cannot_serve_is_refused(gamma):
    with pytest.raises(cpmon.InputError, match="gamma"):
        cpmon.Monitor(method="aci", options={"gamma": gamma})
