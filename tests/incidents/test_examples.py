"""The rows that incidents show, through each way in."""

import json

import numpy as np
import polars as pl
import pytest

import cpmon
from days import Traffic, fails, hold_out, live_through, monitor_of, replayed

slow = pytest.mark.slow


def failing(rows=200, days=10, **options):
    log = Traffic(rows, **options).log(days, coverage=fails(days // 2, coverage=0.4))
    return log.with_columns(id="request " + pl.col("id").cast(str), prediction=pl.col("id") % 5 / 100)


def check(summary, log):
    """Each example is a row of the log, from the incident's time, whose label lies outside the set shown."""
    [incident] = summary["incidents"]
    examples, rows = incident["examples"], {row["id"]: row for row in log.iter_rows(named=True)}
    assert len({each["id"] for each in examples}) == len(examples) == 20
    for each in examples:
        row, (low, high) = rows[each["id"]], each["set"]
        assert (each["output"], each["label"]) == (row["prediction"], row["label"])
        assert each["time"] == cpmon.plugin.prose.iso(row["timestamp"]) >= incident["since"]
        assert not low <= each["label"] <= high
        assert (low + high) / 2 == pytest.approx(row["prediction"])
    assert [each["time"] for each in examples] == sorted((each["time"] for each in examples), reverse=True)
    json.dumps(examples, allow_nan=False)


def test_a_replay_shows_misses():
    check(replayed(log := failing()), log)


@slow
@pytest.mark.parametrize("rows", [200, 3000])
def test_the_label_brings_the_id_across_a_restart(rows, tmp_path):
    def restarted(monitor, day):
        monitor.save(tmp_path / "m.npz")
        return cpmon.Monitor.load(tmp_path / "m.npz")

    log = failing(rows, delay=(1, 2))
    check(live_through(monitor_of(), log, restarted)[-1], log)


@slow
def test_single_events_bring_their_ids():
    monitor, log = monitor_of(served="baseline"), failing()
    for row in log.iter_rows(named=True):
        monitor.predict_one({key: row[key] for key in ("id", "timestamp", "prediction")})
        monitor.observe_one(row["id"], row["label"])
    check(monitor.status(), log)


@slow
@pytest.mark.parametrize("apart", [False, True])
def test_labels_that_a_replay_holds_over_many_chunks_keep_their_ids(apart, monkeypatch):
    monkeypatch.setattr("cpmon.replays.replayer.CHUNK", 2000)
    log = failing(delay=(2, 2))
    if apart:
        check(
            replayed(log.drop("label", "label_timestamp"), labels=log["id", "label", "label_timestamp"]), log
        )
    else:
        check(replayed(log), log)


@slow
@pytest.mark.parametrize("apart", [False, True])
def test_a_daily_job_shows_rows_of_earlier_runs(apart, tmp_path):
    log = failing(delay=(2, 2))
    for (day,), rows in log.partition_by("day", as_dict=True).items():
        labels = (
            log.filter(pl.col("day") == day - 2)["id", "label", "label_timestamp"]
            if apart and day > 1
            else None
        )
        rows = rows.drop("label", "label_timestamp") if apart else rows
        summary = replayed(rows, labels=labels, state=tmp_path)
    check(summary, log)


def test_an_id_of_several_parts_is_shown_as_in_the_results():
    log = failing().with_columns(shop=pl.lit("a"))
    [incident] = replayed(log, id=("shop", "id"))["incidents"]
    assert all(each["id"].startswith("a|request ") for each in incident["examples"])
    assert incident["examples"]


def test_a_long_id_is_cut():
    [incident] = replayed(failing().with_columns(pl.col("id") + "é" * 5000))["incidents"]
    assert {len(each["id"]) for each in incident["examples"]} == {200}


def test_rows_that_were_set_aside_are_shown_with_the_reason():
    log = (
        Traffic(200)
        .log(10)
        .with_columns(prediction=pl.when((pl.col("day") < 5) | (pl.col("id") % 2 == 0)).then(0.0))
    )
    [incident] = replayed(log)["incidents"]
    assert [each["id"] for each in incident["examples"]] == [str(id) for id in range(1999, 1959, -2)]
    assert {each["columns"]["reason"] for each in incident["examples"]} == {"bad_prediction"}


@slow
def test_predictions_whose_labels_have_stopped_are_shown():
    log = Traffic(200).log(20).with_columns(label=pl.when(pl.col("day") < 10).then("label"))
    [incident] = live_through(monitor_of(), log)[-1]["incidents"]
    assert [(each["id"], each["label"]) for each in incident["examples"]] == [
        (str(id), None) for id in range(3999, 3979, -1)
    ]


@pytest.mark.parametrize("later", [False, True])
def test_with_examples_off_no_id_is_shown_or_stored(later, tmp_path):
    log = failing().with_columns(
        prediction=pl.when((pl.col("day") < 9) | (pl.col("label") > 0)).then("prediction")
    )
    monitor = cpmon.Monitor(method="split", examples=later)
    monitor.calibrate(hold_out())
    monitor.record(log)
    assert all(bool(each["examples"]) == later for each in monitor.status()["incidents"])
    monitor.adjust(examples=False)
    assert [each["examples"] for each in monitor.status()["incidents"]] == [[], []]
    monitor.save(tmp_path / "m.npz")
    stored = (tmp_path / "m.npz").read_bytes()
    assert b"request" not in stored
    assert "request".encode("utf-32-le") not in stored


def test_a_failure_that_is_over_keeps_rows_of_its_own_time():
    log = Traffic(300).log(40, coverage=fails(5, 9, 0.4))
    [incident] = replayed(log)["incidents"]
    assert incident["closed"]
    assert len(incident["examples"]) == 20
    assert np.mean([5 <= int(each["id"]) // 300 < 9 for each in incident["examples"]]) >= 0.9


@pytest.mark.parametrize("by", [None, "shop"])
def test_a_broken_input_is_shown_on_the_rows_that_have_the_fault(by):
    rng, log = np.random.default_rng(0), Traffic(300).log(12)
    log = log.with_columns(x_age=rng.normal(40, 5, len(log)), shop=rng.choice(["a", "b"], len(log)))
    broken = (pl.col("day") >= 9) & (pl.col("id") % 3 == 0)
    log = log.with_columns(x_age=pl.when(broken).then(-999).otherwise("x_age"))
    [incident] = replayed(log, by=by, calibration=None)["incidents"]
    assert [(int(each["id"]) % 3, each["columns"]["x_age"]) for each in incident["examples"]] == [
        (0, -999)
    ] * 20
