"""How the labels of some traffic flow, and whether they have stopped while its predictions go on.

A *silence* lasts from one label to the next, or for as long as labels only trickle. It is too long once it far
outlasts the usual ones, such as a weekend or the week between two dumps. Silences are measured in days of traffic,
where a pause in the predictions is one day at the most, and rows without times count by their number.
"""

from typing import Any

import numpy as np

from cpmon.plugin import scan

_SHORTEST, _SHORTEST_AT_FIRST, _FIRST = 26 / 24, 3.5, 8.0
"""The days that any silence may last, and how long during the first days of labels, before a weekend has been seen."""
ROWS_A_SILENT_DAY = 3000
"""Where rows have no times, a day of silence is so many predictions."""
_LONGER = 2.5
"""A silence may last so many times as long as the longest usual one."""
EXPECTED, TRICKLE, _ENOUGH = 50, 0.05, 200
"""It must lack so many labels. It ends with this share of the usual ones, or with so many."""
_OCCASIONS = 3
"""Until labels have come on so many days, half the wait for the first one counts as a usual silence."""
_WEEK, _JUMP = 7.0, 2.0

_TIME = (
    "dated",
    "now",  # the newest prediction's time, in days
    "elapsed",  # the days of traffic so far
    "era_rows",  # how many rows have come since `now` last jumped
    "stale_rows",  # and how many in a run that are far behind it
    "pause",  # the longest pause in the predictions, until a later one has a label
    "pause_end",
    "seen",  # the `elapsed` of all traffic at its last prediction, and the longest step between two
    "absence",
)
_USUAL = (
    "rows",
    "labels",
    "rows_then",  # the counts from which the usual share of labels is taken
    "labels_then",
    "flowing_since",
    "occasions",
    "last_occasion",
    "longest",  # the longest usual silence, and when one of about that length last ended
    "longest_end",
    "outage",  # the last silence that was too long
    "outage_end",
    "newest",  # the time of the newest prediction that has a label
    "lag",  # how far that usually is behind `now`; the highest of late, and when it was reached
    "peak",
    "peak_at",
)
_SILENCE = ("began", "began_at", "rows_before", "labels_in", "overdue", "too_long", "behind", "stopped")
FLOW = np.dtype([(name, "f8") for name in (*_TIME, *_USUAL, *_SILENCE, "pools")])
"""A flow that `pools` groups is judged before a summary only, since a replay may send them one after the other."""


@scan
def share_of(flow: Any) -> float:
    """Return the share of predictions that usually get a label."""
    labels, rows = (
        flow["labels"] - flow["labels_in"] - flow["labels_then"],
        flow["rows_before"] - flow["rows_then"],
    )
    return float(min(labels / max(rows, 1), 1.0))


@scan
def _usual(flow: Any) -> float:
    return float(max(flow["longest"], flow["flowing_since"] / 2 if flow["occasions"] < _OCCASIONS else 0.0))


@scan
def patience(flow: Any) -> float:
    """Return the days after which a new version must have labels, if this is its group."""
    return float(max(flow["lag"], flow["peak"]) + max(_LONGER * _usual(flow), _SHORTEST_AT_FIRST))


@scan
def _length(flow: Any) -> float:
    """A pause in the predictions is a silence when their labels would have come."""
    return float(flow["elapsed"] - flow["began"] - min(flow["pause"], 1.25 * flow["peak"] + 1))


@scan
def _advance(flow: Any, time: float) -> None:
    if not flow["rows"] or (time == time and not flow["dated"]):
        flow["dated"], flow["now"], flow["began_at"], flow["newest"] = time == time, time, time, -np.inf
    flow["rows"] += 1
    step = time - flow["now"]
    if not flow["dated"]:
        flow["elapsed"] += 1 / ROWS_A_SILENT_DAY
    elif step < -_JUMP:
        # Once they are outnumbered, the rows of the last jump are taken to be misdated.
        flow["stale_rows"] += 1
        if flow["stale_rows"] > flow["era_rows"] and not flow["pools"]:
            flow["now"], flow["newest"], flow["pause"] = time, min(flow["newest"], time), 0.0
    else:
        flow["stale_rows"], flow["era_rows"] = 0, 1 if step > _JUMP else flow["era_rows"] + 1
        if step > 0:
            flow["now"], flow["elapsed"] = time, flow["elapsed"] + min(step, 1.0)
        if step > max(flow["pause"], 1.0):
            flow["pause"], flow["pause_end"] = step, time


@scan
def predict(flow: Any, time: float, horizon: float, first_within: float, share: float) -> bool:
    """Count a prediction, and return whether labels have just been found to stop.

    Before its first label, which must come within so many days, this `share` of its rows is expected to get one.
    """
    _advance(flow, time)
    length, rows = _length(flow), flow["rows"] - flow["rows_before"]
    if flow["stopped"] or length <= _SHORTEST:
        return False
    if not flow["labels"]:
        flow["too_long"] = length > first_within and rows * share >= EXPECTED
    else:
        overdue = length > max(_LONGER * _usual(flow), horizon) and rows * share_of(flow) >= EXPECTED
        young = flow["began"] - flow["flowing_since"] < _FIRST or not flow["dated"]
        flow["too_long"] = overdue and (length > _SHORTEST_AT_FIRST or not young)
        flow["overdue"] = overdue and flow["dated"]
    flow["stopped"] = flow["too_long"] and not flow["pools"]
    return bool(flow["stopped"])


@scan
def _learn(flow: Any, length: float) -> None:
    """A silence that was too long is usual if it follows another. One that does not come again is forgotten."""
    now, was_stopped = flow["elapsed"], flow["stopped"] and not flow["behind"]
    recurs = 2 * flow["outage"] >= length and flow["began"] - flow["outage_end"] <= _WEEK
    if 2 * length >= flow["longest"] and (recurs or not was_stopped):
        flow["longest"], flow["longest_end"] = max(flow["longest"], length), now
    elif now - flow["longest_end"] > 2 * _WEEK + 4 * flow["longest"]:
        flow["longest"], flow["longest_end"] = flow["longest"] / 2, now
    if was_stopped:
        flow["outage"], flow["outage_end"] = length, now
        flow["rows_then"], flow["labels_then"] = flow["rows_before"], flow["labels"] - flow["labels_in"]


@scan
def _falls_behind(flow: Any, horizon: float) -> bool:
    """Whether labels do come, but of ever older predictions. A lag that has not grown for a week is the usual one."""
    lag, slack = flow["now"] - flow["newest"] - flow["pause"], _LONGER * _usual(flow)
    if flow["labels"] == 1 or (
        lag <= flow["peak"] + 1 and flow["elapsed"] - flow["peak_at"] >= max(_WEEK, slack)
    ):
        flow["lag"] = flow["peak"] = max(flow["now"] - flow["newest"], 0.0)
        flow["peak_at"] = flow["elapsed"]
    elif lag > flow["peak"] + 1:
        flow["peak"], flow["peak_at"] = lag, flow["elapsed"]
    late = lag > max(flow["lag"] + max(flow["lag"], slack, _WEEK), horizon)
    return bool(late and (flow["stopped"] or lag * flow["labels"] >= _ENOUGH * flow["elapsed"]))


@scan
def label(flow: Any, time: float, horizon: float) -> bool:
    """Count the label of a prediction of this time, and return whether labels have just resumed or fallen behind."""
    length, was_stopped = _length(flow), flow["stopped"] > 0
    if not flow["labels"]:
        flow["flowing_since"], length = flow["elapsed"], 0.0
    flow["labels"] += 1
    flow["labels_in"] += 1
    flow["newest"] = np.fmax(flow["newest"], min(time, flow["now"]))
    if not flow["occasions"] or flow["elapsed"] - flow["last_occasion"] >= 0.5:
        flow["occasions"], flow["last_occasion"] = flow["occasions"] + 1, flow["elapsed"]
    if length > 0:
        rate = (flow["labels"] - flow["labels_in"]) / max(flow["began"] - flow["flowing_since"], 1e-9)
        usual = min(rate * length, share_of(flow) * (flow["rows"] - flow["rows_before"]))
        if flow["labels_in"] < min(TRICKLE * usual, _ENOUGH):
            return False
        _learn(flow, length)
    flow["pause"] *= time < flow["pause_end"]
    flow["behind"] = flow["dated"] and _falls_behind(flow, horizon)
    flow["began"], flow["began_at"], flow["rows_before"] = flow["elapsed"], flow["now"], flow["rows"]
    flow["labels_in"] = flow["overdue"] = flow["too_long"] = 0
    flow["stopped"] = flow["behind"] and (was_stopped or not flow["pools"])
    return bool(was_stopped != (flow["stopped"] > 0))
