"""The ledger's tables, and the rules by which records are found, closed and expired.

A *record* says what became of an id: there is one for each prediction, and one for each label that came first.
A *slot* holds a prediction's values until its label has been used. A *part* is one model version of one group.

Records and slots are handed out in arrival order, and afterwards only marked as closed. So a failed call is undone
by setting the counters back.
"""

from typing import Any, NamedTuple

import numpy as np

from cpmon.engine.jit import Array, Floats, scan
from cpmon.engine.keys import mix

REMEMBERED = 100_000
"""Repeats are recognised among this many settled predictions."""
IDLE_SECONDS = 7 * 86_400.0
"""A version is out of use once another has predicted this much later."""
MAX_WAITING = 100_000
"""Past this many labels without a prediction, the oldest is given up as an orphan."""
NONE = 0
"""Stands for no record and no slot, and is the code of the group or version of a row that names none."""
NO_PART = NO_SLOT = ANY_GROUP = -1
ANONYMOUS = -1
"""What `closed` holds for a prediction without an id. No later event can find it."""
_LEAP = 2 * 86_400.0
"""Time moves on by more than this only when a second row confirms it."""

RECORD = np.dtype(
    [
        ("first", "f8"),  # the two halves of the key, which is a hash of the id
        ("second", "f8"),
        ("label", "f8"),
        ("time", "f8"),  # the row's own timestamp
        ("closed", "i8"),  # 0 while open, then its number among the closed predictions, or the closed labels
        ("slot", "i4"),  # NO_SLOT for a label that came first
        ("content", "u4"),  # a digest of the prediction's values, to tell a repeat from a conflict
        ("group", "i4"),  # ANY_GROUP for a label that names none
        ("version", "i4"),
        ("propensity", "f4"),  # the one that its label brought
        ("earlier", "i4"),  # the head of another lane with this key and group: see `lanes`
    ]
)
SLOT = np.dtype(
    [
        ("row", "i8"),
        ("position", "i8"),  # how many predictions its group made before
        ("time", "f8"),  # the row's own timestamp
        ("stamp", "f8"),  # that or the clock, whichever is earlier; it decides expiry
        ("record", "i4"),
        ("propensity", "f4"),
        ("part", "i4"),  # NO_PART if no label can find it
        ("next", "i4"),  # the next slot of its part
    ]
)
RULES = np.dtype(
    [
        *((name, "i8") for name in ("classify", "grouped", "max_pending", "max_versions")),
        ("ids_come_once", "i8"),  # whatever their timestamps, as in release 0.1.0
        ("max_age", "f8"),
    ]
)

COUNTERS = [
    (name, "i8")
    for name in (
        "records",
        "slots",
        "settled",
        "released",
        "waiting",
        "repeats",
        "oldest_waiting",
        "naming",
        "undated",
    )
]
"""A monitor's counts. Predictions are *settled* by their label or by expiry, and waiting labels are *released*.

The first so many settled are `undated`: release 0.1.0 kept no time of them, so theirs is the latest that it can be.
"""
GROUP_FIELDS = [("predictions", "i8"), ("waiting", "i8"), ("orphans", "i8"), ("newest_part", "i8")]
"""A row for each group code. In `newest_part` and `earlier_part` parts count from 1, so that 0 is none."""
PART_FIELDS = [
    *(
        (name, "i8")
        for name in ("group", "version", "earlier_part", "predictions", "pending", "expired", "repeats")
    ),
    ("ready", "i8"),  # whether it can take a prediction; if not, its plugins must be calibrated first
    ("last_row", "i8"),  # how many predictions its group had made after its last
    ("stamp", "f8"),  # the time that it has reached: see `confirmed`
    ("last_stamp", "f8"),  # that of its last prediction
    ("restamped_row", "i8"),  # the oldest pending prediction counts from `restamped` if it is this row
    ("restamped", "f8"),
    *((name, "i8") for name in ("oldest_slot", "newest_slot")),
]


class Tables(NamedTuple):
    """The ledger's arrays, as kernels take them."""

    rules: Array
    limits: Floats
    counters: Array
    groups: Array
    parts: Array
    by_group: Array
    """A hash table of the newest record of each key and group."""
    by_key: Array
    """With groups, a hash table of a record of each key, in the group that had it last."""
    same_key: Array
    """With groups, what leads from there to a record of that key in each other group."""
    links: Array
    """For each record, the way to the earlier ones of its lane."""
    records: Array
    slots: Array
    values: Floats
    features: Array


@scan
def find(
    index: Array, records: Array, first: float, second: float, group: int, by_group: bool
) -> tuple[int, int]:
    """Return the newest record that an index has for this key, or `NONE`, and its place in the index.

    The low bits of an entry are the record's number. The others are bits of its key, so that a search seldom has to
    fetch a record only to find another key there.
    """
    mask = np.uint64(len(index) - 1)
    place = (np.uint64(first) + (mix(np.uint64(group)) if by_group and group else np.uint64(0))) & mask
    while index[place]:
        found = index[place] & mask
        if index[place] == _entry(mask, second, found):
            record = records[found]
            if (
                record["first"] == first
                and record["second"] == second
                and (record["group"] == group or not by_group)
            ):
                return int(np.int64(found)), int(np.int64(place))
        place = (place + np.uint64(1)) & mask
    return NONE, int(np.int64(place))


@scan
def _entry(mask: np.uint64, second: float, found: int) -> np.uint32:
    return np.uint32(np.uint64(second) & ~mask | np.uint64(found))


@scan
def enter(index: Array, records: Array, found: int, by_group: bool) -> int:
    """Make a record the newest of its key in an index, and return the one that was."""
    record = records[found]
    earlier, place = find(index, records, record["first"], record["second"], record["group"], by_group)
    index[place] = _entry(np.uint64(len(index) - 1), record["second"], found)
    return earlier


@scan
def link(part: Any, slots: Array, slot: int) -> None:
    """Add a slot to the end of its part's list."""
    slots[part["newest_slot"]]["next"], slots[slot]["next"], part["newest_slot"] = slot, NONE, slot
    if part["oldest_slot"] == NONE:
        part["oldest_slot"] = slot


@scan
def link_all(parts: Array, slots: Array) -> None:
    for number in range(len(parts)):
        parts[number, 0]["oldest_slot"] = parts[number, 0]["newest_slot"] = NONE
    for slot in range(NONE + 1, len(slots)):
        if slots[slot]["part"] != NO_PART:
            link(parts[slots[slot]["part"], 0], slots, slot)


@scan
def part_of(groups: Array, parts: Array, group: int, version: int) -> int:
    number = groups[group, 0]["newest_part"] - 1
    while number != NO_PART and parts[number, 0]["version"] != version:
        number = parts[number, 0]["earlier_part"] - 1
    return int(number)


@scan
def is_remembered(counters: Any, record: Any) -> bool:
    """Whether a record still counts. The others only await compaction.

    A label that named no group is remembered after its release, for the other groups that may predict its id.
    """
    if record["slot"] != NO_SLOT:
        return bool(record["closed"] == 0 or record["closed"] > max(counters["settled"] - REMEMBERED, 0))
    recent = record["group"] == ANY_GROUP and record["closed"] > counters["released"] - REMEMBERED
    return bool(record["closed"] == 0 or recent)


@scan
def mark_remembered(counters: Array, records: Array, kept: Array) -> None:
    for found in range(len(kept)):
        kept[found] |= is_remembered(counters[0, 0], records[found])


@scan
def settle(counters: Any, part: Any, record: Any, label: float) -> None:
    """Close a prediction, with NaN for its label if it expired."""
    counters["settled"] += 1
    part["pending"] -= 1
    record["closed"], record["label"] = counters["settled"], label


@scan
def release(counters: Any, group: Any, record: Any) -> None:
    """Close a label that was waiting."""
    counters["released"] += 1
    counters["waiting"] -= 1
    group["waiting"] -= 1
    record["closed"] = counters["released"]


@scan
def confirmed(time: float, before: float) -> float:
    """Return the time that rows have reached. A second row must confirm a leap, so one wrong time does no harm."""
    return before if time - before > _LEAP else time


@scan
def advance(rules: Any, counters: Any, part: Any, records: Array, slots: Array, stamp: float) -> None:
    """Move on to a prediction's time."""
    now, latest = confirmed(stamp, part["last_stamp"]), max(stamp, part["last_stamp"])
    part["stamp"], part["last_stamp"] = now, stamp
    expire(counters, part, records, slots, rules["max_pending"], rules["max_age"], now, latest)


@scan
def expire(
    counters: Any,
    part: Any,
    records: Array,
    slots: Array,
    most: int,
    max_age: float,
    now: float,
    latest: float,
) -> None:
    """Give up a part's oldest pending predictions while they are more than `most`, or too old.

    One that has no time, or one far ahead of the `latest`, counts from `now`.
    """
    while part["oldest_slot"] != NONE:
        oldest = slots[part["oldest_slot"]]
        if records[oldest["record"]]["closed"] == 0:
            stamp = part["restamped"] if part["restamped_row"] == oldest["row"] else oldest["stamp"]
            if np.isnan(stamp) or stamp - latest > max_age:
                part["restamped_row"], part["restamped"], stamp = oldest["row"], now, now
            if not (part["pending"] > most or now - stamp > max_age):
                return
            settle(counters, part, records[oldest["record"]], np.nan)
            part["expired"] += 1
        part["oldest_slot"] = oldest["next"]
