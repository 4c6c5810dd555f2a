"""An id that comes again with a later timestamp, and rows whose time is far off."""

import json
from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest

import cpmon
from cpmon.monitor import runtime_of
from cpmon.replays import replayer
from cpmon.service.registry import Registry
from cpmon.service.settings import Settings
from serving import crash, send
from traffic import calibrated, figures, reloaded

T0, HOUR, DAY = 1.79e9, 3600, 86_400
COUNTS = ("predictions", "labelled", "pending", "rejected", "repeats")


def row(day, seconds=0, **more):
    """The set of each day's prediction holds `100 * day`, and no other day's."""
    return {"id": "a", "timestamp": T0 + day * DAY + seconds, "prediction": 100.0 * day} | more


def outcome(day, **more):
    return {"id": "a", "label": 100.0 * day} | more


def days(customers, count, pace=DAY):
    """Return a log in which only the right label is covered, and is known a minute after its prediction."""
    day, customer = (each.ravel() for each in np.mgrid[:count, :customers])
    times, label = T0 + pace * day + customer / 8, 10.0 * day
    columns = {"id": customer, "timestamp": times, "lower": label - 1, "upper": label + 1, "label": label}
    return pl.DataFrame(columns | {"label_timestamp": times + 60})


def unlabelled(log):
    return log.drop("label", "label_timestamp")


def counts(summary):
    return tuple(summary[key] for key in (*COUNTS, "coverage"))


@pytest.mark.parametrize("single", [False, True])
def test_a_later_timestamp_is_a_new_prediction_and_any_retry_gets_its_own_answer(single):
    monitor, rows = calibrated(method="aci"), [row(day, prediction=0.0, label=50.0) for day in range(40)]

    def uppers(rows):
        return (
            [monitor.predict_one(each).upper for each in rows]
            if single
            else [*monitor.predict(rows)["upper"]]
        )

    monitor.calibrate({"prediction": np.zeros(2000), "label": np.arange(2000) / 100})
    first = uppers(rows)
    monitor = reloaded(monitor)
    assert len(set(first)) > 10
    assert uppers(rows[::-1]) == first[::-1]
    assert uppers([rows[-1] | {"timestamp": None}]) == first[-1:]
    assert figures(monitor, *COUNTS) == (40, 40, 0, 0, 41)


def test_a_service_goes_by_the_rows_timestamps_and_not_by_its_clock(tmp_path):
    for day in range(3):
        registry = Registry(tmp_path, Settings(defaults={"method": "split"}))
        send(registry, "predict", [row(day)])
        send(registry, "predict", [row(day), {"id": "b", "prediction": 0}])
        if day < 2:
            crash(registry)
    with registry:
        reply = send(registry, "labels", [outcome(1), outcome(1, timestamp=T0 + DAY)])
        assert (reply["accepted"], reply["reasons"]) == (1, {"ambiguous_label": 1})
        assert send(registry, "labels", [{"id": "b", "label": 0}])["accepted"] == 1


def test_an_earlier_timestamp_is_no_new_prediction_and_its_label_is_not_taken():
    monitor = calibrated()
    monitor.record([row(2), row(1), row(1, prediction=200.0, label=100.0)])
    assert monitor.status()["rejected_reasons"] == {"ambiguous_label": 1, "conflicting_prediction": 1}
    assert figures(monitor, "predictions", "labelled") == (1, 0)


def test_a_label_that_could_belong_to_several_is_set_aside_until_one_is_left():
    monitor = calibrated()
    monitor.record([row(day) for day in range(3)])
    assert monitor.observe([outcome(1)]) == (0, 1, {"ambiguous_label": 1})
    monitor.observe([outcome(2, timestamp=T0 + 2 * DAY), outcome(0, label_timestamp=T0 + HOUR)])
    monitor.observe_one("a", 100.0)
    assert figures(monitor, "labelled", "coverage", "rejected") == (3, 1, 1)


@pytest.mark.parametrize("time", [{"timestamp": T0}, {"timestamp": T0 + 60}, {"label_timestamp": T0 + 60}])
def test_a_label_that_is_sent_again_does_not_reach_the_next_prediction(time):
    monitor = calibrated()
    for day in range(2):
        monitor.record([row(day)])
        monitor.observe([outcome(0, **time)])
    assert figures(monitor, *COUNTS) == (2, 1, 1, 0, 1)


@pytest.mark.parametrize("ahead", [1, 3])
def test_labels_that_name_their_predictions_may_come_first(ahead):
    monitor = calibrated()
    for first in range(0, 6, ahead):
        monitor.observe([outcome(day, timestamp=T0 + day * DAY) for day in range(first, first + ahead)])
        monitor.record([row(day) for day in range(first, first + ahead)])
    assert figures(monitor, "labelled", "coverage", "waiting_labels") == (6, 1, 0)


def test_a_timestamp_that_names_no_prediction_is_when_the_label_was_sent():
    monitor = calibrated()
    for day in range(3):
        monitor.record([row(day)])
        monitor.observe([outcome(day, timestamp=T0 + day * DAY + HOUR)])
    assert monitor.observe([outcome(9, timestamp=T0 + 3 * DAY)]).reasons == {"conflicting_label": 1}
    assert figures(monitor, "labelled", "coverage") == (3, 1)


@pytest.mark.parametrize("pace", [DAY, HOUR, 10])
def test_a_new_version_does_not_get_the_label_of_the_old(pace):
    monitor = calibrated()
    for step, version in enumerate("11221"):
        monitor.record([row(step, timestamp=T0 + step * pace, model_version=version)])
        assert figures(monitor, "pending") == (1,)
        monitor.observe([outcome(step)])
    assert figures(monitor, "labelled", "coverage", "rejected") == (5, 1, 0)


def test_a_label_is_ambiguous_between_versions_that_predicted_on_different_days():
    monitor = calibrated()
    monitor.record([row(0, model_version="old"), row(1, model_version="new")])
    assert monitor.observe([outcome(0)]).reasons == {"ambiguous_label": 1}


@pytest.mark.parametrize(("lag", "between"), [(0, True), (2, True), (2, False), (3 * HOUR, False)])
@pytest.mark.parametrize("named", [False, True])
def test_a_shadow_shares_each_days_label(lag, between, named):
    monitor = calibrated()
    for day in range(4):
        shadow = [row(day, lag, model_version="shadow")]
        monitor.record([row(day, model_version="live"), *([] if between else shadow)])
        monitor.observe([outcome(day, timestamp=T0 + day * DAY if named else None)])
        monitor.record(shadow if between else [])
    assert figures(monitor, *COUNTS, "coverage") == (8, 8, 0, 0, 0, 1)


def test_a_shadow_that_is_sent_afterwards_finds_each_days_label():
    monitor = calibrated()
    monitor.record([row(day, model_version="live", label=100.0 * day) for day in range(50)])
    monitor.record([row(day, (-1) ** day, model_version="shadow") for day in range(50)])
    assert figures(monitor, "labelled", "coverage") == (100, 1)


def test_a_label_without_a_group_reaches_each_groups_pending_prediction():
    monitor = cpmon.Monitor(method="split", by="site")
    monitor.calibrate([{"site": None, "prediction": 0, "label": label} for label in range(1, 20)])
    monitor.observe([outcome(0)])
    for day in range(3):
        monitor.record([row(day, site=site) for site in "xyz"])
        monitor.observe([outcome(day)] if day else [])
    assert figures(monitor, "labelled", "coverage", "rejected") == (9, 1, 0)


def test_a_failed_call_leaves_the_earlier_predictions_as_they_were(monkeypatch):
    monitor = calibrated()
    monitor.record([row(0), row(1)])
    with monkeypatch.context() as patch:
        patch.setattr(runtime_of(monitor).flow.router, "run", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            monitor.record([row(day, label=100.0 * day) for day in range(1, 9)])
    assert monitor.observe([outcome(0)]).reasons == {"ambiguous_label": 1}
    monitor.record([row(day, label=100.0 * day) for day in range(1, 9)])
    monitor.observe([outcome(0)])
    assert figures(monitor, "predictions", "labelled", "coverage") == (9, 9, 1)


@pytest.mark.slow
def test_any_of_one_ids_many_pending_predictions_can_be_named():
    monitor, log = cpmon.Monitor(), days(1, 200_000, pace=1)
    monitor.record(unlabelled(log))
    monitor.observe(log["id", "label", "timestamp"].sample(fraction=1, shuffle=True, seed=0))
    assert counts(monitor.status()) == (200_000, 200_000, 0, 0, 0, 1)


def test_a_pending_prediction_is_found_behind_others_that_are_forgotten():
    monitor, log = cpmon.Monitor(), days(1, 5000)
    monitor.record(unlabelled(log[:1]))
    monitor.adjust(max_age_days=None)
    monitor.record(log[1:])
    monitor.record(days(100_001, 1)[1:])
    for each in (reloaded(monitor), monitor):
        each.record(unlabelled(log[:1]))
        each.observe_one(0, 0.0)
        assert counts(each.status()) == (105_000, 105_000, 0, 0, 1, 1)


@pytest.mark.parametrize("calls", [1, 7])
def test_calibration_rows_of_one_id_count_once_for_each_timestamp(calls):
    monitor, rows = (
        cpmon.Monitor(method="split"),
        [row(day, prediction=0, label=day) for day in range(19, 0, -1)],
    )
    rows += [*rows[3:9], rows[0] | {"timestamp": None}]
    for call in np.array_split(rows, calls):
        assert not monitor.calibrate([*call]).rejected
    with pytest.raises(cpmon.InputError, match="'conflicting_prediction': 1"):
        monitor.calibrate([row(5, label=0)])
    assert monitor.predict_one({"prediction": 0}).upper == 18


@pytest.mark.parametrize("chunk", [2**22, 1500])
@pytest.mark.parametrize("delay", [None, "3d", 170])
@pytest.mark.parametrize("time", [None, "label_timestamp", "timestamp"])
def test_a_replay_pairs_each_day(monkeypatch, chunk, delay, time):
    monkeypatch.setattr(replayer, "CHUNK", chunk)
    log = days(60, 8)
    given = {"log": unlabelled(log), "labels": log["id", "label", time]} if time else {"log": log}
    result = cpmon.replay(**given, label_delay=delay)
    assert counts(result.summary) == (480, 480, 0, 0, 0, 1)
    assert result.rows["covered"].to_list() == [True] * 480


@pytest.mark.parametrize("chunk", [2**22, 1500])
def test_a_replay_pairs_named_labels_that_are_few_and_late(monkeypatch, chunk):
    monkeypatch.setattr(replayer, "CHUNK", chunk)
    log, kept = days(60, 8), np.random.default_rng(0).random(480) < 0.3
    labels = log.filter(kept).select("id", "label", "timestamp", pl.col("label_timestamp") + 3 * DAY)
    result = cpmon.replay(unlabelled(log), labels=labels)
    assert counts(result.summary) == (480, kept.sum(), 480 - kept.sum(), 0, 0, 1)
    assert result.rows["covered"].to_list() == [each or None for each in kept]


@pytest.mark.parametrize("times", [[], [pl.col("label_timestamp") + 2 * DAY]])
def test_a_replay_does_not_guess(times):
    log = days(60, 8)
    result = cpmon.replay(unlabelled(log), labels=log.select("id", "label", *times))
    assert result.summary["rejected_reasons"] == {"ambiguous_label": 480}
    assert result.rows["covered"].null_count() == 480


@pytest.mark.parametrize("chunk", [500, 1500, 3000])
def test_no_chunk_is_judged_by_the_labels_of_earlier_days(monkeypatch, chunk):
    monkeypatch.setattr(replayer, "CHUNK", chunk)
    log = days(60, 12)
    result = cpmon.replay(
        unlabelled(log), labels=log.select("id", "label", pl.col("label_timestamp") + 2 * DAY)
    )
    assert result.summary["rejected_reasons"] == {"ambiguous_label": 720}
    assert False not in result.rows["covered"]


@pytest.mark.parametrize("apart", [False, True])
def test_a_warm_up_takes_several_days_of_an_id_and_leaves_the_rest(apart):
    log = days(10, 8).with_columns(prediction="label").drop("lower", "upper")
    given = (
        {"log": unlabelled(log), "labels": log["id", "label", "label_timestamp"]} if apart else {"log": log}
    )
    result = cpmon.replay(**given, warmup=30, method="split")
    assert counts(result.summary) == (50, 50, 0, 0, 0, 1)
    assert set(result.rows["threshold"]) == {0}


def test_a_replay_gives_a_shadow_each_days_label():
    live = days(20, 5).with_columns(model_version=pl.lit("live"))
    shadow = live.with_columns(pl.col("timestamp") + 1, model_version=pl.lit("shadow"))
    log = unlabelled(pl.concat([live, shadow]))
    result = cpmon.replay(log, labels=live["id", "label", "label_timestamp"])
    assert counts(result.summary) == (200, 200, 0, 0, 0, 1)
    assert result.rows["covered"].to_list() == [True] * 200


@pytest.mark.slow
@pytest.mark.parametrize(
    ("time", "grows", "late"),
    [
        ([], False, 0),
        (["label_timestamp"], False, 1),
        (["label_timestamp"], True, 0),
        (["timestamp"], True, 2),
    ],
)
def test_a_daily_job_counts_each_days_label_though_it_is_the_same_as_before(tmp_path, time, grows, late):
    log = days(10, 5).with_columns(label=1.0 * (pl.int_range(50) % 11 == 0), lower=0.0, upper=1.0)
    for day in range(5 + late):
        rows, labels = (log[0 if grows else max(10 * k, 0) : max(10 * k + 10, 0)] for k in (day, day - late))
        for _ in range(2):
            result = cpmon.replay(unlabelled(rows), labels=labels["id", "label", *time], state=tmp_path)
    assert counts(result.summary) == (50, 50, 0, 0, 0, 1)


def test_a_timestamp_in_the_id_joins_however_it_is_spelled():
    monitor, times = calibrated(id=["id", "timestamp"]), [T0 + day * DAY + 0.25 for day in range(4)]
    moments = [datetime.fromtimestamp(time, UTC) for time in times]
    monitor.record([row(day, timestamp=times[day]) for day in (3, 2, 1)])
    monitor.predict_one(row(0, timestamp=moments[0].isoformat()))
    monitor = reloaded(monitor)
    monitor.observe([outcome(0, timestamp=moments[0])])
    monitor.observe([outcome(1, timestamp=moments[1].isoformat()), outcome(2, timestamp=1000 * times[2])])
    monitor.observe_one(("a", moments[3]), 300.0)
    assert figures(monitor, "labelled", "coverage") == (4, 1)


def test_a_timestamp_in_the_id_joins_files_of_different_kinds(tmp_path):
    log = days(8, 4)
    unlabelled(log).write_parquet(tmp_path / "log.parquet")
    labels = log.select("id", "label", timestamp=pl.from_epoch((1000 * log["timestamp"]).cast(int), "ms"))
    labels.write_csv(tmp_path / "labels.csv")
    result = cpmon.replay(tmp_path / "log.parquet", labels=tmp_path / "labels.csv", id=["id", "timestamp"])
    assert counts(result.summary) == (32, 32, 0, 0, 0, 1)


def test_a_loggers_own_id_and_time_make_up_an_id(tmp_path):
    def record(day):
        output = {
            "observedContentType": "application/json",
            "encoding": "JSON",
            "data": '{"lower": 0, "upper": 1}',
        }
        about = {"eventId": "a", "inferenceTime": f"2026-03-0{day}T00:00:00Z"}
        return json.dumps({"captureData": {"endpointOutput": output}, "eventMetadata": about})

    (path := tmp_path / "capture.jsonl").write_text("\n".join(map(record, (1, 2))))
    labels = [{"id": "a", "timestamp": "2026-03-02", "label": 1}]
    result = cpmon.replay(path, labels=labels, id=["id", "timestamp"], format="sagemaker")
    assert result.rows["covered"].to_list() == [None, True]


@pytest.mark.parametrize("ahead", [200 * DAY, 365 * DAY, 40 * 365 * DAY])
@pytest.mark.parametrize("label", [None, 0.0])
def test_one_row_dated_far_ahead_changes_nothing_for_the_others(ahead, label):
    log, found = days(600, 1).with_columns(label=pl.col("id") % 7 / 7), []
    late = log["id", "label", "label_timestamp"].sort(pl.col("id") + 100 * pl.col("label"))
    for shift in (0, ahead):
        monitor, time = cpmon.Monitor(), log["timestamp"][-1] + shift
        monitor.record(unlabelled(log))
        monitor.observe(late[:300])
        monitor.record(log[:1].with_columns(id=-1, timestamp=time, label=label, label_timestamp=time))
        monitor.observe(late[300:])
        flow = runtime_of(monitor).flow
        found.append((figures(monitor, "labelled", "expired"), flow.ledger.parts.rows["stamp"][0]))
        assert 0 < flow.gate.findings(0).horizon_seconds < 200
        assert flow.gate.export()["parts"]["now"][0] < T0 + DAY
    assert found[0] == found[1]


def test_a_log_that_goes_on_after_months_expires_what_was_pending():
    monitor = calibrated()
    monitor.record([row(0, id=each) for each in range(5)])
    monitor.record([row(200, id=each) for each in range(5, 7)])
    assert figures(monitor, "expired", "pending") == (5, 2)
