"""On two executors, each key of a shuffled frame gets what `cpmon.replay` gives it alone."""

import json
import os
import runpy
from datetime import timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import cpmon
from clusters import collected, fleet, shuffled
from cpmon.replays.replayer import CHUNK

pytestmark = pytest.mark.slow
LOG = fleet(4, 2500)
SMALL = fleet(3, 300)


def assert_as_alone(found, log, by=("model",), alone=lambda _: {}, **options):
    """Compare each key's rows, in the order in which they came."""
    found, keys = collected(found).partition_by(by, as_dict=True), log.partition_by(by, as_dict=True)
    assert found.keys() == keys.keys()
    for key, rows in keys.items():
        wanted = cpmon.replay(rows, **options, **alone(key)).rows
        assert found[key]["error"].drop_nulls().to_list() == []
        assert set(found[key].columns) == {*by, *wanted.columns, "error"}
        assert_frame_equal(found[key].select(wanted.columns), wanted, check_exact=True)


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("regression", {}),
        ("classification", {"label_delay": "3h", "alpha": [0.1, 0.2], "max_error": 0.1}),
        ("regression", {"method": "aci", "warmup": 5, "label_delay": 40, "segment": "x_kind"}),
    ],
)
def test_each_key_equals_its_own_replay(spark, adapter, task, options):
    log = fleet(4, 2500, task)
    assert_as_alone(adapter.replay(shuffled(spark, log), by="model", **options), log, **options)


def test_both_executor_processes_take_keys(spark, adapter):
    def parents(parts):
        yield from (part.from_pydict({"parent": [os.getppid()]}) for part in parts)

    found = adapter.replay(shuffled(spark, LOG), method="split").mapInArrow(parents, "parent long")
    assert collected(found)["parent"].n_unique() == 2


def test_summaries(spark, adapter):
    found = collected(adapter.summaries(shuffled(spark, LOG), label_delay=20)).sort("model")
    assert found["verdict"].to_list() == ["ok", "failing", "ok", "failing"]
    for row in found.iter_rows(named=True):
        wanted = cpmon.replay(LOG.filter(model=row["model"]), name=row["model"], label_delay=20).summary
        assert json.loads(row["summary"]) == wanted
        assert all(row[name] == wanted[name] for name in found.columns[1:-2])


def test_a_key_of_several_chunks_passes_in_pieces(spark, adapter):
    rows = 2 * CHUNK // 100 + 1000
    log = pl.select(model=1, timestamp=pl.int_range(rows) // 7, id=pl.int_range(rows), prediction=0.0)
    log = log.with_columns(
        label=np.random.default_rng(0).normal(size=rows), **{f"u{k}": True for k in range(95)}
    )
    options = {"method": "aci", "label_delay": 500}
    assert_as_alone(adapter.replay(shuffled(spark, log), **options), log, **options)


def test_keys_of_several_columns_with_nulls_and_odd_names(spark, adapter):
    log = SMALL.with_columns(
        pl.col("model").replace({"m0": None}),
        pl.when(pl.col("x_kind") == "north").then(2**60 + 1).alias("store.no`"),
        model_version=pl.lit("v1"),
    )
    by = ["model", "store.no`", "model_version"]
    found = adapter.replay(shuffled(spark, log), by=by, method="aci", warmup=20)
    assert_as_alone(found, log, by, method="aci", warmup=20)


def test_ties_go_by_order_and_then_by_id(spark, adapter):
    log = SMALL.with_columns(
        pl.col("timestamp").dt.truncate("1h"), shift=pl.col("timestamp").dt.minute() // -10
    ).sort("timestamp", "shift", "id")
    found = adapter.replay(shuffled(spark, log), order="shift", method="aci", warmup=25)
    assert_as_alone(found, log, method="aci", warmup=25)


def test_rows_without_ids_or_times_go_by_order(spark, adapter):
    log = SMALL.drop("id").rename({"timestamp": "sent"})
    assert_as_alone(adapter.replay(shuffled(spark, log), order="sent", method="aci"), log, method="aci")


@pytest.mark.parametrize("keyed", [True, False])
def test_labels_and_calibration_apart(spark, adapter, keyed):
    log = SMALL.with_columns(id=pl.int_range(pl.len()))
    early = pl.col("timestamp") < log["timestamp"][60]
    calibration, log = log.filter(early if keyed else early & (pl.col("model") == "m0")), log.filter(~early)
    late = pl.col("timestamp") + pl.duration(minutes=pl.col("id") % 50)
    labels = log.select("model", pl.col("id").cast(pl.String), "label", label_timestamp=late).gather_every(2)
    log = log.drop("label")
    given = (
        {"labels": shuffled(spark, labels), "calibration": shuffled(spark, calibration)}
        if keyed
        else {"labels": labels.drop("model"), "calibration": calibration.drop("model")}
    )

    def alone(key):
        own = calibration.filter(model=key[0]) if keyed else calibration
        return {"labels": labels.filter(model=key[0]), "calibration": own}

    found = adapter.replay(shuffled(spark, log), method="aci", **given)
    assert_as_alone(found, log, alone=alone, method="aci")


def test_probabilities_in_an_array(spark, adapter):
    log = fleet(2, 300, "classification").with_columns(scores=pl.concat_list("^p_.$")).drop("^p_.$")
    options = {"probabilities": "scores", "reading": {"classes": "a,b,c"}, "method": "split"}
    assert_as_alone(adapter.replay(shuffled(spark, log), **options), log, **options)


def test_an_inference_table(spark, adapter):
    log = SMALL.select(
        "model",
        databricks_request_id="id",
        request_time="timestamp",
        status_code=200,
        request=pl.format('{{"dataframe_records": [{{"x_a": {}}}]}}', "x_a"),
        response=pl.format('{{"predictions": [{}]}}', "prediction"),
    )
    calibration = LOG[:50].select("x_a", "label", output="prediction")
    options = {"format": "databricks", "prediction": "output", "calibration": calibration, "method": "split"}
    assert_as_alone(adapter.replay(shuffled(spark, log), order="request_time", **options), log, **options)


def test_a_key_that_fails_is_reported_and_the_others_finish(spark, adapter, picky):
    bad = SMALL.filter(model="m0").with_columns(model=pl.lit("huge"), prediction=1e9)
    log = pl.concat([SMALL, bad, SMALL[:10].with_columns(model=pl.lit("short"))])
    frame, options = shuffled(spark, log), {"method": "picky", "plugins": [picky], "warmup": 50}
    for found in (adapter.summaries(frame, **options), rows := adapter.replay(frame, **options)):
        errors = dict(collected(found.where("error is not null").select("model", "error")).iter_rows())
        assert errors.keys() == {"huge", "short"}
        assert "'picky'" in errors["huge"]
        assert "the warm-up leaves nothing" in errors["short"]
    assert_as_alone(rows.where("error is null"), SMALL, **options)


def test_a_plugin_that_only_the_workers_have(spark, adapter):
    with pytest.raises(cpmon.InputError, match="unknown method"):
        cpmon.Monitor(method="tracker")
    tracker = runpy.run_path(Path(__file__).parents[2] / "examples/plugin/cpmon_tracker.py")["Tracker"]
    options = {"method": "tracker", "options": {"step": 0.2}, "label_delay": timedelta(hours=1)}
    assert_as_alone(adapter.replay(shuffled(spark, SMALL), **options), SMALL, plugins=[tracker], **options)


def test_an_empty_frame_has_the_result_columns(spark, adapter):
    found = adapter.replay(shuffled(spark, SMALL).limit(0))
    assert found.count() == 0
    assert " ".join(found.columns) == "model id lower upper threshold method regime covered error"


@pytest.mark.parametrize(
    ("dropped", "options", "message"),
    [
        ([], {"by": "store"}, "no column 'store', which by= names"),
        ([], {"by": []}, "at least one column"),
        ([], {"method": "acl"}, "Did you mean 'aci'"),
        ([], {"alhpa": 0.2}, "unknown setting 'alhpa'"),
        ([], {"label_delay": "soon"}, "label_delay must be"),
        ([], {"out": "rows.csv"}, "write the frame"),
        ([], {"labels": "labels.csv"}, "spark.read"),
        ([], {"warmup": 5, "calibration": SMALL}, "not both"),
        (["timestamp"], {}, "order="),
        (["prediction"], {}, "no model output"),
    ],
)
def test_a_wrong_shape_fails_the_call(spark, adapter, dropped, options, message):
    with pytest.raises(cpmon.InputError, match=message):
        adapter.replay(shuffled(spark, SMALL.drop(dropped)), **options)


def test_a_key_is_plain_and_has_no_name_of_a_result(spark, adapter):
    with pytest.raises(cpmon.InputError, match="is nested"):
        adapter.replay(shuffled(spark, SMALL.with_columns(pl.struct("model"))))
    with pytest.raises(cpmon.InputError, match="rename it"):
        adapter.replay(shuffled(spark, SMALL.rename({"model": "method"})), by="method")


@pytest.mark.parametrize("id", [["id"], ["id", "timestamp"]])
def test_an_id_may_come_again(spark, adapter, id):
    log = SMALL.with_columns(
        id=pl.int_range(pl.len()).over("model") % 10 + 10 * pl.col("model").rank("dense")
    )
    labels = log.select("id", "label", pl.col("timestamp").dt.epoch("ms"))
    found = adapter.replay(
        shuffled(spark, log.drop("label")), labels=shuffled(spark, labels), id=id, warmup=50
    )
    assert_as_alone(found, log, id=id, warmup=50)
    assert collected(found)["covered"].count() == len(log) - 3 * 50
