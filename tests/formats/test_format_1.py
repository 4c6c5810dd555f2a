"""What release 0.1.0 stored opens whole, and goes on as it did there.

`make.py` wrote the fixtures with that release. Never write them with another.
"""

import contextlib
import functools
import importlib.util
import json
import os
import shutil
import sqlite3
import tarfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import cpmon
from clusters import cluster
from cpmon.engine.window import Window
from cpmon.monitor import runtime_of
from cpmon.pipeline.calibrator import Calibrator
from cpmon.replays.replayer import resumed
from cpmon.replays.run import Run
from cpmon.replays.schedule import Delay
from cpmon.service import batches
from cpmon.service.registry import Registry
from cpmon.service.settings import Settings
from cpmon.service.store import Entry
from cpmon.state import archive, journal_1
from formats import comparing, steps
from serving import crash, send

FIXTURES = Path(__file__).with_name("1")


@functools.cache
def cases(store):
    with tarfile.open(FIXTURES / f"{store}.tar.xz") as tar:
        return json.load(tar.extractfile("expected.json"))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Return a store's unpacked folder. Tests share it, so they copy what they write to."""

    @functools.cache
    def unpack(store):
        folder = tmp_path_factory.mktemp(store)
        shutil.unpack_archive(FIXTURES / f"{store}.tar.xz", folder, filter="data")
        return folder

    return unpack


@pytest.fixture(autouse=True)
def first_versions_warm_up(monkeypatch):
    """The release kept no calibration rows once unversioned traffic had used them, so a first version had none."""
    welcome = Calibrator.welcome

    def as_released(calibrator, part, elders, reused):
        kept = [each for each in elders if each.version or not any(p.forecaster for p in each.pipelines)]
        welcome(calibrator, part, kept, reused)

    monkeypatch.setattr(Calibrator, "welcome", as_released)


@pytest.fixture(autouse=True)
def clock_of_the_release(monkeypatch):
    monkeypatch.setattr(batches, "now", lambda: steps.START)


class Trial:
    """Gathers the differences of one case, so that a failure shows the first ones of all its steps."""

    def __init__(self, store, name):
        self.name, self.case, self.differences = f"{store}: {name}", cases(store)[name], []
        self.settings, self.steps = self.case["settings"], self.case["steps"]
        self.pinned = self.settings.get("method", "auto") != "auto"

    def at_the_save(self, summary, replayed=False):
        """What `auto` had stored is as it was. Only what it learns again from a journal may drift."""
        place = "summary at the save" if replayed else comparing.AS_STORED
        self._summary(self.case["saved"], summary, self.pinned or not replayed, place)

    def step(self, step, result):
        exact = self.pinned or step.get("repeat", False)
        self.differences += comparing.of_answers(step["result"], result, exact, step["what"])

    def at_the_end(self, summary):
        self._summary(self.case["summary"], summary, self.pinned, "summary at the end")
        if self.differences:
            pytest.fail(comparing.report(self.name, self.differences), pytrace=False)

    def _summary(self, wanted, found, strict, place):
        tolerance = comparing.ROUNDING if strict else comparing.DRIFT
        self.differences += comparing.of_summary(wanted, found, tolerance, place)


@pytest.mark.parametrize(
    "saved_again", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["opened", "saved_again"]
)
@pytest.mark.parametrize("name", cases("monitors"))
def test_a_saved_monitor_goes_on(stored, tmp_path, name, saved_again):
    trial = Trial("monitors", name)
    plugins = steps.plugins(trial.settings)
    monitor = cpmon.Monitor.load(stored("monitors") / f"{name}.npz", plugins=plugins)
    if saved_again:
        monitor.save(tmp_path / "again.npz")
        monitor = cpmon.Monitor.load(tmp_path / "again.npz", plugins=plugins)
    trial.at_the_save(monitor.status())
    for step in trial.steps:
        trial.step(step, steps.to_monitor(monitor, step))
    trial.at_the_end(monitor.status())


def test_opening_a_file_does_not_change_it(stored):
    before = (path := stored("monitors") / "groups.npz").read_bytes()
    cpmon.Monitor.load(path).predict([{"id": "new", "site": "north", "prediction": 30}])
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("name", "waiting"), [("groups", 4), ("shadow_and_canary", 0), ("dropped_versions", 0)]
)
def test_the_copies_of_a_label_wait_once_or_not_at_all(stored, name, waiting):
    assert cpmon.Monitor.load(stored("monitors") / f"{name}.npz").status()["waiting_labels"] == waiting


def test_an_id_of_the_release_may_come_again(stored):
    monitor = cpmon.Monitor.load(stored("monitors") / "dropped_versions.npz")
    row = cases("monitors")["dropped_versions"]["steps"][0]["rows"][0]
    before, later = monitor.status(), row | {"timestamp": row["timestamp"] + 30 * 86_400}
    monitor.record([row, later, later | {"model_version": "v3", "timestamp": later["timestamp"] + 86_400}])
    added = [
        monitor.status()[key] - before[key] for key in ("repeats", "predictions", "labelled", "rejected")
    ]
    assert added == [1, 2, 0, 0]


def test_a_call_in_the_releases_journal_keeps_its_repeats():
    runtime, rows = runtime_of(cpmon.Monitor()), {"id": "a", "timestamp": [1.7e9, 1.8e9], "prediction": 0}
    body = pl.DataFrame(rows).write_ipc_stream(None).getvalue()
    for encoding, predictions in ("arrow", 1), ("arrow 2", 2):
        batches.repeat(runtime, Entry("record", 1.8e9, encoding, body, b""))
        assert runtime.summary()["predictions"] == predictions


def test_versions_share_their_sample_again(stored):
    router = runtime_of(cpmon.Monitor.load(stored("monitors") / "shadow_and_canary.npz")).started.router
    labels = [part.pipelines[0].sample.export()["label"] for part in router.parts()]
    assert len(labels) == 4
    assert all(each is labels[0] for each in labels)


def test_an_old_window_has_unknown_labels_and_features(stored):
    tree = archive.read(stored("monitors") / "third_party.npz")
    (candidate,) = tree["flow"]["router"]["parts"][0]["pipelines"][0]["forecaster"]["candidates"]
    window = Window(1000, False, 3, True, None)
    window.restore(candidate["window"])
    assert window.features.shape == (window.size, 3)
    assert window.size > 100
    assert np.isnan(window.features).all()
    assert np.isnan(window.labels).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", cases("replays"))
def test_a_daily_job_goes_on(stored, tmp_path, name):
    trial, folder = Trial("replays", name), shutil.copytree(stored("replays") / name, tmp_path / "state")
    for step in trial.steps:
        rows, summary = steps.to_replay(folder, trial.settings, step)
        trial.step(step, rows)
        if step is trial.steps[0]:
            trial.at_the_save(summary)
    trial.at_the_end(summary)


@pytest.fixture(scope="module")
def service(stored, tmp_path_factory):
    """Return the running service of a folder. Each of its monitors is for one test."""

    def start(end, folder):
        served = {name.partition("/"): case["settings"] for name, case in cases("services").items()}
        return Registry(folder, Settings(monitors={key[2]: served[key] for key in served if key[0] == end}))

    @functools.cache
    def running(end, then):
        folder = shutil.copytree(stored("services") / end, tmp_path_factory.mktemp(end) / "state")
        if then == "restarted":
            start(end, folder).close()
        return stack.enter_context(start(end, folder))

    with contextlib.ExitStack() as stack:
        yield running


@pytest.mark.parametrize(
    ("name", "then"),
    [(name, "opened") for name in cases("services")]
    + [
        pytest.param(name, "restarted", marks=pytest.mark.slow)
        for name in cases("services")
        if name.startswith("killed")
    ],
)
def test_a_served_monitor_goes_on(service, name, then):
    trial, (end, monitor) = Trial("services", name), name.split("/")
    registry = service(end, then)
    trial.at_the_save(registry.summary(monitor), replayed=end == "killed")
    for step in trial.steps:
        trial.step(step, steps.to_service(sender(registry, monitor), step))
    trial.at_the_end(registry.summary(monitor))


def sender(registry, name, arrived=steps.START):
    return functools.partial(send, registry, name=name, arrived=arrived)


@pytest.mark.slow
def test_a_journal_of_two_releases_is_replayed(stored, tmp_path):
    """The service is killed again before its first snapshot, so that new entries follow the release's."""
    folder = shutil.copytree(stored("services") / "killed", tmp_path / "state")
    trials = {
        name: Trial("services", f"killed/{name}") for name in ("groups", "only_a_journal", "other_sets")
    }
    served = {name.split("/")[1]: case["settings"] for name, case in cases("services").items()}
    for part, stop in (slice(6), crash), (slice(6, None), Registry.close):
        registry = Registry(folder, Settings(monitors=served))
        try:
            for name, trial in trials.items():
                for step in trial.steps[part]:
                    trial.step(step, steps.to_service(sender(registry, name), step))
            summaries = {name: registry.summary(name) for name in trials}
        finally:
            stop(registry)
    for name, trial in trials.items():
        trial.at_the_end(summaries[name])


@pytest.mark.slow
def test_an_old_journal_is_read_as_it_was_and_keeps_its_answers(stored, tmp_path, monkeypatch):
    """The monitors replay it with another `gamma`, so only the journal has the sets that were issued."""
    monkeypatch.setattr(journal_1, "_CELLS_AT_ONCE", steps.CELLS_AT_ONCE)
    folder = shutil.copytree(stored("journals") / "state", tmp_path / "state")
    served = {name: case["settings"] for name, case in cases("journals").items()}
    with Registry(folder, Settings(monitors=served)) as registry:
        for name, case in cases("journals").items():
            (step,), summary = case["steps"], registry.summary(name)
            assert {key: summary[key] for key in case["saved"]} == case["saved"], name
            assert registry.look(name, features) == ("x_a", "x_pair"), name
            result = steps.to_service(sender(registry, name), step)
            differences = list(comparing.of_answers(step["result"], result, True, name))
            assert not differences, comparing.report(name, differences)


def features(monitor):
    return runtime_of(monitor).started.layout.schema.features


def test_a_folder_takes_the_new_format_with_its_first_write(stored, tmp_path):
    folder = shutil.copytree(stored("services") / "closed", tmp_path / "state")

    def version():
        with contextlib.closing(sqlite3.connect(folder / "state.sqlite")) as db:
            return db.execute("PRAGMA user_version").fetchone()[0]

    served = {name.split("/")[1]: case["settings"] for name, case in cases("services").items()}
    del served["only_a_journal"], served["other_sets"]
    with Registry(folder, Settings(monitors=served)) as registry:
        assert version() == 1
        sender(registry, "pid")("predict", [{"id": "new", "prediction": 30}])
        assert version() == 2


def test_a_service_of_two_plain_monitors_goes_on(tmp_path):
    """Each has a snapshot, a journal of frames and single rows, and pending rows in both."""
    shutil.unpack_archive(FIXTURES / "plain_service.zip", tmp_path)
    stored = json.loads((tmp_path / "expected.json").read_text())
    counts = ("predictions", "labelled", "pending", "coverage", "calibration")
    # Its rows bear the time at which it was made, and would expire by today's.
    with contextlib.closing(sqlite3.connect(tmp_path / "state" / "state.sqlite")) as db:
        (then,) = db.execute("SELECT max(arrived) FROM journal").fetchone()
    with Registry(tmp_path / "state", Settings(monitors=stored["monitors"])) as registry:
        for name, expected in stored["expected"].items():
            call = sender(registry, name, then)
            assert [registry.summary(name)[key] for key in counts] == expected["counts"]
            assert call("predict", expected["rows"])["rows"] == expected["answers"]
            call("labels", expected["labels"])
            assert [registry.summary(name)[key] for key in counts[:3]] == [40, 40, 0]
            assert call("predict", [expected["rows"][0] | {"id": "new"}])["rows"][0]["method"]


def test_the_state_of_a_streams_keys_goes_on_without_spark(stored):
    """This takes each key's bytes through a micro-batch as `cpmon.spark.streaming` does."""
    trial, saved, summaries, results = Trial("spark", "stream"), {}, {}, []
    (step,) = trial.steps
    for (name,), events in steps.events(step).partition_by("model", as_dict=True).items():
        tree = archive.read(stored("spark") / f"{name}.npz")
        run = Run(resumed(tree, trial.settings), 0, Delay())
        run.restore(tree)
        saved[name] = run.runtime.summary() | {"name": name}
        events, lone = events.sort("id", "model_version"), pl.col("prediction").is_null()
        rows = run.step(events.filter(~lone), events.filter(lone))
        results += rows.with_columns(model=pl.lit(name), error=None).to_dicts()
        summaries[name] = run.runtime.summary() | {"name": name}
    trial.at_the_save(saved)
    trial.step(step, steps.in_order(results))
    trial.at_the_end(summaries)


@pytest.mark.slow
def test_a_stream_goes_on_from_its_checkpoint(stored, require, tmp_path):
    require(importlib.util.find_spec("pyspark"), "needs the extra spark")
    require(shutil.which("java") or os.environ.get("JAVA_HOME"), "needs Java 17 or later")
    trial, checkpoint = Trial("spark", "stream"), tmp_path / "checkpoint"
    shutil.copytree(stored("spark") / "checkpoint", checkpoint)
    for log in (checkpoint / "sources" / "0").iterdir():
        log.write_text(log.read_text().replace("file://", tmp_path.as_uri()))
    with cluster(1, tmp_path, **steps.SPARK) as spark:
        metrics = importlib.import_module("cpmon.spark").Metrics(spark)
        metrics.load(checkpoint)
        trial.at_the_save(metrics.summaries())
        (step,) = trial.steps
        results, summaries = steps.to_stream(spark, tmp_path, trial.settings, step)
    trial.step(step, results)
    trial.at_the_end(summaries)
