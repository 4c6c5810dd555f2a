"""The compiled rules by which events are set aside, recognised as repeats, or joined by id."""

from typing import Any, NamedTuple

import numpy as np

from cpmon.engine import lanes, pairing
from cpmon.engine.events import (
    GROUP,
    KEY,
    KIND,
    KNOWN_AT,
    LABEL,
    LABEL_PROPENSITY,
    LABEL_TIME,
    NO_ROOM,
    OWN_LABEL,
    PREDICTION,
    TIME,
    VALUES,
    VERSION,
    Outcome,
)
from cpmon.engine.inspection import content_of, fault_of
from cpmon.engine.jit import Array, Floats, Ints, inline, scan
from cpmon.engine.records import (
    ANONYMOUS,
    ANY_GROUP,
    IDLE_SECONDS,
    MAX_WAITING,
    NO_PART,
    NO_SLOT,
    NONE,
    Tables,
    advance,
    find,
    link,
    part_of,
    release,
    settle,
)
from cpmon.engine.tables import edit

LARGEST_FEATURE = 1e30
"""A feature beyond this counts as null."""
SMALLEST_PROPENSITY = 1e-30
_OUT_OF_USE = 1000
"""A version can make way for a new one once its group has made so many predictions without it."""
_STOP = -1
# numba takes plain numbers as constants, and looks enums up at run time.
ISSUED, JOINED, WAITING, REPEATED, SKIPPED, UNKNOWN_CLASS, TOO_LATE = map(int, list(Outcome)[:7])
OTHER_CONTENT, OTHER_LABEL, AMBIGUOUS, BAD_FIELD = map(int, list(Outcome)[7:])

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
def _code(field: float) -> int:
    return int(field) if field > 0 else NONE


@scan
def _write(entry: Any, slot: int, part: int, label: float, arrived: float, propensity: float) -> None:
    entry["slot"], entry["part"], entry["label"] = slot, part, label
    entry["arrived"], entry["propensity"] = arrived, propensity


@inline
def _new_record(tables: Tables, events: Floats, i: int, group: int, slot: int) -> int:
    """Hand out a record for event i, and enter it in the indexes if it has an id."""
    counters = tables.counters[0, 0]
    found = counters["records"]
    counters["records"] += 1
    record = tables.records[found]
    record["first"], record["second"], record["group"] = events[i, KEY], events[i, KEY + 1], group
    record["version"], record["label"], record["propensity"] = _code(events[i, VERSION]), np.nan, np.nan
    record["slot"], record["content"], record["closed"], record["earlier"] = slot, 0, ANONYMOUS, NONE
    record["time"] = events[i, TIME]
    if not np.isnan(events[i, KEY]):
        record["closed"] = 0
        lanes.add(tables, found)
    return int(found)


@scan
def _has_room(groups: Array, parts: Array, group: int, most: int) -> bool:
    """Whether a group can take a new version: below the cap, or if one of the others is out of use."""
    number, versions, longest_rest = groups[group, 0]["newest_part"] - 1, 0, 0
    earliest, latest = np.inf, -np.inf
    while number != NO_PART:
        part = parts[number, 0]
        if part["version"] != NONE:
            versions += 1
            earliest, latest = np.fmin(earliest, part["stamp"]), np.fmax(latest, part["stamp"])
            longest_rest = max(longest_rest, groups[group, 0]["predictions"] - part["last_row"])
        number = part["earlier_part"] - 1
    return versions < most or longest_rest >= _OUT_OF_USE or latest - earliest >= IDLE_SECONDS


@scan
def _heads(tables: Tables, events: Floats, i: int, group: int) -> int:
    """Return the first of the lanes that the id of event i has in a group."""
    return find(tables.by_group, tables.records, events[i, KEY], events[i, KEY + 1], group, True)[0]


@scan
def _time(tables: Tables, time: float) -> float:
    """Return a time that tells the predictions of an id apart."""
    return np.nan if tables.rules[0]["ids_come_once"] else time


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
        ways, heads, when = (
            lanes.lanes_of(tables),
            _heads(tables, events, i, group),
            _time(tables, events[i, TIME]),
        )
        content, own, is_first = content_of(events, i, tables.limits), NONE, True
        if heads != NONE:
            own = lanes.head_of(records, heads, False, version)
            found = pairing.first_of(ways, own, when)
            if found != NONE:
                same = records[found]["content"] == content
                return (REPEATED, found, made) if same else (OTHER_CONTENT, NONE, made)
            labelled, is_first = pairing.label_for(ways, heads, own, when, True)
        if labelled == NONE and rules["grouped"]:
            labelled = pairing.label_for(ways, _heads(tables, events, i, ANY_GROUP), own, when, is_first)[0]
    if (
        number == NO_PART
        and version != NONE
        and not _has_room(tables.groups, tables.parts, group, rules["max_versions"])
    ):
        return BAD_FIELD + NO_ROOM, NONE, made
    if number == NO_PART or not tables.parts[number, 0]["ready"]:
        return _STOP, NONE, made

    part, totals = edit(tables.parts, number, call), edit(tables.groups, group, call)
    slot, time = counters["slots"], events[i, TIME]
    found = _new_record(tables, events, i, group, slot)
    record, kept, propensity = records[found], slots[slot], events[i, LABEL_PROPENSITY]
    record["content"] = content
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
            counters["naming"] += known["time"] == time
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


@scan
def _propensity(events: Floats, i: int) -> float:
    return events[i, LABEL_PROPENSITY] if events[i, LABEL_PROPENSITY] >= SMALLEST_PROPENSITY else np.nan


@scan
def _join(tables: Tables, events: Floats, i: int, call: int, found: int, entry: Any) -> None:
    """Give the label of event i to a prediction that has none."""
    record, label, propensity = tables.records[found], events[i, LABEL], _propensity(events, i)
    kept = tables.slots[record["slot"]]
    record["label"], record["propensity"] = label, propensity
    if record["closed"] == 0:
        settle(tables.counters[0, 0], edit(tables.parts, kept["part"], call), record, label)
    given = kept["propensity"] if np.isnan(propensity) else propensity
    _write(entry, record["slot"], kept["part"], label, events[i, LABEL_TIME], given)


@scan
def _label_in(
    tables: Tables, events: Floats, i: int, call: int, heads: int, entries: Array, made: int
) -> tuple[int, int, int]:
    """As `_label`, among the lanes of one group. A label that has no prediction there is `WAITING`."""
    ways, records, name = lanes.lanes_of(tables), tables.records, _time(tables, events[i, TIME])
    own, found, lane = events[i, KIND] == OWN_LABEL, NONE, NONE
    if own:
        lane = lanes.head_of(records, heads, False, _code(events[i, VERSION]))
        found = pairing.first_of(ways, lane, name)
    if found == NONE:
        known_at = name if own else np.fmin(np.fmin(name, events[i, LABEL_TIME]), events[i, KNOWN_AT])
        outcome, found, lane = pairing.prediction_for(ways, heads, name, _time(tables, known_at))
        if outcome != JOINED:
            return outcome, NONE, made
    elif records[found]["content"] != content_of(events, i, tables.limits):
        return SKIPPED, NONE, made
    elif records[found]["time"] > name and records[found]["closed"] == 0:
        return AMBIGUOUS, NONE, made

    time, labelled = _time(tables, records[found]["time"]), not np.isnan(records[found]["label"])
    outcome, met, head = TOO_LATE, found, heads
    while head != NONE:
        each = found if head == lane else NONE
        if head != lane and records[head]["slot"] != NO_SLOT:
            each = lanes.partner(ways, head, lane, time, labelled)
        if each != NONE and records[each]["closed"] == 0:
            _join(tables, events, i, call, each, entries[made])
            outcome, made = JOINED, made + 1
        elif each != NONE and outcome == TOO_LATE:
            outcome, met = _again(records[each], events[i, LABEL]), each
        head = records[head]["earlier"]
    if outcome == JOINED and not (own or np.isnan(name)):
        tables.counters[0, 0]["naming"] += 1 if name == time else -1
    return outcome, met, made


@scan
def _waiting_in(tables: Tables, events: Floats, i: int, group: int) -> int:
    """Return the waiting label that event i comes after, unless it names a later prediction."""
    head = lanes.head_of(tables.records, _heads(tables, events, i, group), True, NONE)
    return pairing.first_of(lanes.lanes_of(tables), head, _time(tables, events[i, TIME]))


@inline
def _label(
    tables: Tables, events: Floats, i: int, call: int, entries: Array, made: int
) -> tuple[int, int, int]:
    """Join a sound label to its prediction by each version, in its group or, if it names none, in any.

    Returns its outcome, a record that it met, and how many entries there are now.
    """
    counters, records, grouped = tables.counters[0, 0], tables.records, tables.rules[0]["grouped"] > 0
    group, own = _code(events[i, GROUP]), events[i, KIND] == OWN_LABEL
    refused = own and part_of(tables.groups, tables.parts, group, _code(events[i, VERSION])) == NO_PART
    if np.isnan(events[i, KEY]):
        if refused:
            return SKIPPED, NONE, made
        # It came in the row of the prediction just before it.
        _join(tables, events, i, call, counters["records"] - 1, entries[made])
        return JOINED, NONE, made + 1

    anywhere, outcome, met = grouped and group == NONE and not own, WAITING, NONE
    each = (
        find(tables.by_key, records, events[i, KEY], events[i, KEY + 1], NONE, False)[0] if anywhere else NONE
    )
    while each != NONE or not anywhere:
        heads = _heads(tables, events, i, records[each]["group"] if anywhere else group)
        here, found, made = _label_in(tables, events, i, call, heads, entries, made)
        if _rank(here) > _rank(outcome):
            outcome, met = here, found
        if not anywhere:
            break
        each = int(np.int64(tables.same_key[each]))
    if outcome != WAITING or refused:
        return SKIPPED if outcome == WAITING else outcome, met, made

    # A label that waits for one group does not stand for the others.
    met = NONE if anywhere else _waiting_in(tables, events, i, group)
    met = _waiting_in(tables, events, i, ANY_GROUP) if met == NONE and grouped else met
    if met != NONE:
        return _again(records[met], events[i, LABEL]), met, made
    record = records[_new_record(tables, events, i, ANY_GROUP if anywhere else group, NO_SLOT)]
    record["label"], record["propensity"] = events[i, LABEL], _propensity(events, i)
    edit(tables.groups, group, call)["waiting"] += 1
    counters["waiting"] += 1
    if counters["waiting"] > MAX_WAITING:
        _drop_orphan(counters, tables.groups, records, call)
    return WAITING, NONE, made


@scan
def _rank(outcome: int) -> int:
    """Where a label fares differently in several groups, the outcome of the highest rank is reported."""
    return (
        (outcome != WAITING)
        + (outcome not in (WAITING, TOO_LATE))
        + (outcome == JOINED)
        + 2 * (outcome == AMBIGUOUS)
    )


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
        kind, fault, found = events[i, KIND], fault_of(events, i, tables.limits), NONE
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
