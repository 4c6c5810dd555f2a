"""What a slice's labels prove, given that rows are not independent and that some labels may be lacking."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cpmon.plugin import Array, Bools, Floats
from cpmon_observers.evidence import with_odds
from cpmon_observers.slices import clusters
from cpmon_observers.slices.sample import Sample, sums
from cpmon_observers.slices.scanning import SLACK, is_new, rise, usual_rate

_FAR = 2.5
"""A failing slice has at least so many times its usual odds of a miss."""
_WORST = 0.25
"""How much the slice's worst stratum counts, since one bad day or one burst of requests is no lasting change."""
_LEANING = 5
"""The other rows of a stratum lean on so many of all its rows."""
_FULL = 0.7
"""A slice with less than this of its former share may lack labels."""
_MOVED = 3.5
"""A new value that others have made way for must raise all rows' miss rate by so many standard errors."""


class Weighed(NamedTuple):
    evidence: float
    labels: int
    misses: int
    usual: float
    """The miss rate that it would have without its failure, or alpha if that is higher."""
    past_rate: float
    """NaN if the slice is new."""
    dispersion: float


class Doubts(NamedTuple):
    """What a last, careful weighing looks at beside the counts."""

    bins: Sequence[Array]
    """Those of each column that describes the slice."""
    series: Sequence[Array]
    """The values of each column that may name a series."""
    is_number: bool
    """Whether the first of those bins are a number's."""


def gains(missed: Floats, usual: float, rate: float) -> Floats:
    """Return what each label says for a failure at this miss rate, in nats."""
    usual = min(usual, 0.9)
    rate = min(max(rate, with_odds(usual, _FAR)), 0.98)
    return np.asarray(np.where(missed > 0, np.log(rate / usual), np.log((1 - rate) / (1 - usual))))


def weigh(
    sample: Sample,
    inside: Bools,
    before: Bools,
    among: Bools,
    start: int,
    alpha: float,
    doubts: Doubts | None = None,
) -> Weighed:
    """Compare the rows `inside` from `start` on with those `before` it, and both with the others of their strata.

    Only the rows `among` count.
    """
    strata, missed, is_late = sample.stratum, sample.missed, np.arange(len(among)) >= start
    now, then = among & inside & is_late, among & before & ~is_late
    rest = among & ~now & ~then

    def counted(rows: Bools) -> tuple[Floats, Floats]:
        return sums(strata, rows), sums(strata, missed * rows)

    (labels, misses), (old, old_misses), (others, other_misses) = map(counted, (now, then, rest))
    if not labels.any():
        return Weighed(0.0, 0, 0, alpha, np.nan, 1.0)
    whole = (misses + old_misses + other_misses) / np.maximum(labels + old + others, 1)
    rates = (other_misses + _LEANING * whole) / (others + _LEANING)
    count, rows, past_rows = float(labels.sum()), int(among[start:].sum()), int(among[:start].sum())
    lacking = _lacking(sample, inside, among, start)
    if new := (doubts is None or len(doubts.bins) < 2) and is_new(count, old.sum(), rows, past_rows):
        old, old_misses = (each * count / rows for each in counted(among & ~is_late))
    past = max(old.sum(), 1e-9)
    past_rate, others_then = old_misses.sum() / past, float(old @ rates) / past
    usual = usual_rate(past_rate, float(labels @ rates) / count, others_then, alpha)

    dispersion = clusters.of_strata(labels, old, old_misses, rates)
    if doubts:
        dispersion = max(
            dispersion,
            clusters.of_runs(sample, now, rest),
            *(clusters.of_series(each, missed, now, rest, start) for each in doubts.series),
            *(clusters.of_bins(each, missed, rest, is_late, alpha) for each in doubts.bins),
        )
    weights = np.full(len(labels), 1 / dispersion)
    weights[np.argmax(misses - usual * labels)] *= _WORST
    evidence = rise(
        float(weights @ labels) * (1 + lacking / count),
        float(weights @ misses),
        past,
        with_odds(usual, SLACK),
    )
    evidence /= 1 + float(labels**2 @ (1 / (others + _LEANING))) / count
    evidence *= misses.sum() >= (count + lacking) * with_odds(usual, _FAR)
    if new and doubts and _has_moved(sample, start, count, doubts):
        evidence = 0.0
    figures = int(count), int(misses.sum()), float(usual), np.nan if new else float(past_rate)
    return Weighed(float(evidence), *figures, dispersion)


def _lacking(sample: Sample, inside: Bools, among: Bools, start: int) -> float:
    """Return how many of a slice's rows may have no label yet. They are taken for covered, as slow outcomes may be."""
    others = [int((among & ~inside)[part].sum()) for part in (slice(start), slice(start, None))]
    expected = np.count_nonzero((among & inside)[:start]) / max(others[0], 1) * others[1]
    short = max(_FULL * expected - np.count_nonzero((among & inside)[start:]), 0.0) / _FULL
    return float(min(short, sample.unlabelled(start)))


def _has_moved(sample: Sample, start: int, count: float, doubts: Doubts) -> bool:
    """Whether rows that were always weak may just have a new value, such as a later date or this week's campaign."""
    bins, rows = doubts.bins[0], len(sample.missed) - start
    vanished = np.isin(bins[:start], bins[start:], invert=True).mean()
    if not doubts.is_number and vanished < count / rows / 2:
        return False
    before, since = sample.missed[:start].mean(), sample.missed[start:].mean()
    return bool(since - before < _MOVED * np.sqrt(since * (1 - since) * (1 / start + 1 / rows)))
