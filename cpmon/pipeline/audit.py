"""Issues the sets, holds each label against the sets issued for it, and keeps the score.

Three methods are watched: the monitor's own, the frozen baseline, and what the model already serves.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cpmon.engine.block import CHANCE, ISSUED_AT, LOGGED, Block
from cpmon.engine.jit import Array, Bools, Floats, Ints, direct, scan
from cpmon.engine.pending import Pending
from cpmon.engine.picking import NO_EVIDENCE, PICKED
from cpmon.engine.sets import holds, size_of, unite, write_set
from cpmon.engine.sieve import ARRIVES, MATURES, ORDINARY, SAMPLED
from cpmon.engine.state import Stateful
from cpmon.pipeline import alarms
from cpmon.pipeline.history import STRETCH, STRETCHES, halve

OWN, BASELINE, SERVED_ALREADY = METHODS = range(3)
RARE = len(METHODS)
"""A further watch, on the own sets' misses of a rare class that has its own threshold, which no pooled one shows."""
THRESHOLD, ORIGIN, CELLS = range(3)
"""The fields of an answer. Its origin is (candidate + 1) * REGIMES + regime + 1, where -1 stands for none."""
REGIMES = 8
LISTED = 1000
"""How many of the latest alarms, and of the latest changes of regime, are listed."""

_FEW = 4
_HUGE = 1e290
"""A larger set counts as infinite, so that the sum of sizes stays finite."""

TOTALS = ("issued", "infinite", "size", "labels", "misses", "weight", "weighted_misses")
WATCH = np.dtype([*((name, "f8") for name in TOTALS), ("since", "i8"), *alarms.ALARM])
SHEET = np.dtype(
    [
        (name, "i8")
        for name in (
            "classify",
            "forecasts",
            "watches_logged",
            "classes",
            "segment",
            "shift",
            "rows",
            "logged_until",
            "rare",
        )
    ]
)


@dataclass(slots=True)
class Forecast:
    """What the methods decided for the events that they were shown. An array of one entry holds for all."""

    is_label: Bools
    fit: Floats
    threshold: Floats
    method: Ints
    regime: Ints
    baseline_fit: Floats
    baseline_threshold: Floats


NO_SETS, _NONE = np.zeros((0, 0)), np.full(1, -1)
NO_FORECAST = Forecast(
    np.zeros(0, np.bool_), NO_SETS, np.full(1, np.nan), _NONE, _NONE, NO_SETS, np.full(1, np.nan)
)
"""Stands in where the monitor only audits, and in a block of nothing but labels."""


class Scope(NamedTuple):
    """What an audit keeps apart."""

    classes: int
    cells: int
    segments: int
    segment_column: int
    forecasts: bool
    watches_logged: bool


def _flips(events: int) -> Ints:
    """Return room for the method and row of each alarm that so many events can raise or clear."""
    return np.empty((2 * (RARE + 1) * events, 2), np.int64)


class Audit(Stateful):
    """The counts, recent coverage and alarms of the watched methods."""

    state = ("sheet", "watches", "slices", "history", "alarms", "pending")

    def __init__(self, alpha: float, scope: Scope) -> None:
        self.sheet, self.watches = np.zeros(1, SHEET), np.zeros(RARE + 1, WATCH)
        self.sheet["classify"], self.sheet["classes"], self.sheet["shift"] = (
            scope.classes > 0,
            scope.classes,
            2,
        )
        self.sheet["forecasts"], self.sheet["watches_logged"] = scope.forecasts, scope.watches_logged
        self.sheet["rare"] = -1
        self.sheet["segment"] = scope.segment_column if scope.segments else -1
        self.slices = np.zeros((scope.classes + scope.segments, len(METHODS), 3))
        """For each class and then each segment, by method: labels, their weight, and the weight of the misses."""
        self.history = np.zeros(STRETCHES, STRETCH)
        self.alarms: list[dict[str, Any]] = []
        self.pending = Pending()
        self.renumber: Callable[[int], int] = int
        """Turns a count of this audit's predictions into the row that users know, where versions take turns."""
        self._sets = self.pending.column("sets", 2 * scope.cells)
        self._alpha, self._width, self._room = alpha, CELLS + scope.cells, 0
        self._flips, self._run = _flips(_FEW), direct(self, "_run", _run)
        self.restart(0, None, METHODS)

    def watch_class(self, row: int, rare: int) -> None:
        """Watch this class from this row on, or none if it is -1. Its window is taken to be as noisy as a short one."""
        self.sheet["rare"] = rare
        self.restart(row, round(3 / self._alpha), range(RARE, RARE + 1))

    def restart(self, row: int, calibration: int | None, methods: range) -> None:
        """Start alarms and recent coverage afresh. Labels of earlier rows then only add to the totals."""
        for method in methods:
            watch = self.watches[method]
            if watch["alarm"]:
                self._note(method, row)
            size = None if method == SERVED_ALREADY else calibration
            alarms.arm(watch, self._alpha, alarms.tolerated_miss_rate(self._alpha, size))
            watch["since"] = row

    def run(self, block: Block, roles: Array, forecast: Forecast, given: Floats, exact: bool) -> Floats:
        """Return the answers, of which the first are those of the block's predictions.

        `given` is `NO_SETS`, or has an answer for each prediction: one to issue if `exact`, else one to contain.
        """
        events = len(block.slot)
        if events > self._room:
            self._make_room(events)
        self._room -= events
        answers, flips = np.empty((events, self._width)), self._flips if events <= _FEW else _flips(events)
        if count := self._run(
            self.sheet,
            self.watches,
            self.slices,
            self.history,
            self._sets.values,
            block.is_label,
            block.slot,
            block.row,
            block.label,
            block.columns,
            roles,
            forecast.is_label,
            forecast.fit,
            forecast.threshold,
            forecast.method,
            forecast.regime,
            forecast.baseline_fit,
            forecast.baseline_threshold,
            given,
            exact,
            answers,
            flips,
        ):
            for method, row in flips[:count].tolist():
                self._note(method, row)
        return answers

    @property
    def still_logged(self) -> bool:
        """Whether the model's rows still say what it serves: a pause counts as the end once it is long."""
        sheet, logged = self.sheet[0], self.watches[SERVED_ALREADY]["issued"]
        return bool(logged and sheet["rows"] - sheet["logged_until"] <= min(100 * logged, 10_000))

    def _make_room(self, events: int) -> None:
        sheet = self.sheet[0]
        while (room := (STRETCHES << int(sheet["shift"])) - int(sheet["rows"])) < events:
            if sheet["rows"]:
                halve(self.history)
            sheet["shift"] += 1
        self._room = room

    def _note(self, method: int, row: int) -> None:
        """Close the method's open alarm, or else open one."""
        for alarm in self.alarms:
            if alarm["method"] == method and alarm["cleared"] is None:
                alarm["cleared"] = self.renumber(row)
                return
        self.alarms.append({"row": self.renumber(row), "method": method, "cleared": None})
        if len(self.alarms) > LISTED:
            self.alarms.remove(next(alarm for alarm in self.alarms if alarm["cleared"] is not None))


@scan
def blind(method: int, mark: float) -> bool:
    """Whether labels with this mark say nothing of a method, which was made for another kind of row."""
    return mark == NO_EVIDENCE or (mark == PICKED and method == SERVED_ALREADY)


@scan
def _at(values: Array, i: int) -> Any:
    return values[min(i, len(values) - 1)]


@scan
def _count_set(watch: Any, stretch: Any, method: int, size: float) -> None:
    infinite = size > _HUGE
    watch["issued"] += 1
    watch["infinite"] += infinite
    watch["size"] += 0.0 if infinite else size
    stretch["issued"][method] += 1
    stretch["infinite"][method] += infinite
    stretch["size"][method] += 0.0 if infinite else size


@scan
def _count_label(watch: Any, stretch: Any, method: int, miss: bool, weight: float) -> None:
    watch["labels"] += 1
    watch["misses"] += miss
    watch["weight"] += weight
    watch["weighted_misses"] += miss * weight
    stretch["labels"][method] += weight
    stretch["misses"][method] += miss * weight


@scan
def _count_slice(slices: Floats, place: int, method: int, miss: bool, weight: float) -> None:
    slices[place, method, 0] += 1
    slices[place, method, 1] += weight
    slices[place, method, 2] += miss * weight


@scan
def _run(
    sheets: Array,
    watches: Array,
    slices: Floats,
    history: Array,
    sets: Floats,
    is_label: Bools,
    slot_of: Ints,
    row: Ints,
    label: Floats,
    columns: Floats,
    roles: Array,
    shown_label: Bools,
    fit: Floats,
    threshold: Floats,
    method: Ints,
    regime: Ints,
    baseline_fit: Floats,
    baseline_threshold: Floats,
    given: Floats,
    exact: bool,
    answers: Floats,
    flips: Ints,
) -> int:
    sheet, cells = sheets[0], sets.shape[1] // 2
    classify, forecasts = sheet["classify"] > 0, sheet["forecasts"] > 0
    count = flipped = shown = 0
    for i in range(len(slot_of)):
        slot, stretch, role = (
            slot_of[i],
            history[row[i] >> sheet["shift"]],
            roles[i] if len(roles) else ORDINARY,
        )
        logged = sheet["watches_logged"] > 0 and not np.isnan(columns[i, LOGGED])
        if not is_label[i]:
            sheet["rows"] = row[i] + 1
            if row[i] & ((1 << sheet["shift"]) - 1) == 0:
                stretch["time"] = columns[i, ISSUED_AT]
            if logged:
                sheet["logged_until"], size = row[i] + 1, size_of(columns, i, LOGGED, cells, classify)
                _count_set(watches[SERVED_ALREADY], stretch, SERVED_ALREADY, size)
            while forecasts and shown_label[shown]:
                shown += 1
            answers[count, THRESHOLD] = _at(threshold, shown)
            answers[count, ORIGIN] = (_at(method, shown) + 1) * REGIMES + _at(regime, shown) + 1
            if forecasts:
                size = write_set(
                    baseline_fit, shown, _at(baseline_threshold, shown), classify, sets, slot, cells
                )
                _count_set(watches[BASELINE], stretch, BASELINE, size)
                size = write_set(fit, shown, threshold[shown], classify, sets, slot, 0)
                if len(given):
                    if exact:
                        answers[count, THRESHOLD], answers[count, ORIGIN] = (
                            given[count, THRESHOLD],
                            given[count, ORIGIN],
                        )
                        for j in range(cells):
                            sets[slot, j] = given[count, CELLS + j]
                    unite(sets, slot, 0, given, count, CELLS, classify)
                    infinite = classify and answers[count, THRESHOLD] == np.inf
                    size = np.inf if infinite else size_of(sets, slot, 0, cells, classify)
                _count_set(watches[OWN], stretch, OWN, size)
            for j in range(cells):
                answers[count, CELLS + j] = sets[slot, j] if forecasts else columns[i, LOGGED + j]
            count, shown = count + 1, shown + 1
            continue

        chance = columns[i, CHANCE]
        weight = 1 / chance if chance > 0 else 1.0
        for m in range(OWN if forecasts else SERVED_ALREADY, SERVED_ALREADY + logged):
            if m == SERVED_ALREADY:
                miss = not holds(columns, i, LOGGED, label[i], classify)
            else:
                miss = not holds(sets, slot, m * cells, label[i], classify)
            if role & ARRIVES:
                _count_label(watches[m], stretch, m, miss, weight)
                if classify and label[i] >= 0:
                    _count_slice(slices, int(label[i]), m, miss, weight)
                if sheet["segment"] >= 0:
                    _count_slice(
                        slices, sheet["classes"] + int(columns[i, sheet["segment"]]), m, miss, weight
                    )
            if role & MATURES and role & SAMPLED and row[i] >= watches[m]["since"] and not blind(m, chance):
                for w in range(m, RARE + 1 if m == OWN and label[i] == sheet["rare"] >= 0 else m + 1, RARE):
                    for _ in range(alarms.weigh(watches[w], miss, columns[i, ISSUED_AT])):
                        flips[flipped, 0], flips[flipped, 1] = w, sheet["rows"]
                        flipped += 1
        if not classify and not stretch["examples"]:
            stretch["examples"], example = 1, stretch["example"]
            for j in range(2):
                example[j] = sets[slot, j] if forecasts else columns[i, LOGGED + j]
            example[2] = label[i]
    return flipped
