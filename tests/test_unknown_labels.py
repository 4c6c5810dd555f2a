"""Labels that are none of the classes are misses that no set could have avoided."""

import numpy as np
import polars as pl
import pytest

import cpmon
from traffic import answers, log

slow = pytest.mark.slow


def relabelled(rows, label, share=0.3, start=0):
    chosen = (np.random.default_rng(1).random(len(rows)) < share) & (np.arange(len(rows)) >= start)
    return rows.with_columns(
        label=pl.when(pl.Series(chosen)).then(pl.lit(label, pl.String)).otherwise("label")
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "split"},
        {"method": "aci"},
        *(pytest.param({"method": name}, marks=slow) for name in ("auto", "dtaci", "pid", "nexcp", "gcaci")),
        pytest.param({"method": "aci", "calibrate_per": "class"}, marks=slow),
    ],
)
def test_sets_are_as_if_those_labels_had_never_come(settings):
    rows, found = log("classification", 1500), []
    for given in (relabelled(rows, "zebra"), relabelled(rows, None)):
        monitor = cpmon.Monitor(**settings)
        monitor.calibrate(given[:500].drop_nulls("label"))
        found.append((answers(monitor.predict(given[500:])), monitor.status()["coverage"]))
    assert found[0][0] == found[1][0]
    assert found[0][1] == pytest.approx(0.7 * found[1][1], abs=0.03)


def test_they_do_not_widen_the_sets_of_a_warm_up():
    rows = cpmon.Monitor(method="split", warmup=300).predict(relabelled(log("classification", 400), "zebra"))
    assert rows["threshold"][50:].is_finite().all()


def test_they_do_not_replace_a_calibration_that_works():
    rows, monitor = log("classification", 400), cpmon.Monitor(method="split")
    monitor.calibrate(rows[:200])
    before = monitor.predict(rows[200:201])["threshold"][0]
    monitor.calibrate(relabelled(rows[201:300], "zebra", 1))
    with pytest.warns(cpmon.CalibrationWarning, match="0 usable rows"):
        assert monitor.predict(rows[300:301])["threshold"][0] == before


@slow
def test_the_incident_names_them_as_its_cause():
    rows = relabelled(log("classification", 4000), "zebra", 0.2, start=2000)
    monitor = cpmon.Monitor()
    monitor.calibrate(rows[:1000])
    assert monitor.predict(rows[1000:])["threshold"].is_finite().all()
    (incident,) = monitor.status()["incidents"]
    assert incident["kind"] == "coverage"
    assert "none of the model's classes" in incident["cause"]


def test_the_mean_size_counts_sets_of_every_class():
    monitor = cpmon.Monitor(method="split", warmup=50)
    rows = monitor.predict(log("classification", 60))
    assert monitor.status()["infinite"] > 0.1
    assert monitor.status()["mean_size"] == pytest.approx(rows["set"].list.len().mean())
