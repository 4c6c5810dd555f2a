"""Finds out when labels have stopped, in all traffic or in a group, while predictions go on.

A *silence* lasts from one label to the next, or for as long as labels only trickle. It is too long once it far
outlasts the usual ones, such as a weekend or the week between two dumps. Rows without times count in rows.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from cpmon.plugin import Array, Bools, Floats, Ints, Issued, Stateful, grown, scan
from cpmon_observers.timeline import DAY

ALL = 0
_SHORTEST, _SHORTEST_AT_FIRST, _FIRST = 26 / 24, 3.5, 8.0
"""The days that any silence may last, and how long during the first days of labels, before a weekend has been seen."""
_ROWS_A_DAY = 3000
_LONGER = 2.5
"""A silence may last so many times as long as the longest usual one."""
_EXPECTED, _TRICKLE, _ENOUGH = 50, 0.05, 200
"""It must lack so many labels. It ends with this share of the usual ones, or with so many."""
_OCCASIONS = 5
"""Until labels have come on so many days, the wait for the first one counts as a usual silence."""

FLOW = np.dtype(
    [
        (name, "f8")
        for name in (
            *(
                "now",
                "previous",
                "dated",
            ),  # in days; the second latest time, so that one stray row moves nothing
            *("rows", "labels", "flowing_since", "first_wait", "occasions", "last_occasion"),
            *("longest", "outage"),  # the longest usual silence, and the last one that was too long
            *("pause", "pause_end"),  # the longest pause in the predictions, until a later one has a label
            *("began", "rows_before", "labels_in", "stopped", "overdue"),  # the present silence
            *("pools", "too_long"),  # all groups together, which a replay may send one after the other
            *("rows_then", "labels_then"),  # the counts from which the usual share of labels is taken
        )
    ]
)


class Silence(NamedTuple):
    since: float
    since_row: int
    rows: int
    labels: int
    expected: float


class _Events(NamedTuple):
    part: Ints
    time: Floats
    arrives: Bools
    is_label: Bools


class Silences(Stateful):
    """Keeps a `FLOW` for all traffic and one for each group."""

    state = {"flows": "_flows", "homes": "_homes", "names": "names"}

    def __init__(self) -> None:
        self._flows, self._homes = np.zeros(1, FLOW), np.zeros(1, np.int64)
        self.names = [""]
        self._numbers: dict[str, int] = {}

    def restore(self, saved: dict[str, Any]) -> None:
        super().restore(saved)
        self._numbers = {name: number for number, name in enumerate(self.names) if number}

    def enrol(self, part: int, group: str | None, rows: int = 0, labels: int = 0) -> None:
        """Add a part, which may have had so many rows and labels before it was watched here."""
        if group is not None and group not in self._numbers:
            self._numbers[group] = len(self.names)
            self.names.append(group)
            self._flows["pools"][ALL] = 1
        self._flows, self._homes = grown(self._flows, len(self.names)), grown(self._homes, part + 1)
        self._homes[part] = ALL if group is None else self._numbers[group]
        for flow in (self._flows[home] for home in {ALL, self._homes[part]} if rows):
            flow["rows"] = flow["rows_before"] = flow["rows"] + rows
            flow["labels"] += labels
            flow["now"] = flow["began"] = flow["flowing_since"] = flow["rows"] / _ROWS_A_DAY

    def observe(self, issued: Issued, config: Any) -> Iterator[float]:
        """Yield the time of each event at which labels are found to have stopped, or to flow again."""
        self._homes = grown(self._homes, int(issued.part.max()) + 1)
        events = _Events(
            np.array(issued.part), np.array(issued.time), issued.weight > 0, issued.block.is_label
        )
        horizon, done = (config.label_horizon or 0.0) / DAY, 0
        limits = horizon, 2 * horizon or config.max_age_days or 120.0
        while (done := _count(self._flows, self._homes, events, done, limits)) > 0:
            yield float(self._flows["now"][ALL] * DAY if self._flows["dated"][ALL] else np.nan)

    def review(self, unmatched: int) -> None:
        """`unmatched` labels have come in the place of all that match. Then the others need not be waited for."""
        flow = self._flows[ALL]
        flow["stopped"] = flow["stopped"] or flow["too_long"]
        enough = _expected(flow) if flow["labels"] else flow["rows"]
        if min(unmatched / 2, enough) >= _EXPECTED and flow["labels_in"] <= _TRICKLE * unmatched:
            flow["stopped"] = 1

    def labels(self) -> int:
        return int(self._flows["labels"][ALL])

    def stopped(self) -> list[int]:
        return np.flatnonzero(self._flows["stopped"]).tolist()

    def are_overdue(self, part: int | None) -> bool:
        home = self._homes[part] if part is not None and part < len(self._homes) else ALL
        return bool(self._flows["overdue"][home])

    def parts_of(self, groups: list[int]) -> list[int]:
        return np.flatnonzero(np.isin(self._homes, groups)).tolist()

    def describe(self, number: int) -> Silence:
        flow = self._flows[number]
        since = float(flow["began"] * DAY) if flow["dated"] else np.nan
        rows = int(flow["rows"] - flow["rows_before"])
        return Silence(since, int(flow["rows_before"]), rows, int(flow["labels_in"]), _expected(flow))


@scan
def _expected(flow: Any) -> float:
    """Return how many labels the predictions of the present silence would usually bring."""
    share = (flow["labels"] - flow["labels_in"] - flow["labels_then"]) / max(
        flow["rows_before"] - flow["rows_then"], 1
    )
    return float(min(share, 1.0) * (flow["rows"] - flow["rows_before"]))


@scan
def _predict(flow: Any, time: float, limits: tuple[float, float]) -> bool:
    """Count a prediction, and return whether the silence has just become too long."""
    if not flow["rows"] or (time == time and not flow["dated"]):
        flow["dated"] = time == time
        flow["now"] = flow["previous"] = flow["began"] = flow["flowing_since"] = time if time == time else 0.0
    flow["rows"] += 1
    if not flow["dated"]:
        flow["now"] = flow["rows"] / _ROWS_A_DAY
    elif time == time:
        now, flow["previous"] = min(time, flow["previous"]), time
        now = max(now, flow["now"]) if flow["pools"] else now
        if now - flow["now"] > flow["pause"] or now < flow["pause_end"] - flow["pause"] / 2:
            flow["pause"], flow["pause_end"] = max(now - flow["now"], 0.0), now
        flow["now"], flow["began"] = now, min(flow["began"], now)

    # A pause is a silence as it lasts, and once more when its labels would have come.
    length = flow["now"] - flow["began"] - 2 * flow["pause"]
    if flow["stopped"] or length <= _SHORTEST:
        return False
    if not flow["labels"]:
        flow["too_long"] = flow["dated"] and length > limits[1] and flow["rows"] >= _EXPECTED
    else:
        usual = max(flow["longest"], flow["first_wait"] if flow["occasions"] < _OCCASIONS else 0.0)
        overdue = length > max(_LONGER * usual, limits[0]) and _expected(flow) >= _EXPECTED
        young = flow["began"] - flow["flowing_since"] < _FIRST or not flow["dated"]
        flow["too_long"] = overdue and (length > _SHORTEST_AT_FIRST or not young)
        flow["overdue"] = overdue and flow["dated"]
    flow["stopped"] = flow["too_long"] and not flow["pools"]
    return bool(flow["stopped"])


@scan
def _label(flow: Any, time: float) -> bool:
    """Count a label, and return whether it ends a silence that was too long."""
    length, was_stopped = flow["now"] - flow["began"], flow["stopped"] > 0
    if not flow["labels"]:
        flow["flowing_since"], flow["first_wait"], length = flow["now"], length, 0.0
    flow["labels"] += 1
    flow["labels_in"] += 1
    if not flow["occasions"] or abs(flow["now"] - flow["last_occasion"]) >= 0.5:
        flow["occasions"], flow["last_occasion"] = flow["occasions"] + 1, flow["now"]
    if length > 0:
        by_time = (
            (flow["labels"] - flow["labels_in"]) * length / max(flow["began"] - flow["flowing_since"], 1e-9)
        )
        if flow["labels_in"] < min(_TRICKLE * min(by_time, _expected(flow)), _ENOUGH):
            return False
    pause, flow["pause"] = flow["pause"], 0.0 if time >= flow["pause_end"] else flow["pause"]
    # A long silence is usual only once it has come twice.
    if not was_stopped or 2 * flow["outage"] >= length:
        flow["longest"] = max(flow["longest"], length - 2 * pause * (pause > _LONGER * flow["longest"] + 1))
    if was_stopped:
        flow["outage"], flow["rows_then"] = length, flow["rows_before"]
        flow["labels_then"] = flow["labels"] - flow["labels_in"]
    flow["began"], flow["rows_before"] = flow["now"], flow["rows"]
    flow["labels_in"] = flow["stopped"] = flow["overdue"] = flow["too_long"] = 0
    return bool(was_stopped)


@scan
def _count(flows: Array, homes: Ints, events: _Events, first: int, limits: tuple[float, float]) -> int:
    """Return the place after the first event at which a flow stops or resumes, or else 0."""
    for i in range(first, len(events.part)):
        home, time, flipped = homes[events.part[i]], events.time[i] / DAY, False
        for level in range(1 + (home != ALL)):
            flow = flows[home * level]
            if not events.is_label[i]:
                flipped |= _predict(flow, time, limits)
            elif events.arrives[i]:
                flipped |= _label(flow, time)
        if flipped:
            return i + 1
    return 0
