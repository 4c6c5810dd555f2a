"""The calibration window of one method, and the weights that a method puts on it."""

from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from cpmon.engine import quantiles
from cpmon.engine.block import Arrays, Block
from cpmon.engine.jit import Array, Bools, Direct, Floats, read_only
from cpmon.engine.pending import Column
from cpmon.engine.quantiles import CURSOR, HEAVIEST, ISSUE, LOOKBACK, WEIGHTED_ISSUE, Tapes, Weighting
from cpmon.engine.state import Stateful

_NO_LEVELS, _NO_MATRIX = np.zeros(0), np.zeros((0, 0))
_ALL_ROWS = np.zeros(0, np.bool_)
_SCANS = {weighted: (Direct(quantiles.p_values), Direct(quantiles.thresholds)) for weighted in (False, True)}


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

    A hook sees it as it was at the start of the block, and may read `scores`, `labels`, `features`, `size`,
    `capacity` and `slides`.
    """

    state = {
        "cursor": "_cursor",
        "scores": "_scores",
        "labels": "_labels",
        "features": "_features",
        "ordered": "_ordered",
        "weights": "_weights",
        "arrival": "_arrival",
    }

    def __init__(
        self,
        capacity: int | None,
        classify: bool,
        features: int,
        weighted: bool,
        declare: Callable[..., Column] | None,
    ) -> None:
        """Make an empty window, frozen if `capacity` is None, that keeps so many features of each row.

        It can give p-values only if it may `declare` a pending column.
        """
        self.slides, self._weighted = capacity is not None, weighted
        self._cursor = np.zeros(1, CURSOR)
        self._cursor["slides"], self._cursor["classify"] = self.slides, classify
        self._cursor["capacity"] = capacity or 0
        issue = WEIGHTED_ISSUE if weighted else ISSUE
        self._issues = declare("issues", dtype=issue) if declare else Column(np.zeros(0, issue))
        self._lookback = LOOKBACK if declare else 0
        self._p_values, self._thresholds = _SCANS[weighted]
        self._features = np.zeros((0, features), np.float32)
        self._fill(np.zeros(0))

    def _reset_caches(self) -> None:
        self._room, self._fade, self._decay, self._tail = 0, np.zeros(0), 1.0, np.zeros(1)
        self.constant_level: Fraction | None = None
        self._sorted = self.advanced = False
        """`advanced` is set while a hook runs after the window has taken the block."""
        self._gather()

    def _gather(self) -> None:
        self._tapes = Tapes(self._cursor, self._scores, self._labels, self._features, self._ordered)

    @property
    def capacity(self) -> int:
        return int(self._cursor["capacity"][0])

    @property
    def size(self) -> int:
        span = self._span()
        return int(span.stop - span.start)

    @property
    def scores(self) -> Floats:
        """The scores, oldest first."""
        return read_only(self._scores[self._span()])

    @property
    def labels(self) -> Floats:
        """The label behind each score, or NaN where that is not known."""
        return read_only(self._labels[self._span()])

    @property
    def features(self) -> Array:
        """The features behind each score. There are no columns unless a method `uses_window_features`."""
        return read_only(self._features[self._span()])

    def _span(self) -> slice:
        count, before, offset, capacity, *_ = self._cursor.item(0)
        count = before if self.advanced else count
        return slice(count - offset - min(count, capacity), count - offset)

    def fill(self, block: Block, scores: Floats) -> None:
        """Start from these labelled rows and their scores, oldest first, each of weight 1."""
        self._fill(scores)
        recent = slice(len(block) - len(self._scores), None)
        self._labels[:] = block.label[recent]
        self._features[:] = block.features[recent, : self._features.shape[1]]

    def _fill(self, scores: Floats) -> None:
        if not self.slides:
            self._cursor["capacity"] = len(scores)
        size = min(len(scores), self.capacity)
        self._scores, self._ordered = np.array(scores[len(scores) - size :], np.float64), np.zeros(size)
        self._labels = np.full(size, np.nan)
        self._features = np.full((size, self._features.shape[1]), np.nan, np.float32)
        self._weights = np.ones(size * self._weighted)
        self._arrival = np.zeros(size * self._weighted, np.int64)
        self._cursor["count"], self._cursor["offset"], self._cursor["unsorted"] = size, 0, True
        self._reset_caches()

    def prepare(self, block: Block, weights: Weights | None) -> Weighting | None:
        """Make room for the block, and apply new weights."""
        if self.slides:
            if len(block.slot) >= self._room:
                self._make_room(len(block.slot))
            self._room -= len(block.slot)
        if weights is None:
            return None

        if weights.scores is not None:
            self._fill(weights.scores)
        basis = _NO_MATRIX
        if weights.calibration is not None:
            if self._lookback:
                self._cursor["aged"] += LOOKBACK + 1
            if weights.mix is None:
                self._weights[self._span()] = np.minimum(weights.calibration, HEAVIEST)
            else:
                basis = weights.calibration
        if len(self._fade) != len(self._ordered) or weights.decay != self._decay:
            self._fade = weights.decay ** np.arange(len(self._ordered), 0.0, -1.0)
            self._decay, self._tail = weights.decay, np.zeros(len(self._ordered) + 1)
        mix = _NO_MATRIX if weights.mix is None else weights.mix
        return Weighting(self._weights, self._arrival, self._fade, self._tail, weights.test, basis, mix)

    def p_values(self, block: Block, fit: Floats, score: Floats, weighting: Weighting | None) -> Floats:
        result = np.empty(len(score))
        self._p_values.call(
            self._tapes, weighting, self._issues.values, block.slot, block.label, fit, score, result
        )
        result.setflags(False)  # type: ignore[call-arg]
        return result

    def advance(
        self,
        block: Block,
        score: Floats,
        level: Fraction | Floats,
        weighting: Weighting | None,
        wanted: Bools | None,
    ) -> tuple[Floats, bool]:
        """Take in the block's labels, and return its thresholds and whether every level was a number.

        Thresholds that are not `wanted` are NaN. While none is, the scores are not kept sorted.
        """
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
        result, events = np.empty(len(score)), (block.slot, block.label, block.features)
        wanted = _ALL_ROWS if wanted is None else wanted
        return result, self._thresholds.call(
            self._tapes, weighting, self._issues.values, events, score, level, wanted, result
        )

    def _sort(self) -> None:
        cursor, scores = self._cursor[0], self.scores
        if cursor["unsorted"] and not self._weighted:
            self._ordered[: len(scores)] = np.sort(scores)
        elif cursor["unsorted"]:
            # Equal scores must stay in order of arrival, but the stable sort is ten times as slow.
            order = np.argsort(scores)
            if (scores[order[1:]] == scores[order[:-1]]).any():
                order = np.argsort(scores, kind="stable")
            self._ordered[: len(scores)] = scores[order]
            self._arrival[: len(scores)] = order + cursor["count"] - len(scores)
        cursor["unsorted"], self._sorted = False, True

    def _make_room(self, events: int) -> None:
        """Drop what no label can ask for any more, and lengthen the arrays for at least so many events."""
        stop = self._span().stop
        kept = min(stop, self.capacity + self._lookback)
        self._room = events + max(kept // 4, min(stop, max(256, 4 * events)))
        self._cursor["offset"] += stop - kept

        def extended(values: Array, start: int, length: int) -> Array:
            longer = np.zeros((length, *values.shape[1:]), values.dtype)
            old = values[start : start + min(length, kept)]
            longer[: len(old)] = old
            return longer

        self._scores, self._labels, self._features = (
            extended(tape, stop - kept, kept + self._room)
            for tape in (self._scores, self._labels, self._features)
        )
        self._ordered = extended(self._ordered, 0, min(self.capacity, kept + self._room))
        if self._weighted:
            self._weights = extended(self._weights, stop - kept, len(self._scores))
            self._arrival = extended(self._arrival, 0, len(self._ordered))
        self._gather()

    def restore(self, saved: dict[str, Any]) -> None:
        width = self._features.shape[1]
        super().restore(saved)
        if self._features.shape[1] != width:
            # They were saved before a method asked for them.
            self._features = np.full((len(self._scores), width), np.nan, np.float32)
        self._reset_caches()


def weighted_quantile(scores: Floats, weights: Floats, test_weight: float, level: float) -> float:
    """Return the smallest score up to which the scores hold 1 - `level` of all weight, the test point's included.

    >>> weighted_quantile(np.array([1.0, 2.0, 3.0]), np.array([1.0, 7.0, 1.0]), 1.0, 0.2)
    2.0
    """
    window, event = Window(None, False, 0, True, None), Block.of(Arrays.blank(1, 0, 0, 0))
    given = Weights(
        np.full(1, float(test_weight)), np.array(weights, float), scores=np.asarray(scores, float)
    )
    weighting = window.prepare(event, given)
    return float(
        window.advance(event, read_only(np.full(1, np.nan)), np.full(1, float(level)), weighting, None)[0][0]
    )
