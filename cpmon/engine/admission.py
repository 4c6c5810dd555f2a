"""The compiled rules by which events are checked, recognised as repeats and joined by id."""

from typing import Any

import numpy as np

from cpmon.engine import picking
from cpmon.engine.block import ARRIVED_AT, CHANCE, ISSUED_AT, LOGGED
from cpmon.engine.events import (
    FAULT,
    KEY,
    KIND,
    LABEL,
    LABEL_CHANCE,
    LABEL_TIME,
    LONE_LABEL,
    OWN_LABEL,
    PREDICTION,
    TIME,
    VALUES,
    Outcome,
)
from cpmon.engine.jit import Array, Bools, Floats, Ints, scan
from cpmon.engine.keys import digest
from cpmon.engine.pending import SCRATCH
from cpmon.engine.records import (
    MAX_WAITING,
    NO_SLOT,
    REMEMBERED,
    drop_orphan,
    place_of,
    release,
    settle,
    tick,
)

LOWEST, HIGHEST, OPTIONAL, GIVEN = range(4)
"""A field's limits: its range, whether it may be null, and whether a repeat must have the same value."""
LARGEST_FEATURE = 1e30
"""A feature beyond this counts as null."""
_SMALLEST_CHANCE = 1e-30
_DELAY_MEMORY = 200
# numba takes plain numbers as constants, and looks enums up at run time.
ISSUED, JOINED, WAITING, REPEATED, SKIPPED, UNKNOWN_CLASS, TOO_LATE, OTHER_CONTENT, OTHER_LABEL, BAD_FIELD = (
    map(int, Outcome)
)


@scan
def _fault(events: Floats, i: int, limits: Floats) -> int:
    """Return an unacceptable field of an event, or 0."""
    if events[i, FAULT]:
        return int(events[i, FAULT])
    lone, first = events[i, KIND] == LONE_LABEL, events.shape[1]
    # With no early exit and unsigned indices, the loop is vectorised.
    for field in range(np.uint64(LABEL), np.uint64(VALUES if lone else events.shape[1])):
        value = events[i, field]
        fine = (limits[LOWEST, field] <= value) & (value <= limits[HIGHEST, field])
        fine |= (limits[OPTIONAL, field] > 0) & np.isnan(value)
        first = min(first, events.shape[1] if fine else np.int64(field))
    if first < events.shape[1]:
        return int(first)
    return KEY if lone and np.isnan(events[i, KEY]) else 0


@scan
def _content(events: Floats, i: int, limits: Floats) -> np.uint32:
    content = np.uint64(0)
    for field in range(np.uint64(VALUES), np.uint64(events.shape[1])):
        content += digest(events[i, field] if limits[GIVEN, field] else np.nan, field)
    return np.uint32(content)


@scan
def _remembered(book: Any, records: Array, found: int) -> int:
    """Return the record, or -1 if it only awaits compaction."""
    if found < 0 or not records[found]["closed"]:
        return found
    recent = records[found]["closed"] > book["settled"] - REMEMBERED
    return found if recent and records[found]["slot"] != NO_SLOT else -1


@scan
def _outcome(kind: float, label: float, content: np.uint32, found: int, records: Array) -> int:
    """Decide on a sound event, given the record that its id has, or -1."""
    if found < 0:
        return ISSUED if kind == PREDICTION else WAITING
    record = records[found]
    predicted = record["slot"] != NO_SLOT
    if predicted and kind != LONE_LABEL and record["content"] != content:
        return OTHER_CONTENT if kind == PREDICTION else SKIPPED
    if kind == PREDICTION:
        return REPEATED if predicted else ISSUED
    if predicted and not record["closed"]:
        return JOINED
    return TOO_LATE if np.isnan(record["label"]) else REPEATED if record["label"] == label else OTHER_LABEL


@scan
def _keep(events: Floats, i: int, slot: int, values: Floats, features: Array) -> None:
    for j in range(values.shape[1]):
        values[slot, j] = events[i, np.uint64(VALUES + j)]
    for j in range(features.shape[1]):
        value = events[i, np.uint64(VALUES + values.shape[1] + j)]
        features[slot, j] = value if abs(value) <= LARGEST_FEATURE else np.nan


@scan
def _time_delay(book: Any, entry: Any, arrived: float) -> None:
    """Keep running means of how late labels are."""
    book["last_label"] = arrived if np.isnan(book["clock"]) else book["clock"]
    step = 1 / min(book["settled"] - book["expired"], _DELAY_MEMORY)
    book["delay_rows"] += step * (book["predictions"] - entry["row"] - 1 - book["delay_rows"])
    seconds = (book["clock"] if np.isnan(arrived) else arrived) - entry["stamp"]
    if seconds >= 0:
        before = seconds if np.isnan(book["delay_seconds"]) else book["delay_seconds"]
        book["delay_seconds"] = before + step * (seconds - before)


@scan
def recall(
    slot: Ints,
    slots: Array,
    values: Floats,
    features: Array,
    row: Ints,
    outputs: Floats,
    inputs: Array,
    columns: Floats,
) -> None:
    """Fill in what a block's events have from their predictions' slots."""
    for i in range(len(slot)):
        _recall(i, slot[i], slots, values, features, row, outputs, inputs, columns)


@scan
def _recall(
    i: int,
    slot: int,
    slots: Array,
    values: Floats,
    features: Array,
    row: Ints,
    outputs: Floats,
    inputs: Array,
    columns: Floats,
) -> None:
    row[i], columns[i, ISSUED_AT], columns[i, CHANCE] = (
        slots[slot]["row"],
        slots[slot]["time"],
        slots[slot]["chance"],
    )
    for j in range(outputs.shape[1]):
        outputs[i, j] = values[slot, j]
    for j in range(columns.shape[1] - LOGGED):
        columns[i, LOGGED + j] = values[slot, outputs.shape[1] + j]
    for j in range(inputs.shape[1]):
        inputs[i, j] = features[slot, j]


@scan
def admit(
    events: Floats,
    limits: Floats,
    books: Array,
    index: Array,
    records: Array,
    slots: Array,
    values: Floats,
    features: Array,
    fates: Ints,
    is_label: Bools,
    slot_of: Ints,
    row_of: Ints,
    label_of: Floats,
    outputs: Floats,
    inputs: Array,
    columns: Floats,
) -> tuple[int, int, int, bool]:
    """Enter events in the ledger, and write their fates and the block that they make.

    A fate is an `Outcome` and a record, or -1. `books[1]` keeps the counts from before the call. Returns the
    block's length, how many fates need reporting, how many labels wait, and whether any event had a time or chance.
    """
    books[1] = books[0]
    book = books[0]
    made = notable = slot = 0
    detailed = False
    for i in range(len(events)):
        kind, first, label = events[i, KIND], events[i, KEY], events[i, LABEL]
        fault, named = _fault(events, i, limits), not np.isnan(first)
        chance = own_chance = (
            events[i, LABEL_CHANCE] if events[i, LABEL_CHANCE] >= _SMALLEST_CHANCE else np.nan
        )
        place = found = -1
        content = np.uint32(0)
        if fault:
            outcome = SKIPPED if kind == OWN_LABEL else BAD_FIELD + fault
        elif named:
            place = place_of(index, records, first, events[i, KEY + 1])
            found = _remembered(book, records, index[place])
            content = content if kind == LONE_LABEL else _content(events, i, limits)
            outcome = _outcome(kind, label, content, found, records)
        else:
            outcome = ISSUED if kind == PREDICTION else JOINED

        if outcome == ISSUED:
            # A row without an id needs a slot only if its own label comes next.
            slot = book["slots"] if named or not np.isnan(label) else SCRATCH
            label = np.nan
            if found >= 0:
                label, early = records[found]["label"], np.uint32(records[found]["content"]).view(np.float32)
                chance = chance if np.isnan(early) else early
                release(book, records[found])
        if named and outcome in (ISSUED, WAITING):
            found = index[place] = book["records"]
            book["records"] += 1
            record = records[found]
            record["first"], record["second"], record["label"], record["closed"] = (
                first,
                events[i, KEY + 1],
                label,
                0,
            )
            record["slot"] = slot if outcome == ISSUED else NO_SLOT
            record["content"] = content if outcome == ISSUED else np.float32(chance).view(np.uint32)

        if outcome == ISSUED:
            entry, time = slots[slot], events[i, TIME]
            entry["record"], entry["row"], entry["time"], entry["chance"] = (
                found,
                book["predictions"],
                time,
                own_chance,
            )
            entry["stamp"] = book["clock"] if np.isnan(time) or time > book["clock"] else time
            _keep(events, i, slot, values, features)
            book["slots"] += slot != SCRATCH
            book["pending"] += named
            book["predictions"] += 1
            detailed |= not np.isnan(time)
        elif outcome == JOINED and named:
            slot = records[found]["slot"]
        elif outcome == WAITING:
            book["waiting"] += 1
            if book["waiting"] > MAX_WAITING:
                drop_orphan(book, records)

        arrived = events[i, TIME if outcome == ISSUED else LABEL_TIME]
        joined = outcome <= JOINED and not np.isnan(label)
        if joined and named:
            settle(book, records[found], label)
            _time_delay(book, slots[slot], arrived)
        for step in range(0 if outcome == ISSUED else 1, 2 if joined else 1):
            if step and not np.isnan(chance):
                slots[slot]["chance"] = chance
            is_label[made], slot_of[made], label_of[made] = step == 1, slot, label if step else np.nan
            _recall(made, slot, slots, values, features, row_of, outputs, inputs, columns)
            columns[made, ARRIVED_AT] = arrived
            # Where the monitor only audits, the served upper bound, or set, stands for the output.
            value = (
                picking.output(outputs, made)
                if outputs.shape[1]
                else columns[made, LOGGED + 1 - book["classify"]]
            )
            if not np.isnan(columns[made, CHANCE]):
                detailed = True
            elif np.isfinite(value):
                columns[made, CHANCE] = picking.note(book, value, row_of[made], step == 1)
            made += 1
        if outcome == ISSUED and (
            book["pending"] > book["max_pending"] or not np.isnan(slots[slot]["stamp"])
        ):
            tick(book, records, slots, slots[slot]["stamp"])

        if book["classify"] and label < 0 and outcome in (WAITING, JOINED):
            outcome = UNKNOWN_CLASS
        book["repeats"] += (outcome == REPEATED) & (kind != OWN_LABEL)
        notable += outcome >= UNKNOWN_CLASS
        fates[i, 0], fates[i, 1] = outcome, found
    return made, notable, book["waiting"], detailed


@scan
def answer(events: Floats, fates: Ints, issued: Floats, kept: Floats, answers: Floats) -> int:
    """Keep the answers just issued, write one for every prediction event, NaN for a bad row, and count them."""
    count = fresh = 0
    for i in range(len(events)):
        if events[i, KIND] != PREDICTION:
            continue
        outcome, record = fates[i, 0], fates[i, 1]
        for j in range(kept.shape[1]):
            if outcome == ISSUED:
                answers[count, j] = issued[fresh, j]
                if record >= 0:
                    kept[record, j] = issued[fresh, j]
            else:
                answers[count, j] = kept[record, j] if outcome == REPEATED else np.nan
        fresh += outcome == ISSUED
        count += 1
    return count
