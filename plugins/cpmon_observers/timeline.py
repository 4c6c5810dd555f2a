"""Predictions, labels and misses in buckets of prediction time. A late label lands in its prediction's bucket.

Rows without a time are placed by their position. Buckets are merged as they age, so that a timeline is bounded, fine
where labels are coming in, and coarse long ago.
"""

from typing import Any, NamedTuple

import numpy as np

from cpmon.plugin import OWN, SERVED_ALREADY, Array, Floats, kernel, scan

RARE, TRACKS = 3, 4
"""A *track* is what misses are counted for: the three watched methods, and the own sets on a rare class."""
RECALIBRATED = 1 << TRACKS
DAY = 86_400.0
ROWS_A_DAY = 1000
"""Where rows have no timestamps, so many are taken for a day's."""
SMALLEST = 16
"""A bucket ends after so many predictions, or after half a day, but never between two of one timestamp."""
QUIET_DAYS, QUIET_ROWS = 1825, 300_000
"""Starts get a stake of 1 in so many days or, without times, in so many rows. That sets the rate of false alarms."""
_LONGEST_GAP = 12
"""A pause counts as this many days at the most."""
_YOUTH = 3000
"""For about so many first rows, starts get the stakes of both days and rows. A short test is then not lost on it."""
_COMPLETE = 0.95

BUCKET = np.dtype(
    [
        *((name, "f8") for name in ("first", "last", "labelled_until")),  # times of its predictions, or NaN
        *((name, "i8") for name in ("position", "last_position")),  # -1 for calibration rows
        ("tolerated", "f8"),  # the sum of its predictions' tolerated miss rates
        ("days", "f8"),  # how long it lasts, with the pause before it
        ("stake", "f8"),  # what is bet on a failure that begins with it
        ("rows", "u4"),
        ("stamps", "u4"),  # how many different timestamps the rows have
        ("arrived", "u4"),  # how many of them have a label
        ("labels", "u4", TRACKS),  # those in the uniform sample
        ("misses", "u4", TRACKS),
        ("fair", "u4", 2),  # how many are evidence on the monitor's sets, and on the logged ones
        ("flags", "u4"),  # a bit for each track whose failure here is over, and `RECALIBRATED`
    ],
    align=True,
)
_BLANK = np.zeros(1, BUCKET)
_MOST_ROWS = 2**31


class Counts(NamedTuple):
    """For each bucket: the labels and misses of one track that can be judged, and its tolerated miss rate."""

    labels: Floats
    misses: Floats
    tolerated: Floats
    awaited: float
    """How many more labels the newest batch is expected to get. They may differ from its first ones."""


@scan
def locate(buckets: Array, time: float, position: int, stamped: bool) -> int:
    """Return the last bucket that begins at or before a prediction, or -1. `stamped` says that the time is its own."""
    low, high, middle = 0, len(buckets), len(buckets) - 1
    while low < high:
        first, follows = buckets[middle]["first"], buckets[middle]["position"] > position
        if follows if np.isnan(time) else first > time or (first == time and follows and not stamped):
            high = middle
        else:
            low = middle + 1
        middle = (low + high) // 2
    return low - 1


@scan
def add_prediction(
    buckets: Array, length: int, time: float, position: int, stamped: bool, tolerated: float, age: int
) -> int:
    """Count a prediction, after `age` others. There must be room for one more bucket. Returns the new length."""
    place = locate(buckets[:length], time, position, stamped)
    first = place < 0 or buckets[place]["position"] < 0
    bucket = buckets[max(place, 0)]
    last, behind = (np.nan, 1) if first else (bucket["last"], position - bucket["last_position"])
    later = first or time > last or (np.isnan(last) if stamped else not time < last and behind > 0)
    if first or (later and (bucket["rows"] >= SMALLEST or time - bucket["first"] >= DAY / 2)):
        place += 1
        for moved in range(length, place, -1):
            buckets[moved] = buckets[moved - 1]
        buckets[place] = _BLANK[0]
        bucket, length = buckets[place], length + 1
        bucket["first"] = bucket["last"] = last if np.isnan(time) else time
        bucket["position"], bucket["labelled_until"] = position, np.nan

    bucket["rows"] += 1
    bucket["tolerated"] += tolerated
    # A row that is out of order has a time of its own too, unless the bucket is a batch.
    bucket["stamps"] += later or not stamped or (time < last and 2 * bucket["stamps"] >= bucket["rows"])
    bucket["last_position"] = max(bucket["last_position"], position)
    if later:
        pause = min((time - last) / DAY, _LONGEST_GAP) if time > last else 0.0
        bucket["last"] = last if np.isnan(time) else time
        bucket["days"] += pause if stamped else max(pause, behind / ROWS_A_DAY)
        bucket["stake"] += (1.0 if first else pause) / QUIET_DAYS
        bucket["stake"] += 1 / QUIET_ROWS / (1.0 if np.isnan(time) else (1 + age / _YOUTH) ** 2)
    return length


@scan
def _merge(bucket: Any, later: Any) -> None:
    """Once labels have come, the stake on the later start is given up. That keeps the bound on false alarms."""
    bucket["stake"] += 0.0 if bucket["arrived"] or later["arrived"] else later["stake"]
    bucket["last"], bucket["last_position"] = later["last"], later["last_position"]
    if not np.isnan(later["labelled_until"]):
        bucket["labelled_until"] = later["labelled_until"]
    bucket["tolerated"] += later["tolerated"]
    bucket["days"] += later["days"]
    bucket["rows"] += later["rows"]
    bucket["stamps"] += later["stamps"]
    bucket["arrived"] += later["arrived"]
    bucket["flags"] |= later["flags"]
    for track in range(TRACKS):
        bucket["labels"][track] += later["labels"][track]
        bucket["misses"][track] += later["misses"][track]
    bucket["fair"][0] += later["fair"][0]
    bucket["fair"][1] += later["fair"][1]


@scan
def drop_misdated(buckets: Array, outnumbering: int) -> bool:
    """Merge the last bucket into the one before, if it is a month ahead and twice as many rows have come since."""
    bucket, last = buckets[max(len(buckets) - 2, 0)], buckets[len(buckets) - 1]
    if (
        bucket["position"] < 0
        or not last["first"] - bucket["last"] > 30 * DAY
        or outnumbering < 2 * last["rows"]
    ):
        return False
    last["last"], last["last_position"], last["labelled_until"] = (
        bucket["last"],
        bucket["last_position"],
        np.nan,
    )
    _merge(bucket, last)
    return True


@kernel
def coarsen(buckets: Array) -> int:
    """Free a quarter of a full timeline, by merging the neighbours that are smallest for their age in rows.

    Rows that still await their labels are all as old as the newest label. Returns the new length.
    """
    length, age, awaited, awaiting = len(buckets), 0.0, 0.0, True
    ages, joins = np.empty(length), np.zeros(length, np.bool_)
    for place in range(length - 1, -1, -1):
        awaiting = awaiting and not buckets[place]["arrived"]
        ages[place], age = age, age + buckets[place]["rows"]
        awaited = age if awaiting else awaited

    share, merged = 4 / length, 0
    while 4 * merged < length and share < _MOST_ROWS:
        rows, merged, share = float(buckets[0]["rows"]), 0, 1.25 * share
        for place in range(1, length - 1):
            rows += buckets[place]["rows"]
            alike = (buckets[place - 1]["position"] < 0) == (buckets[place]["position"] < 0)
            joins[place] = alike and rows <= min(share * max(ages[place], awaited), _MOST_ROWS)
            merged, rows = merged + joins[place], rows if joins[place] else buckets[place]["rows"]
    kept = 0
    # If none can be merged, the oldest is dropped.
    for place in range(merged == 0, length):
        if joins[place]:
            _merge(buckets[kept - 1], buckets[place])
        else:
            buckets[kept] = buckets[place]
            kept += 1
    return kept


@kernel
def counts_of(buckets: Array, track: int, tolerated: float) -> Counts:
    """`tolerated` is the track's miss rate, or NaN if each prediction has brought its own.

    A bucket can be judged once nearly all its rows have labels, or the label gate has passed half of its labels. All
    its labels then count, so their order makes no difference.
    """
    labels, misses, rates = np.zeros(len(buckets)), np.zeros(len(buckets)), np.empty(len(buckets))
    newest, share, share_before = -1, 1.0, 1.0
    for place in range(len(buckets)):
        bucket = buckets[place]
        rates[place] = bucket["tolerated"] / bucket["rows"] if np.isnan(tolerated) else tolerated
        sampled = bucket["labels"][OWN if track == RARE else track]
        fair = 2.0 * bucket["fair"][int(track == SERVED_ALREADY)] >= sampled
        if bucket["labels"][track] and (fair or bucket["arrived"] >= _COMPLETE * bucket["rows"]):
            labels[place], misses[place] = bucket["labels"][track], bucket["misses"][track]
            if bucket["position"] >= 0:
                newest, share, share_before = place, bucket["arrived"] / bucket["rows"], share
    awaited = 0.0
    if newest >= 0 and buckets[newest]["rows"] >= SMALLEST * float(buckets[newest]["stamps"]):
        awaited = labels[newest] * max(0.8 * min(share_before, 1.0) / share - 1, 0.0)
    return Counts(labels, misses, rates, awaited)


@kernel
def of_calibration(times: Floats, missed: Array, buckets: Array) -> int:
    """Fill `buckets` with dated calibration rows, which come before all traffic. Returns how many they take."""
    length = 0
    for row in range(len(times)):
        length = coarsen(buckets) if length == len(buckets) else length
        length = add_prediction(buckets, length, times[row], row, True, 1.0, row)
        bucket = buckets[locate(buckets[:length], times[row], row, True)]
        bucket["arrived"] += 1
        for track in range(RARE):
            bucket["labels"][track] += 1
            bucket["misses"][track] += missed[row]
    for place in range(length):
        bucket = buckets[place]
        bucket["first"] = bucket["last"] = -np.inf
        bucket["position"] = bucket["last_position"] = -1
    return length
