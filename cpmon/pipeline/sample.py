"""The labelled rows that a monitor is calibrated on, while they are being collected."""

from collections.abc import Iterable
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from cpmon.engine.admission import LARGEST_FEATURE
from cpmon.engine.block import ARRIVED_AT, ISSUED_AT, LOGGED, TAG, Block
from cpmon.engine.events import KEY, LABEL, TIME, VALUES, Outcome
from cpmon.engine.jit import Array, Bools, Floats, Ints, read_only
from cpmon.engine.pending import SCRATCH
from cpmon.engine.quantiles import scores_needed
from cpmon.engine.state import Stateful
from cpmon.labels.batches import BATCHES
from cpmon.labels.sampling import thinned

USUAL = 1000
MOST = 100_000
"""A default warm-up ends at this many labels, however few timestamps they have."""


def ten_misses(alpha: float) -> int:
    """Return how many labels hold about ten misses."""
    return 10 * scores_needed(Fraction(repr(alpha))) + 10


def usual_size(alpha: float) -> int:
    """Return how many labels a default warm-up takes."""
    return min(max(USUAL, ten_misses(alpha)), MOST)


class Quota(Stateful):
    """Says when a warm-up has enough labels: so many, or by default the usual number over enough timestamps."""

    state = {"labels": "labels", "batches": "batches", "time": "time"}

    def __init__(self, size: int | None, alpha: float) -> None:
        self.wanted, self.most = size or usual_size(alpha), size or MOST
        self.labels, self.batches, self.time = 0, 0, np.nan

    def missing(self, times: Floats) -> int | None:
        """Return how many of the labels with these prediction times complete it, or None if all do not."""
        labels = self.labels + np.arange(1, len(times) + 1)
        batches = self.batches + np.cumsum(self._begins(times))
        enough = (labels >= self.most) | ((labels >= self.wanted) & (batches > BATCHES))
        return int(enough.argmax()) + 1 if enough.any() else None

    def count(self, times: Floats) -> None:
        if len(times):
            self.labels = self.labels + len(times)
            self.batches = self.batches + int(self._begins(times).sum())
            self.time = float(times[-1])

    def _begins(self, times: Floats) -> Any:
        return times != np.concatenate([[self.time], times])[:-1]


class Rows(NamedTuple):
    """Labelled rows. The first four fields are those of a block."""

    label: Floats
    outputs: Floats
    features: Array
    columns: Floats
    propensity: Floats
    identity: Floats
    """Shape (rows, 3): the two halves of the key, or NaN, and a digest of the values."""

    @classmethod
    def of_events(
        cls, events: Floats, contents: Ints, propensity: Floats, widths: tuple[int, int, int]
    ) -> "Rows":
        """Return sound rows that were given to `calibrate`. `widths` are those of outputs, features and columns."""
        outputs, columns, features = np.hsplit(events[:, VALUES:], np.cumsum([widths[0], widths[2] - LOGGED]))
        columns = np.hstack([events[:, [TIME] * (ARRIVED_AT + 1)], columns])
        features = np.where(abs(features) <= LARGEST_FEATURE, features, np.nan).astype(np.float32)
        identity = np.column_stack([events[:, KEY : KEY + 2], contents])
        return cls(events[:, LABEL], outputs, features, columns, propensity, identity)

    @classmethod
    def of_labels(cls, block: Block) -> "Rows":
        """Return live labels. The ledger has taken out repeats, and the label gate has thinned them."""
        unknown = np.full((len(block), 3), np.nan)
        return cls(block.label, block.outputs, block.features, block.columns, unknown[:, 0], unknown)

    def marks(self) -> Floats:
        """Return each row's identity, and then its time or minus infinity."""
        return np.column_stack([self.identity, np.fmax(self.columns[:, ISSUED_AT], -np.inf)])


def _paired(first: Floats, second: Floats) -> Array:
    """Return pairs that NumPy can sort and search, as complex numbers."""
    return np.column_stack([first, second]).astype(np.float64).view(np.complex128)[:, 0]


class _Piece:
    """Some of a sample's rows, locked, and their keys."""

    def __init__(self, rows: Rows) -> None:
        self.rows = Rows(*map(read_only, rows))

    @classmethod
    def joined(cls, parts: Iterable[Rows]) -> "_Piece":
        return cls(Rows(*(np.ascontiguousarray(np.concatenate(each)) for each in zip(*parts, strict=True))))

    @cached_property
    def _sorted(self) -> tuple[Array, Ints]:
        marks = self.rows.marks()
        order = np.argsort(pairs := _paired(marks[:, 0], marks[:, 3]))
        return pairs[order], order

    def like(self, marks: Floats) -> Floats:
        """Return the marks of the rows that these may repeat: an id's earliest, and the one of the same time."""
        pairs, order = self._sorted
        wanted = [_paired(marks[:, 0], times) for times in (np.full(len(marks), -np.inf), marks[:, 3])]
        found = np.unique(order.take(np.searchsorted(pairs, np.concatenate(wanted)), mode="clip"))
        return self.rows._replace(
            identity=self.rows.identity[found], columns=self.rows.columns[found]
        ).marks()


class Sample:
    """Labelled rows, oldest first. It never changes, so versions and checkpoints can share it."""

    def __init__(self, *pieces: _Piece) -> None:
        self._pieces = pieces

    def __len__(self) -> int:
        return sum(len(piece.rows.label) for piece in self._pieces)

    def _whole(self) -> Rows:
        if len(self._pieces) > 1:
            self._pieces = (_Piece.joined(each.rows for each in self._pieces),)
        return self._pieces[0].rows

    def plus(self, rows: Rows) -> "Sample":
        """Pieces are merged so that each is over twice as long as the next, which keeps many small calls cheap."""
        pieces, last = list(self._pieces), [rows]
        while pieces and len(pieces[-1].rows.label) <= 2 * sum(len(each.label) for each in last):
            last.insert(0, pieces.pop().rows)
        return Sample(*pieces, _Piece.joined(last)) if len(rows.label) else self

    def plus_distinct(self, rows: Rows) -> tuple["Sample", Ints]:
        """Add the rows whose id is new, or has another timestamp than before. Returns the `Outcome` of each."""
        marks = rows.marks()
        identity = np.concatenate([*(piece.like(marks) for piece in self._pieces), marks])
        earlier = len(identity) - len(marks)
        outcomes, named = (
            np.full(len(identity), int(Outcome.ISSUED)),
            np.flatnonzero(~np.isnan(identity[:, 0])),
        )
        if (np.diff(np.sort(identity[named, 0])) == 0).any():
            keys, seconds, _, times = identity[named].T
            first = _firsts(_paired(keys, seconds))
            # A row without a time repeats its id's first, and so do all if that has none.
            original = named[
                _firsts(_paired(first, np.where(np.isinf(times + times[first]), times[first], times)))
            ]
            again = np.where(
                identity[named, 2] == identity[original, 2], Outcome.REPEATED, Outcome.OTHER_CONTENT
            )
            outcomes[named] = np.where(original == named, Outcome.ISSUED, again)
        new = outcomes[earlier:] == Outcome.ISSUED
        return self.plus(rows if new.all() else Rows(*(each[new] for each in rows))), outcomes[earlier:]

    def block(self, seed: int) -> Block:
        """Return them for plugins to calibrate on. If their propensities differ, they are thinned to the lowest."""
        rows = self._whole()
        if not np.isnan(rows.propensity).all():
            kept = thinned(seed, rows.propensity)
            rows = Rows(*(each[kept] for each in rows))
        count = len(rows.label)
        events = np.ones(count, np.bool_), np.full(count, SCRATCH), np.arange(-count, 0)
        return Block.of([*events, *rows[:4], np.zeros(count, TAG)])

    def export(self) -> dict[str, Array] | None:
        return self._whole()._asdict() if self._pieces else None

    @classmethod
    def restored(cls, saved: dict[str, Array] | None) -> "Sample":
        return cls(_Piece(Rows(**saved))) if saved else cls()


def _firsts(values: Array) -> Array:
    """Return where each value first occurs."""
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return first[inverse]


def coverable(labels: Block, classify: bool) -> Bools:
    """Return which labels a set could hold: numbers, and those that are one of the classes."""
    return (labels.label >= 0) | (not classify)


def times_of(labels: Block) -> Floats:
    return labels.columns[:, ISSUED_AT]
