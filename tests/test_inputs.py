"""Rows mean the same whatever holds them, and however they are spelt."""

import math
import uuid
from datetime import UTC, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest

import cpmon
from traffic import TASKS, answers, calibrated, figures, log, send


def pandas(frame):
    return pd.DataFrame(frame.to_dict(as_series=False))


KINDS = {
    "pandas": pandas,
    "pandas, nullable": lambda frame: pandas(frame).convert_dtypes(),
    "pandas, objects": lambda frame: pandas(frame).astype(object),
    "pandas, categories": lambda frame: pandas(frame).astype({"x_kind": "category", "id": "category"}),
    "pandas, id as index": lambda frame: pandas(frame).set_index("id"),
    "pandas, records": lambda frame: pandas(frame).convert_dtypes().to_dict("records"),
    "pandas, series": lambda frame: dict(pandas(frame).items()),
    "lists": lambda frame: frame.to_dict(as_series=False),
    "arrays": lambda frame: {column.name: column.to_numpy() for column in frame},
    "dicts": lambda frame: frame.to_dicts(),
    "dicts without nulls": lambda frame: [
        {name: value for name, value in row.items() if value is not None} for row in frame.to_dicts()
    ],
    "lazy": lambda frame: frame.lazy(),
    "text": lambda frame: frame.cast(pl.String),
    "categories": lambda frame: frame.with_columns(pl.col(pl.String).cast(pl.Categorical)),
    "label first": lambda frame: frame.select("label", *frame.columns[:-1]),
    "case and spaces": lambda frame: frame.rename(lambda n: n if n[:2] == "p_" else f" {n.upper()} "),
}


def outcome(task, kind):
    frame, monitor = log(task, 500, change=300), cpmon.Monitor()
    monitor.calibrate(kind(frame[:150]))
    sets = [monitor.predict(kind(part)) for part in frame[150:].iter_slices(175)]
    return answers(pl.concat(sets)), figures(monitor, "methods", "rejected")


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_rows_gives_the_same(task, kind):
    assert outcome(task, KINDS[kind]) == outcome(task, lambda frame: frame)


@pytest.mark.parametrize("task", TASKS)
def test_result_columns(task):
    frame, monitor = log(task, 60), cpmon.Monitor(method="split")
    monitor.calibrate(frame[:50])
    sets = {"lower": pl.Float64, "upper": pl.Float64} if task == "regression" else {"set": pl.List(pl.String)}
    schema = {"id": pl.String, **sets, "threshold": pl.Float64, "method": pl.String, "regime": pl.String}
    assert list(monitor.predict(frame[50:]).schema.items()) == list(schema.items())
    assert monitor.predict(frame[:0]).schema == schema
    assert monitor.predict([]).is_empty()


@pytest.mark.parametrize(
    "value", [3, 3.0, "3", " 3.0 ", "3e0", Decimal(3), np.float32(3), np.int8(3), np.array(3.0)], ids=repr
)
def test_a_number_of_any_type_is_that_number(value):
    monitor = calibrated()
    assert monitor.predict({"prediction": [value, 0.5, None]})["upper"].to_list() == [21, 18.5, None]
    assert monitor.predict_one({"id": "a", "prediction": value}).upper == 21
    monitor.observe_one("a", value)
    assert monitor.status()["coverage"] == 1


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (7, "7"),
        (7, 7.0),
        (np.int32(7), " 7"),
        (2**63 + 1, str(2**63 + 1)),
        (uuid.UUID(int=5),) * 2,
        ("é", "é"),
    ],
    ids=repr,
)
def test_an_id_is_the_same_in_any_type(first, second):
    for sizes in (None, iter([2, 2])):
        monitor = calibrated()
        predictions = [(False, {"id": id, "prediction": 0}) for id in (first, None)]
        send(monitor, [*predictions, *[(True, {"id": second, "label": 1})] * 2], sizes)
        assert figures(monitor, "labelled", "pending", "waiting_labels") == (1, 0, 0)


def test_ids_that_differ_stay_apart():
    for ids in ([2**53, 2**53 + 1, None], ["007", "7", "7.0"], ["a", "A", "NA"], [1, "one", 1.5]):
        monitor = calibrated()
        monitor.predict({"id": ids, "prediction": [0, 0, 0]})
        assert figures(monitor, "predictions", "repeats") == (3, 0)


@pytest.mark.parametrize("null", [None, math.nan, pd.NA], ids=repr)
def test_every_kind_of_null_is_null(null):
    monitor = calibrated()
    rows = [{"id": null, "prediction": value, "label": null, "timestamp": null} for value in (0, 1)]
    assert (
        [monitor.predict_one(row).upper for row in rows]
        == monitor.predict(rows)["upper"].to_list()
        == [18, 19]
    )
    assert figures(monitor, "predictions", "pending", "labelled", "rejected") == (4, 0, 0, 0)


def test_a_row_of_a_pandas_frame_is_a_row():
    assert calibrated().predict_one(pd.Series({"id": "a", "prediction": 2.0})).upper == 20


@pytest.mark.parametrize(
    "moment",
    [
        "2024-01-03T00:00:01Z",
        "2024-01-03 01:00:01+01:00",
        datetime(2024, 1, 3, 0, 0, 1, tzinfo=UTC),
        pd.Timestamp("2024-01-02 19:00:01", tz="America/New_York"),
        np.datetime64("2024-01-03T00:00:01"),
        np.datetime64("2024-01-03T00:00:01", "ns"),
        1_704_240_001,
        1_704_240_001_000,
    ],
    ids=repr,
)
def test_a_time_is_the_same_in_any_type(moment):
    for single in (True, False):
        monitor, row = calibrated(max_age_days=2), {"id": "c", "prediction": 0, "timestamp": moment}
        monitor.predict({"id": ["a", "b"], "prediction": [0, 0], "timestamp": [1_704_067_200, 1_704_067_202]})
        assert (monitor.predict_one(row).upper if single else monitor.predict([row])["upper"][0]) == 18
        assert monitor.status()["expired"] == 1


def test_columns_can_be_renamed():
    monitor = cpmon.Monitor(method="split", id="key", prediction="yhat", label="y")
    monitor.calibrate({"YHAT": [0] * 19, "y": range(1, 20), "label": ["decoy"] * 19})
    assert monitor.predict([{"key": "a", "yhat": 1, "prediction": 500}]).row(0)[:3] == ("a", -17, 19)
    monitor.observe([{"key": "a", "y": 2}])
    monitor.predict_one({"key": "b", "yhat": 0})
    monitor.observe_one("b", "50")
    assert monitor.status()["coverage"] == 0.5


def test_only_named_columns_are_features():
    frame = log("regression", 900, change=500)
    leaky = frame.with_columns(residual=pl.col("label") - pl.col("prediction"))
    result = cpmon.replay(leaky, warmup=300)
    assert result.rows.equals(cpmon.replay(frame, warmup=300).rows)
    assert result.summary["unused_columns"] == ["residual"]
    named = cpmon.replay(leaky, warmup=300, features="x_*,res*")
    assert not named.rows.equals(result.rows)
    assert named.rows.equals(cpmon.replay(leaky, warmup=300, features=["residual", "x_*"]).rows)
    with pytest.raises(cpmon.InputError, match="cannot be a feature"):
        cpmon.replay(frame, features="label")


@pytest.mark.parametrize(
    ("column", "yes", "no"),
    [
        ("p_1", 1, 0),
        ("p_1", True, False),
        ("p_spam", "spam", "ham"),
        ("p_fraud", 1, 0),
        ("p_yes", "Yes", "No"),
    ],
)
def test_a_lone_probability_is_a_binary_model(column, yes, no):
    monitor = cpmon.Monitor(method="split")
    monitor.calibrate({column: [0.75, 0.25] * 10, "label": [yes, no] * 10})
    sets = monitor.predict({column: [0.9, 0.9, 0.1, 0.5], "label": [yes, no, no, yes]})["set"]
    assert (sets[0].to_list(), sets.list.len().to_list()) == ([column[2:]], [1, 1, 1, 0])
    assert figures(monitor, "coverage", "unknown_classes") == (0.5, 0)


def test_the_classes_of_a_binary_model_do_not_depend_on_the_first_cut():
    rows, sets = [{"p_spam": 0.75, "label": "spam"}, {"p_spam": 0.25, "label": "ham"}] * 10, []
    for cut in (1, 2):
        monitor = cpmon.Monitor(method="split")
        monitor.calibrate(rows[:cut])
        monitor.calibrate(rows[cut:])
        sets.append(monitor.predict_one({"p_spam": 0.1}).set)
    assert sets == [["ham"], ["ham"]]


@pytest.mark.parametrize("values", [["?", 1.5, 2.5], [7, "north", "south"]], ids=str)
def test_the_type_of_a_feature_does_not_depend_on_the_first_cut(values):
    rows = [{"prediction": 0, "x_a": value} for value in values]
    whole, single = cpmon.Monitor(), cpmon.Monitor()
    assert whole.predict(rows)["upper"].to_list() == [single.predict_one(row).upper for row in rows]


def test_many_classes_keep_their_names():
    names, rng = [f"class {k}" for k in range(70)], np.random.default_rng(0)
    chances = rng.dirichlet(np.ones(70), 300)
    columns = {f"p_{name}": chances[:, k] for k, name in enumerate(names)}
    labels = rng.choice(names, 300)
    rows = cpmon.replay(columns | {"label": labels}, warmup=100, method="split", alpha=0.5).rows
    for row, own, label in zip(rows.to_dicts(), chances[100:], labels[100:], strict=True):
        assert row["set"] == [name for name, p in zip(names, own, strict=True) if 1 - p <= row["threshold"]]
        assert row["covered"] == (label in row["set"])


def test_the_callers_arrays_are_neither_changed_nor_kept():
    columns = {"id": np.arange(19), "prediction": np.zeros(19), "label": np.arange(1.0, 20)}
    monitor = cpmon.Monitor(method="split")
    monitor.calibrate(columns)
    assert columns["label"].tolist() == list(range(1, 20))
    columns["label"][:] = 0
    monitor.predict({"id": columns["id"], "prediction": columns["prediction"]})
    columns["prediction"][:] = 1000
    monitor.observe_one(3, 18)
    assert monitor.status()["coverage"] == 1


@pytest.mark.parametrize(
    "id", [datetime(2024, 1, 1), pd.Timestamp("2024-01-01 08:30"), 1.5e-7, 1e20], ids=repr
)
def test_an_id_joins_itself_between_a_frame_and_a_single_call(id):
    monitor = calibrated()
    monitor.predict([{"id": id, "prediction": 0}])
    monitor.observe_one(id, 1)
    assert figures(monitor, "labelled", "waiting_labels") == (1, 0)


def test_binary_labels_that_never_name_the_class_are_not_all_taken_for_the_other():
    monitor = cpmon.Monitor(method="split")
    monitor.calibrate({"p_churn": [0.75, 0.25] * 10, "label": ["yes", "no"] * 10})
    assert monitor.predict_one({"p_churn": 0.9}).threshold == 0.25
