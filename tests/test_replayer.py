"""A replay taken in steps equals one that sees its log whole."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import cpmon
from cpmon.engine.events import VALUES
from cpmon.replays import Replayer, replayer
from traffic import log


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 333, 5000])
def test_chunks_do_not_depend_on_earlier_cuts(monkeypatch, size):
    monkeypatch.setattr(replayer, "CHUNK", (6 + VALUES) * 400)
    rows, options = log("regression", 1000), {"method": "aci", "warmup": 50}
    chunks = list(Replayer(**options).rows(rows.iter_slices(size)))
    assert [len(chunk) for chunk in chunks] == [350, 400, 200]
    assert_frame_equal(pl.concat(chunks), cpmon.replay(rows, **options).rows)


@pytest.mark.parametrize("rows_a_day", [1, 50, 100, 170])
def test_the_usual_warm_up_takes_a_whole_timestamp_across_chunks(monkeypatch, rows_a_day):
    rows = log("regression", 12_000).with_columns(timestamp=pl.int_range(12_000) // rows_a_day)
    whole = cpmon.replay(rows, method="aci")
    monkeypatch.setattr(replayer, "CHUNK", (7 + VALUES) * (whole.summary["warmup"] - rows_a_day // 2))
    steps = Replayer(method="aci")
    assert_frame_equal(pl.concat(steps.rows([rows])), whole.rows)
    assert steps.summary() == whole.summary


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_the_columns_are_known_without_rows(task):
    rows, options = log(task, 200).drop("id"), {"alpha": [0.1, 0.2], "method": "split"}
    assert Replayer(**options).columns(rows.clear()).schema == cpmon.replay(rows, **options).rows.schema


def test_a_state_folder_takes_its_options_again_as_tuples(tmp_path):
    rows, options = log("regression", 200), {"method": "dtaci", "options": {"gammas": (0.01, 0.1)}}
    cpmon.replay(rows[:100], warmup=50, state=tmp_path, **options)
    assert cpmon.replay(rows[100:], warmup=50, state=tmp_path, **options).summary["predictions"] == 150
