import json
from datetime import datetime

import numpy as np
import polars as pl
import pytest

from cpmon import InputError
from cpmon.config import Config
from cpmon.inputs import cells
from cpmon.logs import chunks, delimited, logfile
from cpmon.logs.files import Reader
from cpmon.logs.paths import expand
from logger_traffic import write


def read(source, reading=None, **columns):
    return pl.concat(Reader(Config(**columns), reading=reading).predictions(source))


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "ENOUGH_ROWS", 100)
    monkeypatch.setattr(chunks, "KEPT_BYTES", 2000)
    monkeypatch.setattr(delimited, "BLOCK", 1000)
    monkeypatch.setattr(logfile, "CHUNK_ROWS", 100)
    monkeypatch.setattr(logfile, "CHUNK_CELLS", 3200)


def test_a_folder_gives_its_logs_in_natural_order(tmp_path):
    for name in (
        "b/10.csv",
        "b/2.csv",
        "a/1.log.2026-03-01",
        "_tmp/0.csv",
        "b/.3.csv",
        "README.md",
        "_SUCCESS",
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"id,prediction\n{name},1\n")
    assert read(tmp_path)["id"].to_list() == ["a/1.log.2026-03-01", "b/2.csv", "b/10.csv"]
    assert read([tmp_path / "b" / "1*", tmp_path / "**" / "10.csv"])["id"].to_list() == ["b/10.csv"]


@pytest.mark.parametrize(
    "endings",
    [[".10.gz", ".2", ".1", ""], [".2026-02-28", ".2026-03-01", ""], ["-20260228.gz", "-20260301", ""]],
)
def test_rotated_logs_come_oldest_first(tmp_path, endings):
    for ending in endings:
        (tmp_path / f"app.log{ending}").touch()
    assert [path.name for path in expand(tmp_path)] == [f"app.log{ending}" for ending in endings]


def test_a_name_with_brackets_is_no_pattern(tmp_path):
    pl.DataFrame({"prediction": [1]}).write_parquet(path := tmp_path / "log [1].parquet")
    assert len(read(path)) == 1


def test_files_of_different_kinds_share_their_columns(tmp_path):
    pl.DataFrame({"id": [2**62 + 1], "prediction": [1], "x_a": [1]}).write_parquet(tmp_path / "1.parquet")
    write(tmp_path / "2.jsonl", [{"ID": 2.0, "Prediction": 0.5, "label": 3}])
    assert read(tmp_path).to_dicts() == [
        {"id": str(2**62 + 1), "prediction": 1.0, "x_a": 1, "label": None},
        {"id": "2", "prediction": 0.5, "x_a": None, "label": 3},
    ]


def test_a_partition_folder_is_a_column(tmp_path):
    (folder := tmp_path / "day=1" / "model_version=v%201").mkdir(parents=True)
    (folder / "part.csv").write_text("prediction\n1\n")
    assert read(tmp_path).to_dicts() == [{"prediction": "1", "model_version": "v 1"}]


@pytest.mark.parametrize("ending", ["parquet", "csv", "ndjson"])
def test_a_long_file_comes_in_bounded_chunks_of_one_schema(tmp_path, small_chunks, ending):
    count = 2000
    notes = [None] * (count - 300) + ['line\n"end"'] * 300
    frame = pl.DataFrame({"id": range(count), "prediction": 1.5, "note": pl.Series(notes, dtype=pl.String)})
    getattr(frame, f"write_{ending}")(path := tmp_path / f"log.{ending}")
    reader = Reader(Config())
    for _ in range(2):
        pieces = list(reader.predictions(path))
        assert max(map(len, pieces)) <= 300
        assert pl.concat(pieces).cast(frame.schema).equals(frame)


def test_a_key_that_first_comes_in_the_last_line_is_kept(tmp_path, small_chunks):
    path = write(tmp_path / "log.jsonl", [{"prediction": 1}] * 999 + [{"prediction": 1.5, "label": 2}])
    path.write_text("broken\n" + path.read_text())
    reader = Reader(Config())
    for _ in range(2):
        assert pl.concat(reader.predictions(path)).row(-1) == (1.5, 2)
        assert reader.rejected == {"unreadable_record": 1}


def test_labels_can_have_settings_of_their_own(tmp_path):
    (path := tmp_path / "log.csv").write_text("id,prediction,label,timestamp\na,1,1,01/02/2026\n")
    reader = Reader(Config(), reading={"dates": "day-first", "labels.dates": "month-first"})
    months = [
        datetime.fromtimestamp(cells.times(next(rows(path))["timestamp"]).values[0] + 43_200).month
        for rows in (reader.predictions, reader.labels)
    ]
    assert months == [2, 1]


@pytest.mark.parametrize(
    "column", [[20260301], ["20260301"], [datetime(2026, 3, 1)], [1772323200_000_000_000]]
)
def test_typed_times(column):
    frame = read({"prediction": [1], "timestamp": column})
    assert cells.times(frame["timestamp"]).values.tolist() == [1772323200]


@pytest.mark.parametrize("text", ["2\x1c", "\u0662"])
def test_a_count_that_only_python_takes_for_a_number_is_a_time(text):
    assert cells.times(read({"prediction": [1], "timestamp": [text]})["timestamp"]).values.tolist() == [2]


def test_a_time_without_a_zone_in_parquet_takes_the_setting():
    frame = read({"prediction": [1], "timestamp": [datetime(2026, 3, 1, 1)]}, {"timezone": "Europe/Berlin"})
    assert cells.times(frame["timestamp"]).values.tolist() == [1772323200]


def test_a_time_is_read_alike_alone_and_in_a_column():
    texts = [
        "2026-03-01T00:00:00.25Z",
        "2026-03-01 01:00:00.25+01",
        "1 Mar 2026",
        "26-03-01T00:00:00Z",
        "x",
        None,
    ]
    values, unreadable = cells.times(pl.Series(texts))
    assert (
        values[:3].tolist()
        == [1772323200.25, 1772323200.25, 1772323200]
        == list(map(cells.seconds, texts[:3]))
    )
    assert unreadable.tolist() == [False] * 3 + [True, True, False]
    assert np.isnan(values[3:]).all()


VECTORS = [[0.25, 0.75], [1.0, 0.0]]


@pytest.mark.parametrize(
    "column",
    [
        pl.Series(VECTORS),
        pl.Series(VECTORS, dtype=pl.Array(pl.Float32, 2)),
        pl.Series(map(json.dumps, VECTORS)),
        pl.Series(map(str, np.array(VECTORS))),
        pl.Series([0.75, 0.0]),
    ],
    ids=["list", "array", "JSON", "NumPy", "lone score"],
)
def test_probabilities_in_one_column(column):
    rows = pl.DataFrame({"score": column, "score_time": 3, "label": "cat"})
    frame = read(rows, {"classes": "cat,dog"}, probabilities="score")
    assert frame.to_dict(as_series=False) == {
        "label": ["cat"] * 2,
        "scorecat": [0.25, 1],
        "scoredog": [0.75, 0],
    }


def test_probabilities_that_name_their_classes_stay_in_their_column():
    rows = pl.DataFrame({"score": [{"cat": 0.25, "dog": 0.75}], "label": "cat"})
    frame = read(rows.with_columns(score_time=3), {"classes": "cat,dog"}, probabilities="score")
    assert frame.to_dicts() == rows.to_dicts()


def test_a_vector_of_another_length_is_never_cut_to_fit():
    rows = {"p": [[0.5, 0.5], [0.5, 0.5], [0.2, 0.3, 0.5], [1.0, None]]}
    assert read(rows, {"classes": [3, 4]}, probabilities="p")["p4"].to_list() == [0.5, 0.5, None, None]
    with pytest.raises(InputError, match="holds 3 probabilities, but --read classes= names 4"):
        read(rows, {"classes": "a,b,c,d"}, probabilities="p")


def test_parts_that_change_from_row_to_row_are_refused():
    with pytest.raises(InputError, match="'x_seen' has 1,001 different parts"):
        read([{"prediction": 1, "x_seen": {number: 1}} for number in range(1001)])


def test_nested_values_are_reached_by_their_path(tmp_path):
    row = {"out": {"band": [1, 2], "set": ["a"]}, "x_place": [3, 4], "tags": ["t"]}
    frame = read(write(tmp_path / "log.jsonl", [row]), lower="out.band.0", upper="out.band.1", set="out.set")
    assert frame.to_dicts() == [
        {
            "out.band.0": 1,
            "out.band.1": 2,
            "out.set": '["a"]',
            "x_place.0": 3,
            "x_place.1": 4,
            "tags": '["t"]',
        }
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("absent.csv", None, "there is no file"),
        ("log.csv", b"", "has no rows"),
        ("log.csv", b"id,prediction\n", "has no rows"),
        ("log.csv", b"id,prediction,id\n1,2,3\n", "names the column 'id' twice"),
        ("log.csv", b"order,yhat\n1,2.5\n", "'order' = '1', 'yhat' = '2.5'.*for a start: --prediction yhat"),
        ("log.jsonl", b'{"out": [0.2, 0.8]}', "'out.1' = 0.8.*for a start: --probabilities out"),
        ("log.jsonl", b'{"a": 1', "line 1: it is not JSON"),
        ("log.xlsx", b"PK\3\4", "save or unpack it as CSV"),
        ("log.parquet", b"PAR1 cut short", "cannot read"),
        ("log.csv.gz", b"\x1f\x8b\x08", "cannot read"),
    ],
)
def test_what_cannot_be_read_says_why(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


def test_a_delta_table_is_refused(tmp_path):
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(InputError, match="Delta table"):
        read(tmp_path)


@pytest.mark.parametrize(
    "reading",
    [
        {"colour": 1},
        {"encoding": "klingon"},
        {"delimiter": ";;"},
        {"dates": "x"},
        {"dates": "%d%d"},
        {"timezone": "Mars/Base"},
    ],
)
def test_a_wrong_setting_is_named(reading):
    with pytest.raises(InputError, match=f"--read .*{next(iter(reading))}"):
        Reader(Config(), reading=reading)


def test_the_header_and_the_delimiter_can_be_given(tmp_path):
    (path := tmp_path / "log.csv").write_text("id,prediction,label\nid prediction\na 1\n")
    assert read(path, {"header": 2, "delimiter": "space"}).to_dicts() == [{"id": "a", "prediction": "1"}]
