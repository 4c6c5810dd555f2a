import contextlib
import json
import shutil
import sqlite3

import polars as pl
import pytest

import cpmon
import traffic
from cpmon.runtime import Runtime
from cpmon.service import store
from cpmon.service.batches import Batch
from cpmon.service.problems import StateError, Unavailable
from cpmon.service.registry import Registry
from cpmon.service.settings import Settings
from serving import CALIBRATION, crash, in_thread, send, timeless, until

SPLIT = Settings(defaults={"method": "split"})


def contents(folder):
    """SQLite's own companion files come and go while it reads."""
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix in (".npz", ".sqlite")}


def sql(folder, statement):
    with contextlib.closing(sqlite3.connect(folder / "state.sqlite")) as db, db:
        return db.execute(statement).fetchall()


@pytest.fixture
def state(tmp_path):
    """A folder with a snapshot and a journal."""
    with Registry(tmp_path, SPLIT) as registry:
        send(registry, "calibrate", CALIBRATION)
    registry = Registry(tmp_path, SPLIT)
    send(registry, "predict", [{"id": i, "prediction": i} for i in range(500)])
    crash(registry)
    return tmp_path


@pytest.mark.slow
def test_answers_are_in_the_replies_and_outlast_a_crash(tmp_path):
    settings = Settings(defaults={"method": "split", "max_error": 0.1})
    rows = traffic.log("classification", 600).to_dicts()
    registry = Registry(tmp_path, settings)
    send(registry, "calibrate", rows[:500])
    first = [send(registry, "predict", [row])["rows"][0] for row in rows[500:520]]
    first += send(registry, "predict", rows[520:])["rows"]
    assert {row["answer"] for row in first} == {"a", "b", "c", None}
    crash(registry)
    with Registry(tmp_path, settings) as registry:
        assert send(registry, "predict", rows[500:])["rows"] == first


@pytest.mark.slow
@pytest.mark.parametrize("task", traffic.TASKS)
def test_restarts_change_nothing(tmp_path, task):
    rows, monitor = traffic.log(task, 900, change=600), cpmon.Monitor("m", warmup=200)
    if task == "classification":
        # Which labels of a class are recent goes by time, and only the service would date rows by their arrival.
        rows = rows.with_columns(timestamp=1.7e9 + 60 * pl.int_range(900))
    for step, part in enumerate(rows.iter_slices(150)):
        registry = Registry(tmp_path, Settings(defaults={"warmup": 200}))
        for cut in part.drop("label")[:1], part.drop("label")[1:]:
            answers = send(registry, "predict", cut.to_dicts())["rows"]
            assert answers == json.loads(json.dumps(monitor.predict(cut).to_dicts()), parse_constant=str)
        labels = part.select("id", "label").reverse()
        assert send(registry, "labels", labels.to_dicts()) == monitor.observe(labels)._asdict()
        assert timeless(registry.summary("m")) == timeless(monitor.status())
        (Registry.close if step % 3 == 1 else crash)(registry)


def test_sets_stand_as_issued_when_a_newer_version_would_make_others(tmp_path, monkeypatch):
    settings, rows = Settings(defaults={"method": "aci"}), [{"id": 1, "prediction": 0}]
    registry = Registry(tmp_path, settings)
    send(registry, "calibrate", CALIBRATION)
    first = send(registry, "predict", rows)
    crash(registry)

    calibrate = Runtime.calibrate
    halved = lambda monitor, rows: calibrate(monitor, rows.with_columns(pl.col("label") / 2))  # noqa: E731
    monkeypatch.setattr(Runtime, "calibrate", halved)
    with Registry(tmp_path, settings) as registry:
        assert send(registry, "predict", [{"id": 2, "prediction": 0}])["rows"][0]["upper"] == 9
        assert send(registry, "predict", rows) == first
        send(registry, "labels", [{"id": 1, "label": 15}])
        assert registry.summary("m")["coverage"] == 1


def test_rows_without_timestamps_expire_by_their_journalled_arrival(tmp_path):
    registry, day = Registry(tmp_path, SPLIT), 86_400
    for id, arrived in (1, 0), (2, 119 * day), (3, 121 * day):
        send(registry, "record", [{"id": id, "prediction": 0}], arrived=arrived)
    send(registry, "labels", [{"id": 1, "label": 0}, {"id": 2, "label": 0}], arrived=122 * day)
    summary = registry.summary("m")
    assert [summary[key] for key in ("expired", "late_labels", "labelled")] == [1, 1, 1]
    assert any("max_age_days" in note for note in summary["notes"])
    crash(registry)
    with Registry(tmp_path, SPLIT) as registry:
        assert registry.summary("m") == summary


def test_keys_survive_a_crash_and_old_ones_are_let_go(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "REPLY_BYTES", 1000)
    registry = Registry(tmp_path, SPLIT)
    for key in range(50):
        send(registry, "calibrate", CALIBRATION, key=str(key))
    crash(registry)
    assert sql(tmp_path, "SELECT count(*) FROM replies")[0][0] < 15
    with Registry(tmp_path, SPLIT) as registry:
        send(registry, "calibrate", CALIBRATION, key="49")
        assert registry.summary("m")["calibration"] == 50 * 19


def test_a_sources_position_is_stored_with_its_batch_or_not_at_all(tmp_path):
    registry = Registry(tmp_path, SPLIT)
    rows = pl.DataFrame({"id": [1, 2], "prediction": [0.5, 1.5]})
    registry.submit("m", Batch("record", rows, positions={"file": b"120", "spool": b"x"})).result()
    registry.submit("m", Batch("record", pl.DataFrame(), positions={"spool": None})).result()
    with pytest.raises(cpmon.InputError):
        registry.submit("m", Batch("labels", rows, positions={"file": b"240"})).result()
    crash(registry)
    with Registry(tmp_path, SPLIT) as registry:
        assert (registry.store.positions(), registry.summary("m")["pending"]) == ({"file": b"120"}, 2)


def test_the_journal_is_compacted_as_it_grows(tmp_path):
    with Registry(
        tmp_path, Settings(defaults={"method": "split"}, limits={"replay_seconds": 1e-6})
    ) as registry:
        for step in range(3):
            send(registry, "record", [{"id": step, "prediction": 0}])
            until(lambda: not sql(tmp_path, "SELECT * FROM journal"))
    assert [path.name for path in tmp_path.glob("*.npz")] == ["monitor-1-3.npz"]


@pytest.mark.parametrize("deleted", [False, True])
def test_what_happens_while_a_snapshot_is_synced_is_kept(state, monkeypatch, deleted):
    def meanwhile(after):
        if deleted:
            registry.delete("m")
        send(registry, "record", [{"id": "new", "prediction": 0}])

    registry = Registry(state, SPLIT)
    monkeypatch.setattr(registry.store, "sync", meanwhile)
    registry._workers["m"].snapshot()
    crash(registry)
    assert [path.name for path in state.glob("*.npz")] == ([] if deleted else ["monitor-1-2.npz"])
    with Registry(state, SPLIT) as registry:
        assert [registry.summary("m")[key] for key in ("pending", "repeats")] == [1 if deleted else 501, 0]


@pytest.mark.slow
def test_an_idle_monitor_rests(tmp_path, monkeypatch):
    rested = []
    with Registry(tmp_path, SPLIT) as registry:
        send(registry, "record", [{"prediction": 0}])
        monkeypatch.setattr(Runtime, "rest", lambda monitor: rested.append(monitor.config.name))
        assert until(lambda: rested) == ["m"]


def test_a_snapshot_that_was_cut_short_is_ignored(state):
    (state / "monitor-1-2.npz").write_bytes(b"PK")
    registry = Registry(state, SPLIT)
    assert registry.summary("m")["pending"] == 500
    assert not (state / "monitor-1-2.npz").exists()
    registry.close()


def test_a_failed_snapshot_loses_nothing(state, monkeypatch, caplog):
    def full(monitor, file):
        file.write(b"PK")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Runtime, "save", full)
        Registry(state, SPLIT).close()
    assert "No space left" in caplog.text
    assert [path.name for path in state.glob("*.npz")] == ["monitor-1-1.npz"]
    with Registry(state, SPLIT) as registry:
        assert registry.summary("m")["pending"] == 500


def test_a_second_service_on_the_folder_is_refused(state):
    with Registry(state, SPLIT) as first:
        with pytest.raises(StateError, match="in use by another process"):
            Registry(state, SPLIT)
        assert send(first, "labels", [{"id": 1, "label": 1}])["accepted"] == 1


def edit(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def flipped(content):
    place = content.index(b'"format"')
    return content[:place] + b"?" + content[place + 1 :]


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda folder: sql(folder, "PRAGMA user_version = 99"), "format 99.*upgrade"),
        (edit("state.sqlite", lambda content: b"junk" * 4096), "damaged"),
        (edit("state.sqlite", lambda content: b""), "damaged"),
        (edit("state.sqlite", lambda content: content[: len(content) // 2]), "damaged"),
        (edit("state.sqlite", lambda content: content[:4096] + bytes(4096) + content[8192:]), "damaged"),
        (edit("state.sqlite", lambda content: content.replace(b"prediction", b"prEdiction")), "damaged"),
        (lambda folder: (folder / "state.sqlite").unlink(), "state.sqlite is missing"),
        (edit("monitor-1-1.npz", flipped), "damaged"),
        (edit("monitor-1-1.npz", lambda content: content[:-100]), "damaged"),
        (lambda folder: (folder / "monitor-1-1.npz").unlink(), "monitor-1-1.npz"),
    ],
)
def test_harmed_state_is_refused_and_left_as_it_is(state, harm, words):
    harm(state)
    before = contents(state)
    for _ in range(2):
        with pytest.raises(StateError, match=words):
            Registry(state, SPLIT)
    assert contents(state) == before


@pytest.mark.parametrize("harm", [lambda content: b"", lambda content: content[:-9] + b"different"])
def test_a_harmed_write_ahead_log_is_not_taken_for_a_short_one(tmp_path, harm):
    with Registry(tmp_path / "live", SPLIT) as registry:
        for id in range(3):
            send(registry, "record", [{"id": id, "prediction": 0}])
        killed = shutil.copytree(tmp_path / "live", tmp_path / "killed")
    edit("state.sqlite-wal", harm)(killed)
    before = (killed / "state.sqlite-wal").read_bytes()
    with pytest.raises(StateError, match="batches are missing; delete last-entry"):
        Registry(killed, SPLIT)
    assert (killed / "state.sqlite-wal").read_bytes() == before
    (killed / "last-entry").unlink()
    with Registry(killed, SPLIT) as registry:
        assert sum(summary["pending"] for summary in registry.summaries()) < 3


def test_on_a_full_disk_writes_fail_and_reads_go_on(state):
    rows = [{"id": f"r{i}", "prediction": i} for i in range(5000)]
    with in_thread(state, defaults={"method": "split"}) as api:
        api.ok("labels", [{"id": 1, "label": 1}])
        api.registry.store._db.execute("PRAGMA max_page_count = 1")
        for name in "m", "m", "new":
            answer = api.rows("predict", rows, name)
            assert (answer.status_code, answer.headers["retry-after"]) == (503, "1")
            assert "full" in answer.json()["detail"]
        metrics = api.metrics()
        assert (metrics["cpmon_state_writable",], metrics["cpmon_monitors",]) == (0, 1)
        assert [api.summary()[key] for key in ("predictions", "labelled")] == [500, 1]

        api.registry.store._db.execute("PRAGMA max_page_count = 1000000")
        api.ok("predict", rows)
        assert [api.summary()[key] for key in ("predictions", "repeats")] == [5500, 0]
        assert api.metrics()["cpmon_state_writable",] == 1


def test_closing_finishes_what_waits_and_takes_no_more(tmp_path):
    with Registry(tmp_path, SPLIT) as registry:
        waiting = [registry.submit("m", Batch("record", b'[{"prediction": 1}]')) for _ in range(200)]
    assert all(json.loads(future.result(0))["accepted"] for future in waiting)
    with pytest.raises(Unavailable):
        send(registry, "record", [])
    assert not sql(tmp_path, "SELECT * FROM journal")
    assert cpmon.Monitor.load(next(tmp_path.glob("*.npz"))).status()["predictions"] == 200


def test_requests_to_a_monitor_of_many_groups_make_no_summary_until_one_is_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr("cpmon.service.worker.FRESH", 0)
    with Registry(tmp_path, Settings(defaults={"method": "split", "by": "shop"})) as registry:
        send(registry, "record", [{"prediction": 0, "shop": shop} for shop in range(50)])
        made, summary = [], Runtime.summary
        monkeypatch.setattr(Runtime, "summary", lambda runtime: made.append(runtime) or summary(runtime))
        for shop in range(5):
            send(registry, "predict", [{"prediction": 0, "shop": shop}])
        assert made == []
        assert (registry.summary("m")["predictions"], len(made)) == (55, 1)
