"""Scores every single condition on some rows, for each of several starts. It takes rows to be independent."""

from typing import NamedTuple

import numpy as np

from cpmon.plugin import Array, Bools, Floats, Ints, kernel, scan
from cpmon_observers.evidence import with_odds

RANKS = np.r_[0.005, 0.01, 0.02, np.linspace(0.04, 0.96, 25), 0.98, 0.99, 0.995]
"""Where a number is cut."""
NULLS, RARE, FIRST = range(3)
"""The bins of a column: null, the categories with too few rows to tell, and from `FIRST` on its values."""
IS, UP_TO, ABOVE = range(3)
WIDEST = 0.6
"""A slice has at most this share of the rows."""
_SLACK = 1.3
"""A slice's odds of a miss may always grow by this factor, as they do when the mix of its rows changes."""
_FEWEST, _CUT_ROWS, _EDGES = 8, 1024, 32
_NEW = 20
"""A slice is new if it used to have less than its present share over this."""

BEST = np.dtype([("score", "f8"), ("test", "i8"), ("bin", "i8"), ("window", "i8")])


class Binned(NamedTuple):
    bins: Array
    """Shape (columns, rows)."""
    sizes: Ints
    edges: Array
    """For a number: bin `FIRST + k` holds what is above edge k - 1 and up to edge k."""
    categorical: Bools


class Outcomes(NamedTuple):
    missed: Floats
    expected: Floats
    """The miss rate of each row's stratum."""
    window: Array
    """The first of the nested windows that holds each row. The last holds all rows."""
    rows: Floats
    """How many rows each window has."""
    alpha: float


def binned(values: Array, categorical: Bools) -> Binned:
    ordered = np.sort(values[:: -(-len(values) // _CUT_ROWS)].T, axis=1)
    places = (np.count_nonzero(~np.isnan(ordered), axis=1)[:, None] * RANKS).astype(np.int64)
    edges = np.full((len(ordered), _EDGES), np.inf, np.float32)
    edges[:, : len(RANKS)] = np.take_along_axis(ordered, places, axis=1)
    return Binned(*_bin(values, edges, categorical), edges, categorical)


@kernel
def _bin(values: Array, edges: Array, categorical: Bools) -> tuple[Array, Ints]:
    rows, columns = values.shape
    bins, sizes = np.empty((columns, rows), np.uint16), np.full(columns, FIRST + _EDGES)
    for i in range(rows):
        for j in range(columns):
            value, found = values[i, j], np.int32(FIRST)
            for k in range(_EDGES):
                found += np.int32(value > edges[j, k])
            bins[j, i] = NULLS if np.isnan(value) else found

    size = 1 << int(np.log2(rows) + 2)
    slots = np.empty(rows, np.int64)
    for j in np.flatnonzero(categorical):
        sizes[j] = FIRST
        if bins[j].max() == NULLS:
            continue
        codes, counts, numbers = (
            np.empty(size, np.float32),
            np.zeros(size, np.int32),
            np.zeros(size, np.int32),
        )
        for i in range(rows):
            if bins[j, i] != NULLS:
                slot = int(min(abs(values[i, j]), 1e9)) & (size - 1)
                while counts[slot] and codes[slot] != values[i, j]:
                    slot = (slot + 1) & (size - 1)
                codes[slot], slots[i] = values[i, j], slot
                counts[slot] += 1
        for i in range(rows):
            if bins[j, i] != NULLS:
                if counts[slots[i]] >= _FEWEST and not numbers[slots[i]]:
                    numbers[slots[i]] = sizes[j]
                    sizes[j] += 1
                bins[j, i] = max(numbers[slots[i]], RARE)
    return bins, sizes


@scan
def divergence(rate: float, other: float) -> float:
    """Return the evidence that one row with this miss rate gives against the other rate, on average."""
    missed = rate * np.log(rate / other) if rate > 0 else 0.0
    return float(missed + ((1 - rate) * np.log((1 - rate) / (1 - other)) if rate < 1 else 0.0))


@scan
def usual_rate(past_rate: float, others_now: float, others_then: float, alpha: float) -> float:
    """Return the miss rate that a slice would have now, had it changed no more than the other rows."""
    now, then = min(max(others_now, alpha), 0.999), min(max(others_then, alpha), 0.999)
    factor = max(now * (1 - then) / (then * (1 - now)), 1.0)
    return max(with_odds(past_rate, factor), alpha)


@scan
def rise(labels: float, misses: float, past_labels: float, usual: float) -> float:
    """Return the log likelihood ratio that a miss rate is above the one that so many past labels have shown."""
    rate, tolerated = misses / labels, with_odds(usual, _SLACK)
    # Within two standard errors there is nothing to find, and logarithms take time.
    if rate <= tolerated or labels * (rate - tolerated) ** 2 < 4 * tolerated * (1 - tolerated):
        return 0.0
    pooled = (misses + past_labels * tolerated) / (labels + past_labels)
    return labels * divergence(rate, pooled) + past_labels * divergence(tolerated, pooled)


@scan
def is_new(labels: float, past_labels: float, rows: float, past_rows: float) -> bool:
    return past_labels * _NEW < labels / rows * past_rows


@scan
def _score(counts: Floats, window: int, whole: Floats, outcomes: Outcomes, alone: bool) -> float:
    """`counts` has the labels, misses and expected misses in each window. `whole` has those of all rows scanned."""
    last, labels = len(outcomes.rows) - 1, counts[window, 0]
    if counts[window, 1] < _FEWEST / 2 or labels > WIDEST * outcomes.rows[window]:
        return 0.0
    past, rows = counts[last, 0] - labels, outcomes.rows[window]
    misses, expected = counts[last, 1] - counts[window, 1], counts[last, 2] - counts[window, 2]
    if alone and is_new(labels, past, rows, outcomes.rows[last] - rows):
        past = labels / rows * (outcomes.rows[last] - rows)
        misses = expected = past * (whole[last, 1] - whole[window, 1]) / (outcomes.rows[last] - rows)
    if past < 1:
        return 0.0
    usual = usual_rate(misses / past, counts[window, 2] / labels, expected / past, outcomes.alpha)
    return rise(labels, counts[window, 1], past, usual)


@kernel
def best_conditions(table: Binned, outcomes: Outcomes, rows: Ints, alone: bool) -> Array:
    """Return the best condition on each column among these rows. `alone` says that no other has picked them."""
    windows, best = len(outcomes.rows), np.zeros(len(table.sizes), BEST)
    whole, known, side = np.zeros((windows, 3)), np.zeros((windows, 3)), np.zeros((windows, 3))
    counts = np.empty((table.sizes.max(), windows, 3))
    for j in np.flatnonzero(table.sizes > FIRST):
        size, bins = table.sizes[j], table.bins[j]
        counts[:size], whole[:], known[:] = 0, 0, 0
        for i in rows:
            cell = counts[bins[i], outcomes.window[i]]
            cell[0], cell[1], cell[2] = (
                cell[0] + 1,
                cell[1] + outcomes.missed[i],
                cell[2] + outcomes.expected[i],
            )
        for bin in range(size):
            for window in range(windows):
                for k in range(3):
                    counts[bin, window, k] += counts[bin, window - 1, k] if window else 0.0
                    whole[window, k] += counts[bin, window, k]
                    known[window, k] += counts[bin, window, k] * (bin >= FIRST)

        below = np.zeros((windows, 3))
        for bin in range(size):
            if bin == RARE or not counts[bin, windows - 1, 0]:
                continue
            for test in range(1 if table.categorical[j] or bin == NULLS else 3):
                for window in range(windows):
                    for k in range(3):
                        below[window, k] += counts[bin, window, k] * (test == UP_TO)
                        ranged = below[window, k] if test == UP_TO else known[window, k] - below[window, k]
                        side[window, k] = counts[bin, window, k] if test == IS else ranged
                for window in range(windows - 1 if test != IS or table.categorical[j] or bin == NULLS else 0):
                    score = _score(side, window, whole, outcomes, alone)
                    if score > best[j]["score"]:
                        best[j]["score"], best[j]["test"] = score, test
                        best[j]["bin"], best[j]["window"] = bin, window
    return best
