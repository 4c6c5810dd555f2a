"""Deployments that break what the papers assume, each healthy and failing, under default settings."""

import itertools
import json

import numpy as np
import polars as pl
import pytest

import cpmon
import worlds
from cpmon.watch import explanation
from traffic import uncut
from worlds import DAY, HOUR

SEEDS = [0, pytest.param(1, marks=pytest.mark.slow)]


def alarms(summary, method="baseline"):
    return [alarm for alarm in summary["alarms"] if alarm["method"] == method]


def regimes(summary):
    return {change["regime"] for change in summary["regime_changes"]}


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "world", [worlds.deliveries, worlds.stores, worlds.fraud, worlds.audited, worlds.canary]
)
def test_a_healthy_model_is_quiet_and_a_failing_one_raises_the_alarm(world, seed):
    log = world(seed)
    healthy, failing = cpmon.replay(log).summary, cpmon.replay(world(seed, failing=True)).summary
    assert (healthy["verdict"], healthy["alarms"]) == ("ok", [])
    assert healthy["coverage"] >= 0.885
    assert failing["verdict"] == "failing"
    assert failing["coverage"] >= 0.885
    assert alarms(failing)[0]["row"] + failing["warmup"] >= (
        5000 if world is worlds.canary else len(log) // 2
    )


@pytest.mark.slow
def test_deliveries_whose_quick_labels_come_first_show_no_failure_and_no_drift():
    log = worlds.deliveries(0, days=4, per_day=30_000)
    assert "drift" in regimes(cpmon.replay(log, label_horizon=0).summary)
    for settings in ({}, {"label_horizon": "3h"}):
        summary = cpmon.replay(log, **settings).summary
        assert (summary["alarms"], regimes(summary)) == ([], set())
        assert HOUR < summary["label_horizon_seconds"] <= 3 * HOUR


@pytest.mark.slow
def test_deliveries_with_half_a_million_pending():
    log = worlds.deliveries(0, days=2, per_day=1_500_000).with_columns(
        label_timestamp=pl.col("timestamp") + pl.col("label") * 420
    )
    noon = worlds.START + 20 * HOUR
    assert log.filter(pl.col("timestamp") <= noon, pl.col("label_timestamp") > noon).height > 500_000
    summary = cpmon.replay(log, warmup=10_000, keep_rows=False).summary
    assert len(summary["alarms"]) <= len(log) / 100_000
    assert (alarms(summary), summary["verdict"]) == ([], "ok")
    assert summary["coverage"] >= 0.885


def test_labels_that_are_late_for_no_reason_are_not_held():
    log = worlds.deliveries(0)
    lateness = np.random.default_rng(1).exponential(HOUR, len(log))
    summary = cpmon.replay(log.with_columns(label_timestamp=pl.col("timestamp") + lateness)).summary
    assert summary["label_horizon_seconds"] is None
    assert summary["label_delay_seconds"] == pytest.approx(HOUR, rel=0.7)


@pytest.mark.slow
def test_the_shocks_that_stores_share_raise_no_alarm_with_or_without_timestamps():
    log = worlds.stores(0, days=120)
    assert alarms(cpmon.replay(log.drop("timestamp"), warmup=42_000).summary) == []
    summary = cpmon.replay(log).summary
    assert summary["warmup"] == 21 * 2000
    assert summary["alarms"] == []


def test_recent_coverage_spans_ten_whole_batches():
    result = cpmon.replay(worlds.stores(0, days=50), method="split")
    expected = result.rows["covered"][-10 * 2000 :].mean()
    assert result.summary["methods"]["split"]["recent_coverage"] == pytest.approx(expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_rare_class_is_covered_and_the_verdict_names_it(seed):
    summary = cpmon.replay(worlds.fraud(seed)).summary
    assert summary["classes"]["fraud"]["baseline"]["coverage"] < 0.05
    assert summary["classes"]["fraud"]["auto"]["coverage"] >= 0.85
    assert summary["weak_classes"] == ["fraud"]
    assert summary["mean_size"] < 1.5


def test_it_says_how_many_labels_the_rare_class_lacks():
    monitor = cpmon.Monitor()
    monitor.calibrate({"p_fraud": [0.01] * 996 + [0.6] * 4, "label": [0] * 996 + [1] * 4})
    assert monitor.predict_one({"p_fraud": 0.01}).set == ["not_fraud", "fraud"]
    assert monitor.status()["lacking_labels"] == {"fraud": 5}
    assert "fraud needs 5 more labels" in " ".join(monitor.status()["notes"])


@pytest.mark.parametrize("method", ["auto", "split", "aci"])
def test_label_probability_makes_sets_and_figures_stand_for_all_rows(method):
    log = worlds.audited(0)
    result = cpmon.replay(log, method=method, warmup=30_000)
    truth = log["truth"][30_000:]
    covered = truth.is_between(result.rows["lower"], result.rows["upper"]).mean()
    assert covered == pytest.approx(0.9, abs=0.02)
    assert result.summary["coverage"] == pytest.approx(covered, abs=0.015)
    assert not result.summary["labelled_only"]


def test_a_label_may_bring_its_own_probability():
    monitor = cpmon.Monitor(method="split")
    monitor.calibrate({"prediction": [0] * 19, "label": range(1, 20)})
    monitor.observe([{"id": "early", "label": 99, "label_probability": 0.5}])
    monitor.predict({"id": ["early", "late"], "prediction": [0, 0]})
    monitor.observe([{"id": "late", "label": 0, "label_probability": 0.125}])
    assert monitor.status()["coverage"] == 8 / (8 + 2)


@pytest.mark.parametrize("clean", [False, True])
def test_without_label_probability_the_figures_are_marked_and_the_difference_is_no_drift(clean):
    calibration = (
        worlds.audited(9, rows=2000).select("x_risk", "prediction", label="truth") if clean else None
    )
    summary = cpmon.replay(worlds.audited(0).drop("label_probability"), calibration=calibration).summary
    assert summary["labelled_only"]
    assert summary["labelled_share"] == pytest.approx(0.136, abs=0.01)
    assert "labelled rows only" in " ".join(summary["notes"])
    assert "drift" not in regimes(summary)
    assert (summary["alarms"], summary["verdict"]) == ([], "unknown" if clean else "ok")


def test_labels_that_are_merely_scarce_are_not_marked_and_still_raise_the_alarm():
    log = worlds.canary(0).drop("model_version").with_row_index()
    log = log.with_columns(
        label=pl.when(pl.col("index") % 10 == 0).then(pl.col("label") + 2 * (pl.col("index") > 15_000))
    )
    summary = cpmon.replay(log).summary
    assert (summary["labelled_only"], summary["verdict"]) == (False, "failing")


def test_a_canary_is_judged_apart():
    summary = cpmon.replay(worlds.canary(0, failing=True)).summary
    parts = {part["model_version"]: part for part in summary["parts"]}
    assert summary["methods"]["baseline"]["coverage"] > 0.88
    assert parts["v2"]["methods"]["baseline"]["coverage"] == pytest.approx(0.6, abs=0.05)
    assert (parts["v1"]["verdict"], parts["v2"]["verdict"]) == ("ok", "failing")
    assert {alarm["model_version"] for alarm in summary["alarms"]} == {"v2"}


def test_one_label_reaches_every_version_whenever_it_comes():
    monitor = cpmon.Monitor(method="split")
    monitor.calibrate({"prediction": [0] * 19, "label": range(1, 20)})
    monitor.predict({"id": ["a", "b"], "prediction": [0, 0], "model_version": ["live"] * 2})
    monitor.observe_one("a", 5)
    shadow = monitor.predict({"id": ["a", "b"], "prediction": [50, 1], "model_version": ["shadow"] * 2})
    monitor.observe_one("b", 5)
    summary = monitor.status()
    assert shadow["upper"].to_list() == [68, 19]
    assert {part["model_version"]: part["coverage"] for part in summary["parts"]} == {
        "live": 1,
        "shadow": 0.5,
    }
    assert [summary[key] for key in ("labelled", "rejected", "pending", "waiting_labels")] == [4, 0, 0, 0]


def test_old_versions_retire_and_are_dropped_past_the_cap_with_their_counts_kept():
    rng, week = np.random.default_rng(0), np.arange(80_000) // 8000
    label = rng.normal(size=len(week)) * np.where(week == 7, 3, 1)
    log = {"model_version": week, "prediction": np.zeros(len(week)), "label": label}
    summary = cpmon.replay(log, method="split", warmup=2000, max_versions=4).summary
    states = {part["model_version"]: (part["verdict"], part["retired"]) for part in summary["parts"]}
    assert states == {"6": ("ok", True), "7": ("unknown", True), "8": ("ok", False), "9": ("ok", False)}
    [incident] = summary["incidents"]
    assert (incident["where"], incident["since_row"]) == (
        [{"column": "model_version", "values": ["7"]}],
        54_000,
    )
    assert summary["verdict"] == "ok"
    assert [summary[key] for key in ("predictions", "labelled", "orphan_labels", "waiting_labels")] == [
        78_000
    ] * 2 + [0] * 2


SETTINGS = {"by": "horizon", "id": "store,day", "alpha": [0.2, 0.05], "label_delay": "7d"}


def test_each_horizon_is_monitored_as_if_alone():
    log = worlds.horizons(0)
    result = cpmon.replay(log, warmup=700, **SETTINGS)
    for horizon in (1, 7):
        alone = cpmon.replay(log.filter(horizon=horizon), warmup=700, **SETTINGS | {"by": None})
        assert result.rows.filter(horizon=horizon).drop("horizon").equals(alone.rows)
    assert result.summary["alarms"] == []
    assert all(part["coverage"] >= 1 - part["alpha"] - 0.015 for part in result.summary["parts"])


def test_a_failing_horizon_is_named():
    summary = cpmon.replay(worlds.horizons(0, failing=True), **SETTINGS).summary
    assert summary["verdict"] == "failing"
    assert {alarm["group"] for alarm in summary["alarms"]} == {"3"}


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "aci"])
def test_several_alphas_give_nested_sets(method):
    rows = cpmon.replay(worlds.horizons(0, failing=True), **SETTINGS, method=method).rows
    assert (rows["lower_95"] <= rows["lower_80"]).all()
    assert (rows["upper_80"] <= rows["upper_95"]).all()
    assert rows["lower"].equals(rows["lower_80"], check_names=False)
    classes = cpmon.replay(worlds.fraud(0, failing=True, rows=9000), alpha=[0.1, 0.11], method=method).rows
    assert (classes["set_89"].list.set_difference(classes["set_90"]).list.len() == 0).all()


def test_a_label_without_a_group_reaches_every_horizon():
    log = worlds.horizons(0, days=80).with_columns(label=pl.col("label").first().over("store", "day"))
    labels = log.select("store", "day", "label").unique(maintain_order=True)
    apart, inline = (
        cpmon.replay(log.drop("label"), labels=labels, warmup=100, **SETTINGS),
        cpmon.replay(log, warmup=100, **SETTINGS),
    )
    assert apart.rows.equals(inline.rows)
    monitor = cpmon.Monitor(method="split", by="horizon", id=["store", "day"])
    monitor.calibrate(log[:700])
    monitor.predict(log[700:].drop("label"))
    monitor.observe(labels[100:-1])
    monitor.observe_one((4, 79), 0)
    assert (monitor.status()["labelled"], monitor.status()["pending"]) == (len(log) - 700, 0)


def test_a_delay_in_time_is_a_label_timestamp():
    log = worlds.horizons(0, days=100).drop("horizon")
    timed = log.with_columns(label_timestamp=pl.col("timestamp") + 1.5 * DAY)
    assert cpmon.replay(log, label_delay="36h", method="aci").rows.equals(
        cpmon.replay(timed, method="aci").rows
    )


def days_of(log):
    return log.with_columns(day=pl.col("timestamp") // DAY).partition_by("day", include_key=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{}, {"label_delay": 700, "warmup": 1200}, {"label_delay": "30h", "method": "aci"}]
)
@pytest.mark.parametrize("named", [False, True])
def test_day_by_day_equals_the_whole(tmp_path, settings, named):
    log = worlds.deliveries(0, failing=True, days=8, per_day=600)
    log = log.with_row_index("id") if named else log
    whole = cpmon.replay(log, **settings)
    runs = [cpmon.replay(day, state=tmp_path, **settings) for day in days_of(log)]
    assert pl.concat([run.rows for run in runs]).equals(whole.rows)
    assert uncut(runs[-1].summary) == uncut(whole.summary)


@pytest.mark.slow
@pytest.mark.parametrize("named", [False, True])
def test_a_run_that_is_repeated_changes_nothing_and_gets_its_first_answers(tmp_path, named):
    log = worlds.deliveries(0, days=3, per_day=60_000).with_columns(pl.col("prediction").shift(3))
    days = days_of(log.with_row_index("id") if named else log)
    runs = [cpmon.replay(day, state=tmp_path, method="aci") for day in days]
    for day in (0, 2):
        again = cpmon.replay(days[day], state=tmp_path)
        assert again.rows.equals(runs[day].rows)
        assert uncut(again.summary) == uncut(runs[-1].summary)


def test_unlabelled_rows_stay_pending_until_a_later_run_brings_their_labels(tmp_path):
    log = worlds.deliveries(0, days=5).with_row_index("id")
    days, known = days_of(log), ["id", "label", "label_timestamp"]
    first = cpmon.replay(days[0].drop(known[1:]), state=tmp_path).summary
    assert (first["pending"], first["warming_up"]) == (1500, True)
    for yesterday, today in itertools.pairwise(days[:4]):
        summary = cpmon.replay(today.drop(known[1:]), labels=yesterday[known], state=tmp_path).summary
    assert (summary["labelled"], summary["pending"], summary["waiting_labels"]) == (4500, 1500, 0)
    # A table that has been filled in since brings its labels in its own rows.
    summary = cpmon.replay(log, state=tmp_path).summary
    assert [summary[key] for key in ("predictions", "labelled", "pending", "rejected")] == [7500, 7500, 0, 0]


def test_a_state_folder_refuses_other_settings(tmp_path):
    log = worlds.deliveries(0, days=1)
    cpmon.replay(log, state=tmp_path, alpha=0.2)
    with pytest.raises(cpmon.InputError, match="alpha cannot change"):
        cpmon.replay(log, state=tmp_path, alpha=0.1)


@pytest.mark.slow
def test_a_batch_job_writes_metrics_and_exits_with_1_on_an_alarm(tmp_path, command):
    log = worlds.deliveries(0, failing=True, days=4)
    flags = [
        "--state",
        tmp_path / "state",
        "--metrics-file",
        tmp_path / "cpmon.prom",
        "--fail-on-alarm",
        "--json",
    ]
    for part, code in ((log[:3000], 0), (log[3000:], 1)):
        part.write_parquet(tmp_path / "today.parquet")
        done = command("replay", tmp_path / "today.parquet", *flags)
        assert done.returncode == code, done.stderr
    assert json.loads(done.stdout)["predictions"] == 5000
    assert 'cpmon_predictions_total{monitor="model"} 5000' in (tmp_path / "cpmon.prom").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("lag", [10, 60])
def test_weekly_versions_stay_in_the_verdict_while_their_labels_are_the_newest(lag):
    row = np.arange(150_000)
    week = row // 14_000
    label = np.random.default_rng(0).normal(size=len(row)) * np.where(week >= 1, 3, 1)
    log = pl.DataFrame(
        {
            "id": row,
            "timestamp": worlds.START + row * DAY / 2000,
            "model_version": week,
            "prediction": 0.0,
            "label": label,
        }
    )
    monitor, verdicts = cpmon.Monitor(method="split"), []
    monitor.calibrate(log[:1000].drop("model_version"))
    for day in range(1, 75):
        monitor.record(log.slice(day * 2000, 2000).drop("label"))
        monitor.observe(log.slice((day - lag) * 2000, 2000 * (day > lag)).select("id", "label"))
        verdicts.append(monitor.status()["verdict"])
    assert set(verdicts[lag + 7 :]) == {"failing"}
    assert (monitor.status()["labelled"], monitor.status()["expired"]) == ((74 - lag) * 2000, 0)


def served_with_audits(nights):
    """Flagged rows are labelled within minutes, and audits every so many nights."""
    rng, rows = np.random.default_rng(0), 120_000
    flagged, time = rng.random(rows) < 0.15, np.arange(rows) * DAY / 5000
    error, chance = rng.normal(size=rows) * np.where(flagged, 4, 1), np.where(flagged, 1, 0.03)
    known = np.where(flagged, time + 600, (time // (nights * DAY) + 1) * nights * DAY)
    half, middle = np.quantile(abs(error), 0.9), 10.0 * flagged
    label = np.where(rng.random(rows) < chance, middle + error, np.nan)
    times = {"timestamp": worlds.START + time, "label_timestamp": worlds.START + known}
    served = {"prediction": middle, "lower": middle - half, "upper": middle + half}
    return pl.DataFrame({**times, **served, "label": label, "label_probability": chance})


@pytest.mark.slow
@pytest.mark.parametrize("nights", [1, 7])
@pytest.mark.parametrize("dropped", [[], ["prediction"]])
def test_audits_that_come_later_than_flagged_rows_raise_no_alarm(nights, dropped):
    summary = cpmon.replay(served_with_audits(nights).drop(dropped)).summary
    assert (summary["verdict"], alarms(summary), alarms(summary, "logged")) == ("ok", [], [])


def test_an_audit_of_served_bounds_notices_picked_labels_too():
    summary = cpmon.replay(served_with_audits(1).select("lower", "upper", "label")).summary
    assert (summary["labelled_only"], summary["verdict"], summary["alarms"]) == (True, "unknown", [])


def test_a_model_that_goes_blind_to_the_rare_class_raises_the_alarm():
    log = worlds.fraud(0).with_row_index()[:47_000]
    blind = (pl.col("index") >= 40_000) & (pl.col("label") == "fraud")
    summary = cpmon.replay(
        log.with_columns(p_fraud=pl.when(blind).then(pl.col("p_fraud") / 100).otherwise("p_fraud"))
    ).summary
    (alarm,) = summary["alarms"]
    assert (summary["verdict"], alarm["class"], alarm["cleared"]) == ("failing", "fraud", None)
    assert alarm["row"] > 39_000
    assert "class fraud" in explanation.headline(summary).split("Far below")[0]


def three_days():
    row = np.arange(1800)
    log = pl.DataFrame(
        {"id": row, "shop": row % 3, "timestamp": worlds.START + row * DAY / 600, "prediction": 0.0}
    )
    return log, log.select("id", label=np.sin(row) * (1 + row / 300))


@pytest.mark.parametrize(
    "settings", [{"label_delay": "1d"}, {"label_delay": 700}, {"label_delay": "1d", "by": "shop"}]
)
def test_labels_that_come_in_a_later_run_keep_their_delay_and_their_group(tmp_path, settings):
    log, labels = three_days()
    settings = settings | {
        "method": "aci",
        "calibration": log[:300].drop("timestamp").with_columns(label=labels["label"][:300]),
    }
    whole, runs = cpmon.replay(log, labels=labels[:1200], **settings), []
    for day in range(3):
        yesterdays = labels[max(600 * day - 600, 0) : 600 * day]
        runs.append(
            cpmon.replay(
                log.slice(600 * day, 600), labels=yesterdays, state=tmp_path, **{} if day else settings
            )
        )
    assert pl.concat([run.rows for run in runs]).drop("covered").equals(whole.rows.drop("covered"))
    assert uncut(runs[-1].summary) == uncut(whole.summary)


def test_a_warm_up_whose_labels_come_in_later_runs_loses_none_and_a_day_may_be_empty(tmp_path):
    (log, labels), state = three_days(), tmp_path / "state"
    for day in range(3):
        due = labels[max(600 * day - 300, 0) : 600 * day + 300]
        cpmon.replay(log.slice(600 * day, 600), labels=due, warmup=1000, state=state)
    log.clear().write_csv(tmp_path / "empty.csv")
    summary = cpmon.replay(tmp_path / "empty.csv", labels=labels[1500:], state=state).summary
    assert [summary[key] for key in ("calibration", "labelled", "rejected", "waiting_labels")] == [
        1000,
        1800,
        0,
        0,
    ]


def test_days_without_ids_or_times_that_begin_alike_are_different_days(tmp_path):
    settings = {
        "state": tmp_path,
        "method": "split",
        "calibration": {"prediction": [0.0] * 50, "label": range(50)},
    }
    cpmon.replay({"prediction": [3, 1, 2], "label": [3.5, 1.5, 2.5]}, **settings)
    for _ in range(2):
        second = cpmon.replay({"prediction": [3, 1, 7], "label": [900, 800, 7.5]}, **settings)
        assert (second.summary["predictions"], second.rows["covered"].to_list()) == (6, [False, False, True])


@pytest.mark.parametrize("key", ["label", "prediction"])
def test_a_sorted_calibration_set_does_as_well_as_any(key):
    log = worlds.canary(0, rows=4000).with_row_index("id").drop("x_a")
    monitor = cpmon.Monitor()
    monitor.calibrate(log[:1000].sort(key))
    monitor.predict(log[1000:].drop("label"))
    monitor.observe(log[1000:])
    assert monitor.status()["coverage"] > 0.87


@pytest.mark.slow
def test_a_warm_up_of_one_batch_is_lenient_and_says_so():
    summaries = [
        cpmon.replay(worlds.stores(seed, days=150, count=300), warmup=300, method="split").summary
        for seed in range(10)
    ]
    assert sum(len(alarms(summary)) for summary in summaries) <= 2  # in four years
    assert "fewer than 5 timestamps" in " ".join(summaries[0]["notes"])


def test_a_last_batch_that_misses_whole_is_failing():
    log = worlds.stores(0, days=50, count=500)
    assert (
        cpmon.replay(log.with_columns(pl.col("label") + 100 * (pl.int_range(25_000) >= 24_500))).summary[
            "verdict"
        ]
        == "failing"
    )


def test_versions_past_the_cap_are_set_aside_while_all_are_in_use():
    log = {"model_version": np.arange(1200) % 6, "prediction": np.zeros(1200), "label": np.ones(1200)}
    summary = cpmon.replay(
        log, calibration={"prediction": [0] * 20, "label": [1] * 20}, max_versions=4
    ).summary
    assert (summary["predictions"], summary["rejected_reasons"]) == (800, {"past_max_versions": 400})


def test_a_version_that_was_rolled_back_weeks_ago_has_left_the_verdict():
    row = np.arange(12_000)
    bad = (row > 3000) & (row < 4000)
    label = np.random.default_rng(0).normal(size=len(row)) * np.where(bad, 3, 1)
    log = {
        "timestamp": worlds.START + row * DAY / 200,
        "model_version": bad,
        "prediction": 0 * label,
        "label": label,
    }
    assert cpmon.replay(log).summary["verdict"] == "ok"


def test_chances_that_come_with_labels_apart_thin_the_warm_up_too():
    log = worlds.audited(0).with_row_index("id")
    labels = log.select("id", "label", "label_probability").drop_nulls()
    apart = cpmon.replay(log.drop(labels.columns[1:]), labels=labels, method="split").summary
    assert apart["mean_size"] == cpmon.replay(log, method="split").summary["mean_size"]


def test_any_alpha_can_fail_the_verdict():
    rng = np.random.default_rng(0)
    label = np.concatenate(
        [rng.normal(size=3000), np.where(rng.random(6000) < 0.08, 50, 0.8 * rng.normal(size=6000))]
    )
    summary = cpmon.replay({"prediction": 0 * label, "label": label}, alpha=[0.2, 0.01]).summary
    assert (summary["verdict"], {alarm["alpha"] for alarm in summary["alarms"]}) == ("failing", {0.01})


def test_days_whose_rows_are_sorted_by_chance_raise_no_alarm():
    log = served_with_audits(1).select(
        "lower", "upper", "label", "label_probability", day=pl.int_range(120_000) // 10_000
    )
    assert (
        cpmon.replay(
            log.sort("day", "label_probability").with_columns(timestamp=pl.col("day") * DAY)
        ).summary["alarms"]
        == []
    )


@pytest.mark.slow
@pytest.mark.parametrize("honest_days", [0.01, 30])
def test_chargebacks_that_come_sooner_or_later_than_other_labels_raise_no_alarm(honest_days):
    log = worlds.fraud(0, rows=40_000).with_columns(timestamp=worlds.START + pl.int_range(40_000) * DAY / 600)
    days = np.where(log["label"] == "fraud", np.random.default_rng(0).gamma(2, 2.5, len(log)), honest_days)
    summary = cpmon.replay(log.with_columns(label_timestamp=pl.col("timestamp") + days * DAY)).summary
    assert (summary["alarms"], summary["verdict"]) == ([], "ok")


@pytest.mark.slow
def test_auto_does_not_learn_from_the_first_labels_of_a_rush():
    rows = 300_000
    time, minutes = np.arange(rows) * 3000 / rows, 20 + 35 * np.random.default_rng(0).gamma(6, 1 / 6, rows)
    times = {"timestamp": worlds.START + time, "label_timestamp": worlds.START + time + 60 * minutes}
    result = cpmon.replay({**times, "prediction": np.full(rows, 55.0), "label": minutes}, warmup=1000)
    assert result.rows["covered"][-30_000:].mean() > 0.87


def test_the_serving_version_is_not_dropped_for_having_all_its_labels():
    monitor = cpmon.Monitor(method="split", max_versions=2)
    monitor.predict([{"id": "pending", "prediction": 1, "model_version": "stale"}])
    monitor.predict([{"prediction": 1, "label": 2, "model_version": "live"}] * 1000)
    monitor.predict([{"prediction": 1, "model_version": "canary"}])
    assert {part["model_version"] for part in monitor.status()["parts"]} == {"live", "canary"}
