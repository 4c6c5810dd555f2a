"""The calibration window of one method, and the weights that a method puts on it."""

from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from cpmon.engine import quantiles
from cpmon.engine.block import Block
from cpmon.engine.jit import Array, Bools, Floats, direct
from cpmon.engine.pending import Column
from cpmon.engine.quantiles import CURSOR, HEAVIEST, ISSUE, REACH
from cpmon.engine.state import Stateful

_NO_LEVELS, _NO_MATRIX = np.zeros(0), np.zeros((0, 0))
_ALL_ROWS, _NO_ISSUES = np.zeros(0, np.bool_), np.zeros(0, ISSUE)


class Weights(NamedTuple):
    """What the `weight` hook returns. No weight may be negative or NaN."""

    test: Floats
    """Shape (events,): each row's weight, as the test point at its prediction and in the window from its label on."""
    calibration: Floats | None = None
    """New weights for the n scores now in the window, oldest first. None keeps them; they start at 1.

    Give them at fixed event counts (see `Plugin.period`), so that cuts do not matter.
    """
    mix: Floats | None = None
    """Shape (events, r). With `calibration` of shape (n, r), event i weighs the window by calibration @ mix[i].

    If the window slides, such a block must hold predictions only, or a single label: see `Plugin.span`.
    """
    decay: float = 1.0
    """A score's weight is multiplied by this when it enters the window, and each time that another does."""
    scores: Floats | None = None
    """Scores that replace those of a frozen window, for a method that keeps its own calibration set."""


class Window(Stateful):
    """The scores that thresholds are taken from: the calibration set, or the last `capacity` of all labels.

    A hook sees it as it was at the start of the block, and may read `scores`, `size`,
    `capacity` and `slides`.
    """

    state = ("_cursor", "_tape", "_ordered", "_weights", "_arrival")

    def __init__(self, capacity: int | None, classify: bool, issues: Column | None = None) -> None:
        """Make an empty window, frozen if `capacity` is None. Only with `issues` can it give p-values."""
        self.slides = capacity is not None
        self._cursor = np.zeros(1, CURSOR)
        self._cursor["slides"], self._cursor["classify"] = self.slides, classify
        self._cursor["capacity"] = capacity or 0
        self._issues = issues
        self._p_values = direct(self, "_p_values", quantiles.p_values)
        self._thresholds = direct(self, "_thresholds", quantiles.thresholds)
        self._tape, self._ordered = np.zeros(0), np.zeros(0)
        self._weights: Floats | None = None
        self._arrival = np.zeros(0, np.int64)
        self._reset_caches()

    def _reset_caches(self) -> None:
        self._room, self._fade, self._decay, self._tail = 0, np.zeros(0), 1.0, np.zeros(1)
        self.constant_level: Fraction | None = None
        self._sorted = False

    @property
    def capacity(self) -> int:
        return int(self._cursor["capacity"][0])

    @property
    def size(self) -> int:
        count, _, capacity, *_ = self._cursor.item(0)
        return int(min(count, capacity))

    @property
    def scores(self) -> Floats:
        """The scores, oldest first."""
        return self._tape[self._span()]

    def _span(self) -> slice:
        count, offset, capacity, *_ = self._cursor.item(0)
        return slice(count - offset - min(count, capacity), count - offset)

    def fill(self, scores: Floats, weighted: bool) -> None:
        """Start from these scores, oldest first, each of weight 1."""
        if not self.slides:
            self._cursor["capacity"] = len(scores)
        recent = slice(max(len(scores) - self.capacity, 0), None)
        self._tape = np.array(scores[recent], np.float64)
        self._cursor["count"], self._cursor["offset"] = len(self._tape), 0
        self._ordered, self._weights = (
            np.zeros(len(self._tape)),
            np.ones(len(self._tape)) if weighted else None,
        )
        self._arrival = np.zeros(len(self._tape) * weighted, np.int64)
        self._cursor["unsorted"] = True
        self._reset_caches()

    def prepare(self, block: Block, weights: Weights | None) -> Any:
        """Make room for the block and apply new weights. Returns the `weighting` that the scans take."""
        if self.slides:
            if len(block.slot) >= self._room:
                self._make_room(len(block.slot))
            self._room -= len(block.slot)
        if weights is None:
            return None

        if weights.scores is not None:
            self.fill(weights.scores, weighted=True)
        assert self._weights is not None
        basis = _NO_MATRIX
        if weights.calibration is not None:
            if self._issues is not None:
                self._cursor["aged"] += REACH + 1
            if weights.mix is None:
                self._weights[self._span()] = np.minimum(weights.calibration, HEAVIEST)
            else:
                basis = weights.calibration
        if len(self._fade) != len(self._ordered) or weights.decay != self._decay:
            self._fade = weights.decay ** np.arange(len(self._ordered), 0.0, -1.0)
            self._decay, self._tail = weights.decay, np.zeros(len(self._ordered) + 1)
        mix = _NO_MATRIX if weights.mix is None else weights.mix
        return self._weights, self._arrival, self._fade, weights.test, basis, mix

    def p_values(self, block: Block, fit: Floats, score: Floats, weighting: Any) -> Floats:
        assert self._issues is not None
        result, issues = np.empty(len(score)), self._issues.values
        self._p_values(
            self._cursor, self._tape, issues, block.slot, block.label, fit, score, weighting, result
        )
        return result

    def advance(
        self, block: Block, score: Floats, level: Fraction | Floats, weighting: Any, wanted: Bools | None
    ) -> tuple[Floats, bool]:
        """Take in the block's labels, and return its thresholds and whether every level was a number."""
        if not isinstance(level, np.ndarray):
            if level is not self.constant_level:
                exact = quantiles.exact_level(level)
                self._cursor["numerator"], self._cursor["denominator"], self._cursor["above"] = exact
                self.constant_level = level
            level = _NO_LEVELS
        if wanted is not None and not np.count_nonzero(wanted):
            if self._sorted and self.slides:
                self._cursor["unsorted"], self._sorted = True, False
        elif not self._sorted:
            self._sort()
        result = np.empty(len(score))
        return result, self._thresholds(
            self._cursor,
            self._tape,
            self._ordered,
            _NO_ISSUES if self._issues is None else self._issues.values,
            block.slot,
            score,
            level,
            _ALL_ROWS if wanted is None else wanted,
            weighting,
            self._tail,
            result,
        )

    def _sort(self) -> None:
        cursor, scores = self._cursor[0], self.scores
        if cursor["unsorted"] and self._weights is None:
            self._ordered[: len(scores)] = np.sort(scores)
        elif cursor["unsorted"]:
            # Equal scores must stay in order of arrival, but the stable sort is ten times as slow.
            order = np.argsort(scores)
            order = (
                np.argsort(scores, kind="stable")
                if (scores[order[1:]] == scores[order[:-1]]).any()
                else order
            )
            self._ordered[: len(scores)], self._arrival[: len(scores)] = (
                scores[order],
                order + cursor["count"] - len(scores),
            )
        cursor["unsorted"], self._sorted = False, True

    def _make_room(self, events: int) -> None:
        """Drop what no label can ask for any more, and lengthen the arrays for at least so many events."""
        stop = self._span().stop
        kept = min(stop, self.capacity + (0 if self._issues is None else REACH))
        self._room = events + max(kept // 4, 256, min(8 * events, 2048))
        self._cursor["offset"] += stop - kept

        def extended(values: Array, start: int, length: int) -> Array:
            longer = np.zeros((length, *values.shape[1:]), values.dtype)
            old = values[start : start + length]
            longer[: len(old)] = old
            return longer

        self._tape = extended(self._tape, stop - kept, kept + self._room)
        self._ordered = extended(self._ordered, 0, min(self.capacity, kept + self._room))
        if self._weights is not None:
            self._weights = extended(self._weights, stop - kept, len(self._tape))
            self._arrival = extended(self._arrival, 0, len(self._ordered))

    def restore(self, saved: dict[str, Any]) -> None:
        super().restore(saved)
        self._reset_caches()
