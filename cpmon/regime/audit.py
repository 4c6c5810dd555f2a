"""Issues the sets, holds each label against the sets issued for it, and keeps the score.

Three methods are watched: the monitor's own, the frozen baseline, and what the model already serves.
"""

from typing import Any, NamedTuple

import numpy as np

from cpmon.engine.block import LOGGED, Block
from cpmon.engine.jit import Array, Bools, Floats, Ints, kernel
from cpmon.engine.pending import Pending
from cpmon.engine.sets import holds, size_of, write_set
from cpmon.engine.state import Stateful
from cpmon.regime import alarms

OWN, BASELINE, SERVED_ALREADY = range(3)
ROW, THRESHOLD, METHOD, REGIME, CELLS = range(5)
"""The fields of an answer."""
NOT_JUDGED, MISS, HIT, FLIPPED = -1, 0, 1, 2
"""A label's mark under one method. FLIPPED is added where that raised or cleared the alarm."""

RECENT = 1000
"""How many of the latest labels make the recent coverage."""
HISTORY = 1000
"""How many of the latest alarms are listed."""

_COUNTS = ("issued", "infinite", "labels", "misses", "seen", "recent_misses", "since", "now")
WATCH = np.dtype(
    [*((name, "i8") for name in _COUNTS), ("size", "f8"), *alarms.ALARM, ("recent", "u1", RECENT)]
)


class Forecast(NamedTuple):
    """What the methods decided for a block. An array of one entry holds for every event."""

    fit: Floats
    threshold: Floats
    method: Ints
    regime: Ints
    baseline_fit: Floats
    baseline_threshold: Floats


_NO_FIT, _NONE = np.zeros((0, 0)), np.full(1, -1)
NO_FORECAST = Forecast(_NO_FIT, np.full(1, np.nan), _NONE, _NONE, _NO_FIT, np.full(1, np.nan))
"""Stands in where the monitor only audits, and in a block of nothing but labels."""


class Audit(Stateful):
    """The counts, recent coverage and alarms of the watched methods."""

    state = ("watches", "alarms", "pending")

    def __init__(self, alpha: float, classify: bool, cells: int, forecasts: bool) -> None:
        self.watches = np.zeros(3, WATCH)
        self.alarms: list[dict[str, Any]] = []
        self.pending = Pending()
        self._sets = self.pending.column("sets", 2 * cells)
        self._alpha, self._classify, self._forecasts = alpha, classify, forecasts
        self.restart(0, None, (OWN, BASELINE, SERVED_ALREADY))

    def restart(self, row: int, calibration: int | None, methods: tuple[int, ...]) -> None:
        """Start alarms and recent coverage afresh. Labels of earlier rows then only add to the totals."""
        for method in methods:
            watch = self.watches[method]
            if watch["alarm"]:
                self._note(method, row)
            size = None if method == SERVED_ALREADY else calibration
            alarms.arm(watch, self._alpha, alarms.tolerated_miss_rate(self._alpha, size))
            watch["since"], watch["seen"], watch["recent_misses"], watch["recent"] = row, 0, 0, 0

    def run(self, block: Block, forecast: Forecast) -> tuple[Floats, Array]:
        """Return an answer for each prediction, and each event's mark under each method."""
        answers, marks, flips = _run(
            self.watches,
            self._sets.values,
            block.is_label,
            block.slot,
            block.row,
            block.label,
            block.columns,
            *forecast,
            self._classify,
            self._forecasts,
        )
        if flips:
            later = np.cumsum(~block.is_label[::-1])[::-1]
            for event, method in np.argwhere(marks >= FLIPPED):
                self._note(int(method), int(self.watches[OWN]["now"] - later[event]))
        return answers, marks

    def _note(self, method: int, row: int) -> None:
        """Close the method's open alarm, or else open one."""
        for alarm in self.alarms:
            if alarm["method"] == method and alarm["cleared"] is None:
                alarm["cleared"] = row
                return
        self.alarms.append({"row": row, "method": method, "cleared": None})
        if len(self.alarms) > HISTORY:
            self.alarms.remove(next(alarm for alarm in self.alarms if alarm["cleared"] is not None))


@kernel
def _run(
    watches: Array,
    sets: Floats,
    is_label: Bools,
    slot: Ints,
    row: Ints,
    label: Floats,
    columns: Floats,
    fit: Floats,
    threshold: Floats,
    method: Ints,
    regime: Ints,
    baseline_fit: Floats,
    baseline_threshold: Floats,
    classify: bool,
    forecasts: bool,
) -> tuple[Floats, Array, int]:
    cells = sets.shape[1] // 2
    answers, marks = np.empty((len(slot), CELLS + cells)), np.empty((len(slot), 3), np.int8)
    count = flips = 0
    for i in range(len(slot)):
        logged = not np.isnan(columns[i, LOGGED])
        for m in range(3):
            marks[i, m], watch = NOT_JUDGED, watches[m]
            if not (logged if m == SERVED_ALREADY else forecasts):
                continue
            if not is_label[i]:
                if m == OWN:
                    size = write_set(fit, i, threshold[i], classify, sets, slot[i], 0)
                elif m == BASELINE:
                    frozen = baseline_threshold[min(i, len(baseline_threshold) - 1)]
                    size = write_set(baseline_fit, i, frozen, classify, sets, slot[i], cells)
                else:
                    size = size_of(columns, i, LOGGED, cells, classify)
                watch["issued"] += 1
                watch["infinite"] += size == np.inf
                watch["size"] += size if size < np.inf else 0.0
                continue

            if m == SERVED_ALREADY:
                hit = holds(columns, i, LOGGED, label[i], classify)
            else:
                hit = holds(sets, slot[i], m * cells, label[i], classify)
            marks[i, m] = hit
            watch["labels"] += 1
            watch["misses"] += not hit
            if row[i] >= watch["since"]:
                place = watch["seen"] % RECENT
                watch["recent_misses"] += int(not hit) - np.int64(watch["recent"][place])
                watch["recent"][place] = not hit
                watch["seen"] += 1
                if alarms.weigh(watch, hit, watch["recent_misses"] / min(watch["seen"], RECENT)):
                    marks[i, m] += FLIPPED
                    flips += 1

        if not is_label[i]:
            watches[OWN]["now"] = row[i] + 1
            answers[count, ROW], answers[count, THRESHOLD] = row[i], threshold[min(i, len(threshold) - 1)]
            answers[count, METHOD] = method[min(i, len(method) - 1)]
            answers[count, REGIME] = regime[min(i, len(regime) - 1)]
            for j in range(cells):
                answers[count, CELLS + j] = sets[slot[i], j] if forecasts else columns[i, LOGGED + j]
            count += 1
    return answers[:count], marks, flips
