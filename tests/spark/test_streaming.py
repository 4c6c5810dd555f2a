"""A stream's results do not depend on what befalls the query, and its metrics count each event once."""

import json
import os
import signal
import time
import urllib.request
from datetime import timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from prometheus_client.parser import text_string_to_metric_families

import cpmon
from clusters import collected, fleet, shuffled
from cpmon.watch.metrics import families
from scripted import replayed
from traffic import uncut

pytestmark = pytest.mark.slow


def events_of(log):
    """Return predictions, and labels up to five hours later, as one frame in the order of time."""
    late = pl.Series(np.random.default_rng(0).integers(0, 300, len(log)))
    labels = log.select("model", "id", "label", pl.col("timestamp") + pl.duration(minutes=late, seconds=30))
    return pl.concat([log.drop("label"), labels], how="diagonal").sort("timestamp", "id")


def batches(events, count):
    """Cut events between timestamps."""
    place = (pl.col("timestamp").rank("dense") - 1) * count // pl.col("timestamp").n_unique()
    return [events.filter(place == each) for each in range(count)]


def live(events, monitor):
    """Send one key's events to a monitor as they come, and return its results."""
    runs = events.with_columns(run=pl.col("label").is_null().rle_id()).partition_by("run", include_key=False)
    found = [monitor.predict(run) if run["label"][0] is None else monitor.observe(run) for run in runs]
    return pl.concat(each for each in found if isinstance(each, pl.DataFrame))


class Query:
    """Reads a folder, a file a micro-batch, and writes results to another."""

    def __init__(self, spark, adapter, folder, like):
        self.spark, self.adapter, self.folder = spark, adapter, folder
        self.checkpoint, self.files = str(folder / "checkpoint"), 0
        self.schema = shuffled(spark, like[:1]).schema
        (folder / "in").mkdir()

    def send(self, *frames):
        for frame in frames:
            path, self.files = self.folder / "in" / f"{self.files}.parquet", self.files + 1
            frame.sample(fraction=1, shuffle=True, seed=0).write_parquet(path)
            os.utime(path, (time.time() - 1000 + 10 * self.files,) * 2)
        return self

    def stream(self, **options):
        source = self.spark.readStream.schema(self.schema).option("maxFilesPerTrigger", 1)
        return self.adapter.stream(source.parquet(str(self.folder / "in")), **options)

    def start(self, results, **trigger):
        writer = results.writeStream.option("checkpointLocation", self.checkpoint)
        return writer.trigger(**trigger or {"availableNow": True}).start(str(self.folder / "out"), "parquet")

    def run(self, then=lambda results: results, **options):
        query = self.start(then(self.stream(**options)))
        try:
            assert query.awaitTermination(240)
        finally:
            query.stop()
        return self.results()

    def results(self):
        return collected(self.spark.read.parquet(str(self.folder / "out"))).sort("model", "id")


@pytest.fixture
def query(spark, adapter, tmp_path):
    return lambda like: Query(spark, adapter, tmp_path, like)


EVENTS = events_of(fleet(4, 2000))
PARTS = batches(EVENTS, 4)


@pytest.fixture(scope="module")
def uninterrupted(spark, adapter, tmp_path_factory):
    metrics = adapter.Metrics(spark)
    query = Query(spark, adapter, tmp_path_factory.mktemp("whole"), EVENTS).send(*PARTS)
    return query.run(metrics=metrics), metrics, query


def test_each_key_equals_a_live_monitor(uninterrupted):
    results, metrics, _ = uninterrupted
    assert " ".join(results.columns) == "model id lower upper threshold method regime error"
    assert len(results) == 8000
    for (name,), events in EVENTS.partition_by("model", as_dict=True).items():
        monitor = cpmon.Monitor(name, served="baseline")
        wanted = live(events, monitor).sort("id")
        assert_frame_equal(results.filter(model=name).select(wanted.columns), wanted, check_exact=True)
        assert uncut(metrics.summaries()[name]) == uncut(monitor.status())


def test_a_restart_that_repeats_a_micro_batch(spark, adapter, query, uninterrupted):
    query, metrics = query(EVENTS), adapter.Metrics(spark)
    metrics.load(query.checkpoint)
    query.send(*PARTS[:3]).run(metrics=metrics)
    before = metrics.summaries()

    # This is what a driver leaves that dies after the tasks of a micro-batch, before its commit.
    for log in ("checkpoint/commits", "out/_spark_metadata"):
        for path in [*(query.folder / log).glob("2"), *(query.folder / log).glob(".2.crc")]:
            path.unlink()
    assert len(query.results()) < sum(summary["predictions"] for summary in before.values())
    query.run(metrics=metrics)
    assert metrics.summaries() == before

    fresh = adapter.Metrics(spark)
    fresh.load(query.checkpoint)
    assert fresh.summaries() == before

    assert_frame_equal(query.send(PARTS[3]).run(metrics=fresh), uninterrupted[0], check_exact=True)
    assert fresh.summaries() == uninterrupted[1].summaries()


def test_a_lost_executor(spark, adapter, query, uninterrupted, tmp_path):
    marker, fatal = tmp_path / "killed", PARTS[2].filter(pl.col("label").is_null())["id"][0]

    def kill_once(parts):
        """End this task's own executor, with results made and state not yet committed."""
        for part in parts:
            if fatal in part["id"].to_pylist() and "m1" in part["model"].to_pylist() and not marker.exists():
                executor = int(Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(")")[2].split()[1])
                assert b"CoarseGrainedExecutorBackend" in Path(f"/proc/{executor}/cmdline").read_bytes()
                marker.touch()
                os.kill(executor, signal.SIGKILL)
            yield part

    def executors():
        return set(spark.sparkContext._jsc.sc().getExecutorIds().mkString(" ").split())

    metrics, before = adapter.Metrics(spark), executors()
    query = query(EVENTS).send(*PARTS)
    results = query.run(lambda rows: rows.mapInArrow(kill_once, rows.schema), metrics=metrics)
    assert len(before - executors()) == 1
    assert_frame_equal(results, uninterrupted[0], check_exact=True)
    assert metrics.summaries() == uninterrupted[1].summaries()


def test_the_driver_serves_the_usual_metrics(uninterrupted):
    metrics = uninterrupted[1]
    server = metrics.serve(0)
    try:
        assert server.server_address[0] == "127.0.0.1"
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        page = direct.open(f"http://127.0.0.1:{server.server_port}/metrics").read().decode()
    finally:
        server.shutdown()
        server.server_close()
    found = [sample[:3] for family in text_string_to_metric_families(page) for sample in family.samples]
    usual = [sample[:3] for family in families(metrics.summaries().values()) for sample in family.samples]
    assert len(found) == len(usual) + 1
    assert all(sample in found for sample in [*usual, ("cpmon_hidden_monitors", {}, 0)])
    assert ("cpmon_predictions_total", {"monitor": "m0"}, 2000) in found


def test_the_cap_on_series_keeps_failing_monitors(spark, adapter, uninterrupted):
    everything = [each for family in uninterrupted[1].collect() for each in family.samples]
    cap = sum(each.labels.get("monitor") in ("m1", "m3") for each in everything) + 5
    metrics = adapter.Metrics(spark, max_series=cap)
    metrics.load(uninterrupted[2].checkpoint)
    samples = [each for family in metrics.collect() for each in family.samples]
    assert {each.labels.get("monitor") for each in samples} == {"m1", "m3", None}
    assert samples[-1][:3] == ("cpmon_hidden_monitors", {}, 2)


def test_the_cap_on_series_prefers_a_monitor_with_an_open_warning(spark, adapter):
    metrics = adapter.Metrics(spark, max_series=80)
    for name, script in {"a": [{"kind": "data", "closed": True}], "b": [{"kind": "blind"}]}.items():
        metrics.reports.add(
            {name: adapter.metrics.Report(0, json.dumps(replayed(*script, name=name).summary))}
        )
    assert {each.labels.get("monitor") for family in metrics.collect() for each in family.samples} == {
        "b",
        None,
    }


def test_other_settings_stop_the_query_and_lose_nothing(query):
    parts = batches(events_of(fleet(1, 1000)), 2)
    query = query(parts[0])
    query.send(parts[0]).run(method="tracker", warmup=10)
    with pytest.raises(Exception, match="alpha cannot change on a running monitor"):
        query.send(parts[1]).run(method="tracker", warmup=10, alpha=0.2)
    results = query.run(method="tracker", warmup=10, max_pending=5000)
    assert (len(results), results["error"].count()) == (1000, 0)
    assert results.filter(id="r999")["method"].item() == "tracker"


def test_late_and_early_events_and_a_key_that_fails(spark, adapter, query, picky):
    def rows(*events):
        schema = {"model": pl.Int64, "id": pl.Int64, "timestamp": pl.Float64}
        return pl.DataFrame(events, schema | dict.fromkeys(("prediction", "label"), pl.Float64), orient="row")

    long = 2**60 + 1
    sent = (
        rows((long, long, 50, None, 5), (None, 1, 10, 0, None)),
        rows((long, long, 20, 0, None), (long, long + 1, 21, 0, None), (None, 2, 30, 1e9, None)),
        rows(
            (long, long + 1, 1, None, 99),
            (long, long, 20, 0, None),
            (None, 3, 5, 0, 1),
            (None, None, 6, 0, 1),
        ),
    )
    calibration = {
        "model": [long] * 19 + [None] * 9,
        "prediction": [0] * 28,
        "label": [*range(1, 20), *range(1, 10)],
    }
    metrics = adapter.Metrics(spark)
    results = (
        query(sent[0])
        .send(*sent)
        .run(
            name="eta", method="picky", plugins=[picky], calibration=calibration, serves=True, metrics=metrics
        )
    )
    assert results.filter(pl.col("error").is_null()).select("model", "id", "upper").rows() == [
        *[(None, None, 9), (None, 1, 9), (None, 3, 9)],
        *[(long, long, 18), (long, long, 18), (long, long + 1, 18)],
    ]
    assert "'picky' failed" in results["error"].drop_nulls().item()
    good, bad = (metrics.summaries()[name] for name in (f"eta|{long}", "eta|(null)"))
    assert [good[key] for key in ("predictions", "labelled", "coverage", "repeats")] == [2, 2, 0.5, 1]
    assert (bad["predictions"], bad["rejected_reasons"], bad["served"]) == (3, {"key_failed": 1}, "picky")


def test_sets_and_ids_of_several_columns_keep_their_types(query):
    log = fleet(2, 500, "classification").with_columns(
        moment=pl.col("timestamp"),
        day=pl.col("timestamp").dt.date(),
        x_flag=pl.col("x_a") > 0,
        set=["a", "b"],
    )
    log = log.with_columns(payload=b"\xff")
    options = {"id": ["moment", "day"], "method": "weighted", "warmup": 100, "alpha": [0.1, 0.3]}
    results = query(log).send(*batches(log, 2)).run(**options)
    wanted = cpmon.Monitor(**options).predict(log.filter(model="m1"))
    assert_frame_equal(results.filter(model="m1").select(wanted.columns), wanted.sort("id"), check_exact=True)


def test_an_idle_key_is_forgotten(spark, adapter, query):
    log, metrics = fleet(1, 50), adapter.Metrics(spark)
    query = query(log).send(log)
    running = query.start(
        query.stream(method="split", idle=timedelta(seconds=1), metrics=metrics), processingTime="1 second"
    )

    def removed():
        return sum(each.numRowsRemoved for batch in running.recentProgress for each in batch.stateOperators)

    try:
        deadline = time.monotonic() + 120
        while not removed() and running.isActive and time.monotonic() < deadline:
            time.sleep(0.3)
        assert removed() == 1
    finally:
        running.stop()
    assert (len(query.results()), metrics.summaries()) == (50, {})


@pytest.mark.parametrize(
    ("dropped", "options", "message"),
    [
        ([], {"idle": "soon"}, "idle = 'soon'"),
        ([], {"label_delay": 5}, "is for replays"),
        ([], {"warmup": 0}, "warmup = 0"),
        ([], {"method": "acl"}, "unknown method"),
        (["timestamp"], {}, "orders a micro-batch"),
        (["label"], {}, "the same stream"),
    ],
)
def test_a_wrong_shape_fails_the_call(query, dropped, options, message):
    with pytest.raises(cpmon.InputError, match=message):
        query(EVENTS.drop(dropped)).stream(**options)


def test_an_id_may_come_again(spark, adapter, query):
    log = fleet(1, 200).with_columns(id=pl.int_range(pl.len()) % 10)
    labels = log.select(
        "model", "id", "label", "timestamp", label_timestamp=pl.col("timestamp") + timedelta(hours=1)
    )
    events = pl.concat([log.drop("label"), labels], how="diagonal")
    early, metrics = (
        pl.coalesce("label_timestamp", "timestamp") < log["timestamp"][100],
        adapter.Metrics(spark),
    )
    assert len(query(events).send(events.filter(early), events.filter(~early)).run(metrics=metrics)) == 200
    (summary,) = metrics.summaries().values()
    assert (summary["labelled"], summary["rejected"]) == (200, 0)
