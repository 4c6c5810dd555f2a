"""The comparison with the release finds what it should, and says where."""

import pytest

from formats.comparing import DRIFT, ROUNDING, of_answers, of_summary

PART = {"group": "north", "model_version": None, "alpha": 0.1, "pending": 3}
SUMMARY = {"pending": 3, "waiting_labels": 2, "coverage": 0.9, "alarms": [{"row": 7}], "parts": [PART]}
ROW = {"id": "a", "lower": 990.0, "upper": 1010.0, "threshold": 10.0, "method": "aci"}


@pytest.mark.parametrize(
    ("change", "tolerance", "places"),
    [
        ({"incidents": []}, ROUNDING, []),
        ({"coverage": 0.901}, ROUNDING, ["s.coverage"]),
        ({"coverage": 0.901}, DRIFT, []),
        ({"coverage": 0.85}, DRIFT, ["s.coverage"]),
        ({"pending": 4, "waiting_labels": 0}, DRIFT, ["s.pending", "s.waiting_labels"]),
        ({"alarms": []}, DRIFT, ["s.alarms"]),
        ({"alarms": [{}]}, DRIFT, ["s.alarms[0].row"]),
        ({"parts": [PART | {"pending": 0}]}, DRIFT, ["s.parts.(north, None, 0.1).pending"]),
        ({"parts": [PART, PART | {"group": "west"}]}, DRIFT, ["s.parts.(west, None, 0.1)"]),
    ],
)
def test_a_summary_may_gain_keys_and_nothing_else(change, tolerance, places):
    lines = of_summary(SUMMARY, SUMMARY | change, tolerance, "s")
    assert [line.partition(" is ")[0] for line in lines] == places


@pytest.mark.parametrize(
    ("change", "exact", "differs"),
    [
        ({"upper": 1010.0000001}, True, True),
        ({"upper": 1010.1}, False, False),
        ({"upper": 1011.0}, False, True),
        ({"upper": float("inf")}, False, True),
        ({"method": "split"}, False, True),
    ],
)
def test_a_bound_may_drift_by_a_share_of_its_interval_only(change, exact, differs):
    assert bool(list(of_answers([ROW], [ROW | change], exact, "step"))) == differs


@pytest.mark.parametrize(("changed", "exact", "lines"), [(1, True, 1), (1, False, 0), (2, False, 2)])
def test_few_sets_of_classes_may_differ(changed, exact, lines):
    rows = [{"set": ["a"]}] * 30
    assert len(list(of_answers(rows, [{"set": []}] * changed + rows[changed:], exact, "step"))) == lines
