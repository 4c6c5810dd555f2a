"""When a label has matured, so that it can be evidence.

Where slow outcomes report later, the first labels of any cohort are its fast ones. So timestamped labels that
overtake earlier predictions are held. They mature in the order of their predictions: when all earlier labels are
in, or the horizon has passed. Labels that come in order are never held, nor are those whose lateness proves to be
unrelated to their outcome.

A part's predictions wait for this in a queue, from its first with a timestamp on.
"""

from typing import Any

import numpy as np

from cpmon.engine.jit import Floats, scan
from cpmon.engine.records import confirmed
from cpmon.labels import delay

_FIRST_LAGS = 30
"""No prediction leaves the queue without its label before so many labels have shown how late others may be."""

FIELDS = [
    ("queued", "i8"),  # how many predictions are in the queue
    ("first_row", "i8"),  # the first of them, or else the next to come
    ("first_slot", "i8"),
    ("newest_row", "i8"),  # the latest prediction that has a label, and its time
    ("newest_time", "f8"),
    ("previous_time", "f8"),  # that of the last prediction
    ("previous_arrival", "f8"),  # and that of the last label
    ("now", "f8"),
    ("complete", "f8"),  # the share of recent predictions that had their label when they left the queue
]


@scan
def enqueue(gate: Any, slot: int, row: int, time: float) -> None:
    if not np.isnan(time):
        gate["timed_predictions"] += 1
        gate["tied_predictions"] += time == gate["previous_time"]
        gate["now"], gate["previous_time"] = confirmed(time, gate["previous_time"]), time
    if gate["timed_predictions"]:
        if not gate["queued"]:
            gate["first_row"], gate["first_slot"] = row, slot
        gate["queued"] += 1


@scan
def note_label(gate: Any, slot: Any, entry: Any, outputs: Floats, i: int) -> float:
    """Take note of the label of a timestamped prediction, and return its lag."""
    if slot["row"] >= gate["newest_row"]:
        gate["newest_row"], gate["newest_time"] = slot["row"], confirmed(slot["time"], gate["now"])
    if entry["arrived"] > gate["now"]:
        gate["now"] = confirmed(entry["arrived"], np.fmax(gate["now"], gate["previous_arrival"]))
    gate["previous_arrival"] = entry["arrived"]
    lag, propensity = max(gate["newest_time"] - slot["time"], 0.0), np.float64(entry["propensity"])
    delay.relate(gate, lag, entry["label"], propensity, outputs, i)
    delay.count_lag(
        gate, lag, gate["queued"], min(gate["floor"] / propensity, 1.0) if propensity > 0 else 1.0
    )
    return float(lag)


@scan
def stragglers_are_biased(gate: Any, given: float) -> bool:
    """Labels that come after their cohort are runs of the slowest, unless lateness is unrelated to the outcome."""
    return bool(delay.horizon(gate, given) or not (gate["horizon"] or given == 0))


@scan
def is_overdue(gate: Any, rules: Any, given: float, slot: Any) -> bool:
    """Whether the first prediction in the queue is to leave it without its label."""
    if gate["queued"] > rules["max_pending"] or gate["now"] - slot["time"] > rules["max_age"]:
        return True
    if slot["row"] > gate["newest_row"] or gate["timed_labels"] < _FIRST_LAGS:
        return False
    age = (gate["newest_time"] if np.isnan(given) else gate["now"]) - slot["time"]
    return not 0 <= age < delay.horizon(gate, given)


@scan
def dequeue(gate: Any, slot: Any, labelled: bool) -> None:
    gate["complete"] += (labelled - gate["complete"]) / 200
    gate["queued"] -= 1
    gate["first_row"], gate["first_slot"] = slot["row"] + 1, slot["next"]


@scan
def completes(gate: Any, given: float) -> bool:
    """Whether holding labels fills their cohorts. Early labels that looked picked were then merely early."""
    return bool(gate["complete"] > 0.5 and delay.horizon(gate, given) > 0)
