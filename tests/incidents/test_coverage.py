"""One fault is one `coverage` incident, with the right date and place, until later labels show that it is over."""

import re

import numpy as np
import polars as pl
import pytest

import cpmon
from cpmon.watch import explanation
from days import DAY, START, Traffic, day_of, fails, hold_out, live_through, monitor_of, replayed, verdicts
from traffic import reloaded

LIVE = Traffic(300)
KINDS = {
    "live": (LIVE, 1),
    "nightly, with weekly versions": (Traffic(1000, batch=True, shock=0.05, delay=(1, 1), version_days=7), 3),
    "in runs": (Traffic(96, serial=0.8), 10),
    "late, with weekly versions": (Traffic(300, delay=(10, 20), version_days=7), 16),
    "sampled": (Traffic(1000, labelled=0.1, delay=(0, 2)), 6),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_failure_that_is_repaired_is_one_incident_with_its_dates(kind):
    traffic, within = KINDS[kind]
    summary = replayed(traffic.log(120, coverage=fails(40, 60)))
    [incident] = summary["incidents"]
    assert (incident["kind"], incident["severity"], incident["where"]) == ("coverage", "critical", [])
    assert day_of(incident["since"]) == pytest.approx(40, abs=2)
    assert 40 < day_of(incident["raised"]) < 41 + within
    assert day_of(incident["closed"]) > 60 + traffic.delay[0]
    assert summary["verdict"] == "ok"


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_ten_healthy_years_open_few_incidents(kind):
    opened = [
        replayed(KINDS[kind][0].log(365, seed), calibration=hold_out(seed))["incidents"] for seed in range(10)
    ]
    assert sum(map(len, opened)) <= 3


@pytest.mark.slow
def test_neither_new_versions_nor_calibrations_nor_restarts_lose_the_evidence():
    def upkeep(monitor, day):
        monitor.calibrate(hold_out(day))
        return reloaded(monitor) if day % 8 == 0 else monitor

    log = Traffic(60, delay=(3, 3), version_days=1).log(30, coverage=fails(10))
    summaries = live_through(monitor_of(max_versions=12), log, upkeep)
    assert "f" not in verdicts(summaries)[:13]
    assert set(verdicts(summaries)[20:]) == {"f"}
    assert {each["id"] for summary in summaries for each in summary["incidents"]} == {1}
    assert day_of(summaries[-1]["incidents"][0]["since"]) == pytest.approx(10, abs=1.5)


def test_the_verdict_says_up_to_when_labels_are_in():
    summary = live_through(monitor_of(), Traffic(100, delay=(5, 5)).log(20))[-1]
    recent = summary["methods"]["baseline"]["recent"]
    assert day_of(summary["verified_until"]) == day_of(recent["end"]) == pytest.approx(15, abs=0.02)
    assert recent["low"] < summary["methods"]["baseline"]["recent_coverage"] < recent["high"]
    assert f"({recent['low']:.1%} to {recent['high']:.1%})" in explanation.headline(summary)
    assert "from 9 Jan 2026" in explanation.headline(summary)


def test_coverage_a_little_low_on_few_labels_is_not_said_to_hold():
    monitor = cpmon.Monitor(alpha=0.05)
    monitor.record(
        {"lower": [0] * 250, "upper": [1] * 250, "label": [2 * (row % 13 == 12) for row in range(250)]}
    )
    assert monitor.status()["verdict"] == "unknown"
    assert explanation.headline(monitor.status()).startswith("Too few labels to tell")


@pytest.mark.parametrize("misses_first", [False, True])
def test_half_a_batch_of_labels_raises_and_clears_nothing(misses_first):
    traffic, monitor = Traffic(1000, batch=True), monitor_of()
    live_through(monitor, traffic.log(10, coverage=lambda day: 0.9 if misses_first else 0.6))
    last = traffic.log(1, first=10, coverage=lambda day: 0.9 if misses_first else 0.6)
    monitor.record(last.drop("label", "label_timestamp"))
    monitor.observe(last.sort(pl.col("label").abs(), descending=misses_first)["id", "label"][:300])
    assert (monitor.status()["verdict"] == "failing") != misses_first


def canary(share, days=(10, 20), last=30):
    log = LIVE.log(last)
    bad = pl.col("day").is_between(*days, "left") & (pl.col("id") % 10 < 10 * share)
    return log.with_columns(
        model_version=pl.when(bad).then(pl.lit("v2")).otherwise(pl.lit("v1")),
        label=pl.when(bad).then(3 * pl.col("label")).otherwise("label"),
    )


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.1, 0.5, 1])
def test_a_bad_version_is_named_and_its_rollback_ends_the_incident(share):
    summaries = live_through(monitor_of(), canary(share))
    [incident] = summaries[19]["incidents"]
    assert incident["where"] == [{"column": "model_version", "values": ["v2"]}]
    assert day_of(incident["since"]) == pytest.approx(10, abs=1)
    assert incident["advice"].startswith("Roll back version v2")
    assert {part["model_version"]: part["verdict"] for part in summaries[19]["parts"]} == {
        "v1": "ok",
        "v2": "failing",
    }
    assert verdicts(summaries)[12:20] + verdicts(summaries)[24:] == "f" * 8 + "o" * 6
    assert len(summaries[-1]["incidents"]) == 1


def test_retiring_a_canary_ends_its_incident_at_once():
    monitor = monitor_of()
    assert verdicts(live_through(monitor, canary(0.1, (10, 12), 12))).endswith("f")
    monitor.retire("v2")
    assert monitor.status()["incidents"][0]["closed"]
    assert [part["retired"] for part in monitor.status()["parts"]] == [False, True]


def test_a_successor_without_labels_inherits_the_incident():
    monitor = monitor_of()
    live_through(monitor, canary(1, (10, 12), 12))
    monitor.retire("v2")
    monitor.record(
        LIVE.log(1, first=12).drop("label", "label_timestamp").with_columns(model_version=pl.lit("v3"))
    )
    summary = monitor.status()
    assert (summary["verdict"], summary["parts"][-1]["verdict"]) == ("failing", "failing")


def stores(count, rows, broken):
    log = Traffic(rows).log(30).with_columns(store=pl.col("id") % count)
    return log.with_columns(label=pl.when(broken).then(2.5 * pl.col("label")).otherwise("label"))


def test_a_failure_of_many_small_groups_is_one_incident_on_all_traffic():
    summary = replayed(stores(60, 120, pl.col("day") >= 20), by="store")
    [incident] = summary["incidents"]
    assert (incident["where"], summary["verdict"]) == ([], "failing")
    assert day_of(incident["since"]) == pytest.approx(20, abs=1)


def test_groups_that_fail_at_different_times_have_an_incident_each():
    day, store = pl.col("day"), pl.col("store")
    log = stores(4, 400, ((store == 1) & day.is_between(5, 20)) | ((store == 2) & (day >= 15)))
    summary = live_through(monitor_of(by="store"), log)[-1]
    found = [(each["where"], each["closed"] is None) for each in summary["incidents"]]
    assert found == [([{"column": "store", "values": [name]}], name == "2") for name in "12"]
    assert [part["verdict"] == "failing" for part in summary["parts"]] == [False, False, True, False]


def test_several_alphas_share_an_incident():
    summary = replayed(LIVE.log(40, coverage=fails(10, 20, 0.5)), alpha=[0.1, 0.2, 0.02])
    [incident] = summary["incidents"]
    assert incident["closed"]
    assert {alarm.get("alpha") for alarm in summary["alarms"]} == {None, 0.2, 0.02}


@pytest.mark.parametrize(
    ("served", "verdict"), [(None, "failing"), ("aci", "at_risk"), ("logged", "at_risk")]
)
def test_the_verdict_follows_the_sets_that_are_served(served, verdict):
    log = LIVE.log(30, coverage=fails(10))
    summary = replayed(
        log.with_columns(lower=-9, upper=9) if served == "logged" else log, method="aci", served=served
    )
    assert (summary["served"], summary["verdict"]) == (served or "baseline", verdict)


@pytest.mark.parametrize("label", [0.0, 99.0])
def test_a_row_dated_next_year_hides_no_later_failure(label):
    log, monitor = LIVE.log(30, coverage=lambda day: 0.6 if 5 <= day < 8 or day >= 25 else 0.9), monitor_of()

    def stray(monitor, day):
        if day == 6:
            monitor.record([{"timestamp": START + 400 * DAY, "prediction": 0.0, "label": label}])

    summary = live_through(monitor, log, stray)[-1]
    assert [(round(day_of(x["since"])), x["closed"] is None) for x in summary["incidents"]] == [
        (5, False),
        (25, True),
    ]
    assert day_of(summary["verified_until"]) < 30


def test_sets_that_are_far_wider_are_not_advised():
    rng = np.random.default_rng(0)
    label = rng.normal(size=6000) * np.where((np.arange(6000) > 1000) & (rng.random(6000) < 0.3), 10_000, 1)
    summary = replayed({"prediction": 0 * label, "label": label}, method="aci")
    assert (summary["verdict"], summary["methods"]["aci"]["verdict"]) == ("failing", "ok")
    assert "serve the sets" not in summary["incidents"][0]["advice"]


def test_the_cause_is_that_of_the_start_though_the_inputs_have_returned():
    rng, row = np.random.default_rng(0), np.arange(9000)
    x = rng.normal(size=len(row)) + 3 * ((row >= 3000) & (row < 4500))
    log = {"x_load": x, "prediction": 0 * x, "label": rng.normal(size=len(row)) * np.where(row >= 3000, 3, 1)}
    incident = next(x for x in cpmon.replay(log, warmup=1000).summary["incidents"] if x["kind"] == "coverage")
    assert "x_load is higher" in incident["cause"]


@pytest.mark.parametrize("timed", [True, False])
def test_a_long_life_keeps_every_count_in_a_bounded_timeline(timed):
    log = Traffic(1000).log(100, coverage=fails(97))
    result = cpmon.replay(
        log if timed else log["prediction", "label"], method="split", calibration=hold_out()
    )
    buckets = (
        cpmon.monitor.runtime_of(result.monitor).flow.watch.levels[0].observers["alarms"].timelines.of(0)
    )
    assert len(buckets) <= 512
    assert (buckets["rows"].sum(), buckets["misses"][:, 0].sum()) == (
        len(log),
        (~result.rows["covered"]).sum(),
    )
    assert result.summary["incidents"][0]["since_row"] == pytest.approx(97_000, abs=100)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_a_slow_drift_is_not_taken_for_dependence(seed):
    log = Traffic(1000).log(150, seed, lambda day: 0.9 - day / 1500)
    [incident] = replayed(log)["incidents"]
    assert day_of(incident["raised"]) < 105  # when coverage is 0.83
    assert not incident["closed"]


@pytest.mark.slow
def test_a_small_lasting_failure_does_not_close():
    [incident] = replayed(Traffic(1000).log(250, coverage=fails(50, coverage=0.865)))["incidents"]
    assert not incident["closed"]


@pytest.mark.parametrize("timed", [True, False])
def test_groups_that_fail_together_have_one_incident_and_no_other(timed):
    log = stores(6, 600, pl.col("day") >= 20)
    summary = replayed(log if timed else log.drop("timestamp", "label_timestamp"), by="store", served="split")
    assert [(each["kind"], each["where"]) for each in summary["incidents"]] == [("coverage", [])]


def test_the_incident_of_a_group_that_serves_no_more_closes():
    log = stores(2, 300, (pl.col("store") == 1) & (pl.col("day") >= 5))
    summaries = live_through(
        monitor_of(by="store"), log.filter((pl.col("store") == 0) | (pl.col("day") < 10))
    )
    assert verdicts(summaries)[7:20] + verdicts(summaries)[-1] == "f" * 13 + "o"


def test_a_rollback_that_does_not_help_is_advised_no_longer():
    log = canary(1, (10, 15)).with_columns(pl.col("label") * (1 + 2 * (pl.col("day") >= 15)))
    [incident] = live_through(monitor_of(), log)[-1]["incidents"]
    assert (incident["where"], "Roll back" in incident["advice"]) == ([], False)


def test_labels_that_were_misspelt_long_ago_are_not_the_cause():
    row = np.arange(9000)
    label = np.where(row < 1000, "Yes!", np.where((row > 8000) | (row % 20 == 0), "no", "yes"))
    summary = cpmon.replay(
        {"p_yes": [0.9] * 9000, "p_no": [0.1] * 9000, "label": label},
        calibration={"p_yes": [0.9] * 99, "p_no": [0.1] * 99, "label": ["yes"] * 99},
        method="split",
    ).summary
    assert summary["verdict"] == "failing"
    assert "classes" not in summary["incidents"][-1]["cause"]


def test_serving_sets_that_adapt_turns_a_failure_into_a_degraded_model():
    monitor = monitor_of(method="aci")
    assert verdicts(live_through(monitor, LIVE.log(12, coverage=fails(3)))).endswith("f")
    monitor.predict(LIVE.log(1, first=12, coverage=fails(3)))
    found = [(each["kind"], each["closed"] is None) for each in monitor.status()["incidents"]]
    assert found == [("coverage", False), ("degraded", True)]


@pytest.mark.slow
@pytest.mark.parametrize(("served", "kinds"), [("baseline", ["data", "coverage"]), ("logged", ["data"])])
def test_a_broken_input_is_the_cause_and_makes_no_second_ticket(served, kinds):
    log = Traffic(300, delay=(3, 3)).log(40, coverage=fails(10, 20, 0.75))
    sound = pl.Series(np.random.default_rng(0).normal(size=len(log)))
    log = log.with_columns(x_age=pl.when(~pl.col("day").is_between(10, 19)).then(sound))
    calibration = hold_out() | {"x_age": sound[:2000]}
    monitor = cpmon.Monitor(method="split", served=served)
    monitor.calibrate(calibration)
    summaries = live_through(monitor, log.with_columns(lower=-9, upper=9) if served == "logged" else log)
    assert [each["kind"] for each in summaries[-1]["incidents"]] == kinds
    for incident in summaries[18]["incidents"][1:]:
        assert "x_age" in incident["cause"]
        assert "do not calibrate" in incident["advice"]


def test_sets_that_adapt_and_fail_again_in_one_fault_keep_their_incident():
    log = LIVE.log(30, coverage=lambda day: 0.9 if day < 3 else 0.6 if day < 20 else 0.1)
    summaries = live_through(monitor_of(method="aci", served="aci", options={"gamma": 0.0003}), log)
    assert re.search("f+a+f", verdicts(summaries).replace("u", ""))
    assert [each["kind"] for each in summaries[-1]["incidents"]] == ["coverage", "degraded"]


def test_loaded_timelines_have_the_very_type_that_their_kernels_take():
    """Equal types that differ in this flag pass in a process that has compiled for one, and fail in a new one."""
    monitor = monitor_of()
    live_through(monitor, LIVE.log(2))
    timelines = cpmon.monitor.runtime_of(reloaded(monitor)).flow.watch.levels[0].observers["alarms"].timelines
    assert all(each.dtype.isalignedstruct for each in (timelines.of(0), timelines.series, timelines.parts))
