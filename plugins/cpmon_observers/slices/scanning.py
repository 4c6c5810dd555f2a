"""Scores every single condition on some rows, for each of several starts. It takes rows to be independent."""

from typing import NamedTuple

import numpy as np

from cpmon.plugin import Array, Bools, Floats, Ints, kernel, scan
from cpmon_observers.columns import OUTCOME, VERSION
from cpmon_observers.evidence import with_odds

RANKS = np.r_[0.005, 0.01, 0.02, np.linspace(0.04, 0.96, 25), 0.98, 0.99, 0.995]
"""Where a number is cut."""
NULLS, RARE, FIRST = range(3)
"""The bins of a column: null, the categories with too few rows to tell, and from `FIRST` on its values."""
LAST = FIRST + len(RANKS)
"""The last bin of a number."""
WIDEST = 0.6
"""A slice has at most this share of the rows."""
SLACK = 1.3
"""A slice's odds of a miss may always grow by this factor, as they do when the mix of its rows changes."""
_FEWEST, _CUT_ROWS, _EDGES, _TILE = 8, 1024, 32, 128
_TRUSTED = 100
"""The first so many labels of a slice's past count twice. Few slices are always weak, and the past is thinned."""
_NEW = 20
"""A slice is new if it used to have less than its present share over this."""

_OWN, _OWN_UNLESS_NEW, _ALL = range(3)
"""Whose past a condition is held against. A version has that of the versions before it."""
_BANDS, BAND_COST = (1, 2, 3, 5, 8), 1.5
"""A number's range with two ends spans so many bins, and pays so many nats more than one with a single end."""

BEST = np.dtype([("score", "f8"), ("low", "i8"), ("high", "i8"), ("window", "i8")])
"""A condition holds on the bins from `low` to `high`."""
STRICT, LENIENT = range(2)
"""A lenient score allows no `SLACK`. It shows where a second condition may find something."""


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
    edges[:, : len(RANKS)] = np.fmin(np.take_along_axis(ordered, places, axis=1), np.inf)
    return Binned(*_bin(values, edges, categorical), edges, categorical)


@kernel
def _bin(values: Array, edges: Array, categorical: Bools) -> tuple[Array, Ints]:
    rows, columns = values.shape
    bins, sizes = np.empty((columns, rows), np.uint16), np.full(columns, FIRST + _EDGES)
    # A column's values are taken a tile at a time, so that comparing them with an edge is one vector loop.
    tile, found = np.zeros(_TILE, np.float32), np.zeros(_TILE, np.int32)
    for first in range(0, rows, _TILE):
        count = min(_TILE, rows - first)
        for j in range(columns):
            for i in range(count):
                tile[i], found[i] = values[first + i, j], FIRST
            for k in range(0 if categorical[j] else len(RANKS)):
                edge = edges[j, k]
                for i in range(_TILE):
                    found[i] += np.int32(tile[i] > edge)
            for i in range(count):
                bins[j, first + i] = NULLS if np.isnan(tile[i]) else found[i]

    size = 1 << int(np.log2(rows) + 2)
    slots = np.empty(rows, np.int64)
    for j in range(columns):
        if not categorical[j]:
            continue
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
def rise(labels: float, misses: float, past_labels: float, tolerated: float) -> float:
    """Return the log likelihood ratio that a miss rate is above the one that so many past labels have shown."""
    rate = misses / labels
    # Within two standard errors there is nothing to find, and logarithms take time.
    if rate <= tolerated or labels * (rate - tolerated) ** 2 < 4 * tolerated * (1 - tolerated):
        return 0.0
    past_labels += min(past_labels, _TRUSTED)
    pooled = (misses + past_labels * tolerated) / (labels + past_labels)
    return labels * divergence(rate, pooled) + past_labels * divergence(tolerated, pooled)


@scan
def is_new(labels: float, past_labels: float, rows: float, past_rows: float) -> bool:
    return past_labels * _NEW < labels / rows * past_rows


@kernel
def _consider(
    best: Array, sums: Floats, low: int, high: int, cost: float, outcomes: Outcomes, past_of: int
) -> None:
    """Score a condition in each window. `sums[k]` has the labels, misses and expected misses below bin k."""
    last, alpha, everything = len(outcomes.rows) - 1, outcomes.alpha, len(sums) - 1
    for window in range(last):
        labels, misses = (
            sums[high + 1, window, 0] - sums[low, window, 0],
            sums[high + 1, window, 1] - sums[low, window, 1],
        )
        rows, surplus = outcomes.rows[window], misses - alpha * labels
        if surplus < 3 or surplus**2 < 4 * alpha * (1 - alpha) * labels or labels > WIDEST * rows:
            continue
        expected, past_rows = sums[high + 1, window, 2] - sums[low, window, 2], outcomes.rows[last] - rows
        past = sums[high + 1, last, 0] - sums[low, last, 0] - labels
        past_misses = sums[high + 1, last, 1] - sums[low, last, 1] - misses
        past_expected = sums[high + 1, last, 2] - sums[low, last, 2] - expected
        if past_of == _ALL or (past_of == _OWN_UNLESS_NEW and is_new(labels, past, rows, past_rows)):
            share = 1.0 if past_of == _ALL else labels / rows
            past = share * past_rows
            past_misses = past_expected = share * (sums[everything, last, 1] - sums[everything, window, 1])
        if past >= 1:
            usual = usual_rate(past_misses / past, expected / labels, past_expected / past, alpha)
            for kind in STRICT, LENIENT:
                score = (
                    rise(labels, misses, past, with_odds(usual, SLACK) if kind == STRICT else usual) - cost
                )
                if score > best[kind]["score"]:
                    best[kind]["score"], best[kind]["window"] = score, window
                    best[kind]["low"], best[kind]["high"] = low, high


@kernel
def best_conditions(table: Binned, outcomes: Outcomes, rows: Ints, alone: bool) -> Array:
    """Return each column's best conditions among these rows. `alone` says that no other has picked the rows."""
    windows, best = len(outcomes.rows), np.zeros((len(table.sizes), 2), BEST)
    room, filled = np.empty((table.sizes.max() + 1, windows, 3)), np.empty(LAST + 1, np.int64)
    for j in np.flatnonzero(table.sizes > FIRST):
        # A class is never new to the model, however seldom it has come.
        may_be_new = alone and not (j == OUTCOME and table.categorical[j])
        past_of = _ALL if j == VERSION else _OWN_UNLESS_NEW if may_be_new else _OWN
        sums, bins, count = room[: table.sizes[j] + 1], table.bins[j], 0
        sums[:] = 0
        for i in rows:
            bin, window = bins[i] + 1, outcomes.window[i]
            sums[bin, window, 0] += 1
            sums[bin, window, 1] += outcomes.missed[i]
            sums[bin, window, 2] += outcomes.expected[i]
        for bin in range(1, len(sums)):
            for k in range(3):
                total = 0.0
                for window in range(windows):
                    total += sums[bin, window, k]
                    sums[bin, window, k] = total + sums[bin - 1, window, k]

        for bin in range(len(sums) - 1):
            if bin == RARE or sums[bin + 1, windows - 1, 0] == sums[bin, windows - 1, 0]:
                continue
            if table.categorical[j] or bin == NULLS:
                _consider(best[j], sums, bin, bin, 0.0, outcomes, past_of)
            elif table.edges[j, bin - FIRST] < np.inf:
                _consider(best[j], sums, FIRST, bin, 0.0, outcomes, past_of)
                _consider(best[j], sums, bin + 1, LAST, 0.0, outcomes, past_of)
                for width in _BANDS:
                    if width <= count:
                        _consider(best[j], sums, filled[count - width] + 1, bin, BAND_COST, outcomes, past_of)
                filled[count], count = bin, count + 1
    return best
