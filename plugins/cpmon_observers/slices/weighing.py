"""What a slice's labels prove, given that rows are not independent, and whether its failure is over."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cpmon.plugin import Array, Bools, Floats
from cpmon_observers.evidence import with_odds
from cpmon_observers.slices.sample import Sample
from cpmon_observers.slices.scanning import SLACK, is_new, rise, usual_rate
from cpmon_observers.timeline import DAY

_FAR = 2.5
"""A failing slice has at least so many times its usual odds of a miss."""
_HEALED, _RECOVERY = 2.0, 8.0
"""It is over when its latest odds are within this multiple, with so many nats of evidence."""
_WORST = 0.25
"""How much the slice's worst stratum counts, since one bad day or one burst of requests is no lasting change."""
_ALIKE, _ALIKE_AT_FIRST = 0.01, 0.1
"""The correlation that is assumed between a slice's misses in one stratum, beyond the one that its past shows."""
_LEANING = 5
"""The other rows of a stratum lean on so many of all its rows."""
_ABSENT = 50
"""A slice may be gone once so many of its rows have failed to come."""


class Weighed(NamedTuple):
    evidence: float
    labels: int
    misses: int
    usual: float
    """The miss rate that it would have without its failure, or alpha if that is higher."""
    past_rate: float
    """NaN if the slice is new."""
    dispersion: float


def sums(bins: Array, weights: Array, size: int = 0) -> Floats:
    return np.asarray(np.bincount(bins, weights, size), np.float64)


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
    bins: Sequence[Array] = (),
) -> Weighed:
    """Compare the rows `inside` from `start` on with those `before` it, and both with the others of their strata.

    Only the rows `among` count. `bins` are those of the columns that describe the slice.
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
    rows, past_rows = int(among[start:].sum()), int(among[:start].sum())
    if new := len(bins) < 2 and is_new(labels.sum(), old.sum(), rows, past_rows):
        old, old_misses = (each * labels.sum() / rows for each in counted(among & ~is_late))
    past = max(old.sum(), 1e-9)
    past_rate, others_then = old_misses.sum() / past, float(old @ rates) / past
    usual = usual_rate(past_rate, float(labels @ rates) / labels.sum(), others_then, alpha)

    counts = np.ones(len(labels))
    counts[np.argmax(misses - usual * labels)] = _WORST
    alike = _correlation(old, old_misses, rates) + _ALIKE + _ALIKE_AT_FIRST / (1 + np.count_nonzero(old))
    dispersion = max(
        1 + alike * float(labels @ labels / labels.sum() - 1),
        _of_runs(sample, now, rest) if bins else 1.0,
        *(_of_series(each, missed, rest, start) for each in bins),
        *(_of_bins(each, missed, rest, is_late, alpha) for each in bins),
    )
    noise = 1 + labels**2 @ (1 / (others + _LEANING)) / labels.sum()
    evidence = (
        rise(
            float(counts @ labels) / dispersion,
            float(counts @ misses) / dispersion,
            past,
            with_odds(usual, SLACK),
        )
        / noise
    )
    is_far = misses.sum() >= labels.sum() * with_odds(usual, _FAR)
    figures = int(labels.sum()), int(misses.sum()), usual, np.nan if new else float(past_rate)
    return Weighed(evidence * is_far, *figures, float(dispersion))


def _correlation(labels: Floats, misses: Floats, others: Floats) -> float:
    """Return how alike a slice's misses are within a stratum, beyond what the other rows' miss rates explain."""
    pairs = labels @ np.maximum(labels - 1, 0)
    if not (pairs and misses.any()):
        return 0.0
    rate = min(misses.sum() / labels.sum(), 0.9)
    following = np.minimum(others * misses.sum() / max(labels @ others, 1e-9), 1)
    squares = min(np.sum((misses - labels * each) ** 2) for each in (rate, following))
    return float(np.clip((squares / (rate * (1 - rate)) - labels.sum()) / pairs, 0, 1))


def _of_runs(sample: Sample, now: Bools, rest: Bools) -> float:
    """Return the dispersion that comes from misses in runs, as far as the slice's rows follow each other."""
    follows = np.diff(sample.position) == 1
    memory = (
        _memory(sample.missed - sample.missed[rest].mean(), follows & rest[1:] & rest[:-1])
        if rest.any()
        else 0
    )
    memory *= np.count_nonzero(follows & now[1:] & now[:-1]) / np.count_nonzero(now)
    return float((1 + memory) / (1 - memory))


def _of_series(bins: Array, missed: Floats, rest: Bools, start: int) -> float:
    """Return the dispersion that comes from runs of misses within each of a column's other values."""
    usual = sums(bins, missed * rest) / np.maximum(sums(bins, rest), 1)
    rows = start + np.flatnonzero(rest[start:])
    rows = rows[np.argsort(bins[rows], kind="stable")]
    memory = _memory((missed - usual[bins])[rows], np.diff(bins[rows]) == 0)
    return float((1 + memory) / (1 - memory))


def _memory(surplus: Floats, pairs: Bools) -> float:
    """Return how much of a row's surplus of misses the next one keeps, among these pairs."""
    first, second = surplus[:-1][pairs], surplus[1:][pairs]
    serial = max(float(first @ second) / max(float(first @ first), 1) - 1 / np.sqrt(len(first) + 1), 0.0)
    # Runs of misses are longer than one step of memory would make them, which the root allows for.
    return float(min(np.sqrt(serial) * min(serial / 0.1, 1), 0.95))


def _of_bins(bins: Array, missed: Floats, rest: Bools, is_late: Bools, alpha: float) -> float:
    """Return the dispersion of the same change among the column's other values, as when series have bad weeks."""
    size = int(bins.max()) + 1
    (labels, misses), (old, old_misses) = (
        (sums(bins, rows, size), sums(bins, missed * rows, size))
        for rows in (rest & is_late, rest & ~is_late)
    )
    if (count := np.count_nonzero(used := (labels >= 4) & (old >= 4))) < 5:
        return 1.0
    labels, misses, old, old_misses = (each[used] for each in (labels, misses, old, old_misses))
    change, worth = misses / labels - old_misses / old, 1 / (1 / labels + 1 / old)
    pooled = np.clip((misses + old_misses) / (labels + old), alpha, 0.5)
    squares = (change - np.average(change, weights=worth)) ** 2 * worth / (pooled * (1 - pooled))
    return float(np.minimum(squares, 25 * max(np.median(squares), 1)).mean() / (1 + np.sqrt(2 / count)))


class Course(NamedTuple):
    """How a slice has done since its failure began."""

    stop: int
    """The row after the last that belongs to the failure."""
    healed: bool
    gone: bool


def course(sample: Sample, inside: Bools, start: int, usual: float, rate: float, dispersion: float) -> Course:
    rows = start + np.flatnonzero(inside[start:])
    if not len(rows):
        return Course(start, False, len(inside) - start >= _ABSENT)
    missed = sample.missed[rows]
    against = np.cumsum(-gains(missed, usual, rate)[::-1])
    healthy = int(against.argmax()) + 1
    if against.max() >= _RECOVERY * dispersion and missed[-healthy:].mean() <= with_odds(usual, _HEALED):
        return Course(int(rows[-healthy]), True, False)
    stop, weight = int(rows[-1]) + 1, sample.weight
    gone = weight[rows].sum() / weight[start:stop].sum() * (len(inside) - stop) >= _ABSENT
    if gone and sample.dated:
        gaps = np.diff(sample.moment[inside & (sample.position >= 0)])
        gone = sample.moment[-1] - sample.moment[stop - 1] > max(3 * gaps.max(initial=0), DAY)
    return Course(stop if gone else len(inside), False, bool(gone))


def holds_from(sample: Sample, among: Bools, start: int, alpha: float) -> bool:
    """Whether the rows `among` have been healthy from `start` on, but for luck."""
    missed = sample.missed[start:][among[start:]]
    return bool(missed.sum() <= len(missed) * with_odds(alpha, SLACK) + 3 * np.sqrt(len(missed) * alpha))


def rest_holds(sample: Sample, inside: Bools, among: Bools, start: int, alpha: float) -> bool:
    """Whether a slice has most of the surplus of misses `among` some rows, and the others have not failed since."""
    missed, rest = sample.missed[start:], (among & ~inside)[start:]
    if not rest.any():
        return True
    surplus, own = np.sum(missed[rest] - alpha), np.sum(missed[(among & inside)[start:]] - alpha)
    labels = sums(sample.stratum[-1] - sample.stratum[start:], rest)
    misses = sums(sample.stratum[-1] - sample.stratum[start:], missed * rest).cumsum()
    spread = np.sqrt(alpha * (1 - alpha) * np.cumsum(labels + 2 * _ALIKE * labels**2))
    failed = misses > labels.cumsum() * with_odds(alpha, 1.3) + 4 * spread
    return bool(surplus <= max(own, 0) / 2 + spread[-1] and not failed.any())
