"""How late labels are, and what follows from it for the pace of learning.

A threshold comes from scores that are one delay old, so it fits only if the score has changed little since.
The delay here counts labels, since each label is a step of learning, and a straggler cannot stretch it.
"""

from typing import Any, TypeAlias

from cpmon.plugin import scan

Record: TypeAlias = Any
"""One item of a structured array."""

PACE = [
    *((name, "i8") for name in ("labels", "predictions", "labelled_row", "predicted_row")),
    *((name, "f8") for name in ("delay", "speed")),
]
"""The counts of labels and of predictions, the row of the latest of each, the mean delay in labels, and the
factor on the steps of all that is learned slowly."""

_FULL_SPEED = 200
"""The most labels' worth that is learned within one delay."""
_FRESH = 128
"""The age, in labels, beyond which quick signals fade. No older one is rehearsed."""
_HORIZON, _LONGEST_STEP = 100, 8


@scan
def predicted(pace: Record, row: int) -> tuple[int, float]:
    """Count a prediction. Return the age of the newest label in rows, and how far to heed quick signals."""
    pace["predictions"] += 1
    pace["predicted_row"] = row
    age = row - pace["labelled_row"] - 1
    return age, _FRESH / max(_in_labels(pace, age), _FRESH)


@scan
def labelled(pace: Record, row: int) -> None:
    """Count a label, and set the speed by its own delay or by the mean, which a straggler cannot stretch."""
    pace["labels"] += 1
    pace["labelled_row"] = row
    delay = _in_labels(pace, pace["predicted_row"] - row)
    pace["delay"] += min((delay - pace["delay"]) / (_HORIZON + pace["delay"]), _LONGEST_STEP)
    pace["speed"] = _FULL_SPEED / max(delay, pace["delay"], _FULL_SPEED)


@scan
def _in_labels(pace: Record, rows: int) -> float:
    """Return about how many labels the latest so many rows will bring."""
    return float(rows * pace["labels"] / max(pace["predictions"] - rows, pace["labels"], 1))
