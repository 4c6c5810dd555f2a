"""The table in which events enter the engine, and what can become of each.

An event is one row of floats: the fields below, then the outputs, further columns and features.
"""

from enum import IntEnum

import numpy as np

from cpmon.engine.jit import Floats, Ints, scan

KIND, FAULT, KEY, _, GROUP, VERSION, LABEL, LABEL_TIME, TIME, LABEL_PROPENSITY, VALUES = range(11)
"""The fields of an event. FAULT is 0 or the field that could not be read; the key takes two fields."""

KNOWN_AT = VALUES
"""A lone label has no values. Where a replay delays one, this field keeps the time at which it was really known."""

NO_LABEL, IN_CALIBRATION, NO_ROOM = GROUP, VERSION, KEY + 1
"""Faults of a whole row. They take the numbers of fields that can have none."""

PREDICTION, LONE_LABEL, OWN_LABEL = 0.0, 1.0, 2.0
"""The kinds. An own label came in its prediction's row, repeats that row's values, and shares its outcome."""


class Outcome(IntEnum):
    """What the ledger did with an event. `BAD_FIELD + f` means that field f was not acceptable."""

    ISSUED = 0
    JOINED = 1
    WAITING = 2
    REPEATED = 3
    SKIPPED = 4
    """The own label of a row that was set aside."""
    UNKNOWN_CLASS = 5
    """Joined, and a miss."""
    TOO_LATE = 6
    """The label's prediction has expired."""
    OTHER_CONTENT = 7
    OTHER_LABEL = 8
    AMBIGUOUS = 9
    """The label could belong to several predictions of its id."""
    BAD_FIELD = 10


def gather(fields: Floats, order: Ints, width: int) -> Floats:
    """Make events of the rows that `fields`, of shape (fields, rows), holds. In `order`, ~i is row i's own label."""
    events = np.empty((len(order), width))
    events[:, len(fields) :] = np.nan
    _gather(np.ascontiguousarray(fields), order, events)
    return events


@scan
def _gather(fields: Floats, order: Ints, events: Floats) -> None:
    for i, row in enumerate(order):
        for field in range(len(fields)):
            events[i, field] = fields[field, np.uint64(max(row, ~row))]
        events[i, KIND] = OWN_LABEL if row < 0 else events[i, KIND]


def with_own_labels(fields: Floats, start: int, stop: int) -> Floats:
    """Make events of rows in arrival order: each prediction, and then its label if it has one."""
    order = np.arange(start, stop)
    labelled = ~np.isnan(fields[LABEL, start:stop])
    if labelled.any():
        order = np.column_stack([order, ~order])[np.column_stack([np.ones_like(labelled), labelled])]
    return gather(fields, order, len(fields))


def given_labels(fields: Floats) -> Ints:
    """Return the lone labels that are not null: those that are known, and those that could not be read."""
    return np.flatnonzero(~np.isnan(fields[LABEL]) | (fields[FAULT] == LABEL))


def codes(field: Floats) -> Ints:
    """Return the groups or versions that a field holds, with 0 for none."""
    return np.fmax(field, 0).astype(np.int64)


def split(values: Ints) -> list[tuple[int, Ints]]:
    """Return each value with its places, in order."""
    if not len(values) or (values == values[0]).all():
        return [(int(values[0]), np.arange(len(values)))] if len(values) else []
    order = np.argsort(values, kind="stable")
    found, starts = np.unique(values[order], return_index=True)
    return list(zip(found.tolist(), np.split(order, starts[1:]), strict=True))
