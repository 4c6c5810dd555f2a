"""The order in which a replay makes predictions and reveals labels."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cpmon
from traffic import log

ECHO = {"method": "split", "alpha": 0.5, "options": {"window": 1}}
"""With these settings the threshold is the score of the label that was revealed last."""
START = [{"prediction": 0, "label": 0}]


def echoes(labels=None, label_delay=None, **columns):
    """Replay rows whose labels count from 1. Returns each row's id and the last label that it knew."""
    rows = len(next(iter(columns.values())))
    frame = {"prediction": [0] * rows, "label": range(1, rows + 1)} | columns
    result = cpmon.replay(frame, calibration=START, labels=labels, label_delay=label_delay, **ECHO)
    return result.rows.select("id", "threshold").rows()


@pytest.mark.parametrize(("delay", "known"), [(0, [0, 1, 2, 3]), (2, [0, 0, 0, 1]), (10**30, [0, 0, 0, 0])])
def test_a_label_is_revealed_after_so_many_further_predictions(delay, known):
    assert echoes(prediction=[0] * 4, label_delay=delay) == list(enumerate(known))


def test_rows_go_by_timestamp_with_ties_in_file_order():
    assert echoes(timestamp=[30, 10, 20, 10]) == [(1, 0), (3, 0), (2, 4), (0, 3)]


@pytest.mark.parametrize(
    "spell",
    [
        lambda moment: moment,
        lambda moment: moment.isoformat(),
        lambda moment: (moment - datetime(1970, 1, 1)) // timedelta(microseconds=1),
    ],
)
def test_times_are_ordered_to_the_microsecond(spell):
    moments = [datetime(2024, 5, 1) + timedelta(microseconds=step) for step in (2, 0, 1)]
    assert echoes(timestamp=[spell(moment) for moment in moments]) == [(1, 0), (2, 2), (0, 3)]


def test_times_in_text_go_by_the_moment_and_not_by_the_spelling():
    times = ["2024-01-01T09:00:00-05:00", "2024-01-01T12:00:00Z", "2024-01-01T20:00:00+09:00"]
    assert [id for id, _ in echoes(timestamp=times)] == [2, 1, 0]


def test_a_label_never_informs_a_prediction_with_its_own_timestamp():
    known = echoes(timestamp=[1, 2, 3, 4], label_timestamp=[3, 9, 9, 9])
    assert known == [(0, 0), (1, 0), (2, 0), (3, 1)]


def test_a_label_dated_before_its_prediction_waits_for_it():
    assert echoes(timestamp=[1, 2, 3], label_timestamp=[9, 0, 9]) == [(0, 0), (1, 0), (2, 2)]


@pytest.mark.slow
@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 6)), min_size=1, max_size=30), st.booleans())
def test_each_prediction_knows_just_the_labels_from_before_its_time(rows, apart):
    times = [time for time, _ in rows]
    # No two labels are known at one moment, so their order is not in doubt.
    known_at = [time + wait + row / 100 for row, (time, wait) in enumerate(rows)]
    expected = []
    for row in sorted(range(len(rows)), key=times.__getitem__):
        earlier = [(moment, other + 1) for other, moment in enumerate(known_at) if moment < times[row]]
        expected.append((row, max(earlier, default=(0, 0))[1]))
    if apart:
        labels = pl.DataFrame({"id": range(len(rows)), "label_timestamp": known_at})
        labels = labels.with_columns(label=pl.col("id") + 1).reverse()
        assert echoes(labels, timestamp=times, label=[None] * len(rows)) == expected
    else:
        assert echoes(timestamp=times, label_timestamp=known_at) == expected


def test_the_rest_of_the_labels_come_at_the_end():
    frame = {"prediction": [0] * 23, "label": [*range(1, 20), 18, 19, None, 1]}
    result = cpmon.replay(frame, warmup=19, label_delay=100, method="split")
    assert result.rows.select("id", "covered").rows() == [(19, True), (20, False), (21, None), (22, True)]
    counts = [result.summary[key] for key in ("predictions", "labelled", "pending", "rejected")]
    assert counts == [4, 3, 1, 0]


def test_the_warm_up_is_the_earliest_rows_and_its_labels_are_known_at_once():
    frame = pl.DataFrame(
        {"timestamp": range(21), "prediction": 0, "label": range(1, 22), "label_timestamp": 99}
    )
    rows = cpmon.replay(frame.reverse(), warmup=19, label_delay=5, method="split").rows
    assert rows.select("id", "threshold").rows() == [(1, 18), (0, 18)]


def test_warm_up_calibration_and_labels_apart_agree():
    frame = log("regression", 600, change=400)
    usual = cpmon.replay(frame, warmup=200, label_delay=3).rows
    assert usual.equals(cpmon.replay(frame[200:], calibration=frame[:200], label_delay=3).rows)
    labels = frame.select("id", "label").sample(fraction=1, shuffle=True, seed=0)
    assert usual.equals(cpmon.replay(frame.drop("label"), labels=labels, warmup=200, label_delay=3).rows)


def test_of_labels_apart_the_first_stands_and_strays_are_reported():
    labels = {"id": [0, 0, 77], "label": [5, 0, 0]}
    result = cpmon.replay({"prediction": [0, 0]}, labels=labels, calibration=START, **ECHO)
    assert result.rows.select("threshold", "covered").rows() == [(0, False), (5, None)]
    assert (result.summary["rejected"], result.summary["waiting_labels"]) == (1, 1)


def test_bad_and_repeated_rows_keep_their_place():
    frame = {"id": ["a", "b", "a", "a", None], "prediction": [0, None, 0, 1, 0], "label": [5, 5, 5, 5, 5]}
    result = cpmon.replay(frame, calibration=START, **ECHO)
    expected = [("a", 0, False), ("b", None, None), ("a", 0, False), ("a", None, None), (None, 5, True)]
    assert result.rows.select("id", "threshold", "covered").rows() == expected
    assert [result.summary[key] for key in ("predictions", "labelled", "rejected")] == [2, 2, 2]


def test_a_warm_up_row_that_is_logged_again_is_not_judged_by_its_own_label():
    frame = pl.DataFrame({"id": range(20), "prediction": 0, "label": range(1, 21)})
    result = cpmon.replay(pl.concat([frame, frame[:5]]), warmup=19, method="split")
    assert result.summary["labelled"] == 1


@pytest.mark.parametrize(
    ("times", "delay", "best_case"),
    [
        ((), None, True),
        (("timestamp",), None, True),
        ((), 0, False),
        (("timestamp", "label_timestamp"), None, False),
    ],
)
def test_without_label_times_or_a_delay_the_figures_are_a_best_case(times, delay, best_case):
    frame = log("regression", 100).with_columns(pl.int_range(100).alias(name) for name in times)
    summary = cpmon.replay(frame, warmup=50, label_delay=delay, method="aci").summary
    assert any("best case" in note for note in summary["notes"]) == best_case


@pytest.mark.parametrize(("rows", "alpha"), [(40, 0.1), (800, 0.1), (20_000, 0.1), (20_000, 0.0005)])
def test_a_sensible_warm_up_is_chosen_and_stated(rows, alpha):
    frame = {"prediction": np.zeros(rows), "label": np.random.default_rng(0).normal(size=rows)}
    result = cpmon.replay(frame, method="split", alpha=alpha)
    warmup = rows - len(result.rows)
    assert warmup <= rows / 2
    assert result.summary["infinite"] == 0
    assert any(f"first {warmup:,} rows" in note for note in result.summary["notes"])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"warmup": 100}, "leaves nothing"),
        ({"warmup": -1}, "warmup"),
        ({"warmup": 2.5}, "warmup"),
        ({"label_delay": -1}, "label.delay"),
        ({"label_delay": "soon"}, "label.delay"),
        ({"warmup": 10, "calibration": START}, "not both"),
        ({"calibration": [{"prediction": None, "label": 1}]}, "no calibration row"),
        ({"label": "outcome"}, "'outcome'"),
        ({"timestamp": "when"}, "'when'"),
        ({"features": "age"}, "'age'"),
    ],
)
def test_a_replay_that_makes_no_sense_is_refused(settings, words):
    with pytest.raises(cpmon.InputError, match=words):
        cpmon.replay(log("regression", 100), method="split", **settings)


def test_progress_ends_at_the_total():
    seen = []
    cpmon.replay(log("regression", 20_000), method="split", progress=lambda *pair: seen.append(pair))
    assert seen == sorted(seen)
    assert seen[0][0] < seen[-1][0] == seen[-1][1]
