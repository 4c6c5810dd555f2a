"""A flow of labels for all traffic, for each group and for each version, and which of them have stopped."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from cpmon.plugin import Array, Bools, Floats, Ints, Issued, Stateful, grown, scan
from cpmon_observers.flows import (
    EXPECTED,
    FLOW,
    ROWS_A_SILENT_DAY,
    TRICKLE,
    label,
    patience,
    predict,
    share_of,
)
from cpmon_observers.timeline import DAY

ALL = 0
GONE_DAYS = 14.0
"""A group serves no more after so many days without a prediction, and three times as many as ever before."""
_VERSION_GONE_DAYS = 2.0


class Silence(NamedTuple):
    since: float
    since_row: int
    rows: int
    labels: int
    expected: float
    behind: bool
    """Whether labels do come, but only of predictions up to `since`."""


class _Events(NamedTuple):
    part: Ints
    time: Floats
    arrives: Bools
    is_label: Bools


class Silences(Stateful):
    state = {"flows": "_flows", "routes": "_routes", "names": "names"}

    def __init__(self) -> None:
        self._flows, self._routes = np.zeros(1, FLOW), np.zeros((1, 2), np.int64)
        """For each part, the flows of its group and of its version, or `ALL` where it has none."""
        self.names: list[Any] = [[None, None]]
        """The group and the version of each flow."""
        self._numbers: dict[tuple[Any, ...], int] = {(None, None): ALL}

    def restore(self, saved: dict[str, Any]) -> None:
        super().restore(saved)
        self._numbers = {tuple(names): number for number, names in enumerate(self.names) if names}

    def enrol(
        self, part: int, group: str | None, version: str | None, rows: int = 0, labels: int = 0
    ) -> None:
        """Add a part, which may have had so many rows and labels before it was watched here."""
        self._routes = grown(self._routes, part + 1)
        self._routes[part] = (
            self._number(group, None),
            ALL if version is None else self._number(group, version),
        )
        self._flows["pools"][ALL] += group is not None
        for flow in (self._flows[number] for number in {ALL, *self._routes[part]} if rows):
            flow["rows"] = flow["rows_before"] = flow["rows"] + rows
            flow["labels"] += labels
            flow["lag"] = flow["elapsed"] = flow["began"] = flow["flowing_since"] = (
                flow["rows"] / ROWS_A_SILENT_DAY
            )

    def _number(self, *names: str | None) -> int:
        if names not in self._numbers:
            free = names[1] is not None and None in self.names
            number = self._numbers[names] = self.names.index(None) if free else len(self.names)
            self.names[number : number + 1], self._flows = [list(names)], grown(self._flows, number + 1)
        return self._numbers[names]

    def forget(self, part: int) -> None:
        if number := int(self._routes[part, 1]):
            del self._numbers[tuple(self.names[number])]
            self.names[number], self._flows[number], self._routes[part] = None, 0, ALL

    def observe(self, issued: Issued, config: Any) -> Iterator[float]:
        """Yield the time of each event at which labels are found to have stopped, or to flow again."""
        events = _Events(issued.part.copy(), issued.time.copy(), issued.weight > 0, issued.block.is_label)
        horizon, done = (config.label_horizon or 0.0) / DAY, 0
        limits = horizon, 2 * horizon or float(config.max_age_days or 120)
        while (done := _count(self._flows, self._routes, events, done, limits)) > 0:
            yield float(self._flows["now"][self._routes[events.part[done - 1], 0]] * DAY)

    def review(self, unmatched: int) -> None:
        """`unmatched` labels have come in the place of all that match. Then the others need not be waited for."""
        flow = self._flows[ALL]
        flow["stopped"] = flow["stopped"] or flow["too_long"] or flow["behind"]
        enough = self.describe(ALL).expected if flow["labels"] else flow["rows"]
        if min(unmatched / 2, enough) >= EXPECTED and flow["labels_in"] <= TRICKLE * unmatched:
            flow["stopped"] = 1
        for number in self.stopped():
            other, least = (
                self._flows[number],
                GONE_DAYS if self.names[number][1] is None else _VERSION_GONE_DAYS,
            )
            if number and flow["elapsed"] - other["seen"] > max(least, 3 * other["absence"]):
                other["stopped"] = other["overdue"] = 0

    def labels(self) -> int:
        return int(self._flows["labels"][ALL])

    def stopped(self) -> list[int]:
        return np.flatnonzero(self._flows["stopped"]).tolist()

    def are_overdue(self, part: int | None) -> bool:
        return bool(self._flows["overdue"][ALL if part is None else self._routes[part, 0]])

    def parts_of(self, numbers: list[int]) -> list[int]:
        return np.flatnonzero(np.isin(self._routes, numbers).any(axis=1)).tolist()

    def parts_in(self, groups: list[str]) -> list[int]:
        return self.parts_of(
            [self._numbers[group, None] for group in groups if (group, None) in self._numbers]
        )

    def describe(self, number: int) -> Silence:
        flow = self._flows[number]
        rows, since = (
            int(flow["rows"] - flow["rows_before"]),
            flow["newest" if flow["behind"] else "began_at"],
        )
        counts = int(flow["rows_before"]), rows, int(flow["labels_in"]), rows * share_of(flow)
        return Silence(float(since * DAY) if flow["dated"] else np.nan, *counts, bool(flow["behind"]))


@scan
def _count(table: Array, routes: Ints, events: _Events, first: int, limits: tuple[float, float]) -> int:
    """Return the place after the first event at which a flow stops or resumes, or else 0."""
    for i in range(first, len(events.part)):
        route, time, flipped = routes[events.part[i]], events.time[i] / DAY, False
        for level in range(3):
            number = route[level - 1] if level else ALL
            flow, group = table[number], table[route[0]]
            if level and number == ALL:
                continue
            if events.is_label[i]:
                flipped |= events.arrives[i] and label(flow, time, limits[0])
                continue
            if level == 2 and not flow["labels"]:
                # A new version is due its labels when its group would be. If that has none either, it says so itself.
                share = 0.0 if group["stopped"] else share_of(group)
                flipped |= predict(flow, time, limits[0], max(patience(group), limits[0]), share)
            else:
                flipped |= predict(flow, time, limits[0], limits[1] if time == time else np.inf, 1.0)
            if level:
                absence = table[ALL]["elapsed"] - flow["seen"] if flow["rows"] > 1 else 0.0
                flow["absence"], flow["seen"] = max(flow["absence"], absence), table[ALL]["elapsed"]
        if flipped:
            return i + 1
    return 0
