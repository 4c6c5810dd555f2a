import gzip
import json
import os
import random
import shutil

import polars as pl
import pytest

import cpmon
import logger_traffic as traffic
from cpmon.service import settings
from cpmon.service.problems import Unavailable
from cpmon.service.sources import dead_letters, files, runner


def rows(start, stop):
    return [{"id": number, "lower": 0, "upper": number} for number in range(start, stop)]


def append(path, text):
    with path.open("ab") as file:
        file.write(text.encode())


@pytest.fixture
def log(tmp_path):
    return tmp_path / "app.log"


@pytest.fixture
def app(follow, log):
    return follow(app={"files": str(log)})


def test_a_file_is_read_as_it_grows_and_once_across_restarts(app, log):
    assert app.counts() == 0
    for start, stop in (0, 1), (1, 5), (5, 30), (30, 31):
        traffic.write(log, rows(start, stop))
        assert app.counts() == stop
        app.restart()
        assert app.counts() == stop


def test_a_half_written_line_waits_for_its_end(app, log):
    for piece, count in (
        ('{"id": 1, "lower": 0, "up', 0),
        ('per": 2}', 1),
        ('\n{"id": 2,', 1),
        ('"upper": 1}\n', 2),
    ):
        append(log, piece)
        assert app.counts() == count
    assert app.runners["app"].dead_letters == 0


def rename(log, old):
    log.rename(old)


def copy_and_truncate(log, old):
    shutil.copy(log, old)
    log.write_bytes(b"")


def compress(log, old):
    old.with_name(f"{old.name}.gz").write_bytes(gzip.compress(log.read_bytes()))
    log.unlink()


@pytest.mark.parametrize("rotate", [rename, copy_and_truncate, compress])
@pytest.mark.parametrize("size", [3, 40])
@pytest.mark.parametrize("while_down", [False, True])
def test_rotation_neither_skips_nor_repeats(app, log, rotate, size, while_down):
    traffic.write(log, rows(0, size))
    assert app.counts() == size
    traffic.write(log, rows(size, size + 2))
    rotate(log, log.with_name("app.log.1"))
    traffic.write(log, rows(size + 2, 100))
    if while_down:
        app.restart()
    assert app.counts() == 100


def test_a_copy_that_is_behind_the_original_is_not_read_again(app, log):
    shutil.copy(traffic.write(log, rows(0, 20)), log.with_name("draft"))
    traffic.write(log, rows(20, 30))
    assert app.counts() == 30
    log.with_name("draft").rename(log.with_name("app.log.1"))
    log.write_bytes(b"")
    assert app.counts() == 30


def test_a_file_that_is_cut_short_and_written_on_loses_no_row(app, log):
    traffic.write(log, rows(0, 50))
    assert app.counts() == 50
    log.write_bytes(b"")
    traffic.write(log, rows(0, 20) + rows(50, 55))
    assert app.read()["predictions"] == 55


@pytest.mark.slow
def test_random_writes_rotations_and_restarts(app, log):
    rng, text = random.Random(0), "".join(json.dumps(row) + "\n" for row in rows(0, 300))
    while text:
        piece = text[: rng.randrange(1, 300)]
        append(log, piece)
        text = text.removeprefix(piece)
        if rng.random() < 0.2:
            rest, end, text = text.partition("\n")
            append(log, rest + end)
            rng.choice([rename, copy_and_truncate, compress])(log, log.with_name(f"app.log.{len(text)}"))
        if rng.random() < 0.6:
            app.read()
        if rng.random() < 0.1:
            app.restart()
    assert (app.counts(), app.runners["app"].dead_letters) == (300, 0)


def test_labels_from_csv_files_that_share_a_header(follow, log, tmp_path):
    (folder := tmp_path / "labels").mkdir()
    app = follow(app={"files": str(log)}, truth={"files": str(folder), "holds": "labels"})
    traffic.write(log, rows(0, 10))
    pieces = (
        ("1.csv", "\ufeffOutcomes\r\nID;Label\r\n3;2,5\r\n4;4"),
        ("1.csv", ",5\r\n"),
        ("2.csv", "\ufeffOutcomes\r\nID;Label\r\n"),
    )
    for name, piece in (*pieces, ("2.csv", "5;0,5\r\n"), ("1.csv", "6;1\r\n")):
        append(folder / name, piece)
        summary = app.read()
    assert (summary["labelled"], summary["coverage"], summary["rejected"], summary["repeats"]) == (
        4,
        0.75,
        0,
        0,
    )


def test_parquet_files_that_land_in_a_folder(follow, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "BATCH_RECORDS", 4)
    (folder := tmp_path / "in").mkdir()
    app = follow(app={"files": str(folder)})
    pl.DataFrame(rows(0, 10)).write_parquet(whole := tmp_path / "whole.parquet")
    (folder / "a.parquet").write_bytes(whole.read_bytes()[:100])
    assert app.counts() == 0
    shutil.copy(whole, folder / "a.parquet")
    assert app.counts() == 10
    (folder / "a.parquet").rename(folder / "b.parquet")
    (folder / "broken.parquet").write_bytes(b"PAR1")
    os.utime(folder / "broken.parquet", (0, 0))
    assert app.counts() == app.counts() == 10
    assert [dead_letter["where"] for dead_letter in app.dead_letters("app")] == [
        str(folder / "broken.parquet")
    ]


def test_unreadable_records_become_dead_letters_and_block_nothing(app, log):
    traffic.write(log, rows(0, 2))
    assert app.counts() == 2
    with log.open("ab") as file:
        file.write(b"Traceback \xff\n[1]\n")
    traffic.write(log, [{"id": 2, "lower": 0, "upper": 1, "Label": 1, "LABEL ": 2}, *rows(3, 5)])
    assert app.counts() == 4
    first, second, third = app.dead_letters("app")
    assert (first["where"], first["record"]) == (f"{log}, line 3", "Traceback \\xff")
    assert "not a JSON object" in second["reason"]
    assert (json.loads(third["record"])["id"], "both match" in third["reason"]) == (2, True)
    app.restart()
    assert (app.counts(), len(app.dead_letters("app"))) == (4, 3)


def test_a_row_in_doubt_does_not_take_its_batch_along(follow, log, tmp_path):
    app = follow(app={"files": str(tmp_path)})
    times = ["2026-02-01"] * 3 + ["01/02/2026"] + ["2026-02-01"] * 6
    traffic.write(log, [row | {"timestamp": time} for row, time in zip(rows(0, 10), times, strict=True)])
    assert app.counts() == 9
    app.restart()
    assert app.counts() == 9
    (dead_letter,) = app.dead_letters("app")
    assert "dates=day-first" in dead_letter["reason"]


def test_the_dead_letters_are_bounded(app, log, monkeypatch):
    monkeypatch.setattr(dead_letters, "FILE_BYTES", 2000)
    traffic.write(log, rows(0, 1))
    append(log, "junk\n" * 500)
    assert (app.counts(), app.runners["app"].dead_letters) == (1, 500)
    assert sum(path.stat().st_size for path in (app.folder / "dead-letters").iterdir()) <= 4000


def test_a_wrong_mapping_loses_nothing(app, log, caplog):
    traffic.write(log, [{"id": number, "band": [0, 2]} for number in range(5)])
    assert (app.counts(), app.runners["app"].up) == (0, False)
    assert "--lower band.0 --upper band.1" in caplog.text
    app.monitor = {"lower": "band.0", "upper": "band.1"}
    app.restart()
    assert (app.counts(), app.runners["app"].up) == (5, True)


def test_a_full_disk_delays_rows_and_loses_none(app, log, monkeypatch):
    def refuse(*_):
        raise Unavailable("the disk is full")

    monkeypatch.setattr(runner, "PAUSE_AFTER_FAILURE", 0)
    traffic.write(log, rows(0, 3))
    assert app.counts() == 3
    traffic.write(log, rows(3, 6))
    with monkeypatch.context() as patch:
        patch.setattr(app.registry.store, "commit", refuse)
        assert (app.counts(), app.runners["app"].up) == (3, False)
    assert (app.counts(), app.runners["app"].up) == (6, True)


def test_files_that_are_gone_are_forgotten_in_time(follow, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "REMEMBERED", 4)
    app = follow(app={"files": str(tmp_path / "*.jsonl")})
    for number in range(20):
        path = traffic.write(tmp_path / f"{number}.jsonl", rows(number, number + 1))
        assert app.counts() == number + 1
        path.unlink()
    assert len(app.registry.store.positions()) <= 8


@pytest.mark.slow
@pytest.mark.parametrize("writer", traffic.WRITERS)
def test_each_format_gives_what_a_replay_does_with_restarts_inside_requests(follow, log, tmp_path, writer):
    made, format = traffic.requests(12), traffic.format_of(writer)
    truth = traffic.write(tmp_path / "truth.jsonl", traffic.records(traffic.ground_truth, made))
    app = follow(
        app={"files": str(log), "format": format},
        truth={"files": str(truth), "format": "sagemaker", "holds": "labels"},
    )
    for place, record in enumerate(traffic.records(writer, made)):
        traffic.write(log, [record])
        summary = app.read()
        if place % 5 == 2:
            app.restart()
    expected = cpmon.replay(traffic.table(made)).summary
    for key in "predictions", "labelled", "coverage", "repeats", "rejected":
        assert summary[key] == expected[key]


def test_a_response_counts_without_its_request_after_the_wait(follow, log):
    app = follow(app={"files": str(log), "format": "kserve", "wait_seconds": 0})
    first, second = (list(traffic.kserve_v1(request)) for request in traffic.requests(2))
    traffic.write(log, [*first, second[1]])
    assert app.counts() == len(traffic.table(traffic.requests(2)))
    assert (app.runners["app"].incomplete, app.runners["app"].waiting_records) == (1, 0)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('monitor = "other"\nfiles = "a"', r"add a table \[monitors.other\]"),
        ('monitor = "m"', "give one of files, topics and sink"),
        ('monitor = "m"\ntopics = "t"\nkafka = {"sasl.password" = "x"}', "go together$"),
        ('monitor = "m"\nsink = true\nformat = "kserv"', "Did you mean 'kserve'"),
        ('monitor = "m"\nsink = true\nread = {colour = 1}', "no setting 'colour'"),
        ('monitor = "m"\nfile = "a"', "unknown setting 'sources.app.file'"),
    ],
)
def test_a_wrong_source_stops_the_start(tmp_path, table, message):
    (path := tmp_path / "cpmon.toml").write_text(f"[monitors.m]\n[sources.app]\n{table}")
    with pytest.raises(cpmon.InputError, match=message):
        settings.read(path)
