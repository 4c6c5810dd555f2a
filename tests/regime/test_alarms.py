"""Coverage alarms: rare while sets hold, quick when they fail, and gone once they hold again."""

import runpy

import numpy as np
import pytest

import cpmon
from traffic import figures


def audited(*stretches, seed=0, alpha=0.1):
    """Return the summary of served sets that miss at each rate for so many rows."""
    rates = np.concatenate([np.full(rows, rate) for rows, rate in stretches])
    misses = np.random.default_rng(seed).random(len(rates)) < rates
    frame = {"lower": np.zeros(len(rates)), "upper": np.zeros(len(rates)), "label": misses * 1.0}
    return cpmon.replay(frame, alpha=alpha).summary


@pytest.mark.slow
@pytest.mark.parametrize("alpha", [0.01, 0.1, 0.5])
def test_healthy_served_sets_raise_at_most_one_alarm_in_100000_labels(alpha):
    assert len(audited((500_000, alpha), alpha=alpha)["alarms"]) <= 5


@pytest.mark.slow
@pytest.mark.parametrize("calibration", [9, 30, 100, 1000])
def test_the_spread_of_a_small_calibration_set_raises_no_more(calibration):
    rng, alarms = np.random.default_rng(calibration), 0
    for _ in range(50):
        rows = calibration + 10_000
        frame = {"prediction": np.zeros(rows), "label": rng.normal(size=rows)}
        summary = cpmon.replay(frame, warmup=calibration, method="split").summary
        alarms += sum(alarm["method"] == "baseline" for alarm in summary["alarms"])
    assert alarms <= 5


@pytest.mark.slow
@pytest.mark.parametrize("method", ["aci", "auto"])
def test_an_adaptive_method_raises_no_more(method):
    frame = {"prediction": np.zeros(200_000), "label": np.random.default_rng(0).normal(size=200_000)}
    summary = cpmon.replay(frame, warmup=1000, label_delay=50, method=method).summary
    assert sum(alarm["method"] == method for alarm in summary["alarms"]) <= 2


@pytest.mark.slow
@pytest.mark.parametrize("task", ["regression", "classification"])
def test_the_baseline_alarms_within_a_median_of_200_labels_of_an_abrupt_drift(shared, task):
    scenarios, delays = runpy.run_path(str(shared / "tools" / "scenarios.py")), []
    for seed in range(15):
        frame = scenarios["make"]("drift-abrupt", task, seed)
        summary = cpmon.replay(frame, warmup=1000, method="split").summary
        first = next(alarm["row"] for alarm in summary["alarms"] if alarm["method"] == "baseline")
        delays.append(first + 1000 - scenarios["CHANGE"])
        assert summary["verdict"] == "failing"
    assert min(delays) > 0
    assert np.median(delays) <= 200


@pytest.mark.slow
def test_an_alarm_comes_as_fast_after_100000_quiet_labels_as_after_2000():
    def delay(quiet):
        summaries = (audited((quiet, 0.1), (1000, 0.3), seed=seed) for seed in range(11))
        return np.median([summary["alarms"][-1]["row"] - quiet for summary in summaries])

    assert 0 < delay(100_000) < 1.5 * delay(2000)


@pytest.mark.parametrize("failure", [500, 30_000])
@pytest.mark.parametrize("seed", range(3))
def test_an_alarm_stays_while_sets_fail_and_clears_when_they_recover(failure, seed):
    summary = audited((2000, 0.1), (failure, 0.3), (4000, 0.1), seed=seed)
    (alarm,) = summary["alarms"]
    assert 2000 < alarm["row"] < 2000 + failure < alarm["cleared"]
    assert (alarm["method"], summary["verdict"]) == ("logged", "ok")


def test_a_second_failure_is_a_second_alarm():
    summary = audited((500, 0.4), (4000, 0.1), (500, 0.4))
    assert [alarm["cleared"] is None for alarm in summary["alarms"]] == [False, True]
    assert summary["verdict"] == "failing"


def test_sets_that_cover_too_much_raise_no_alarm():
    assert audited((20_000, 0.0))["alarms"] == []


def test_an_alarm_has_the_number_of_predictions_before_it():
    monitor = cpmon.Monitor()
    monitor.record({"id": range(300), "lower": [0] * 300, "upper": [0] * 300})
    monitor.observe({"id": range(100), "label": [1] * 100})
    assert [(alarm["row"], alarm["method"]) for alarm in monitor.status()["alarms"]] == [(300, "logged")]


def test_a_new_calibration_clears_the_alarm_once_its_labels_show_health():
    monitor, rows = (
        cpmon.Monitor(method="split"),
        {"prediction": [0] * 1000, "label": np.arange(1000) * 7 % 200},
    )
    monitor.calibrate({"prediction": [0] * 200, "label": [1] * 200})
    monitor.predict(rows)
    monitor.calibrate(rows)
    assert figures(monitor, "verdict") == ("failing",)
    monitor.predict(rows)
    assert figures(monitor, "verdict") == ("ok",)
    assert all(1000 < alarm["cleared"] <= 2000 for alarm in monitor.status()["alarms"])
