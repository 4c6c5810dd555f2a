"""Which prediction a label belongs to, among those of one id in one group. Nothing here changes a record.

A label's `timestamp` may be that of its prediction, which it then *names*, or the time at which it was sent. The
counter `naming` is above 0 while more labels have done the first than the second.
"""

import numpy as np

from cpmon.engine.events import Outcome
from cpmon.engine.jit import scan, search
from cpmon.engine.lanes import (
    Lanes,
    around,
    at,
    head_of,
    partner,
    previous,
    previous_open,
    remembered,
    still_open,
)
from cpmon.engine.records import NO_SLOT, NONE

JOINED, WAITING, TOO_LATE, AMBIGUOUS = map(
    int, (Outcome.JOINED, Outcome.WAITING, Outcome.TOO_LATE, Outcome.AMBIGUOUS)
)
_DAY = 86_400.0
"""A timestamp so long before a prediction's is not the time at which its label was sent, even as a bare date."""


@scan
def first_of(lanes: Lanes, head: int, time: float) -> int:
    """Return the prediction in a lane that one of this time would repeat, or `NONE` if it is later than all."""
    newest = remembered(lanes, head)
    if newest == NONE or time > lanes.records[newest]["time"]:
        return NONE
    found = at(lanes, newest, time)
    return newest if found == NONE else found


@search
def label_for(lanes: Lanes, heads: int, own: int, time: float, first: bool) -> tuple[int, bool]:
    """Return a record that knows the label of a new prediction in the lane `own`, and whether it is its id's first.

    A waiting label that does not name it is only for the first, as far as `first` does not say otherwise.
    """
    records, head = lanes.records, heads
    while head != NONE:
        if records[head]["slot"] != NO_SLOT and remembered(lanes, head) != NONE:
            first = False
            found = NONE if head == own else partner(lanes, head, own, time, True)
            if found != NONE and not np.isnan(records[found]["label"]):
                return found, False
        head = records[head]["earlier"]

    waiting = remembered(lanes, head_of(records, heads, True, NONE))
    found = at(lanes, waiting, time)
    if found != NONE or waiting == NONE or not first:
        return found, first
    found = waiting if previous(lanes, waiting) == NONE else around(lanes, waiting, -np.inf)[1]
    name = records[found]["time"]
    is_for_another = time - name >= _DAY or (lanes.counters[0, 0]["naming"] > 0 and not np.isnan(time - name))
    return NONE if is_for_another else found, first


@scan
def _named(lanes: Lanes, head: int, name: float) -> tuple[int, int]:
    """Return the prediction that has this timestamp, and its lane's head."""
    while head != NONE:
        found = NONE if lanes.records[head]["slot"] == NO_SLOT else at(lanes, head, name)
        if found != NONE:
            return found, head
        head = lanes.records[head]["earlier"]
    return NONE, NONE


@scan
def _pending(lanes: Lanes, head: int, known_at: float) -> tuple[int, int, int]:
    """As `prediction_for`, by what is pending among the predictions up to a time. Else it is the latest of them."""
    records, one, lane, latest, latest_lane = lanes.records, NONE, NONE, NONE, NONE
    while head != NONE:
        last = NONE if records[head]["slot"] == NO_SLOT else around(lanes, head, known_at)[0]
        found = still_open(lanes, last)
        if found != NONE:
            if previous_open(lanes, found) != NONE or (
                one != NONE and partner(lanes, head, lane, records[one]["time"], False) != found
            ):
                return AMBIGUOUS, NONE, NONE
            one, lane = found, head
        elif last != NONE and (latest == NONE or records[last]["time"] > records[latest]["time"]):
            latest, latest_lane = last, head
        head = records[head]["earlier"]
    if one != NONE:
        return JOINED, one, lane
    return WAITING if latest == NONE else JOINED, latest, latest_lane


@scan
def _has_come_again(lanes: Lanes, head: int) -> bool:
    while head != NONE:
        if lanes.records[head]["slot"] != NO_SLOT and previous(lanes, remembered(lanes, head)) != NONE:
            return True
        head = lanes.records[head]["earlier"]
    return False


@search
def prediction_for(lanes: Lanes, heads: int, name: float, known_at: float) -> tuple[int, int, int]:
    """Return `JOINED` with a label's prediction, which may be settled, and its lane's head. Or say why it has none.

    A label is not for a prediction that was made after it was known, unless its id has no other: clocks differ.
    """
    found, head = _named(lanes, heads, name)
    if found != NONE:
        return JOINED, found, head
    names, early = lanes.counters[0, 0]["naming"] > 0 and not np.isnan(name), False
    while True:
        outcome, found, head = _pending(lanes, heads, np.nan if early else known_at)
        if outcome != WAITING or early:
            break
        early = True
    if outcome != WAITING and (early or names):
        again = _has_come_again(lanes, heads)
        if early and (again or names):
            return TOO_LATE, NONE, NONE
        if names and (again or (found != NONE and lanes.records[found]["closed"] != 0)):
            return WAITING, NONE, NONE
    return outcome, found, head
