import math
import subprocess
import sys

import numpy as np
import pytest

import cpmon
from cpmon_methods.smoothing import noised_outputs
from traffic import reloaded


def regression(scores, **settings):
    monitor = cpmon.Monitor(method="rscp", **settings)
    zeros = [0] * len(scores)
    monitor.calibrate({"prediction": zeros, "noised_prediction": zeros, "label": scores})
    return monitor


def smoothed_row(scores):
    plain = {f"p_{k}": 1 / len(scores) for k in range(len(scores))}
    return plain | {f"noised_p_{k}": 1 - score for k, score in enumerate(scores)}


@pytest.mark.filterwarnings("ignore::cpmon.CalibrationWarning")
def test_golden_smoothed_sets(golden):
    for case in golden("rscp")["rscp"]["cases"]:
        given, expected = case["inputs"], case["expected"]
        options = {"variant": "smoothed", "delta": given["delta"], "sigma": given["sigma"]}
        monitor = cpmon.Monitor(method="rscp", alpha=given["alpha"], options=options)
        monitor.calibrate(
            [smoothed_row([score, 1, 1, 1]) | {"label": 0} for score in given["smoothed_scores"]]
        )
        sets = monitor.predict([smoothed_row(scores) for scores in given["test_smoothed_scores"]])
        assert sets["threshold"].to_list() == pytest.approx([expected["threshold"]] * 2, abs=1e-9)
        assert [list(map(int, each)) for each in sets["set"]] == expected["label_sets"]


@pytest.mark.filterwarnings("ignore::cpmon.CalibrationWarning")
def test_golden_single_draw_ranks(golden):
    for case in golden("rscp")["single_draw"]["cases"]:
        given, expected = case["inputs"], case["expected"]
        options = {"delta": given["delta_over_sigma"], "sigma": 1}
        monitor = regression(range(1, given["n"] + 1), alpha=given["alpha"], options=options)
        threshold = monitor.predict_one({"prediction": 0, "noised_prediction": 0}).threshold
        assert threshold == (expected["rank"] if expected["finite"] else math.inf)
        level = monitor.status()["details"]["rscp"]["level"]
        assert 1 - level == pytest.approx(expected["coverage_level"], abs=1e-9)


def test_too_few_rows_are_told_how_many_the_corrected_level_needs():
    with pytest.warns(cpmon.CalibrationWarning, match="at least 26 "):
        regression(range(25), options={"delta": 1}).predict_one({"prediction": 0, "noised_prediction": 0})


def test_rounding_never_lowers_the_smoothed_threshold():
    scores = np.random.default_rng(0).random(300)
    options = {"variant": "smoothed", "delta": 1e-18, "sigma": 1, "window": 1}
    rows = [smoothed_row([score, 1]) | {"label": 0} for score in scores]
    thresholds = cpmon.replay(rows, warmup=1, alpha=0.5, method="rscp", options=options).rows["threshold"]
    assert (thresholds.to_numpy() >= 1 - (1 - scores[:-1])).all()


@pytest.mark.parametrize(
    ("options", "row", "message"),
    [
        ({}, {}, "needs the option delta"),
        ({"delta": 0}, {}, "give sigma"),
        ({"delta": 1}, {"prediction": 0}, "Log noised_prediction in every row.*option model"),
        ({"delta": 1}, {"p_a": 1, "p_b": 0, "p_c": 0, "noised_p_b": 0}, "Log noised_p_a, noised_p_c in"),
        ({"delta": 1, "model": np.sum}, {"prediction": 0}, "needs features"),
        ({"delta": 1, "model": np.sum}, {"prediction": 0, "x_1": 0}, r"returned shape \(\)"),
        ({"delta": 1, "variant": "smoothed"}, {"prediction": 0, "noised_prediction": 0}, "use single_draw"),
        ({"delta": 1, "variant": "smoothed", "base": "aps"}, {"p_1": 1, "noised_p_1": 1}, "use single_draw"),
        ({"delta": 1, "base": "aps"}, {"prediction": 0, "noised_prediction": 0}, "does not serve regression"),
    ],
)
def test_what_cannot_be_certified_is_refused(options, row, message):
    with pytest.raises(cpmon.InputError, match=message):
        cpmon.Monitor(method="rscp", options=options).calibrate([row | {"label": 1}])


def test_rows_whose_noise_is_missing_or_too_weak_are_set_aside():
    columns = ("noised_prediction", "noised_sigma", "noised_draws")
    values = [(0, 2, 1), (0, 3, None), (None, 2, 1), (0, 1.9, 1), (0, 2, 256)]
    rows = [{"prediction": 0, "label": 1} | dict(zip(columns, each, strict=True)) for each in values]
    receipt = cpmon.Monitor(method="rscp", options={"delta": 1}).calibrate(rows)
    assert (receipt.accepted, receipt.reasons) == (2, {f"bad_{name}": 1 for name in columns})


@pytest.mark.parametrize("base", ["lac", "aps", "raps", "saps"])
def test_single_draw_is_split_conformal_on_the_noised_outputs_at_the_corrected_level(base):
    rng = np.random.default_rng(1)
    noised, label = rng.random(600), rng.integers(0, 2, 600)
    log = {"p_1": rng.random(600), "Noised_P_1": noised, "label": label}
    robust = cpmon.replay(log, warmup=500, method="rscp", options={"delta": 0.1, "base": base})
    level = robust.summary["details"]["rscp"]["level"]
    split = cpmon.replay({"p_1": noised, "label": label}, warmup=500, method="split", score=base, alpha=level)
    assert robust.rows.select("set", "threshold").equals(split.rows.select("set", "threshold"))


def test_the_model_gets_features_in_the_order_of_the_first_rows_and_is_given_again_at_a_load():
    options = {"delta": 1e-9, "model": lambda x: x[:, 0] - 10 * x[:, 1]}
    monitor = cpmon.Monitor(method="rscp", options=options)
    monitor.calibrate([{"x_2": 1, "x_10": 0, "prediction": 0, "label": 1 + k} for k in range(1, 100)])
    monitor = reloaded(monitor, options={"model": options["model"]})
    sets = monitor.predict({"X_10": [1, None], "x_2": ["3", "3"], "prediction": [0, 0]})
    assert sets["upper"].to_list() == [pytest.approx(-7 + 97), None]
    with pytest.raises(cpmon.InputError, match="x_10"):
        monitor.predict_one({"x_2": 1, "prediction": 0})


@pytest.mark.parametrize(("variant", "draws"), [("single_draw", 1), ("smoothed", 256)])
def test_a_binary_model_is_called_once_for_each_draw(variant, draws):
    shown = []

    def model(x):
        shown.append(len(x))
        return (x[:, 0] > 0).astype(float)

    monitor = cpmon.Monitor(method="rscp", options={"delta": 0.01, "model": model, "variant": variant})
    monitor.calibrate({"x_1": [-1, 1] * 20, "p_1": [0.5] * 40, "label": [0, 1] * 20})
    assert monitor.predict({"x_1": [1, -1], "p_1": [0.5, 0.5]})["set"].to_list() == [["1"], ["0"]]
    assert sum(shown) == 42 * draws


@pytest.mark.parametrize(
    ("options", "start"),
    [({}, "Coverage is at least"), ({"variant": "smoothed"}, "No certificate"), ({"window": 99}, "None")],
)
def test_only_a_single_draw_on_clean_calibration_is_a_certificate(options, start):
    rows = [smoothed_row([0.2, 0.8]) | {"label": 0}] * 50
    summary = cpmon.replay(rows, warmup=40, method="rscp", options={"delta": 1} | options).summary
    assert summary["guarantee"]["promise"].startswith(start)


def test_noise_has_the_stated_law_and_is_new_at_every_call():
    def noise(**given):
        return noised_outputs(lambda x: x[:, 0] - x[:, 1], np.ones((20_000, 2)), sigma=0.5, **given)

    seeded = noise(rng=np.random.default_rng(0))["noised_prediction"]
    assert (seeded.mean(), seeded.std()) == pytest.approx((0, 0.5 * math.sqrt(2)), abs=0.01)
    averaged = noise(draws=4, rng=np.random.default_rng(0))["noised_prediction"]
    assert averaged.std() == pytest.approx(seeded.std() / 2, abs=0.01)
    assert not np.isin(noise()["noised_prediction"], noise()["noised_prediction"]).all()


def test_the_model_is_called_in_batches_of_the_inputs_shape_and_type():
    seen = []

    def model(images):
        seen.append((images.shape, images.dtype))
        return np.column_stack([images.mean(axis=(1, 2)), np.ones(len(images))])

    images = np.arange(5, dtype=np.float32)[:, None, None] * np.ones((5, 2, 3), np.float32)
    images[2, 0, 0] = np.nan
    columns = noised_outputs(model, images, sigma=1e-6, classes=["a", "b"], draws=3, batch_size=7)
    assert seen == [((7, 2, 3), np.float32), ((5, 2, 3), np.float32)]
    assert columns["noised_p_a"] == pytest.approx([0, 1, np.nan, 3, 4], abs=1e-4, nan_ok=True)


@pytest.mark.parametrize("given", [{"sigma": 0}, {"sigma": math.nan}, {"draws": 0}, {"inputs": [["a"]]}])
def test_noise_that_cannot_be_drawn_is_refused(given):
    with pytest.raises(cpmon.InputError):
        noised_outputs(lambda x: x[:, 0], **{"inputs": [[1.0]], "sigma": 1} | given)


def test_the_serving_side_loads_neither_numba_nor_polars():
    code = "import sys, cpmon_methods.smoothing; print({'numba', 'polars'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_retry_gets_its_first_answer_and_no_new_noise():
    monitor = cpmon.Monitor(method="rscp", options={"delta": 1, "model": lambda x: x[:, 0]})
    monitor.calibrate({"x_1": range(50), "prediction": range(50), "label": range(50)})
    first, again, other = (monitor.predict_one({"id": id, "x_1": 1, "prediction": 1}).upper for id in "aab")
    assert first == again != other
