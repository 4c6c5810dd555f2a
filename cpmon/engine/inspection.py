"""Whether an event's values are acceptable, and the digest by which a repeat is told from a conflict."""

import numpy as np

from cpmon.engine.events import FAULT, KEY, KIND, LABEL, LONE_LABEL, VALUES
from cpmon.engine.jit import Floats, Ints, kernel, scan
from cpmon.engine.keys import digest

LOWEST, HIGHEST, OPTIONAL, GIVEN = range(4)
"""A field's limits: its range, whether it may be null, and whether a repeat must have the same value."""


@scan
def fault_of(events: Floats, i: int, limits: Floats) -> int:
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
def content_of(events: Floats, i: int, limits: Floats) -> np.uint32:
    content = np.uint64(0)
    for field in range(np.uint64(VALUES), np.uint64(events.shape[1])):
        content += digest(events[i, field] if limits[GIVEN, field] else np.nan, field)
    return np.uint32(content)


@kernel
def inspect(events: Floats, limits: Floats) -> tuple[Ints, Ints]:
    """Return each row's unacceptable field, or 0, and a digest of its values. Nothing is entered."""
    faults, contents = np.empty(len(events), np.int64), np.empty(len(events), np.int64)
    for i in range(len(events)):
        faults[i], contents[i] = fault_of(events, i, limits), content_of(events, i, limits)
    return faults, contents
