"""What sets cover while an input is broken, before those rows have labels.

A broken value says nothing of its row, so each prediction borrows the label of an earlier row that is like it in
the other features. Rows are alike if trees expect the same output of a sound model for them.
"""

import numpy as np

from cpmon.plugin import Array, Bools, Floats, read_only
from cpmon_observers.samples import LABEL, MISSED, SET
from cpmon_shared.trees import Trees

MOST_CLASSES = 32
"""A kept set has room for so many."""
_NEIGHBOURS = (-3, -2, -1, 1, 2, 3)
_BINS, _MOVED = 16, 0.3
"""An input whose share in so many bins has moved this far is taken to have broken with the named one."""
_FAITHFUL = 0.75
"""Borrowed labels must be covered at least this often, as a share of how often sound rows' own labels are."""


class Matching:
    """Takes the inputs and the facts of sound labelled rows, and of the predictions since the fault began."""

    def __init__(
        self, known: tuple[Array, Array], live: tuple[Array, Array], features: int, classes: int
    ) -> None:
        (inputs, self._known), (live_inputs, self._live) = known, live
        self._inputs, self._live_inputs, self._classes = (
            inputs[:, :features],
            live_inputs[:, :features],
            classes,
        )
        output = inputs[:, features + 1].astype(np.float64)
        if classes:
            top = inputs[:, features + 3]
            output = np.where(top == 1, output, 1 - output) if classes == 2 else top.astype(np.float64)
        self._output = output

    def coverage(self, named: Bools, slow: Bools, follows_output: bool) -> float | None:
        """Return that of the predictions, or None if the features say too little of the labels.

        The `named` features are broken, and `slow` ones move by themselves. A set that `follows_output` suffers from
        a poor match, as one made from the labels' own spread does not.
        """
        moved = np.array([_moved(*pair) for pair in zip(self._inputs.T, self._live_inputs.T, strict=True)])
        broken = named | ((moved > _MOVED) & ~slow)
        level, (best, _) = 1 - float(self._known[:, MISSED].mean()), self._borrowed(np.ones_like(broken))
        if best <= _FAITHFUL * level:
            return None
        # The rows that are still sound cover as they did. What a match without the input makes of them is taken out.
        sound, (before, now) = 1 - moved[named].max(initial=0.0), self._borrowed(~broken)
        rest = (now - sound * before) * (level / best if follows_output or not broken.any() else 1.0)
        return float(np.clip(sound * level + rest, 0, 1))

    def _borrowed(self, used: Bools) -> tuple[float, float]:
        """Return how often the labelled rows' sets, and the predictions', hold labels matched on these features."""
        # A last column of zeros serves where no feature is left.
        known, live = (
            read_only(np.ascontiguousarray(np.pad(each[:, used], ((0, 0), (0, 1)))))
            for each in (self._inputs, self._live_inputs)
        )
        trees, rng = Trees(), np.random.default_rng(0)
        # The labelled rows that are judged must be as new as the predictions: they teach nothing and lend no label.
        judged = np.arange(len(known)) % 3 == 0
        trees.fit(read_only(known[~judged]), self._output[~judged])
        expected = trees.predict(known)
        order = np.lexsort((rng.random(len(expected)), expected))
        order = order[~judged[order]]
        ranked, labels, found = expected[order], self._known[order, LABEL], []
        for values, facts in ((expected[judged], self._known[judged]), (trees.predict(live), self._live)):
            first, last = (np.searchsorted(ranked, values, side) for side in ("left", "right"))
            places = rng.integers(first, np.maximum(last, first + 1))[:, None] + np.array(_NEIGHBOURS)
            found.append(self._held(facts, labels.take(places, mode="clip")))
        return found[0], found[1]

    def _held(self, facts: Array, labels: Array) -> float:
        first = facts[:, SET, None]
        if not self._classes:
            return float(np.mean((first <= labels) & (labels <= facts[:, SET + 1, None])))
        bits = first.astype(np.int64) | facts[:, SET + 1, None].astype(np.int64) << 16
        return float(np.mean((labels >= 0) & (bits >> labels.clip(0).astype(np.int64) & 1 > 0)))


def kept_sets(sets: Floats, classes: int) -> Floats:
    """Return sets in two numbers that 32-bit floats can hold: their bounds, or the bits of 16 classes each."""
    if not classes:
        return np.asarray(sets[:, :2].clip(-1e38, 1e38))
    return np.column_stack(np.divmod(np.nan_to_num(sets[:, 0]), 2**16)[::-1])


def frozen_sets(outputs: Floats, label: Floats, missed: Bools, classes: int) -> Floats:
    """Return about the sets that would have missed just these calibration rows, in the form of issued ones."""
    if not classes:
        reach = np.abs(label - outputs[:, 0])[~missed].max(initial=0.0)
        return np.asarray(outputs[:, :1] + [-reach, reach])
    held = outputs[:, :MOST_CLASSES] >= least_held(outputs, label, missed)
    return np.asarray(held @ 2.0 ** np.arange(held.shape[1]))[:, None]


def least_held(outputs: Floats, label: Floats, missed: Bools) -> float:
    """Return the least probability of a true class that its set has held."""
    held = ~missed & (label >= 0)
    return float(outputs[held, label[held].astype(np.int64)].min(initial=1.0))


def _moved(before: Array, now: Array) -> float:
    """Return the share of an input's values that lie in other bins than before. Null sorts last, into its own."""
    values = np.sort(before[~np.isnan(before)])
    cuts = values[np.linspace(0, len(values) - 1, _BINS + 1).astype(np.int64)] if len(values) else values
    # Each cut has a bin to itself. So has the commonest new value, which may be the one that it is stuck at.
    seen, counts = np.unique(now[~np.isnan(now)], return_counts=True)
    cuts = np.concatenate([cuts, seen[counts.argsort()[-1:]]])
    edges = np.unique(np.concatenate([np.nextafter(cuts, -np.inf), cuts, [np.inf]]))
    old, new = (
        np.bincount(np.searchsorted(edges, x), minlength=len(edges) + 1) / len(x) for x in (before, now)
    )
    return float(np.abs(old - new).sum() / 2)
