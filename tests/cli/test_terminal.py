import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from traffic import log


def test_many_alarms_are_a_count_and_a_strip(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    row = np.arange(240_000)
    misses = (row % 20 == 0) | ((row % 2000 < 30) & (row < 120_000)) | (row >= 200_000)
    pl.DataFrame({"lower": 0, "upper": 1, "label": 2 * misses}).write_parquet("log.parquet")
    lines = cli("replay", "log.parquet").out.splitlines()
    figures, strip = (line.split() for line in lines if line.startswith("logged"))
    assert 40 <= int(figures[-2]) <= 61
    assert figures[-1] == "failing"
    assert strip[1][:30].count("+") >= 25
    assert strip[1][30:] == "." * 20 + "#" * 10
    assert len(lines) < 34
    assert max(map(len, lines)) <= 80


def test_the_strip_of_a_version_spans_its_own_rows(cli):
    row = np.arange(6000)
    rows = {"model_version": row // 3000, "lower": 0, "upper": 1, "label": 2 * (row >= 4500)}
    pl.DataFrame(rows).write_parquet("log.parquet")
    lines = [line.split() for line in cli("replay", "log.parquet").out.splitlines()]
    assert lines[lines.index(["row", "3,000", "6,000"]) + 1] == ["logged", "." * 30 + "#" * 30]


@pytest.mark.slow
def test_the_demo_gives_a_cause_a_remedy_its_caveat_once_and_a_report(cli):
    done = cli("demo", "--report", "demo.html")
    words = " ".join(done.out.split())
    assert [words.count(each) for each in ("Likely cause", "What to do", "Logs alone cannot tell")] == [
        1,
        1,
        1,
    ]
    assert "covariate shift" in Path("demo.html").read_text("utf-8")
    assert "demo.html" in done.err


def test_a_report_leaves_the_json_alone(cli):
    log("classification", 300).write_parquet("log.parquet")
    done = cli("replay", "log.parquet", "--method", "split", "--report", "report.html", "--json")
    assert f"{json.loads(done.out)['coverage']:.1%}" in Path("report.html").read_text("utf-8")


@pytest.mark.parametrize(("path", "message"), [("log.csv", ".html"), ("nowhere/report.html", "nowhere")])
def test_a_report_that_cannot_be_written_is_refused_before_any_work(cli, path, message):
    done = cli("replay", "log.csv", "--report", path)
    assert (done.code, done.out, message in done.err) == (2, "", True)
