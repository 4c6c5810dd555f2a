"""Files as people save them: each gives the clean file's result, or names the setting that settles it."""

import csv
import gzip
import io
import json
from datetime import UTC, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest

import cpmon
from cpmon.inputs.cells import category

HEADER = ["id", "timestamp", "prediction", "x_city", "label", "label_timestamp"]
BERLIN = ZoneInfo("Europe/Berlin")


def make_rows():
    """Labels come after a varying time, and `aci` reacts to each, so a misread time changes the result."""
    rng, rows = np.random.default_rng(0), []
    for number in range(90):
        time = datetime(2026, 3, 1, tzinfo=UTC) + timedelta(hours=9 * number, minutes=30)
        prediction = round(rng.normal(500, 900), 2)
        label = None if number in (43, 54, 65) else round(prediction + rng.normal(0, 30), 1)
        city = ["Zürich", "Köln", "Oslo"][number % 3]
        rows.append([f"{number:04}", time, prediction, city, label, time + timedelta(hours=number % 7 * 5)])
    return rows


ROWS = make_rows()


def text(rows=ROWS, header=HEADER, number=str, time=datetime.isoformat, null="", **dialect):
    spell = {float: number, datetime: time, str: str, type(None): lambda _: null}
    writer = csv.writer(out := io.StringIO(), **{"lineterminator": "\n"} | dialect)
    writer.writerows([header, *([spell[type(cell)](cell) for cell in row] for row in rows)])
    return out.getvalue()


def lines(**options):
    records = (dict(zip(HEADER, row, strict=True)) for row in ROWS)
    return [json.dumps(record, default=str, **options) for record in records]


def german(number):
    return f"{number:,}".translate(str.maketrans(",.", ".,"))


def spelled(pattern, zone=UTC):
    return text(time=lambda time: time.astimezone(zone).strftime(pattern))


def serial(time):
    return str((time - datetime(1899, 12, 30, tzinfo=UTC)) / timedelta(days=1))


def replay(tmp_path, content, name="log.csv", **reading):
    (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return cpmon.replay(path, method="aci", warmup=30, reading=reading, options={"gamma": 0.05})


@pytest.fixture(scope="module")
def clean():
    frame = pl.DataFrame(ROWS, HEADER, orient="row")
    return cpmon.replay(frame, method="aci", warmup=30, options={"gamma": 0.05})


def assert_same(result, clean):
    assert result.rows.with_columns(pl.col("id").str.strip_chars()).equals(clean.rows)
    assert result.summary["rejected"] == 0
    assert result.summary["label_delay_seconds"] == clean.summary["label_delay_seconds"]


TABLES = {
    "clean": text(),
    "semicolons": text(delimiter=";"),
    "decimal commas": text(delimiter=";", number=lambda number: str(number).replace(".", ",")),
    "points between thousands": text(delimiter=";", number=german),
    "spaces between thousands": text(delimiter=";", number=lambda n: german(n).replace(".", "\xa0")),
    "decimal commas in quotes": text(number=german),
    "commas between thousands": text(number="{:,}".format),
    "minus signs": text(number=lambda number: str(number).replace("-", "\u2212")),
    "accounting": text(number=lambda number: f"({-number:,})" if number < 0 else str(number)),
    "exponents": text(number="{:.8E}".format),
    "tabs": text(delimiter="\t"),
    "bars": text(delimiter="|"),
    "all in quotes": text(quoting=csv.QUOTE_ALL),
    "byte-order mark": text().encode("utf-8-sig"),
    "UTF-16": text(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "Windows-1252": text().encode("cp1252"),
    "CRLF": text(lineterminator="\r\n"),
    "CR": text(lineterminator="\r"),
    "no last line end": text().rstrip(),
    "title": "Predictions, March 2026\nLabel,minutes\n\n" + text(),
    "separator line": "sep=;\n" + text(delimiter=";"),
    "empty rows": text().replace("\n0040", "\n\n  \n,,,,,\n0040") + ",,,,,\n\n",
    "empty rows in quotes": text(quoting=csv.QUOTE_ALL).replace('\n"0040', '\n\n"",""\n"0040'),
    "totals": text() + "Total,,45000.5,,44000.1,\n",
    "two files in one": text(ROWS[:50]) + text(ROWS[50:]),
    "trailing separator": text().replace("\n", ",\n"),
    "index without a name": text([[str(n), *row] for n, row in enumerate(ROWS)], ["", *HEADER]),
    "upper case": text(header=[name.upper() for name in HEADER]),
    "names in words": text(header=[name.replace("l_t", "l t").title() for name in HEADER]),
    "line end in a cell": text([[*row[:3], 'a\n"b"', *row[4:]] for row in ROWS]),
    "stray quote": text().replace("Oslo", '5" Oslo', 1),
    "stray spaces": text().replace(",", " , "),
    **{f"null as {null}": text(null=null) for null in ("NA", "null", "N/A", "NaN", "#N/A", "\\N")},
    "newest first": text(ROWS[::-1]),
    "seconds": text(time=lambda time: str(int(time.timestamp()))),
    "milliseconds": text(time=lambda time: str(int(time.timestamp() * 1000))),
    **{
        pattern: spelled(pattern)
        for pattern in (
            "%Y-%m-%d %H:%M",
            "%Y-%m-%dT%H:%M:%S.000Z",
            "%Y-%m-%d %H:%M:%S,000",
            "%Y-%m-%d %H:%M:%S UTC",
            "%Y%m%dT%H%M%SZ",
            "%Y/%m/%d %H:%M:%S",
            "%d/%m/%Y %H:%M",
            "%m/%d/%Y %I:%M:%S %p",
            "%m/%d/%y %H:%M",
            "%d.%m.%Y %H:%M",
            "%d-%b-%y %H:%M",
            "%B %d, %Y %I:%M %p",
            "%a, %d %b %Y %H:%M:%S GMT",
        )
    },
    "offsets across a change of the clocks": spelled("%Y-%m-%dT%H:%M:%S%z", BERLIN),
    "abbreviated zones": spelled("%d.%m.%Y %H:%M %Z", BERLIN),
    "half-hour offset": spelled("%d/%b/%Y:%H:%M:%S %z", timezone(-timedelta(hours=3.5))),
}
JSON = {
    "lines": "\n".join(lines()),
    "CRLF and empty lines": "\r\n\r\n".join(lines(ensure_ascii=False)).encode("utf-8-sig"),
    "one array": f"[{','.join(lines())}]",
    "indented array": "[\n" + ",\n".join(lines(indent=2)) + "\n]\n",
}


@pytest.mark.parametrize("variant", TABLES)
def test_a_table(tmp_path, clean, variant):
    assert_same(replay(tmp_path, TABLES[variant]), clean)


@pytest.mark.parametrize("variant", JSON)
def test_json(tmp_path, clean, variant):
    assert_same(replay(tmp_path, JSON[variant], "log.json"), clean)


@pytest.mark.parametrize(("name", "content"), [("log.CSV.gz", text()), ("log.jsonl.gz", JSON["lines"])])
def test_gzip(tmp_path, clean, name, content):
    assert_same(replay(tmp_path, gzip.compress(content.encode()), name), clean)


@pytest.mark.parametrize(
    ("content", "setting", "value"),
    [
        (text(time=serial), "dates", "serial"),
        (spelled("%d/%m/%y %H:%M"), "dates", "day-first"),
        (spelled("%H.%M %d%m%Y"), "dates", "%H.%M %d%m%Y"),
        (spelled("%Y-%m-%d %H:%M IST", ZoneInfo("Asia/Kolkata")), "timezone", "Asia/Kolkata"),
        (text().encode("utf-16-be"), "encoding", "utf-16-be"),
    ],
    ids=["serial", "short year", "pattern", "zone", "encoding"],
)
def test_what_is_in_doubt_names_its_setting(tmp_path, clean, content, setting, value):
    with pytest.raises(cpmon.InputError, match=f"--read {setting}="):
        replay(tmp_path, content, "log.txt")
    assert_same(replay(tmp_path, content, "log.txt", **{setting: value}), clean)


def test_local_times_take_their_zone(tmp_path, clean):
    assert_same(replay(tmp_path, spelled("%Y-%m-%d %H:%M", BERLIN), timezone="Europe/Berlin"), clean)


def test_times_with_and_without_a_zone_are_pointed_out(tmp_path):
    mixed = text([[row[0], row[1].replace(tzinfo=None), *row[2:]] for row in ROWS])
    assert any("--read timezone=" in note for note in replay(tmp_path, mixed).summary["notes"])


def audit(tmp_path, content, **reading):
    (path := tmp_path / "audit.csv").write_text(content, "utf-8")
    return cpmon.replay(path, reading=reading)


@pytest.mark.parametrize(("order", "ids"), [("day-first", ["b", "a"]), ("month-first", ["a", "b"])])
def test_day_or_month_first_is_never_guessed(tmp_path, order, ids):
    content = "id,timestamp,lower,upper\na,01/02/2026,0,1\nb,02/01/2026,0,1\n"
    with pytest.raises(cpmon.InputError, match=r"'01/02/2026' in 'timestamp'.*--read dates=day-first"):
        audit(tmp_path, content)
    assert audit(tmp_path, content, dates=order).rows["id"].to_list() == ids


@pytest.mark.parametrize(
    ("content", "by_point", "by_comma"),
    [("lower;upper\n1;1.234\n", 1.234, 1234), ('lower,upper\n1,"1,234"\n', 1234, 1.234)],
)
def test_decimals_or_thousands_is_never_guessed(tmp_path, content, by_point, by_comma):
    with pytest.raises(cpmon.InputError, match=r"'1.234' in 'upper'.*--read decimal=point"):
        audit(tmp_path, content)
    assert audit(tmp_path, content, decimal="point").rows["upper"].item() == by_point
    assert audit(tmp_path, content, decimal="comma").rows["upper"].item() == by_comma


def test_another_column_settles_the_decimal_mark(tmp_path):
    assert audit(tmp_path, "lower;upper\n0,5;1.234\n").rows["upper"].item() == 1234
    assert audit(tmp_path, "lower;upper\n0.5;1.234\n").rows["upper"].item() == 1.234


def test_a_null_bound_is_open_however_it_is_spelled(tmp_path):
    rows = audit(tmp_path, "lower,upper\n1,\n1,NA\n1,null\n1,inf\n1,Infinity\n").rows
    assert rows["upper"].to_list() == [np.inf] * 5


@pytest.mark.parametrize(
    ("name", "content", "line"),
    [
        ("log.csv", text().replace("\n0040,", "\n0040,1,"), "line 42: it has more cells"),
        ("log.csv", text(quoting=csv.QUOTE_ALL).replace('\n"0040",', '\n"0040",1,'), "line 42: it has more"),
        ("log.csv", text().replace("\n0089,", '\n"0089,'), "line 91: its quotes do not close"),
        ("log.jsonl", JSON["lines"][:-9], "line 90: it is not JSON"),
        ("log.jsonl", "// exported\n" + "\n".join(lines()[1:]), "line 1: it is not JSON"),
    ],
    ids=["long row", "long row in quotes", "open quote", "cut line", "comment"],
)
def test_a_broken_line_is_counted_and_named(tmp_path, name, content, line):
    summary = replay(tmp_path, content, name).summary
    assert (summary["predictions"], summary["rejected_reasons"]) == (59, {"unreadable_record": 1})
    assert any(line in note for note in summary["notes"])


def test_a_late_letter_is_utf_8(tmp_path):
    rows = audit(tmp_path, "id,lower,upper\n" + ",0,1\n" * 110_000 + "Köln,0,1\n")
    assert (rows.rows["id"][-1], rows.summary["notes"]) == ("Köln", [])


def test_a_late_byte_of_another_encoding_names_the_setting(tmp_path):
    content = b"lower,upper,x_city\n" + b"0,1,Oslo\n" * 70_000 + "0,1,Köln\n".encode("cp1252")
    (path := tmp_path / "log.csv").write_bytes(content)
    with pytest.raises(cpmon.InputError, match="--read encoding=cp1252"):
        cpmon.replay(path)


@pytest.mark.parametrize(
    ("ids", "labels", "joined"),
    [
        ([7, 8], "id,label\n7,1\n 8 ,1\n", 2),
        ([7, 8], "id,label\n7.0,1\n8.0,1\n", 2),
        (["7", "8"], '{"id": 7, "label": 1}\n{"id": "8", "label": 1}\n', 2),
        (["007", "7"], "id,label\n007,1\n", 1),
        ([2**63 + 1, 2**63 + 2], f"id,label\n{2**63 + 1},1\n", 1),
        ([2**63 + 1, 2**63 + 2], f'{{"id": {2**63 + 2}, "label": 1}}\n{{"id": 0.5, "label": 1}}\n', 1),
    ],
)
def test_ids_join_across_files_and_keep_their_digits(tmp_path, ids, labels, joined):
    pl.DataFrame({"id": pl.Series(ids, dtype=pl.UInt64 if ids[0] == 2**63 + 1 else None)}).with_columns(
        lower=0, upper=2
    ).write_parquet(tmp_path / "log.parquet")
    (tmp_path / "labels.txt").write_text(labels)
    result = cpmon.replay(tmp_path / "log.parquet", labels=tmp_path / "labels.txt")
    assert (result.summary["labelled"], result.rows["id"].to_list()) == (joined, ids)


def test_ids_that_a_spreadsheet_rounded_are_pointed_out(tmp_path):
    notes = audit(tmp_path, "id,lower,upper\n1.23457E+18,0,1\n").summary["notes"]
    assert any("export ids as text" in note for note in notes)


def test_few_joins_are_reported_with_an_id_from_each_side(tmp_path):
    (tmp_path / "log.csv").write_text("id,lower,upper\n" + "".join(f"order-{n},0,2\n" for n in range(50)))
    (tmp_path / "labels.csv").write_text("id,label\n" + "".join(f"ORDER_{n},1\n" for n in range(50)))
    notes = " ".join(cpmon.replay(tmp_path / "log.csv", labels=tmp_path / "labels.csv").summary["warnings"])
    assert "order-" in notes
    assert "ORDER_" in notes


def test_labels_find_their_class(tmp_path):
    labels = ["1", "1.0", "1,0", "true", " TRUE ", "0"]
    content = "set;label\n" + "".join(f"[1];{label}\n" for label in labels)
    assert audit(tmp_path, content).rows["covered"].to_list() == [True] * 5 + [False]


def test_a_category_is_the_same_in_any_case_or_form():
    assert category("Zürich") == category(" ZU\u0308RICH") != category("None")
    assert np.isnan(category("NA"))
    assert not np.isnan(category("None"))
