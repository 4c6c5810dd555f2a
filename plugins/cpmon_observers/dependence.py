"""How far the misses of a stretch of traffic are from independent.

The *dispersion* of a stretch is the variance of its misses over the binomial variance. It grows with the stretch
for as long as rows have something in common, such as a run of errors or a day's weather. So it is measured on the
healthy past, in blocks of 16, 32, 64 ... rows. What the past is too short to show is assumed.
"""

from typing import NamedTuple

import numpy as np

from cpmon.plugin import Array, Floats, kernel, scan
from cpmon_observers.timeline import SMALLEST, Counts

_SCALES, _MOST_BLOCKS, _FEWEST_LABELS = 28, 96, 4
_BORROWED = 4.0
"""Each scale's estimate leans on the finer ones, as much as on so many blocks of its own."""
_DAY_SHOCK, _BATCH_SHOCK, _RUNS = 0.005, 0.04, 6.0
"""Assumed at first: the correlation of misses within a day, and within a batch, and the dispersion of a run."""
_SPARED = 300
"""So few labels a day gain too little from its shock to be held back for it."""
_TAIL = 4.0
"""Shocks have heavy tails: each day or batch gives about so many nats of evidence before the next ones count less."""
_ROWS, _EXCESS, _BLOCKS = range(3)


class Past(NamedTuple):
    """What healthy traffic has shown."""

    scales: Floats
    """For each scale: the rows of a block, the correlation of the misses within it, and how many blocks there were."""
    labels: float
    rows: float
    days: float
    stamps: float


class Stretch(NamedTuple):
    """Sums over consecutive buckets that have labels."""

    labels: float
    misses: float
    tolerated: float
    """How many misses the labels may have."""
    rows: float
    days: float
    stamps: float
    unevenness: float


NOTHING = Stretch(0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0)


@scan
def extended(stretch: Stretch, buckets: Array, counts: Counts, place: int) -> Stretch:
    labels, bucket = counts.labels[place], buckets[place]
    if not labels:
        return stretch
    return Stretch(
        stretch.labels + labels,
        stretch.misses + counts.misses[place],
        stretch.tolerated + labels * counts.tolerated[place],
        stretch.rows + bucket["rows"],
        stretch.days + bucket["days"],
        stretch.stamps + min(labels, bucket["stamps"]),
        stretch.unevenness + labels**2 / bucket["rows"],
    )


@kernel
def measure(buckets: Array, counts: Counts, stop: int, track: int, alpha: float) -> Past:
    """Measure the buckets before `stop`.

    Those that had an alarm are left out, unless alarms recur while coverage holds overall, as in a daily rush hour.
    """
    episodes, surplus, failed = 0, 0.0, False
    for place in range(stop):
        failed, before = buckets[place]["flags"] >> track & 1 > 0, failed
        episodes += failed and not before
        if buckets[place]["position"] >= 0:
            surplus += counts.misses[place] - counts.labels[place] * counts.tolerated[place]
    left_out = 0 if episodes >= 2 and surplus <= 0 else 1 << track
    whole, scales, found = NOTHING, np.zeros((_SCALES, 3)), 0
    for place in range(stop):
        if not buckets[place]["flags"] & left_out:
            whole = extended(whole, buckets, counts, place)

    estimate = finer = 1.0
    for scale in range(_SCALES):
        size = float(SMALLEST << scale)
        if 3 * size > whole.rows:
            break
        rows = labels = misses = all_rows = all_labels = all_misses = squares = blocks = 0.0
        moment = spread = slope = 0.0
        for place in range(stop - 1, -1, -1):
            bucket = buckets[place]
            if not counts.labels[place] or bucket["flags"] & left_out:
                continue
            if bucket["rows"] > 2 * size or blocks == _MOST_BLOCKS:
                break
            rows, labels = rows + bucket["rows"], labels + counts.labels[place]
            misses += counts.misses[place]
            if rows >= size:
                all_rows, all_labels, all_misses = all_rows + rows, all_labels + labels, all_misses + misses
                moment, spread, slope = (
                    moment + labels * blocks,
                    spread + labels * blocks**2,
                    slope + misses * blocks,
                )
                squares, blocks = squares + misses**2 / labels, blocks + 1
                rows = labels = misses = 0.0
        if blocks < 3 or all_labels < _FEWEST_LABELS * blocks:
            continue
        rate = min(max(all_misses / all_labels, alpha / 2), (1 + alpha) / 2)
        # A steady trend is no dependence, but may be the start of a failure.
        trend = (slope - all_misses * moment / all_labels) ** 2 / (spread - moment**2 / all_labels)
        pearson = (squares - all_misses**2 / all_labels - trend) / (rate * (1 - rate))
        expected, borrowed = estimate * min(max(estimate / finer, 1.0), 2.0), _BORROWED if found else 0.0
        before, estimate = estimate, max((pearson + borrowed * expected) / (blocks - 2 + borrowed), 1.0)
        finer = before if found else estimate
        scales[found, _ROWS], scales[found, _BLOCKS] = all_rows / blocks, blocks - 2 + borrowed
        scales[found, _EXCESS] = (estimate - 1) * blocks / all_labels
        found += 1
    return Past(scales[:found], whole.labels, whole.rows, whole.days, whole.stamps)


@kernel
def measured(past: Past, stretch: Stretch, borrowed: bool) -> tuple[float, float]:
    """Return the dispersion that the past shows for such a stretch, and the degrees of freedom behind that.

    A `borrowed` past is that of more traffic than the stretch is part of, so only their durations compare.
    """
    rows = stretch.rows
    if past.days > 0:
        usual = stretch.days * past.rows / past.days
        rows = usual if borrowed else min(rows, usual)
    # Labels that crowd into a part of the stretch are as alike as those of a shorter one.
    rows *= stretch.labels**2 / (stretch.unevenness * stretch.rows)
    alike, freedom = 0.0, np.inf
    for scale in range(len(past.scales)):
        correlation = past.scales[scale, _EXCESS] * min(1.0, past.scales[scale, _ROWS] / rows)
        if correlation > alike:
            alike, freedom = correlation, past.scales[scale, _BLOCKS]
    return 1 + alike * (stretch.labels - 1), freedom


@scan
def assumed(past: Past, stretch: Stretch) -> float:
    """Return the dispersion that so short a past cannot rule out."""
    labels = stretch.labels
    days = (labels / max(stretch.days, 1.0) - _SPARED) * _DAY_SHOCK / max(past.days, 1.0)
    batches = (labels / stretch.stamps - 1) * _BATCH_SHOCK / (1 + past.stamps / 3)
    return float(1 + max(days, batches, _RUNS / (1 + past.labels / 300) ** 2))


@kernel
def discounted(evidence: float, past: Past, stretch: Stretch, borrowed: bool) -> float:
    """Return what a log likelihood ratio is worth, if it was worked out for independent rows. It never gains."""
    seen, freedom = measured(past, stretch, borrowed)
    evidence /= max(seen, assumed(past, stretch))
    if evidence > 0:
        shocks, shared = max(min(stretch.days, stretch.stamps), 1.0), 1 - 1 / seen
        evidence /= np.sqrt(1 + shared**2 * evidence * (1 / (_TAIL * shocks) + 1 / freedom))
    return evidence
