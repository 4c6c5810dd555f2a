"""The compiled rules by which events are checked, recognised as repeats and joined by id."""

from typing import Any, NamedTuple

import numpy as np

from cpmon.engine.events import (
    FAULT,
    GROUP,
    KEY,
    KIND,
    LABEL,
    LABEL_PROPENSITY,
    LABEL_TIME,
    LONE_LABEL,
    NO_ROOM,
    OWN_LABEL,
    PREDICTION,
    TIME,
    VALUES,
    VERSION,
    Outcome,
)
from cpmon.engine.jit import Array, Floats, Ints, inline, kernel, scan
from cpmon.engine.keys import digest
from cpmon.engine.records import (
    ANONYMOUS,
    ANY_GROUP,
    MAX_WAITING,
    NO_PART,
    NO_SLOT,
    NONE,
    Tables,
    advance,
    enter,
    find,
    is_remembered,
    link,
    part_of,
    release,
    settle,
)
from cpmon.engine.tables import edit

LOWEST, HIGHEST, OPTIONAL, GIVEN = range(4)
"""A field's limits: its range, whether it may be null, and whether a repeat must have the same value."""
LARGEST_FEATURE = 1e30
"""A feature beyond this counts as null."""
SMALLEST_PROPENSITY = 1e-30
_OUT_OF_USE = 1000
"""A version can make way for a new one once its group has made so many predictions without it."""
_STOP = -1
# numba takes plain numbers as constants, and looks enums up at run time.
ISSUED, JOINED, WAITING, REPEATED, SKIPPED, UNKNOWN_CLASS, TOO_LATE, OTHER_CONTENT, OTHER_LABEL, BAD_FIELD = (
    map(int, Outcome)
)

ENTRY = np.dtype(
    [
        ("slot", "i4"),
        ("part", "i4"),
        ("label", "f8"),  # NaN at a prediction
        ("arrived", "f8"),
        ("propensity", "f4"),
    ],
    align=True,
)
"""A prediction that the ledger has accepted, or a label that it has joined to one."""


class Admitted(NamedTuple):
    """Where `admit` writes."""

    outcomes: Ints
    """An `Outcome` for each event."""
    records: Ints
    """For each prediction, the record that holds its answer, or `NONE` for a row that was set aside."""
    entries: Array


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


@kernel
def inspect(events: Floats, limits: Floats) -> tuple[Ints, Ints]:
    """Return each row's unacceptable field, or 0, and a digest of its values. Nothing is entered."""
    faults, contents = np.empty(len(events), np.int64), np.empty(len(events), np.int64)
    for i in range(len(events)):
        faults[i], contents[i] = _fault(events, i, limits), _content(events, i, limits)
    return faults, contents


@scan
def _code(field: float) -> int:
    return int(field) if field > 0 else NONE


@scan
def _write(entry: Any, slot: int, part: int, label: float, arrived: float, propensity: float) -> None:
    entry["slot"], entry["part"], entry["label"] = slot, part, label
    entry["arrived"], entry["propensity"] = arrived, propensity


@inline
def _new_record(tables: Tables, events: Floats, i: int, group: int) -> int:
    """Hand out a record for event i, and enter it in the indexes if it has an id."""
    counters = tables.counters[0, 0]
    found = counters["records"]
    counters["records"] += 1
    record = tables.records[found]
    record["first"], record["second"], record["group"] = events[i, KEY], events[i, KEY + 1], group
    record["version"], record["label"], record["propensity"] = _code(events[i, VERSION]), np.nan, np.nan
    record["slot"], record["content"], record["closed"], record["earlier"] = NO_SLOT, 0, ANONYMOUS, NONE
    if not np.isnan(events[i, KEY]):
        record["closed"], record["earlier"] = 0, enter(tables.by_group, tables.records, found, True)
        if tables.rules[0]["grouped"]:
            tables.same_key[found] = enter(tables.by_key, tables.records, found, False)
    return int(found)


@scan
def _has_room(groups: Array, parts: Array, group: int, most: int) -> bool:
    """Whether a group can take a new version: below the cap, or if one of the others is out of use."""
    number, versions, longest_rest = groups[group, 0]["newest_part"] - 1, 0, 0
    while number != NO_PART:
        part = parts[number, 0]
        if part["version"] != NONE:
            versions += 1
            longest_rest = max(longest_rest, groups[group, 0]["predictions"] - part["last_row"])
        number = part["earlier_part"] - 1
    return versions < most or longest_rest >= _OUT_OF_USE


@scan
def _search(counters: Any, records: Array, found: int, version: int) -> tuple[int, int]:
    """Among the records of one key and group, return this version's prediction and one that knows the label."""
    own = labelled = NONE
    while found != NONE:
        record = records[found]
        if is_remembered(counters, record):
            own = found if record["slot"] != NO_SLOT and record["version"] == version else own
            labelled = labelled if np.isnan(record["label"]) else found
        found = record["earlier"]
    return own, labelled


@inline
def _predict(
    tables: Tables, events: Floats, i: int, call: int, clock: float, entries: Array, made: int
) -> tuple[int, int, int]:
    """Enter a sound prediction. Returns its outcome, its record, and how many entries there are now."""
    rules, counters, records, slots = tables.rules[0], tables.counters[0, 0], tables.records, tables.slots
    group, version, first = _code(events[i, GROUP]), _code(events[i, VERSION]), events[i, KEY]
    number = part_of(tables.groups, tables.parts, group, version)
    named, labelled, content = not np.isnan(first), NONE, np.uint32(0)
    if named:
        newest = find(tables.by_group, records, first, events[i, KEY + 1], group, True)[0]
        own, labelled = _search(counters, records, newest, version)
        content = _content(events, i, tables.limits)
        if own != NONE:
            return (
                (REPEATED, own, made) if records[own]["content"] == content else (OTHER_CONTENT, NONE, made)
            )
        if labelled == NONE and rules["grouped"]:
            newest = find(tables.by_group, records, first, events[i, KEY + 1], ANY_GROUP, True)[0]
            labelled = _search(counters, records, newest, version)[1]
    if (
        number == NO_PART
        and version != NONE
        and not _has_room(tables.groups, tables.parts, group, rules["max_versions"])
    ):
        return BAD_FIELD + NO_ROOM, NONE, made
    if number == NO_PART or not tables.parts[number, 0]["ready"]:
        return _STOP, NONE, made

    part, totals = edit(tables.parts, number, call), edit(tables.groups, group, call)
    found, slot, time = _new_record(tables, events, i, group), counters["slots"], events[i, TIME]
    record, kept, propensity = records[found], slots[slot], events[i, LABEL_PROPENSITY]
    record["slot"], record["content"] = slot, content
    kept["record"], kept["row"], kept["time"], kept["part"] = found, part["predictions"], time, NO_PART
    kept["stamp"] = clock if np.isnan(time) or time > clock else time
    kept["propensity"] = propensity if propensity >= SMALLEST_PROPENSITY else np.nan
    if named or not np.isnan(events[i, LABEL]):
        kept["part"] = number
        link(part, slots, slot)
    values, features = tables.values, tables.features
    for j in range(values.shape[1]):
        values[slot, j] = events[i, np.uint64(VALUES + j)]
    for j in range(features.shape[1]):
        value = events[i, np.uint64(VALUES + values.shape[1] + j)]
        features[slot, j] = value if abs(value) <= LARGEST_FEATURE else np.nan

    _write(entries[made], slot, number, np.nan, time, kept["propensity"])
    kept["position"] = totals["predictions"]
    counters["slots"] += 1
    totals["predictions"] += 1
    part["predictions"] += 1
    part["pending"] += named
    part["last_row"] = totals["predictions"]
    if labelled != NONE:
        known = records[labelled]
        if known["closed"] == 0:
            release(counters, edit(tables.groups, max(known["group"], NONE), call), known)
        settle(counters, part, record, known["label"])
        record["propensity"] = known["propensity"]
        propensity = kept["propensity"] if np.isnan(known["propensity"]) else known["propensity"]
        _write(entries[made + 1], slot, number, known["label"], time, propensity)
    if part["pending"] > rules["max_pending"] or not np.isnan(kept["stamp"]):
        advance(rules, counters, part, records, slots, kept["stamp"])
    return ISSUED, found, made + 1 + (labelled != NONE)


@scan
def _again(record: Any, label: float) -> int:
    """Return the outcome of a label whose id has been settled, or has a label that waits."""
    return TOO_LATE if np.isnan(record["label"]) else REPEATED if record["label"] == label else OTHER_LABEL


@inline
def _label(
    tables: Tables, events: Floats, i: int, call: int, entries: Array, made: int
) -> tuple[int, int, int]:
    """Join a sound label to every pending prediction of its id, in its group or, if it names none, in any.

    Returns its outcome, a record that it met, and how many entries there are now.
    """
    counters, records, slots = tables.counters[0, 0], tables.records, tables.slots
    group, first = _code(events[i, GROUP]), events[i, KEY]
    second, label = events[i, KEY + 1], events[i, LABEL]
    own, propensity = events[i, KIND] == OWN_LABEL, events[i, LABEL_PROPENSITY]
    propensity = propensity if propensity >= SMALLEST_PROPENSITY else np.nan
    anywhere = tables.rules[0]["grouped"] > 0 and group == NONE and not own
    group, index = (ANY_GROUP, tables.by_key) if anywhere else (group, tables.by_group)
    version = _code(events[i, VERSION])
    refused = own and part_of(tables.groups, tables.parts, group, version) == NO_PART
    outcome, met = WAITING, NONE
    if np.isnan(first):
        # It came in the row of the prediction just before it.
        found = NONE if refused else counters["records"] - 1
    else:
        found = find(index, records, first, second, group, not anywhere)[0]
        mine = _search(counters, records, found, version)[0] if own else NONE
        if mine != NONE and records[mine]["content"] != _content(events, i, tables.limits):
            return SKIPPED, NONE, made

    while found != NONE:
        record = records[found]
        if record["slot"] != NO_SLOT and record["closed"] <= 0:
            kept = slots[record["slot"]]
            outcome, record["label"], record["propensity"] = JOINED, label, propensity
            if record["closed"] == 0:
                settle(counters, edit(tables.parts, kept["part"], call), record, label)
            given = kept["propensity"] if np.isnan(propensity) else propensity
            _write(entries[made], record["slot"], kept["part"], label, events[i, LABEL_TIME], given)
            made += 1
        elif outcome in (WAITING, TOO_LATE) and is_remembered(counters, record):
            # A label that waits for one group does not stand for the others.
            elsewhere = record["slot"] == NO_SLOT and record["group"] != group
            outcome, met = (outcome, met) if elsewhere else (_again(record, label), found)
        found = np.int64(tables.same_key[found]) if anywhere else record["earlier"]

    if outcome == WAITING and tables.rules[0]["grouped"] and not (anywhere or refused):
        met = _search(counters, records, find(index, records, first, second, ANY_GROUP, True)[0], version)[1]
        outcome = WAITING if met == NONE else _again(records[met], label)
    if outcome == WAITING and refused:
        outcome = SKIPPED
    elif outcome == WAITING:
        record = records[_new_record(tables, events, i, group)]
        record["label"], record["propensity"] = label, propensity
        edit(tables.groups, max(group, NONE), call)["waiting"] += 1
        counters["waiting"] += 1
        if counters["waiting"] > MAX_WAITING:
            _drop_orphan(counters, tables.groups, records, call)
    return outcome, met, made


@scan
def _drop_orphan(counters: Any, groups: Array, records: Array, call: int) -> None:
    while (
        records[counters["oldest_waiting"]]["slot"] != NO_SLOT
        or records[counters["oldest_waiting"]]["closed"]
    ):
        counters["oldest_waiting"] += 1
    oldest = records[counters["oldest_waiting"]]
    group = edit(groups, max(oldest["group"], NONE), call)
    release(counters, group, oldest)
    group["orphans"] += 1


@scan
def _count_repeat(counters: Any, groups: Array, parts: Array, record: Any, call: int) -> None:
    counters["repeats"] += 1
    number = part_of(groups, parts, max(record["group"], NONE), record["version"])
    if number != NO_PART:
        edit(parts, number, call)["repeats"] += 1


@scan
def admit(
    tables: Tables, events: Floats, start: int, answered: int, call: int, clock: float, out: Admitted
) -> tuple[int, int, int, int]:
    """Enter the events from `start` on, after `answered` predictions. It stops at a prediction whose part is not ready.

    Returns where it stopped, how many predictions came before that, how many entries it made, and how many of
    the outcomes need reporting.
    """
    counters, made, notable = edit(tables.counters, 0, call), 0, 0
    for i in range(start, len(events)):
        kind, fault, found = events[i, KIND], _fault(events, i, tables.limits), NONE
        if fault:
            outcome = SKIPPED if kind == OWN_LABEL else BAD_FIELD + fault
        elif kind == PREDICTION:
            outcome, found, made = _predict(tables, events, i, call, clock, out.entries, made)
        else:
            outcome, found, made = _label(tables, events, i, call, out.entries, made)
        if outcome == _STOP:
            return i, answered, made, notable

        if kind == PREDICTION:
            out.records[answered] = found
            answered += 1
        if outcome == REPEATED and kind != OWN_LABEL:
            _count_repeat(counters, tables.groups, tables.parts, tables.records[found], call)
        if tables.rules[0]["classify"] and events[i, LABEL] < 0 and outcome in (WAITING, JOINED):
            outcome = UNKNOWN_CLASS
        out.outcomes[i] = outcome
        notable += outcome >= UNKNOWN_CLASS
    return len(events), answered, made, notable
