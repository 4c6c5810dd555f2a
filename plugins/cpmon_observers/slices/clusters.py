"""How far a slice's misses come in clusters. A *dispersion* is their variance over that of independent ones."""

import numpy as np

from cpmon.plugin import Array, Bools, Floats
from cpmon_observers.slices.sample import Sample, sums

ALIKE, _ALIKE_AT_FIRST = 0.01, 0.1
"""The correlation that is assumed between a slice's misses in one stratum, beyond the one that its past shows."""


def of_strata(labels: Floats, old: Floats, old_misses: Floats, others: Floats) -> float:
    """Return the dispersion that comes from a slice's good and bad days. Each array has an entry for each stratum."""
    alike = _correlation(old, old_misses, others) + ALIKE + _ALIKE_AT_FIRST / (1 + np.count_nonzero(old))
    return float(1 + alike * (labels @ labels / labels.sum() - 1))


def _correlation(labels: Floats, misses: Floats, others: Floats) -> float:
    """Return how alike a slice's misses are within a stratum, beyond what the other rows' miss rates explain."""
    pairs = labels @ np.maximum(labels - 1, 0)
    if not (pairs and misses.any()):
        return 0.0
    rate = min(misses.sum() / labels.sum(), 0.9)
    following = np.minimum(others * misses.sum() / max(labels @ others, 1e-9), 1)
    squares = min(np.sum((misses - labels * each) ** 2) for each in (rate, following))
    return float(np.clip((squares / (rate * (1 - rate)) - labels.sum()) / pairs, 0, 1))


def of_runs(sample: Sample, now: Bools, rest: Bools) -> float:
    """Return the dispersion that comes from misses in runs, as far as the slice's rows follow each other."""
    follows = np.diff(sample.position) == 1
    memory = (
        _memory(sample.missed - sample.missed[rest].mean(), follows & rest[1:] & rest[:-1])
        if rest.any()
        else 0
    )
    memory *= np.count_nonzero(follows & now[1:] & now[:-1]) / np.count_nonzero(now)
    return float((1 + memory) / (1 - memory))


def of_series(values: Array, missed: Floats, now: Bools, rest: Bools, start: int) -> float:
    """Return the dispersion that comes from runs of misses among the rows that share a value in a column."""
    series = np.unique(values, return_inverse=True)[1]
    usual = sums(series, missed * rest) / np.maximum(sums(series, rest), 1)
    rows = start + np.flatnonzero((rest & ~np.isnan(values))[start:])
    rows = rows[np.argsort(series[rows], kind="stable")]
    memory = _memory((missed - usual[series])[rows], np.diff(series[rows]) == 0)
    memory *= 1 - len(np.unique(series[now])) / np.count_nonzero(now)
    return float((1 + memory) / (1 - memory))


def _memory(surplus: Floats, pairs: Bools) -> float:
    """Return how much of a row's surplus of misses the next one keeps, among these pairs."""
    first, second = surplus[:-1][pairs], surplus[1:][pairs]
    serial = max(float(first @ second) / max(float(first @ first), 1) - 1 / np.sqrt(len(first) + 1), 0.0)
    # Runs of misses are longer than one step of memory would make them, which the root allows for.
    return float(min(np.sqrt(serial) * min(serial / 0.1, 1), 0.95))


def of_bins(bins: Array, missed: Floats, rest: Bools, is_late: Bools, alpha: float) -> float:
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
