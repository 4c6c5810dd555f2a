"""Small inputs that other tools got wrong. Alpha is 0.1 and the method is split unless stated."""

import math
import tracemalloc

import numpy as np
import pytest

import cpmon
from traffic import calibrated, figures, reloaded


def test_rank_off_by_one():
    one = calibrated(range(1, 20)).predict_one({"prediction": 100})
    assert (one.lower, one.upper) == (82, 118)


def test_rank_from_floating_point():
    assert calibrated(range(1, 150), alpha=0.18).predict_one({"prediction": 0}).threshold == 123


def test_too_few_scores():
    monitor = calibrated(range(1, 6))
    with pytest.warns(cpmon.CalibrationWarning, match="at least 9"):
        one = monitor.predict_one({"prediction": 0})
    assert (one.lower, one.upper, one.threshold) == (-math.inf, math.inf, math.inf)
    assert figures(monitor, "infinite", "mean_size") == (1, None)
    assert any("at least 9" in note for note in monitor.status()["notes"])
    assert calibrated(range(1, 10)).predict_one({"prediction": 0}).threshold == 9


@pytest.mark.parametrize(("label", "coverage"), [(18, 1), (-18, 1), (math.nextafter(18, 19), 0)])
def test_label_on_the_bound(label, coverage):
    monitor = calibrated()
    monitor.predict_one({"prediction": 0, "label": label})
    assert monitor.status()["coverage"] == coverage


@pytest.mark.parametrize("column", ["label", "prediction"])
def test_nan_in_calibration(column):
    rows = [{"prediction": 0.0, "label": float(score)} for score in range(1, 20)]
    for place in (0, 7, 21):
        rows.insert(place, {"prediction": 0.0, "label": 99.0} | {column: math.nan})
    monitor = cpmon.Monitor(method="split")
    receipt = monitor.calibrate(rows)
    assert (receipt.accepted, receipt.rejected) == (19, 3)
    assert monitor.predict_one({"prediction": 0}).threshold == 18
    assert figures(monitor, "rejected", "predictions", "labelled") == (3, 1, 0)


def test_weights_parted_from_scores():
    monitor = cpmon.Monitor(method="weighted", alpha=0.25, options={"ratio": "w"})
    monitor.calibrate({"prediction": [0] * 4, "label": [4, 3, 2, 1], "w": [1, 2, 3, 4]})
    assert monitor.predict_one({"prediction": 0, "w": 1}).threshold == 3


def test_test_weight_ignored():
    monitor = cpmon.Monitor(method="weighted", options={"ratio": "w"})
    monitor.calibrate({"prediction": [0] * 19, "label": range(1, 20), "w": [1] * 19})
    assert monitor.predict({"prediction": [0] * 3, "w": [1, 2, 5]})["threshold"].to_list() == [
        18,
        19,
        math.inf,
    ]


def test_feedback_lost_on_restart():
    monitor = calibrated(method="aci", options={"gamma": 0.01})
    monitor.predict_one({"id": "a", "prediction": 0})
    monitor.observe_one("a", 50)
    monitor = reloaded(monitor)
    assert monitor.status()["details"]["aci"]["level"] == pytest.approx(0.091)
    monitor.predict_one({"id": "b", "prediction": 0})
    monitor.observe_one("b", 1)
    assert monitor.status()["details"]["aci"]["level"] == pytest.approx(0.092)


@pytest.mark.parametrize("label", [20, "20", 20.0, np.int8(20)])
def test_class_names_as_indices(label):
    row = {"p_10": 0.1, "p_20": 0.7, "p_30": 0.2}
    monitor = cpmon.Monitor(method="split")
    monitor.calibrate([row | {"label": label}] * 9)
    one = monitor.predict_one(row | {"label": label})
    assert (one.threshold, one.set, monitor.status()["coverage"]) == (pytest.approx(0.3), ["20"], 1)


def test_class_absent_from_calibration():
    monitor = cpmon.Monitor(method="split")
    monitor.calibrate([{"p_a": 0.5, "p_b": 0.5, "p_c": 0.0, "label": label} for label in "ab" * 10])
    one = monitor.predict_one({"p_a": 0.1, "p_b": 0.1, "p_c": 0.8})
    assert (one.threshold, one.set) == (0.5, ["c"])


def test_pending_counted_as_wrong():
    monitor = calibrated()
    monitor.predict({"id": ["hit", "miss", "open"], "prediction": [0, 0, 0]})
    monitor.observe({"id": ["hit", "miss", "open"], "label": [1, 50, None]})
    assert figures(monitor, "coverage", "pending", "labelled", "rejected") == (0.5, 1, 2, 0)


@pytest.mark.parametrize("method", ["split", "weighted", "aci"])
def test_quadratic_memory(method):
    def peak(rows):
        rng = np.random.default_rng(0)
        columns = {"id": np.arange(rows), "prediction": np.zeros(rows), "w": rng.uniform(0.5, 2, rows)}
        monitor = cpmon.Monitor(method=method, options={"ratio": "w"} if method == "weighted" else {})
        tracemalloc.start()
        try:
            monitor.calibrate(columns | {"label": rng.normal(size=rows)})
            assert len(monitor.predict(columns)) == rows
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(100)  # Compiling takes memory too.
    small, large = peak(5000), peak(50_000)
    assert large < 15 * small
    assert large < 1000 * 100_000
