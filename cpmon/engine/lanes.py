"""Finds one's way among the predictions of an id that comes again and again.

A *lane* is what one version has predicted for one id in one group, in the order of its timestamps. The labels that
wait for that id are a lane too. The index leads to the newest record of each lane, its *head*, and links lead on
from there. Links follow from the records, so they are never saved or undone, but made anew with the indexes.

A record without a timestamp is alone in its lane.
"""

from typing import NamedTuple

import numpy as np

from cpmon.engine.jit import Array, inline, scan, search
from cpmon.engine.records import ANONYMOUS, NO_SLOT, NONE, Tables, enter, is_remembered

LINKS = np.dtype(
    [
        ("back", "i4", 2),  # earlier records, with none between that is still remembered, or still open
        ("jump", "i4"),  # one further back, so chosen that a search by time takes logarithmic steps
        ("depth", "i4"),
    ]
)
_REMEMBERED, _OPEN = range(2)
WHILE_PENDING, ONCE_LABELLED = 12 * 3600.0, 1800.0
"""Within so many seconds, the predictions of two versions are for one outcome."""


class Lanes(NamedTuple):
    """What a search needs of the ledger."""

    counters: Array
    records: Array
    links: Array


@inline
def lanes_of(tables: Tables) -> Lanes:
    return Lanes(tables.counters, tables.records, tables.links)


@scan
def _latest(lanes: Lanes, found: int, kind: int) -> int:
    """Return the latest record of a kind from this one back. Those passed over then link straight to it."""
    last, links = found, lanes.links
    while last != NONE and lanes.records[last]["closed"] != 0:
        if kind == _REMEMBERED and is_remembered(lanes.counters[0, 0], lanes.records[last]):
            break
        last = links[last]["back"][kind]
    while found != last and links[found]["back"][kind] != last:
        back = links[found]["back"]
        found, back[kind] = back[kind], last
    return last


@scan
def remembered(lanes: Lanes, found: int) -> int:
    """Return this record, or else the latest before it that still counts."""
    return _latest(lanes, found, _REMEMBERED)


@scan
def still_open(lanes: Lanes, found: int) -> int:
    """Return this record, or else the latest before it that is open."""
    return _latest(lanes, found, _OPEN)


@scan
def previous(lanes: Lanes, found: int) -> int:
    return remembered(lanes, lanes.links[found]["back"][_REMEMBERED])


@scan
def previous_open(lanes: Lanes, found: int) -> int:
    return still_open(lanes, lanes.links[found]["back"][_OPEN])


@search
def around(lanes: Lanes, head: int, time: float) -> tuple[int, int]:
    """Return a lane's latest record up to a time, and its first after that. NaN is later than all."""
    records, found, after = lanes.records, head, NONE
    while found != NONE and records[found]["time"] > time:
        link = lanes.links[found]
        if link["jump"] != NONE and records[link["jump"]]["time"] > time:
            found = link["jump"]
        else:
            after, found = found, link["back"][_REMEMBERED]
    known = after != NONE and is_remembered(lanes.counters[0, 0], records[after])
    return remembered(lanes, found), after if known else NONE


@scan
def at(lanes: Lanes, head: int, time: float) -> int:
    """Return a lane's record of exactly this time."""
    if np.isnan(time):
        return NONE
    found = around(lanes, head, time)[0]
    return found if found != NONE and lanes.records[found]["time"] == time else NONE


@scan
def head_of(records: Array, found: int, waits: bool, version: int) -> int:
    """Among the heads from `found` on, return that of the labels that wait, or else that of a version."""
    while found != NONE:
        record = records[found]
        if (record["slot"] == NO_SLOT) == waits and (waits or record["version"] == version):
            break
        found = record["earlier"]
    return found


@search
def pace(lanes: Lanes, head: int, time: float) -> float:
    """Return how far from this time a lane's nearest other record is."""
    before, after = around(lanes, head, time)
    if before != NONE and lanes.records[before]["time"] == time:
        before = previous(lanes, before)
    since = np.inf if before == NONE else time - lanes.records[before]["time"]
    return float(min(since, np.inf if after == NONE else lanes.records[after]["time"] - time))


@scan
def are_together(apart: float, labelled: bool, pace: float) -> bool:
    """Whether two versions' predictions of an id, which comes at this pace, are for one outcome."""
    return not abs(apart) >= min(ONCE_LABELLED if labelled else WHILE_PENDING, pace / 2)


@search
def partner(lanes: Lanes, head: int, own: int, time: float, labelled: bool) -> int:
    """Return a lane's prediction for the same outcome as the one of this time in the lane `own`."""
    records = lanes.records
    found, after = around(lanes, head, time)
    if found == NONE or (after != NONE and records[after]["time"] - time < time - records[found]["time"]):
        found = after
    apart = records[found]["time"] - time
    if found == NONE or not abs(apart) > 0:
        return found
    if 0 < records[found]["closed"] <= lanes.counters[0, 0]["undated"]:
        return found if apart > -WHILE_PENDING else NONE
    quickest = min(pace(lanes, own, time), pace(lanes, head, records[found]["time"]))
    return found if are_together(apart, labelled, quickest) else NONE


@scan
def add(tables: Tables, found: int) -> None:
    """Enter a record in the indexes, as the head of its lane."""
    records, links = tables.records, tables.links
    record = records[found]
    record["earlier"] = enter(tables.by_group, records, found, True)
    if record["earlier"] == NONE:
        if tables.rules[0]["grouped"]:
            tables.same_key[found] = enter(tables.by_key, records, found, False)
        return
    head = head_of(records, record["earlier"], record["slot"] == NO_SLOT, record["version"])
    if head == NONE:
        return
    while record["earlier"] != head:
        record = records[record["earlier"]]
    record["earlier"] = records[head]["earlier"]

    before = remembered(lanes_of(tables), head)
    if before != NONE:
        link, last = links[found], links[before]
        far = links[last["jump"]]
        even = last["depth"] - far["depth"] == far["depth"] - links[far["jump"]]["depth"]
        link["back"][_REMEMBERED] = link["back"][_OPEN] = before
        link["depth"], link["jump"] = last["depth"] + 1, far["jump"] if even else before


@scan
def fill_indexes(tables: Tables) -> None:
    """Enter all records in empty indexes."""
    for found in range(NONE + 1, tables.counters[0, 0]["records"]):
        if tables.records[found]["closed"] != ANONYMOUS:
            add(tables, found)
