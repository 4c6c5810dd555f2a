"""The model's ordinary figures are those of their definitions, on recent labels and at calibration."""

import numpy as np
import polars as pl
import pytest
from prometheus_client import CollectorRegistry
from scipy.stats import mannwhitneyu

import cpmon
from cpmon import report
from cpmon.watch import explanation
from traffic import reloaded


def errors(rows, shift, seed=0):
    rng = np.random.default_rng(seed)
    return pl.DataFrame({"prediction": rng.normal(size=rows) + shift, "label": rng.normal(size=rows)})


def test_errors_are_those_of_the_latest_labels_and_of_the_calibration():
    start, log = errors(500, 0, 1), pl.concat([errors(3000, 0), errors(1500, 2)])
    summary = cpmon.replay(log, calibration=start, method="split").summary
    for found, rows in (
        (summary["performance"], log[-1000:]),
        (summary["performance"]["calibration"], start),
    ):
        error = rows["prediction"] - rows["label"]
        assert (found["mae"], found["bias"]) == pytest.approx((error.abs().mean(), error.mean()))
    bias = {point["row"]: point["bias"] for point in summary["performance"]["timeline"]}
    assert [bias[2700], bias[2925], bias[3150]] == pytest.approx([0, 4 / 3, 2], abs=0.25)
    assert explanation.performance(summary)["The model"].startswith("Mean absolute error 2.")


@pytest.mark.parametrize(("rate", "recent"), [(0.6, 1000), (0.02, 5000)])
def test_two_classes_have_precision_recall_and_auc_on_enough_of_each(rate, recent):
    rng = np.random.default_rng(0)
    chance = np.round(rng.random(8000) ** 2, 1)
    label = rng.random(8000) < chance * rate
    log = {"p_fraud": chance, "label": 1 * label}
    found = cpmon.replay(log, warmup=1000, method="split").summary["performance"]
    chance, label = chance[-recent:], label[-recent:]
    said, pairs = chance > 0.5, label.sum() * (~label).sum()
    assert (found["positive"], found["labelled"]) == ("fraud", recent)
    assert [found[key] for key in ("accuracy", "precision", "recall", "auc")] == pytest.approx(
        [
            (said == label).mean(),
            label[said].mean(),
            said[label].mean(),
            mannwhitneyu(chance[label], chance[~label])[0] / pairs,
        ]
    )


def test_more_classes_have_an_accuracy_and_a_label_of_none_is_wrong():
    monitor = cpmon.Monitor(method="split")
    monitor.record({"p_a": [0.5] * 4, "p_b": [0.3] * 4, "p_c": [0.2] * 4, "label": ["a", "a", "b", "z"]})
    assert monitor.status()["performance"]["accuracy"] == 0.5
    assert "auc" not in monitor.status()["performance"]


def test_figures_that_are_not_defined_are_none():
    monitor = cpmon.Monitor(method="split")
    monitor.record({"p_yes": [0.1, 0.2], "label": [0, 0]})
    assert [monitor.status()["performance"][key] for key in ("accuracy", "precision", "recall", "auc")] == [
        1,
        *[None] * 3,
    ]
    assert cpmon.replay({"lower": [0], "upper": [1], "label": [1]}).summary["performance"] is None


def test_the_timeline_is_bounded_and_the_same_however_calls_are_cut():
    log, monitor = errors(30_000, 0), cpmon.Monitor(method="split")
    for rows in log.iter_slices(7001):
        monitor.record(rows)
        monitor = reloaded(monitor)
    whole = cpmon.Monitor(method="split")
    whole.record(log)
    assert monitor.status()["performance"] == whole.status()["performance"]
    assert [point["row"] for point in whole.status()["performance"]["timeline"]] == [*range(0, 30_000, 900)]


def test_the_recent_labels_of_a_replay_are_those_of_all_groups():
    log = errors(6000, 0).with_columns(
        timestamp=1.8e9 + 600 * pl.int_range(6000), site=pl.int_range(6000) % 2
    )
    log = log.with_columns(pl.col("prediction") + 4 * pl.col("site"))
    found = cpmon.replay(log, by="site", warmup=100, method="split").summary["performance"]
    assert found["bias"] == pytest.approx((log["prediction"] - log["label"])[-1000:].mean())
    assert all(abs(point["bias"] - 2) < 0.5 for point in found["timeline"][1:-1])


def test_they_are_gauges_and_stand_on_the_page():
    result, registry = cpmon.replay(errors(3000, 1), warmup=1000, method="split"), CollectorRegistry()
    registry.register(cpmon.Collector(result.monitor))
    found = result.summary["performance"]
    assert registry.get_sample_value("cpmon_performance_bias", {"monitor": "model"}) == found["bias"]
    assert (
        registry.get_sample_value("cpmon_performance_calibration_mae", {"monitor": "model"})
        == found["calibration"]["mae"]
    )
    assert "Mean absolute error" in report.html(result)
