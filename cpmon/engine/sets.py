"""Fits, the scores they give to labels, and the sets they make at a threshold.

A fit has one row per event. For regression the row is low, high and scale: the set at threshold q is
[low - q * scale, high + q * scale], and a label y scores max(low - y, y - high) / scale. For classes the row
has a score per class, and the set holds the classes that score at most q.

An issued set is a row of cells: two bounds, or a bit per class with 32 to a cell.
"""

import numpy as np

from cpmon.engine.jit import Array, Bools, Floats, Ints, inline, kernel, scan

LOW, HIGH, SCALE = range(3)
CLASSES_PER_CELL = 32
_CLASS_POWER = 6
THRESHOLD, ORIGIN, CELLS = range(3)
"""The fields of an answer: its threshold, a code for the method and regime behind it, and the cells of its set."""
OWN, BASELINE, SERVED_ALREADY = METHODS = (0, 1, 2)
"""The sets that are watched for each row: the monitor's own, those frozen at calibration, and the logged ones."""


def cell_count(classify: bool, classes: int) -> int:
    return -(-classes // CLASSES_PER_CELL) if classify else 2


@kernel
def interval_fit(low: Floats, high: Floats, scale: Floats) -> Floats:
    """Return the fit of a regression score from its three parts, one entry per event."""
    fit = np.empty((len(low), 3))
    for i in range(len(low)):
        fit[i, LOW], fit[i, HIGH], fit[i, SCALE] = low[i], high[i], scale[i]
    return fit


@scan
def within(low: float, high: float, scale: float, threshold: float, label: float) -> bool:
    """Whether the interval holds the label, with the same rounding as the bounds that are issued."""
    return (low - threshold * scale <= label) & (label <= high + threshold * scale)


@inline
def covers(fit: Floats, i: int, threshold: float, label: float, classify: bool) -> bool:
    """Whether the set of event i at this threshold holds the label."""
    if classify:
        return bool(label >= 0 and fit[i, int(label)] <= threshold)
    return within(fit[i, LOW], fit[i, HIGH], fit[i, SCALE], threshold, label)


@inline
def least_threshold(fit: Floats, i: int, classify: bool) -> float:
    """Return the threshold from which the set of event i is not empty."""
    if not classify:
        gap = fit[i, LOW] - fit[i, HIGH]
        # The margin keeps crossed bounds from staying crossed by a rounding error.
        margin = 1e-15 * (abs(fit[i, LOW]) + abs(fit[i, HIGH])) if gap else 0.0
        return float((gap / 2 + margin) / fit[i, SCALE])
    least = np.inf
    for k in range(fit.shape[1]):
        least = min(least, fit[i, k])
    return least


@inline
def widened(fit: Floats, i: int, threshold: float, share: float, classify: bool) -> float:
    """Return the threshold that divides an interval's width by `share`, or lowers the chance that a class needs."""
    if classify:
        return max(threshold, 1 - (1 - threshold) * share**_CLASS_POWER) if threshold < 1 else threshold
    half_width = (fit[i, HIGH] - fit[i, LOW]) / 2 / fit[i, SCALE] + threshold
    return float(threshold + max(half_width, 0.0) * (1 / share - 1))


@scan
def label_scores(fit: Floats, label: Floats, classify: bool, scores: Floats) -> bool:
    """Write the score of each label, with NaN at predictions, and return whether every fit is usable.

    A label that is none of the classes scores infinity.
    """
    usable = True
    for i, y in enumerate(label):
        if classify:
            for k in range(fit.shape[1]):
                usable &= not np.isnan(fit[i, k])
            scores[i] = np.nan if np.isnan(y) else fit[i, int(y)] if y >= 0 else np.inf
        else:
            low, high, scale = fit[i, LOW], fit[i, HIGH], fit[i, SCALE]
            usable &= np.isfinite(low) & np.isfinite(high) & (0 < scale < np.inf)
            scores[i] = np.nan if np.isnan(y) else max(low - y, y - high) / scale
    return usable


@scan
def _recall(fresh: Floats, is_label: Bools, slot: Ints, kept: Floats, fit: Floats) -> None:
    for i in range(len(fit)):
        for j in range(fit.shape[1]):
            if not is_label[i]:
                kept[slot[i], j] = fresh[i, j]
            fit[i, j] = kept[slot[i], j]


def as_issued(fresh: Floats, is_label: Bools, slot: Ints, kept: Floats) -> Floats:
    """Keep each prediction's fit, and return the fits with the kept one at each label."""
    fit = np.empty(fresh.shape)
    _recall(fresh, is_label, slot, kept, fit)
    return fit


@scan
def write_set(fit: Floats, i: int, threshold: float, classify: bool, out: Floats, row: int, at: int) -> None:
    """Write the set of event i to the cells from `out[row, at]` on."""
    if not classify:
        out[row, at] = fit[i, LOW] - threshold * fit[i, SCALE]
        out[row, at + 1] = fit[i, HIGH] + threshold * fit[i, SCALE]
        return
    for first in range(0, fit.shape[1], CLASSES_PER_CELL):
        bits = 0
        for k in range(min(CLASSES_PER_CELL, fit.shape[1] - first)):
            bits |= int(fit[i, np.uint64(first + k)] <= threshold) << k
        out[row, at + first // CLASSES_PER_CELL] = bits


@inline
def holds(sets: Floats, row: int, at: int, label: float, classify: bool) -> bool:
    """Whether the set in the cells from `sets[row, at]` on holds the label."""
    if not classify:
        return bool(sets[row, at] <= label <= sets[row, at + 1])
    k = int(label)
    return k >= 0 and (int(sets[row, at + k // CLASSES_PER_CELL]) >> (k % CLASSES_PER_CELL)) & 1 == 1


@inline
def size_of(sets: Floats, row: int, at: int, cells: int, classify: bool) -> float:
    if not classify:
        return float(sets[row, at + 1] - sets[row, at]) if sets[row, at + 1] > sets[row, at] else 0.0
    size = 0
    for cell in range(cells):
        bits = int(sets[row, at + cell])
        while bits:
            bits &= bits - 1
            size += 1
    return float(size)


@scan
def unite(sets: Floats, row: int, at: int, other: int, cells: int, classify: bool) -> None:
    """Widen the set at `sets[row, at:]` until it holds the one at `sets[row, other:]`."""
    if classify:
        for cell in range(cells):
            sets[row, at + cell] = int(sets[row, at + cell]) | int(sets[row, other + cell])
    elif sets[row, other] <= sets[row, other + 1]:
        empty = sets[row, at] > sets[row, at + 1]
        sets[row, at] = min(np.inf if empty else sets[row, at], sets[row, other])
        sets[row, at + 1] = max(-np.inf if empty else sets[row, at + 1], sets[row, other + 1])


@kernel
def covered(sets: Floats, at: int, label: Floats, classify: bool) -> Floats:
    """Return 1 where a set holds its label, 0 where it does not, and NaN where either is missing."""
    hits = np.empty(len(label))
    for row, y in enumerate(label):
        hits[row] = np.nan if np.isnan(y) or np.isnan(sets[row, at]) else holds(sets, row, at, y, classify)
    return hits


@kernel
def members(sets: Floats, at: int) -> tuple[Array, Ints]:
    """Return the classes of all sets laid end to end, and the size of each. A row of NaN has none."""
    sizes, cells = np.zeros(len(sets), np.int64), sets.shape[1] - at
    for row in range(len(sets)):
        sizes[row] = 0 if np.isnan(sets[row, at]) else size_of(sets, row, at, cells, True)
    listed, count = np.empty(sizes.sum() + 1, np.uint32), 0
    for row in range(len(sets)):
        for cell in range(cells if sizes[row] else 0):
            bits = int(sets[row, at + cell])
            for k in range(CLASSES_PER_CELL if bits else 0):
                # Writing every class, and moving on only past members, spares a branch that cannot be predicted.
                listed[count] = cell * CLASSES_PER_CELL + k
                count += (bits >> k) & 1
    return listed[:count], sizes
