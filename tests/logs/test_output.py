import csv
import json
from math import inf

import polars as pl
import pytest

from cpmon import InputError
from cpmon.logs.output import check_target, write_table

ROWS = pl.DataFrame(
    {
        "id": ["007", 'a "b",\n}', None],
        "lower": [-inf, 0.1, None],
        "upper": [inf, 1e300, None],
        "set": [["cat", 'd"og'], [], None],
        "covered": [True, False, None],
    }
)


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_json_lines_are_strict_json_with_infinities_as_text(tmp_path):
    write_table(ROWS, tmp_path / "out.jsonl")
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    assert [json.loads(line, parse_constant=pytest.fail) for line in lines] == [
        {"id": "007", "lower": "-Infinity", "upper": "Infinity", "set": ["cat", 'd"og'], "covered": True},
        {"id": 'a "b",\n}', "lower": 0.1, "upper": 1e300, "set": [], "covered": False},
        dict.fromkeys(ROWS.columns),
    ]


def test_csv_has_sets_as_json_arrays_and_bounds_that_read_back(tmp_path):
    write_table(ROWS, tmp_path / "out.csv")
    first, second, third = read_csv(tmp_path / "out.csv")
    assert (first["id"], float(first["lower"]), float(first["upper"])) == ("007", -inf, inf)
    assert (json.loads(first["set"]), second["set"], second["id"]) == (["cat", 'd"og'], "[]", ROWS["id"][1])
    assert set(third.values()) == {""}


def test_parquet_is_the_frame(tmp_path):
    write_table(ROWS.lazy(), tmp_path / "out.PARQUET")
    assert pl.read_parquet(tmp_path / "out.PARQUET").equals(ROWS)


def test_text_is_never_a_formula(tmp_path):
    formulas, harmless = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\tx", "\uff1d1"], ["-5", "a=b", "1.5"]
    write_table(pl.DataFrame({"id": formulas + harmless, "lower": -1.5}), tmp_path / "out.csv")
    rows = read_csv(tmp_path / "out.csv")
    assert [row["id"] for row in rows] == ["'" + text for text in formulas] + harmless
    assert {row["lower"] for row in rows} == {"-1.5"}


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (tmp_path / "out.csv").write_text("old")
    with pytest.raises(pl.exceptions.PolarsError):
        write_table(pl.LazyFrame({"id": ["a"]}).cast(pl.Int64), tmp_path / "out.csv")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("source", ["log.csv", ".", "*.csv"])
def test_an_input_is_never_overwritten(tmp_path, source):
    (tmp_path / "log.csv").write_text("prediction\n1\n")
    with pytest.raises(InputError, match="also an input"):
        check_target(tmp_path / "log.csv", [str(tmp_path / source)])
