"""The compiled rules by which events are checked, recognised as repeats and joined by id.

Records and slots are handed out in arrival order and only ever marked as closed. So the oldest open one is
found by a cursor, and a call is undone by setting counters back.
"""

from typing import Any

import numpy as np

from cpmon.engine.block import ARRIVED_AT, ISSUED_AT, LOGGED
from cpmon.engine.events import (
    FAULT,
    KEY,
    KIND,
    LABEL,
    LABEL_TIME,
    LONE_LABEL,
    PREDICTION,
    TIME,
    VALUES,
    Outcome,
)
from cpmon.engine.jit import Array, Floats, Ints, inline, kernel
from cpmon.engine.keys import mix
from cpmon.engine.pending import SCRATCH

REMEMBERED = 100_000
"""Repeats are recognised among this many settled predictions."""
MAX_WAITING = 100_000
"""Past this many labels without a prediction, the oldest is given up as an orphan."""
NO_SLOT = -1
LARGEST_FEATURE = 1e30

RECORD = np.dtype(
    [
        ("first", "f8"),  # the key
        ("second", "f8"),
        ("content", "u8"),  # a digest of the prediction's values
        ("label", "f8"),
        ("slot", "i8"),  # NO_SLOT for a label that came first
        ("closed", "i8"),  # 0 while open, then its number among the closed records of its sort
    ]
)
SLOT = np.dtype([("record", "i8"), ("row", "i8"), ("time", "f8")])
_COUNTS = "records slots predictions pending settled expired waiting released orphans repeats"
BOOK = np.dtype(
    [(name, "i8") for name in (*_COUNTS.split(), "oldest_slot", "oldest_waiting", "outputs", "max_pending")]
    + [("max_age", "f8"), ("classify", "?")],
    align=True,
)


@inline
def _place(index: Array, records: Array, first: float, second: float) -> int:
    """Find where the index holds this key, or else the empty place where it belongs."""
    mask = len(index) - 1
    place = np.int64(first) & mask
    while index[place] >= 0:
        record = records[index[place]]
        if record["first"] == first and record["second"] == second:
            break
        place = (place + 1) & mask
    return int(place)


@kernel
def build_index(records: Array, count: int, size: int) -> Array:
    """Index the first `count` records in a hash table of `size`, a power of two. Of equal keys the last wins."""
    index = np.empty(size, np.int32)
    index[:] = -1
    for i in range(count):
        index[_place(index, records, records[i]["first"], records[i]["second"])] = i
    return index


@inline
def _inspect(events: Floats, i: int, limits: Floats) -> tuple[int, np.uint64]:
    """Return the first unacceptable field of a row, or 0, and a digest of its values."""
    fault, content = int(events[i, FAULT]), np.uint64(0)
    for field in range(VALUES, events.shape[1]):
        value = events[i, field]
        low, high, optional = limits[field, 0], limits[field, 1], limits[field, 2]
        if fault == 0 and not (low <= value <= high or (optional and np.isnan(value))):
            fault = field
        bits = np.uint64(1) if np.isnan(value) else np.float64(value + 0.0).view(np.uint64)
        content += mix(bits + np.uint64(field))
        content = (content << np.uint64(7)) | (content >> np.uint64(57))
    if fault == 0 and np.isinf(events[i, LABEL]):
        fault = LABEL
    return fault, content


@inline
def _settle(book: Any, record: Any, label: float) -> None:
    book["settled"] += 1
    book["pending"] -= 1
    record["closed"], record["label"] = book["settled"], label


@inline
def _release(book: Any, record: Any) -> None:
    book["released"] += 1
    book["waiting"] -= 1
    record["closed"] = book["released"]


@kernel
def _expire(book: Any, records: Array, slots: Array, now: float) -> None:
    """Give up the oldest pending predictions while they are too old or too many."""
    while book["oldest_slot"] < book["slots"]:
        oldest = slots[book["oldest_slot"]]
        if oldest["record"] >= 0 and records[oldest["record"]]["closed"] == 0:
            if not (book["pending"] > book["max_pending"] or now - oldest["time"] > book["max_age"]):
                return
            _settle(book, records[oldest["record"]], np.nan)
            book["expired"] += 1
        book["oldest_slot"] += 1


@kernel
def _drop_orphan(book: Any, records: Array) -> None:
    while records[book["oldest_waiting"]]["slot"] != NO_SLOT or records[book["oldest_waiting"]]["closed"]:
        book["oldest_waiting"] += 1
    _release(book, records[book["oldest_waiting"]])
    book["orphans"] += 1


@kernel
def admit(
    events: Floats,
    limits: Floats,
    books: Array,
    index: Array,
    records: Array,
    slots: Array,
    values: Floats,
    features: Array,
) -> tuple[Ints, int, Array, Ints, Ints, Floats, Floats, Array, Floats]:
    """Enter events in the ledger, and return their fates, how many need reporting, and the block they make.

    A fate is an `Outcome` and a record, or -1. `books[1]` keeps the counts from before the call.
    """
    books[1] = books[0]
    book = books[0]
    fates = np.empty((len(events), 2), np.int64)
    # A prediction whose label was waiting makes two events of one.
    most = len(events) + min(len(events), book["waiting"])
    is_label, slot_of, row_of = np.empty(most, np.bool_), np.empty(most, np.int64), np.empty(most, np.int64)
    label_of, outputs = np.empty(most), np.empty((most, book["outputs"]))
    inputs = np.empty((most, features.shape[1]), np.float32)
    columns = np.empty((most, LOGGED + values.shape[1] - book["outputs"]))
    made = notable = slot = 0

    for i in range(len(events)):
        kind, first, second = events[i, KIND], events[i, KEY], events[i, KEY + 1]
        label, named = events[i, LABEL], not np.isnan(first)
        if kind == LONE_LABEL:
            fault, content = LABEL if np.isinf(label) else int(events[i, FAULT]), np.uint64(0)
            fault = fault if named else KEY
        else:
            fault, content = _inspect(events, i, limits)

        place = found = -1
        if named and not fault:
            place = _place(index, records, first, second)
            found = index[place]
        if found >= 0 and records[found]["closed"]:
            forgotten = records[found]["closed"] <= book["settled"] - REMEMBERED
            found = -1 if forgotten or records[found]["slot"] == NO_SLOT else found
        known = found >= 0 and records[found]["slot"] != NO_SLOT

        if (
            kind != PREDICTION
            and kind != LONE_LABEL
            and (fault or (known and records[found]["content"] != content))
        ):
            outcome = Outcome.SKIPPED.value
        elif fault:
            outcome = Outcome.BAD_FIELD.value + fault
        elif kind == PREDICTION and known:
            same = records[found]["content"] == content
            outcome = Outcome.REPEATED.value if same else Outcome.OTHER_CONTENT.value
        elif kind == PREDICTION:
            outcome, label = Outcome.ISSUED.value, np.nan
            if found >= 0:
                label = records[found]["label"]
                _release(book, records[found])
        elif not named or (known and not records[found]["closed"]):
            outcome = Outcome.JOINED.value
        elif found < 0:
            outcome = Outcome.WAITING.value
        elif np.isnan(records[found]["label"]):
            outcome = Outcome.TOO_LATE.value
        else:
            outcome = (
                Outcome.REPEATED.value if records[found]["label"] == label else Outcome.OTHER_LABEL.value
            )

        issued, waits = outcome == Outcome.ISSUED.value, outcome == Outcome.WAITING.value
        if named and (issued or waits):
            found = index[place] = book["records"]
            book["records"] += 1
            record = records[found]
            record["first"], record["second"], record["content"] = first, second, content
            record["label"], record["slot"], record["closed"] = label, book["slots"] if issued else NO_SLOT, 0
        if waits:
            book["waiting"] += 1
            if book["waiting"] > MAX_WAITING:
                _drop_orphan(book, records)
        if issued:
            # A row without an id needs a slot only if its own label comes next.
            slot = book["slots"] if named or not np.isnan(events[i, LABEL]) else SCRATCH
            book["slots"] += slot != SCRATCH
            book["pending"] += named
            slots[slot]["record"], slots[slot]["row"] = found, book["predictions"]
            slots[slot]["time"] = events[i, TIME]
            book["predictions"] += 1
            for j in range(values.shape[1]):
                values[slot, j] = events[i, VALUES + j]
            for j in range(features.shape[1]):
                value = events[i, VALUES + values.shape[1] + j]
                features[slot, j] = value if abs(value) <= LARGEST_FEATURE else np.nan
        elif outcome == Outcome.JOINED.value and named:
            slot = records[found]["slot"]

        joined = (issued or outcome == Outcome.JOINED.value) and not np.isnan(label)
        if joined and named:
            _settle(book, records[found], label)
        for step in range(0 if issued else 1, 2 if joined else 1):
            is_label[made], slot_of[made], row_of[made] = step == 1, slot, slots[slot]["row"]
            label_of[made] = label if step else np.nan
            columns[made, ISSUED_AT] = slots[slot]["time"]
            columns[made, ARRIVED_AT] = events[i, TIME if issued else LABEL_TIME]
            for j in range(outputs.shape[1]):
                outputs[made, j] = values[slot, j]
            for j in range(LOGGED, columns.shape[1]):
                columns[made, j] = values[slot, outputs.shape[1] + j - LOGGED]
            for j in range(inputs.shape[1]):
                inputs[made, j] = features[slot, j]
            made += 1
        if issued and (book["pending"] > book["max_pending"] or events[i, TIME] == events[i, TIME]):
            _expire(book, records, slots, events[i, TIME])

        if book["classify"] and label < 0 and (waits or outcome == Outcome.JOINED.value):
            outcome = Outcome.UNKNOWN_CLASS.value
        book["repeats"] += outcome == Outcome.REPEATED.value
        notable += outcome >= Outcome.UNKNOWN_CLASS.value
        fates[i, 0], fates[i, 1] = outcome, found

    return (
        fates,
        notable,
        is_label[:made],
        slot_of[:made],
        row_of[:made],
        label_of[:made],
        outputs[:made],
        inputs[:made],
        columns[:made],
    )


@kernel
def answer(events: Floats, fates: Ints, issued: Floats, kept: Floats) -> Floats:
    """Keep the answers just issued, and return one for every prediction event: NaN for a bad row."""
    answers = np.empty((len(events), kept.shape[1]))
    count = fresh = 0
    for i in range(len(events)):
        if events[i, KIND] != PREDICTION:
            continue
        outcome, record = fates[i, 0], fates[i, 1]
        for j in range(kept.shape[1]):
            if outcome == Outcome.ISSUED.value:
                answers[count, j] = issued[fresh, j]
                if record >= 0:
                    kept[record, j] = issued[fresh, j]
            else:
                answers[count, j] = kept[record, j] if outcome == Outcome.REPEATED.value else np.nan
        fresh += outcome == Outcome.ISSUED.value
        count += 1
    return answers[:count]
