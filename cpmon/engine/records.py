"""The ledger's tables, and the hash index that finds a record by its key.

Records and slots are handed out in arrival order and only ever marked as closed. So the oldest open one is
found by a cursor, and a call is undone by setting counters back.
"""

from typing import Any

import numpy as np

from cpmon.engine.jit import Array, scan
from cpmon.engine.picking import PICKING

REMEMBERED = 100_000
"""Repeats are recognised among this many settled predictions."""
MAX_WAITING = 100_000
"""Past this many labels without a prediction, the oldest is given up as an orphan."""
NO_SLOT = -1
_LEAP = 5 * 365 * 86_400.0

RECORD = np.dtype(
    [
        ("first", "f8"),  # the key
        ("second", "f8"),
        ("label", "f8"),
        ("closed", "i8"),  # 0 while open, then its number among the closed records of its sort
        ("slot", "i4"),  # NO_SLOT for a label that came first
        ("content", "u4"),  # a digest of the prediction's values; for a waiting label, the bits of its chance
    ]
)
SLOT = np.dtype([("row", "i8"), ("time", "f8"), ("stamp", "f8"), ("record", "i4"), ("chance", "f4")])
"""`time` is the row's own; `stamp` is that or the clock, whichever is earlier, and decides expiry."""

_COUNTS = "records slots predictions pending settled expired waiting released orphans repeats"
_FIGURES = "max_age clock stamp delay_rows delay_seconds last_label"
BOOK = np.dtype(
    [(name, "i8") for name in (*_COUNTS.split(), "oldest_slot", "oldest_waiting", "max_pending", "classify")]
    + [(name, "f8") for name in _FIGURES.split()]
    + PICKING
)


@scan
def place_of(index: Array, records: Array, first: float, second: float) -> int:
    """Find where the index holds this key, or else the empty place where it belongs."""
    mask = np.uint64(len(index) - 1)
    place = np.uint64(first) & mask
    while index[place] >= 0:
        record = records[np.uint64(index[place])]
        if record["first"] == first and record["second"] == second:
            break
        place = (place + np.uint64(1)) & mask
    return int(np.int64(place))


@scan
def fill_index(index: Array, records: Array, count: int) -> None:
    """Enter the first `count` records in an index whose length is a power of two. Of equal keys the last wins."""
    for i in range(count):
        index[place_of(index, records, records[i]["first"], records[i]["second"])] = i


@scan
def find_predictions(index: Array, records: Array, keys: Array, found: Array) -> None:
    """Mark the keys, a row each, that are those of predictions."""
    for i in range(len(keys)):
        record = -1 if np.isnan(keys[i, 0]) else index[place_of(index, records, keys[i, 0], keys[i, 1])]
        if record >= 0 and records[record]["slot"] != NO_SLOT:
            found[i] = True


@scan
def settle(book: Any, record: Any, label: float) -> None:
    """Close a prediction, with NaN for its label if it expired."""
    book["settled"] += 1
    book["pending"] -= 1
    record["closed"], record["label"] = book["settled"], label


@scan
def release(book: Any, record: Any) -> None:
    """Close a label that was waiting."""
    book["released"] += 1
    book["waiting"] -= 1
    record["closed"] = book["released"]


@scan
def tick(book: Any, records: Array, slots: Array, stamp: float) -> None:
    """Move on to a prediction's time. It takes a second row to confirm a leap, so one wrong time does no harm."""
    now, latest = book["stamp"] if stamp - book["stamp"] > _LEAP else stamp, max(stamp, book["stamp"])
    book["stamp"] = stamp
    expire(book, records, slots, now, latest)


@scan
def expire(book: Any, records: Array, slots: Array, now: float, latest: float) -> None:
    """Give up the oldest pending predictions while they are too old or too many.

    One that has no time, or one far ahead of the `latest`, counts from `now`.
    """
    while book["oldest_slot"] < book["slots"]:
        oldest = slots[book["oldest_slot"]]
        if oldest["record"] >= 0 and records[oldest["record"]]["closed"] == 0:
            if np.isnan(oldest["stamp"]) or oldest["stamp"] - latest > book["max_age"]:
                oldest["stamp"] = now
            if not (book["pending"] > book["max_pending"] or now - oldest["stamp"] > book["max_age"]):
                return
            settle(book, records[oldest["record"]], np.nan)
            book["expired"] += 1
        book["oldest_slot"] += 1


@scan
def drop_orphan(book: Any, records: Array) -> None:
    while records[book["oldest_waiting"]]["slot"] != NO_SLOT or records[book["oldest_waiting"]]["closed"]:
        book["oldest_waiting"] += 1
    release(book, records[book["oldest_waiting"]])
    book["orphans"] += 1
