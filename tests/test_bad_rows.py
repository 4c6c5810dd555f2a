"""Calls of the wrong shape, and rows that are not right."""

import json
import math

import numpy as np
import pytest

import cpmon
from traffic import calibrated, figures, reloaded

BAD_NUMBERS = [math.nan, None, math.inf, "", "twelve", "1,5", [1, 2], {"a": 1}, 10**400]
CLASSES = {"p_a": 0.7, "p_b": 0.2, "p_c": 0.1}


def classifier(method="split", **settings):
    monitor = cpmon.Monitor(method=method, **settings)
    monitor.calibrate([CLASSES | {"label": "a"}] * 19)
    return monitor


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"method": "dtacl"}, "dtacl.*Did you mean 'dtaci'"),
        ({"method": "absolute"}, "unknown method 'absolute'.*split"),
        ({"score": "residual"}, "unknown score 'residual'.*absolute"),
        ({"method": "aci", "options": {"gama": 0.1}}, "gama.*gamma"),
        ({"method": "split", "options": {"window": 0}}, "window"),
        ({"options": {"drift": "nothing"}}, "nothing"),
        ({"options": {"drift": "auto"}}, "auto"),
        ({"alfa": 0.1}, "alfa.*alpha"),
        *(({"alpha": alpha}, "alpha") for alpha in (0, 1, -0.1, 90, math.nan, "tenth")),
    ],
)
def test_wrong_settings_are_refused_with_cause_and_remedy(settings, words):
    with pytest.raises(cpmon.InputError, match=words):
        cpmon.Monitor(**settings)


@pytest.mark.parametrize(
    ("call", "rows", "words"),
    [
        ("predict", [{"id": "b", "yhat": 1}], "'prediction'.*'yhat'.*prediction="),
        ("predict", [{"id": "b"} | CLASSES], "'prediction'"),
        ("predict", {"id": ["b", "c"], "prediction": [1]}, "id has 2, prediction has 1"),
        ("predict", {"id": "b", "prediction": 1}, "list"),
        ("predict", [{"prediction": 1, "Prediction ": 2}], "both match"),
        ("predict", [{"prediction": 1, "lower": 0}], "'upper'"),
        ("predict", [1.0, 2.0], "list of dicts"),
        ("predict", np.zeros((2, 2)), "list of dicts"),
        ("predict", None, "list of dicts"),
        ("predict", [{}], "prediction"),
        ("predict_one", {"id": "b"}, "'prediction'"),
        ("predict_one", {}, "empty"),
        ("predict_one", 3.2, "dict"),
        ("observe", [{"label": 1}], "'id'"),
        ("observe", [{"id": "a", "y": 1}], "'label'.*label="),
        ("calibrate", [{"prediction": 1}], "'label'"),
        ("calibrate", [{"label": 1}], "'prediction'"),
    ],
)
def test_a_wrong_shape_fails_the_call_and_changes_nothing(call, rows, words):
    monitor = calibrated(method="aci")
    monitor.predict_one({"id": "a", "prediction": 0})
    before = monitor.status()
    with pytest.raises(cpmon.InputError, match=words):
        getattr(monitor, call)(rows)
    assert monitor.status() == before
    assert monitor.predict_one({"id": "b", "prediction": 0}).upper == 18


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([{"yhat": 1.0, "label": 1}], "no model output.*'yhat'"),
        ([{"prediction": 3.2, "label": 1} | CLASSES], "task is unclear"),
        ([{"prediction": 1.0, "label": 1}], "does not serve regression"),
    ],
)
def test_refused_first_rows_do_not_settle_the_task(rows, words):
    monitor = cpmon.Monitor(method="split", score="lac")
    with pytest.raises(cpmon.InputError, match=words):
        monitor.calibrate(rows)
    assert monitor.calibrate([CLASSES | {"label": "a"}] * 19).accepted == 19


@pytest.mark.parametrize("row", [{"p_a": 0.5, "p_b": 0.5}, CLASSES | {"p_d": 0.0}])
def test_other_classes_are_a_wrong_shape(row):
    with pytest.raises(cpmon.InputError, match=r"p_[cd]"):
        classifier().predict([row])


@pytest.mark.parametrize("bad", BAD_NUMBERS, ids=lambda bad: str(bad)[:9])
def test_a_bad_prediction_keeps_its_place_and_the_others_go_on(bad):
    monitor = calibrated()
    sets = monitor.predict({"id": ["a", "b", "c"], "prediction": [1, bad, 2.5], "label": [1, 1, 1]})
    assert sets["upper"].to_list() == [19, None, 20.5]
    assert set(sets.drop("id").row(1)) == {None}
    assert sets["id"].to_list() == ["a", "b", "c"]
    one = monitor.predict_one({"id": "d", "prediction": bad})
    assert (one.id, one.lower, one.upper, one.threshold, one.method) == ("d", None, None, None, None)
    assert figures(monitor, "predictions", "labelled", "rejected_reasons") == (2, 2, {"bad_prediction": 2})
    assert monitor.predict_one({"id": "b", "prediction": 0}).upper == 18


@pytest.mark.parametrize("bad", [math.nan, None, -0.1, 1.1, 70, "high"])
def test_a_bad_probability_is_set_aside(bad):
    monitor = classifier()
    assert monitor.predict([CLASSES | {"p_b": bad}, CLASSES])["set"].to_list() == [None, ["a"]]
    assert monitor.predict_one(CLASSES | {"p_b": bad}).set is None
    assert monitor.status()["rejected_reasons"] == {"bad_probability": 2}


@pytest.mark.parametrize("bad", ["twelve", math.inf, [1, 2]])
def test_a_bad_label_is_set_aside_and_the_prediction_waits_on(bad):
    monitor = calibrated()
    monitor.predict({"id": ["a", "b"], "prediction": [0, 0]})
    assert monitor.observe({"id": ["a", "b"], "label": [bad, 1]}) == (1, 1, {"bad_label": 1})
    monitor.observe_one("a", bad)
    assert figures(monitor, "labelled", "pending", "rejected") == (1, 1, 2)
    monitor.observe_one("a", 50)
    assert figures(monitor, "coverage", "pending") == (0.5, 0)


def test_a_bad_timestamp_is_set_aside():
    monitor = calibrated()
    sets = monitor.predict({"prediction": [0, 0, 0], "timestamp": ["2024-01-01", "yesterday", None]})
    assert sets["upper"].to_list() == [18, None, 18]
    assert monitor.status()["rejected_reasons"] == {"bad_timestamp": 1}


@pytest.mark.parametrize("settles", [False, True])
def test_a_repeat_gets_its_first_answer_and_counts_once(settles):
    monitor = calibrated(options={"window": 19})
    row = {"id": "a", "prediction": 0, "label": 5 if settles else None}
    first = monitor.predict_one(row)
    monitor.predict({"prediction": [0] * 19, "label": [99] * 19})
    assert monitor.predict_one({"prediction": 0}).upper == 99
    assert monitor.predict_one(row) == reloaded(monitor).predict_one(row) == first
    assert monitor.predict([row, row])["upper"].to_list() == [18, 18]
    assert figures(monitor, "predictions", "labelled", "rejected") == (21, 19 + settles, 0)


@pytest.mark.parametrize("other", [{"prediction": 1}, {"x_a": 2}, {"lower": -2}])
def test_the_same_id_with_other_content_is_a_bad_row(other):
    monitor, row = cpmon.Monitor(), {"id": "a", "prediction": 0, "x_a": 1, "lower": -1, "upper": 1}
    assert monitor.predict([row, row | other | {"label": 0}])["upper"].to_list() == [math.inf, None]
    assert figures(monitor, "labelled", "pending", "rejected_reasons") == (
        0,
        1,
        {"conflicting_prediction": 1},
    )


@pytest.mark.parametrize("early", [False, True])
def test_the_first_label_stands(early):
    monitor, labels = calibrated(), {"id": ["a"] * 3, "label": [50, 1, 50]}
    steps = [lambda: monitor.predict_one({"id": "a", "prediction": 0}), lambda: monitor.observe(labels)]
    for step in steps[:: -1 if early else 1]:
        step()
    assert figures(monitor, "labelled", "coverage", "rejected_reasons") == (1, 0, {"conflicting_label": 1})


def test_an_early_label_waits_and_never_informs_its_own_prediction():
    monitor = calibrated(options={"window": 9})
    monitor.observe_one("a", 99)
    assert figures(monitor, "labelled", "waiting_labels") == (0, 1)
    assert monitor.predict({"id": ["z", "a", "b"], "prediction": [0] * 3})["upper"].to_list() == [19, 19, 99]
    assert figures(monitor, "labelled", "coverage", "waiting_labels") == (1, 0, 0)


def test_labels_that_come_before_any_other_row_fare_as_later_ones_do():
    labels = {"id": ["a", "b", None, "a"], "label": [1, None, 1, 1]}
    first, later = cpmon.Monitor(method="split"), calibrated()
    assert first.observe(labels) == later.observe(labels)
    assert figures(first, "waiting_labels", "rejected") == figures(later, "waiting_labels", "rejected")


def test_labels_that_come_before_any_other_row_survive_a_restart():
    monitor = cpmon.Monitor(method="split")
    monitor.observe_one("a", "b")
    monitor = reloaded(monitor)
    monitor.calibrate([CLASSES | {"label": "a"}] * 19)
    monitor.predict_one(CLASSES | {"id": "a"})
    assert figures(monitor, "labelled", "coverage", "waiting_labels") == (1, 0, 0)


@pytest.mark.parametrize("method", ["split", "aci", "nexcp+dtaci", "auto"])
def test_a_label_that_is_none_of_the_classes_is_a_miss_and_is_reported(method):
    monitor = classifier(method)
    monitor.predict([CLASSES | {"id": row, "label": "zebra"} for row in range(150)])
    monitor.predict_one(CLASSES | {"id": "a"})
    monitor.observe_one("a", 0)
    assert figures(monitor, "labelled", "coverage", "unknown_classes", "rejected") == (151, 0, 151, 0)
    assert any("none of the classes" in note for note in monitor.status()["notes"])


def test_a_hit_is_decided_by_the_issued_bounds_and_never_by_the_score():
    monitor = calibrated([0.2] * 19)
    label = 0.1 + 0.2
    assert label - 0.1 > 0.2
    assert monitor.predict_one({"prediction": 0.1, "label": label}).upper == label
    assert monitor.status()["coverage"] == 1

    monitor, label = calibrated([0.7] * 19), 1e-17
    assert label + 0.7 <= 0.7
    assert monitor.predict_one({"prediction": -0.7, "label": label}).upper == 0
    assert monitor.status()["coverage"] == 0


def test_a_prediction_without_an_id_gets_its_set_and_is_not_remembered():
    monitor = calibrated()
    assert monitor.predict({"id": [None, None, ""], "prediction": [0, 1, 2]})["upper"].to_list() == [
        18,
        19,
        20,
    ]
    assert monitor.observe([{"id": None, "label": 0}]).reasons == {"no_id": 1}
    assert figures(monitor, "predictions", "pending", "labelled") == (3, 0, 0)


@pytest.mark.parametrize("method", ["auto", "aci", "weighted"])
def test_numbers_at_the_edge_of_floating_point_leave_a_summary_in_json(method):
    rng = np.random.default_rng(0)
    labels, predictions = rng.normal(size=900), np.zeros(900)
    labels[300:340], predictions[320:360] = 8e307, -1.7e308
    result = cpmon.replay({"prediction": predictions, "label": labels}, warmup=200, method=method)
    assert json.loads(json.dumps(result.summary, allow_nan=False))["predictions"] == 700
    assert not result.rows["lower"].is_nan().any()


def test_calibration_labels_that_are_none_of_the_classes_are_reported():
    monitor = cpmon.Monitor(method="split")
    monitor.calibrate([CLASSES | {"label": index % 3} for index in range(30)])
    assert monitor.predict_one(CLASSES).threshold == math.inf
    assert any("none of the classes" in note for note in monitor.status()["notes"])
