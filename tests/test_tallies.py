"""The exact counts of each value, and the evidence that its misses have risen."""

import numpy as np
import pytest

from cpmon_observers.tallies import SEGMENTS
from tallied import DAY, START, feed, fresh, nights

ROWS = 40_000


def traffic(dated, onset=ROWS):
    """Return 1,000 rows a day in 20 values. Value 1 always misses 40%, and value 0 misses all from `onset` on."""
    rng, row = np.random.default_rng(1), np.arange(ROWS)
    codes = rng.integers(0, 20, ROWS)
    missed = (rng.random(ROWS) < np.where(codes == 1, 0.4, 0.09)) | ((codes == 0) & (row >= onset))
    return codes, missed, START + row * DAY / 1000 if dated else np.full(ROWS, np.nan), row


def fed(columns, order=slice(None), cuts=()):
    tallies = fresh()
    for piece in zip(*(np.split(each[order], cuts) for each in columns), strict=True):
        feed(tallies, *piece)
    return tallies


@pytest.mark.slow
@pytest.mark.parametrize("dated", [True, False])
def test_a_rise_has_its_start_and_exact_counts_and_a_weak_value_is_none(dated):
    codes, missed, time, row = columns = traffic(dated, onset=32_000)
    [rise] = fed(columns).risen()
    run, past = (codes == 0) & (row >= rise.since_position), (codes == 0) & (row < rise.since_position)
    assert (rise.is_class, rise.code) == (False, 0)
    assert rise.since_position == pytest.approx(32_000, abs=1000)
    assert rise.since_time == pytest.approx(time[rise.since_position], nan_ok=True, abs=0)
    assert rise[4:8] == (run.sum(), missed[run].sum(), past.sum(), missed[past].sum())


def test_recent_labels_are_the_latest_ones():
    codes, missed, _, _ = columns = traffic(True, onset=32_000)
    for code, (labels, misses) in enumerate(fed(columns).recent(SEGMENTS)[:, 0]):
        assert 100 <= labels <= 200
        assert misses == missed[codes == code][-labels:].sum()


def test_cuts_do_not_matter():
    columns = traffic(True, onset=32_000)
    whole, cut = fed(columns), fed(columns, cuts=[1, 2, 777, 31_999, 32_001, 39_999])
    assert (whole.risen(), whole.rising(SEGMENTS)) == (cut.risen(), cut.rising(SEGMENTS))
    assert (whole.recent(SEGMENTS) == cut.recent(SEGMENTS)).all()


@pytest.mark.parametrize("dated", [True, False])
@pytest.mark.parametrize("sign", [1, -1], ids=["hits first", "misses first"])
def test_a_dump_that_is_sorted_by_outcome_misleads_nothing(dated, sign):
    _, missed, _, row = columns = traffic(dated)
    tallies = fed(columns, np.lexsort([row, sign * missed * (row >= 20_000), row >= 20_000]))
    labels, misses = tallies.recent(SEGMENTS)[2:, 0].sum(axis=0)
    assert misses / labels == pytest.approx(0.09, abs=0.025)
    assert tallies.risen() == tallies.rising(SEGMENTS) == []


def test_a_row_that_is_dated_far_ahead_hides_no_rise():
    codes, _, time, _ = columns = traffic(True, onset=32_000)
    time[np.flatnonzero(codes == 0)[500]] += 3000 * DAY
    assert [each.code for each in fed(columns).risen()] == [0]


@pytest.mark.parametrize(
    ("fault", "at_last"),
    [
        (lambda night, codes: (codes == 0) & (night >= 30), [0]),
        (lambda night, codes: (codes == 0) & (night == 30), None),
        (lambda night, codes: (codes == 0) & (30 <= night < 40), []),
        (lambda night, codes: codes == 0, None),
        (lambda night, codes: (codes >= 0) & (night >= 30), None),
    ],
    ids=["a store breaks", "for one night", "and recovers", "it always was", "all break"],
)
def test_only_a_lasting_rise_of_one_value_pages(fault, at_last):
    found = nights(0, 20, 50, 50, shock=0.2, fault=lambda *now: now[2] * (1 + 3 * fault(*now[:2])))
    codes = [[each.code for each in risen] for _, risen in found]
    assert any(codes) == (at_last is not None)
    assert codes[-1] == (at_last or [])


def test_a_value_that_comes_no_more_has_no_recent_figures():
    tallies = fed(traffic(True, onset=32_000))
    feed(tallies, [2, 2], [False, False], START + DAY * np.array([80, 81]), [ROWS, ROWS + 1])
    assert tallies.risen() == tallies.rising(SEGMENTS) == []
    assert tallies.recent(SEGMENTS)[:, 0, 0].nonzero()[0].tolist() == [2]


@pytest.mark.slow
@pytest.mark.parametrize(
    "panel",
    [
        {"values": 10_000, "rows": 1, "memory": 0.9},
        {"values": 10_000, "rows": 1, "memory": 0.9, "skew": 0.5},
        {"values": 30, "rows": 100, "shock": 0.5},
    ],
    ids=str,
)
def test_dependent_errors_page_nobody(panel):
    assert [risen for seed in (100, 101) for _, risen in nights(seed, count=365, **panel) if risen] == []
