"""The rank rule, the weighted rule and their p-values, as scans over a sliding window.

The window's scores lie on a tape in arrival order, and once more in `ordered` by size. A level misses a label
exactly when it is at least the label's p-value, because both rules and both p-values share their tolerances.
"""

import math
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cpmon.engine.jit import Array, Bools, Floats, Ints, inline, reduction, scan
from cpmon.engine.sets import HIGH, LOW, SCALE, covers, within

RANK_TOLERANCE = 1e-9
WEIGHT_TOLERANCE = 1e-12
HEAVIEST = 1e290
"""A calibration weight is cut here, so that sums stay finite."""
LOOKBACK = 4096
"""A window can be looked up until this many scores have entered after it. No block with p-values is longer."""

CURSOR = np.dtype(
    [
        ("count", "i8"),  # how many scores have ever entered
        ("count_before", "i8"),  # and how many had before the last block
        ("offset", "i8"),  # how many of them the tape has dropped
        ("capacity", "i8"),
        ("aged", "i8"),  # grows past LOOKBACK at each reweighting, which makes all earlier windows gone
        ("numerator", "i8"),  # a constant level: see `exact_level`
        ("denominator", "i8"),
        ("above", "i8"),
        ("unsorted", "i8"),  # no threshold has been wanted for a while, so only the tape is kept
        ("slides", "i8"),
        ("classify", "i8"),
    ],
)
ISSUE = np.dtype([("count", "i8"), ("level", "f8"), ("threshold", "f8")])
WEIGHTED_ISSUE = np.dtype([*ISSUE.descr, ("weight", "f8")])
"""What a label's p-value needs to know of its prediction."""


class Tapes(NamedTuple):
    """A window's arrays. All but `ordered` are in arrival order."""

    cursors: Array
    scores: Floats
    labels: Floats
    features: Array
    ordered: Floats


class Weighting(NamedTuple):
    """The weights of a window and of one block's events."""

    weights: Floats
    """One for each score on the tape."""
    arrival: Ints
    """For each of the ordered scores, how many had entered before it."""
    fade: Floats
    """The decay of each place in a full window."""
    tail: Floats
    """Room for the weight of the j largest scores, which is summed only as far as a level asks."""
    test: Floats
    basis: Floats
    mix: Floats


@lru_cache(maxsize=256)
def exact_level(level: Fraction) -> tuple[int, int, int]:
    """Return p, q and e with floor(m * level) == (m * p - e) // q for every whole m from 1 to 2**31.

    No fraction with such a denominator lies between the level and its nearest one, p / q.
    """
    level = min(max(level, Fraction(0)), Fraction(1))
    nearest = level.limit_denominator(2**31)
    return nearest.numerator, nearest.denominator, int(nearest > level)


def scores_needed(level: Fraction) -> int:
    """Return the fewest scores that give a finite threshold at this level."""
    return math.ceil(1 / level) - 1


@scan
def _p_value(at_least: int, size: int) -> float:
    return (1 + at_least - RANK_TOLERANCE) / (size + 1)


@scan
def rank(size: int, level: float) -> int:
    """Return ceil((size + 1) * (1 - level)), forgiving rounding errors in a computed level."""
    missed = int((size + 1) * min(max(level, 0.0), 1.0) + 0.5)
    return size + 1 - missed + (missed > 0 and level < _p_value(missed - 1, size))


@inline
def order_statistic(ordered: Floats, size: int, k: int) -> float:
    """Return the k-th smallest of `size` sorted scores, or an infinity where there is none."""
    return np.inf if k > size else -np.inf if k <= 0 else float(ordered[k - 1])


@scan
def _count_below(ordered: Floats, size: int, value: float, or_equal: bool) -> int:
    """Bisect without branches, since a score's rank cannot be predicted."""
    low = 0
    while size > 0:
        half = size >> 1
        probe = ordered[np.uint64(low + half)]
        low += (size - half) * ((probe < value) | (or_equal & (probe == value)))
        size = half
    return low


@scan
def _move(values: Array, source: int, target: int) -> None:
    """Close the gap at `source` and open one at `target`. Unsigned indices let the loops be vectorised."""
    one = np.uint64(1)
    for i in range(np.uint64(source), np.uint64(target)):
        values[i] = values[i + one]
    for step in range(np.uint64(max(source - target, 0))):
        values[np.uint64(source) - step] = values[np.uint64(source) - step - one]


@scan
def slide(ordered: Floats, size: int, full: bool, leaving: float, entering: float) -> tuple[int, int]:
    """Put `entering` among `size` sorted scores, in place of `leaving` if they are full.

    Equal scores stay in order of arrival. Returns the place that was freed and the one that was filled.
    """
    source = _count_below(ordered, size, leaving, False) if full else size
    target = _count_below(ordered, size, entering, True)
    target -= target > source
    _move(ordered, source, target)
    ordered[target] = entering
    return source, target


@scan
def _covering(scores: Floats, low: float, high: float, scale: float, label: float) -> int:
    count = 0
    for j in range(len(scores)):
        count += within(low, high, scale, scores[j], label)
    return count


@reduction
def _covering_mass(
    scores: Floats, weights: Floats, fade: Floats, low: float, high: float, scale: float, label: float
) -> float:
    mass = 0.0
    for j in range(len(scores)):
        mass += weights[j] * fade[j] * within(low, high, scale, scores[j], label)
    return mass


@reduction
def dot(first: Floats, second: Floats) -> float:
    """Return the sum of products, in an order that depends on the length alone."""
    total = 0.0
    for j in range(len(first)):
        total += first[j] * second[j]
    return total


@scan
def _remix(weights: Floats, basis: Floats, mix: Floats, i: int) -> None:
    for j in range(len(basis)):
        weights[j] = 0.0
        for r in range(basis.shape[1]):
            weights[j] += basis[j, r] * mix[i, r]


@scan
def p_values(
    tapes: Tapes,
    weighting: Weighting | None,
    issues: Array,
    slot: Ints,
    label: Floats,
    fit: Floats,
    score: Floats,
    result: Floats,
) -> None:
    """Write each label's p-value in the window as it was at issue, and NaN at predictions.

    It counts the scores whose set would have held the label, so it agrees with the issued bounds even where
    rounding parts them from the score. If that window is gone, today's is used, and the result is moved
    to the side of the issued level that the issued set was on. The window itself does not advance.
    """
    cursor, tape = tapes.cursors[0], tapes.scores
    count, offset, classify = cursor["count"], cursor["offset"], cursor["classify"] > 0
    for i in range(len(slot)):
        issue = issues[slot[i]]
        if np.isnan(label[i]):
            issue["count"], result[i] = count + cursor["aged"], np.nan
            if weighting is not None:
                issue["weight"] = weighting.test[i]
            continue

        since = count + cursor["aged"] - issue["count"]
        gone = since > LOOKBACK
        then = count if gone else count - since
        size, stop = min(then, cursor["capacity"]), then - offset
        # A class is in the set when the interval [-q, inf) holds minus its score.
        low, high, scale, y = 0.0, np.inf, 1.0, -score[i]
        if not classify:
            low, high, scale, y = fit[i, LOW], fit[i, HIGH], fit[i, SCALE], label[i]
        scores = tape[stop - size : stop]
        if weighting is None:
            p = _p_value(_covering(scores, low, high, scale, y), size)
        else:
            weights, _, fade, _, test, basis, mix = weighting
            _remix(weights[stop - size :], basis, mix, i)
            own, fades = test[i] if gone else issue["weight"], fade[len(fade) - size :]
            total = dot(weights[stop - size : stop], fades) + own
            held = _covering_mass(scores, weights[stop - size : stop], fades, low, high, scale, y) + own
            p = max(1 - (1 - held / total) / (1 - WEIGHT_TOLERANCE), 1e-300) if 0 < total < np.inf else 1.0
            if cursor["slides"]:
                weights[count - offset] = min(test[i], HEAVIEST)
        if gone and covers(fit, i, issue["threshold"], label[i], classify):
            p = max(p, np.nextafter(issue["level"], np.inf))
        elif gone:
            p = min(p, issue["level"])
        result[i] = 0.0 if classify and label[i] < 0 else p

        if cursor["slides"]:
            tape[count - offset] = score[i]
            count += 1


@scan
def thresholds(
    tapes: Tapes,
    weighting: Weighting | None,
    issues: Array,
    events: tuple[Ints, Floats, Array],
    score: Floats,
    level: Floats,
    wanted: Bools,
    result: Floats,
) -> bool:
    """Advance the window, write the threshold of each prediction, and return whether no level was NaN.

    `events` are the block's slots, labels and features. An empty `level` means the cursor's exact one. An empty
    `wanted` means all; the others get NaN.
    """
    cursor, tape, ordered, (slot, label, features) = tapes.cursors[0], tapes.scores, tapes.ordered, events
    offset, capacity, cursor["count_before"] = cursor["offset"], cursor["capacity"], cursor["count"]
    usable = True
    summed, mass = -1, 0.0
    exact_size = exact_rank = -1
    for i in range(len(slot)):
        count, result[i] = cursor["count"], np.nan
        size, stop = min(count, capacity), count - offset
        if not np.isnan(score[i]):
            if cursor["slides"]:
                if not cursor["unsorted"]:
                    source, target = slide(ordered, size, size == capacity, tape[stop - size], score[i])
                    if weighting is not None:
                        _move(weighting.arrival, source, target)
                        weighting.arrival[target] = count
                tape[stop], tapes.labels[stop], cursor["count"], summed = score[i], label[i], count + 1, -1
                for j in range(tapes.features.shape[1]):
                    tapes.features[stop, j] = features[i, j]
                if weighting is not None:
                    weighting.weights[stop] = min(weighting.test[i], HEAVIEST)
            continue
        if len(wanted) and not wanted[i]:
            continue

        asked = level[i] if len(level) else cursor["numerator"] / cursor["denominator"]
        if np.isnan(asked):
            usable = False
        elif weighting is not None:
            weights, arrival, fade, tail, test, basis, mix = weighting
            if summed < 0 or len(basis):
                _remix(weights[stop - size :], basis, mix, i)
                summed, mass = 0, dot(weights[stop - size : stop], fade[len(fade) - size :])
            total = mass + test[i]
            spare = total - (1 - asked) * total * (1 - WEIGHT_TOLERANCE) - test[i]
            while summed < size - 1 and tail[summed] <= spare:
                entered = arrival[size - 1 - summed]
                tail[summed + 1] = (
                    tail[summed] + weights[entered - offset] * fade[len(fade) + entered - count]
                )
                summed += 1
            passed = _count_below(tail, summed + 1, spare, True) if asked > 0 and size and total > 0 else 0
            result[i] = order_statistic(ordered, size, size + 1 - passed if asked < 1 else 0)
        elif len(level):
            result[i] = order_statistic(ordered, size, rank(size, asked))
        else:
            if size != exact_size:
                missed = ((size + 1) * cursor["numerator"] - cursor["above"]) // cursor["denominator"]
                exact_size, exact_rank = size, size + 1 - missed
            result[i] = order_statistic(ordered, size, exact_rank)
        if len(issues):
            issues[slot[i]]["level"], issues[slot[i]]["threshold"] = asked, result[i]
    return usable
