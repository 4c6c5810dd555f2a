import polars as pl
import pytest

import cpmon
from cpmon.watch import explanation
from traffic import calibrated, log

STEADY, DRIFTING = log("regression", 2500), log("regression", 2500, change=1800)


def summary_of(frame, **settings):
    return cpmon.replay(frame, **{"warmup": 1000} | settings).summary


def scripted(*runs, **settings):
    """Return a monitor's summary after runs of labels that are fine (True) or all miss (False)."""
    monitor = calibrated([*range(1, 1000)], **settings)
    for rows, fine in runs:
        monitor.record(
            {"prediction": [0] * rows, "label": [(7 * i % 10 * 99 + 50) * fine or 2000 for i in range(rows)]}
        )
    return monitor.status()


def test_a_healthy_model_needs_nothing():
    summary = summary_of(STEADY)
    assert explanation.headline(summary).startswith("Coverage holds: ")
    assert explanation.findings(summary) == {"What to do": "Nothing."}


def test_a_failure_has_its_row_its_cause_and_a_remedy():
    summary = summary_of(DRIFTING)
    [row] = [alarm["row"] for alarm in summary["alarms"] if alarm["method"] == "baseline"]
    findings, change = explanation.findings(summary), summary["regime_changes"][-1]
    assert 800 < row < 850
    assert "failing since row 800. " in explanation.headline(summary)
    assert f"(drift, found at row {change['row']}). {change['evidence']}" in findings["Likely cause"]
    assert "retrain" in findings["What to do"]


@pytest.mark.parametrize(("method", "advised"), [("aci", True), ("split", False)])
def test_the_own_sets_are_advised_only_if_they_hold(method, advised):
    findings = explanation.findings(summary_of(log("regression", 4000, change=1200), method=method))
    assert (f"serve the sets of {method}" in findings["What to do"]) == advised
    assert "Not known" in findings["Likely cause"]


def test_served_sets_that_were_always_too_small_are_not_blamed_on_the_traffic():
    narrow = STEADY.with_columns(lower=pl.col("prediction") - 0.5, upper=pl.col("prediction") + 0.5)
    assert "too small" in explanation.findings(summary_of(narrow))["Likely cause"]
    assert (
        "also hold the prediction"
        in explanation.findings(summary_of(narrow.drop("prediction"), warmup=0))["What to do"]
    )


def test_misspelt_labels_are_named_as_the_cause():
    frame = log("classification", 1500)
    frame = pl.concat([frame[:1000], frame[1000:].with_columns(label=pl.lit("other"))])
    assert (
        explanation.findings(summary_of(frame))["Likely cause"]
        == "500 labels are none of the model's classes."
    )


def test_sets_that_hold_by_adapting_do_not_hide_the_model():
    frame, monitor = log("regression", 4000, change=1200), cpmon.Monitor()
    monitor.calibrate(frame[:1000])
    monitor.predict(frame[1000:])
    summary = monitor.status()
    findings = explanation.findings(summary)
    assert summary["verdict"] == "at_risk"
    assert "the served sets hold only by adapting" in explanation.headline(summary)
    assert "drift" in findings["Likely cause"]


def test_earlier_failures_are_counted():
    summary = scripted((100, False), (2000, True), (100, False), (2000, True))
    last = summary["alarms"][-1]
    assert f"It failed 2 times, last from row {last['since_row']:,}." in explanation.headline(summary)


def test_a_failure_that_comes_back_says_so():
    summary = scripted((100, False), (2000, True), (100, False))
    assert explanation.headline(summary).endswith("It has happened before, as early as row 0.")


def test_without_a_verdict_it_says_what_is_awaited():
    monitor = calibrated()

    def advice():
        return explanation.findings(monitor.status())["What to do"]

    assert explanation.headline(monitor.status()) == "No predictions have come yet."
    assert "Send the model's predictions" in advice()
    monitor.predict_one({"id": "a", "prediction": 0})
    assert "Send the labels" in advice()
    monitor.observe_one("A ", 1)
    assert "same ids" in advice()
    monitor.observe_one("a", 1)
    assert advice() == "Wait for more labels."


def test_moved_inputs_are_told_before_any_label_has_come():
    summary = summary_of(DRIFTING[1000:].drop("label"), warmup=None, calibration=DRIFTING[:1000])
    assert "x_a is higher" in explanation.findings(summary)["What changed"]


def test_the_worst_group_speaks_for_the_monitor():
    groups = [STEADY.with_columns(site=pl.lit("calm")), DRIFTING.with_columns(site=pl.lit("stormy"))]
    summary = summary_of(pl.concat(groups), by="site", alpha=[0.1, 0.2], method="split")
    assert [explanation.title(part) for part in explanation.ranked(summary)] == [
        "group stormy, target 90%",
        "group stormy, target 80%",
        "group calm, target 90%",
        "group calm, target 80%",
    ]
    assert explanation.headline(summary).startswith(
        "Coverage has been failing since row 800 for group stormy."
    )
    assert "more" not in explanation.headline(summary)


def test_spells_run_from_the_first_row_to_the_last():
    changes = [
        {"row": 10, "regime": "drift", "method": "dtaci", "caveat": "Mind."},
        {"row": 25, "regime": "stationary", "method": "split"},
        {"row": 30, "regime": "drift", "method": "dtaci", "caveat": "Mind."},
    ]
    spells = explanation.spells({"regime": "drift", "method": "dtaci", "regime_changes": changes}, 40)
    assert [spell[:4] for spell in spells] == [
        (0, 10, "stationary", None),
        (10, 25, "drift", "dtaci"),
        (25, 30, "stationary", "split"),
        (30, 40, "drift", "dtaci"),
    ]
    assert explanation.caveats(spells) == ["Mind."]
    assert explanation.spells({"regime": None, "method": "aci", "regime_changes": []}, 40) == []
