"""What a monitor watches, whose sets the verdict is about, and logs that are only audited."""

import math

import numpy as np
import polars as pl
import pytest

import cpmon
from traffic import calibrated, figures, log, reloaded

DRIFTING = log("regression", 3000, change=1500)


def bounded(frame, half_width):
    return frame.with_columns(
        lower=pl.col("prediction") - half_width, upper=pl.col("prediction") + half_width
    )


def test_a_new_monitor_makes_nothing_up():
    for monitor in (cpmon.Monitor(), calibrated()):
        assert figures(monitor, "predictions", "labelled", "pending", "rejected") == (0, 0, 0, 0)
        assert figures(monitor, "coverage", "mean_size", "regime", "verdict") == (None, None, None, "unknown")
        assert figures(monitor, "regime_changes", "alarms") == ([], [])


def test_a_few_labels_give_no_verdict():
    monitor = calibrated()
    monitor.predict({"prediction": [0] * 5, "label": [0] * 5})
    assert figures(monitor, "coverage", "verdict") == (1, "unknown")
    monitor.predict({"prediction": [0] * 200, "label": [0] * 200})
    assert monitor.status()["verdict"] == "ok"


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "aci"])
def test_the_baseline_is_split_conformal_frozen_at_calibration(method):
    watched = cpmon.replay(DRIFTING, warmup=500, method=method).summary["methods"]
    assert list(watched) == [method, "baseline"]
    assert (
        watched["baseline"] == cpmon.replay(DRIFTING, warmup=500, method="split").summary["methods"]["split"]
    )


def test_a_replay_is_judged_by_the_baseline_which_adapting_would_hide():
    summary = cpmon.replay(DRIFTING, warmup=500).summary
    assert (summary["served"], summary["verdict"]) == ("baseline", "failing")
    assert summary["coverage"] == summary["methods"]["auto"]["coverage"] > 0.88


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "served", "verdict"), [("predict", "auto", "at_risk"), ("record", "baseline", "failing")]
)
def test_the_monitors_own_sets_are_served_once_callers_take_them(call, served, verdict):
    monitor = cpmon.Monitor()
    monitor.calibrate(DRIFTING[:500])
    getattr(monitor, call)(DRIFTING[500:])
    assert figures(reloaded(monitor), "served", "verdict") == (served, verdict)
    monitor.predict_one(DRIFTING.drop("id").row(0, named=True))
    assert monitor.status()["served"] == "auto"


@pytest.mark.parametrize(("half_width", "verdict"), [(0.5, "failing"), (50, "at_risk")])
def test_logged_sets_are_served_where_there_are_any(half_width, verdict):
    frame, monitor = bounded(DRIFTING, half_width), cpmon.Monitor(method="aci")
    monitor.calibrate(DRIFTING[:500])
    monitor.predict(frame[500:])
    for summary in (monitor.status(), cpmon.replay(frame, warmup=500, method="aci").summary):
        assert (summary["served"], summary["verdict"]) == ("logged", verdict)
        assert summary["coverage"] == summary["methods"]["aci"]["coverage"]
        assert summary["methods"]["logged"]["mean_size"] == pytest.approx(2 * half_width)


def test_a_log_of_bounds_and_labels_is_audited_without_calibration():
    frame = {
        "lower": [0, 0, -math.inf, 2, 0, None, 0],
        "upper": [2, 4, math.inf, 1, 2, None, math.nan],
        "label": [2, 5, 1e9, 1.5, None, 1, 1],
    }
    result = cpmon.replay(frame)
    assert result.rows["covered"].to_list() == [True, False, True, False, None, None, None]
    assert result.rows["method"].to_list() == ["logged"] * 5 + [None] * 2
    summary = result.summary
    assert (list(summary["methods"]), summary["served"], summary["coverage"]) == (["logged"], "logged", 0.5)
    assert [summary[key] for key in ("mean_size", "infinite", "pending", "rejected")] == [2, 0.2, 1, 2]


@pytest.mark.parametrize("sets", [[["a", "b"], [], ["c"], ["a"]], ['["a", "b"]', "[]", '["c"]', "a"]])
def test_a_log_of_sets_and_labels_is_audited(sets):
    monitor = cpmon.Monitor()
    monitor.record({"id": range(4), "set": sets})
    monitor = reloaded(monitor)
    monitor.observe({"id": range(4), "label": ["b", "a", "c", "z"]})
    assert figures(monitor, "served", "coverage", "mean_size", "rejected") == ("logged", 0.5, 1, 0)


@pytest.mark.parametrize(("alpha", "verdict"), [(0.1, "failing"), (0.2, "ok")])
def test_logged_sets_are_held_against_alpha(alpha, verdict):
    labels = np.random.default_rng(0).random(3000)
    frame = {"lower": np.zeros(3000), "upper": np.full(3000, 0.8), "label": labels}
    assert cpmon.replay(frame, alpha=alpha).summary["verdict"] == verdict


def test_a_pinned_monitor_names_the_regime_on_request_only_and_issues_the_same():
    quiet, asked = (cpmon.replay(DRIFTING, warmup=500, method="aci", detect=on) for on in (False, True))
    assert (quiet.summary["regime"], quiet.rows["regime"].null_count()) == (None, 2500)
    assert asked.summary["regime"] == "drift"
    assert quiet.rows.drop("regime").equals(asked.rows.drop("regime"))


def test_a_change_of_regime_has_the_number_of_predictions_before_it():
    result = cpmon.replay(DRIFTING, warmup=500, label_delay=5)
    regimes = ["stationary"] * 2500
    for change in result.summary["regime_changes"]:
        regimes[change["row"] :] = [change["regime"]] * (2500 - change["row"])
    assert result.rows["regime"].to_list() == regimes
    assert (result.summary["regime"], result.summary["method"]) == result.rows.select("regime", "method").row(
        -1
    )


def test_without_calibration_rows_the_first_labels_calibrate():
    monitor = cpmon.Monitor(method="split", warmup=19)
    sets = monitor.predict({"prediction": [0] * 30, "label": range(1, 31)})
    assert sets["threshold"].to_list() == [math.inf] * 9 + list(range(9, 19)) + [18] * 11


def test_a_second_calibration_starts_afresh_and_earlier_labels_still_count():
    monitor = calibrated(method="aci")
    monitor.predict_one({"id": "old", "prediction": 0})
    monitor.calibrate({"prediction": [0] * 19, "label": range(101, 120)})
    assert monitor.predict_one({"prediction": 0}).threshold == 118
    monitor.observe_one("old", 50)
    assert figures(monitor, "labelled", "coverage") == (1, 0)
    assert monitor.status()["details"]["aci"]["level"] == 0.1


def test_a_summary_is_the_callers_own():
    monitor = cpmon.replay(DRIFTING, warmup=500).monitor
    status, expected = monitor.status(), repr(monitor.status())
    for item in (*status["alarms"], *status["regime_changes"], *status["details"].values()):
        item.clear()
    assert repr(monitor.status()) == expected


def test_one_stray_row_with_bounds_does_not_silence_the_verdict_for_good():
    monitor = cpmon.Monitor(method="split")
    monitor.calibrate(DRIFTING[:500])
    monitor.predict_one({"prediction": 0, "lower": -1, "upper": 1})
    monitor.predict(DRIFTING[500:])
    assert monitor.status()["verdict"] == "failing"
