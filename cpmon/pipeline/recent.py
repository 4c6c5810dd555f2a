"""Keeps the latest labelled rows of each part, for `recalibrate`."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from cpmon.engine.block import ISSUED_AT, Block
from cpmon.engine.jit import Array, Bools, Floats, Ints
from cpmon.engine.keys import uniforms
from cpmon.engine.state import Stateful
from cpmon.labels.selection_bias import UNREPRESENTATIVE
from cpmon.pipeline.sample import Rows
from cpmon.pipeline.transaction import Transaction

_SEED = 0x2ECE27
_MOST_PIECES = 32


class _Labels(NamedTuple):
    """The first four fields are those of `Rows`. `position` says when each label matured."""

    label: Floats
    outputs: Floats
    features: Array
    columns: Floats
    part: Array
    position: Ints
    row: Ints

    @classmethod
    def joined(cls, pieces: Iterable["_Labels"]) -> "_Labels":
        return cls(*map(np.concatenate, zip(*pieces, strict=True)))

    def take(self, places: Ints) -> "_Labels":
        return _Labels._make(each[places] for each in self)


class RecentLabels(Stateful):
    """Holds only labels that are a fair sample: matured, thinned to one propensity, and not picked by the output."""

    def __init__(self, size: int, seed: int, transaction: Transaction) -> None:
        self.size, self._seed, self._transaction = size, seed ^ _SEED, transaction
        """How many rows are kept of each part. Up to three times as many gather before the older ones go."""
        self._pieces: list[_Labels] = []

    def take(self, block: Block, broken: Bools) -> None:
        tags = block.tags
        if not len(fair := np.flatnonzero(tags["matured"] & (tags["bias"] != UNREPRESENTATIVE) & ~broken)):
            return
        labels = _Labels(*block.arrays()[3:7], tags["part"], tags["position"], block.row)
        fair = self._latest(labels, fair, self.size) if len(fair) > self.size else fair
        first, *rest = *self._pieces, labels.take(fair)
        if sum(len(each.row) for each in rest) > len(first.row) + self.size:
            first, rest = self._trimmed([first, *rest]), []
        elif len(rest) > _MOST_PIECES:
            rest = [_Labels.joined(rest)]
        self._transaction.set(self, "_pieces", [first, *rest])

    def forget(self, number: int) -> None:
        others = [each.take(np.flatnonzero(each.part != number)) for each in self._pieces]
        self._transaction.set(self, "_pieces", others)

    def rows(self, first_rows: dict[int, int], most: int) -> dict[int, Rows]:
        """Return the latest rows of these parts, oldest first, from each one's given row on."""
        if not self._pieces:
            return {}
        labels, found = self._trimmed(self._pieces), {}
        for number, first in first_rows.items():
            own = np.arange(*np.searchsorted(labels.part, [number, number + 1]))
            if len(own := own[labels.row[own] >= first]):
                unknown = np.full((min(len(own), most), 3), np.nan)
                found[number] = Rows(
                    *labels.take(self._latest(labels, own, most))[:4], unknown[:, 0], unknown
                )
        return found

    def _trimmed(self, pieces: list[_Labels]) -> _Labels:
        labels = _Labels.joined(pieces)
        return labels.take(self._latest(labels, np.arange(len(labels.row)), self.size))

    def _latest(self, labels: _Labels, places: Ints, most: int) -> Ints:
        """Return the places of each part's last labels, by part and then oldest first.

        Labels that matured together count in the order of their predictions, since a dump may be sorted by outcome.
        A batch of one timestamp may be sorted too, so if only some of it fits, those rows are drawn at random.
        """
        places = places[np.lexsort((labels.row[places], labels.position[places], labels.part[places]))]
        part, time = labels.part[places], labels.columns[places, ISSUED_AT]
        same_part = part[1:] == part[:-1]
        kept = np.ones(len(places), np.bool_)
        kept[:-most] = part[most:] != part[:-most]
        batch = np.concatenate([[0], np.cumsum(~same_part | (time[1:] != time[:-1]))])
        for cut in np.flatnonzero(~kept[:-1] & kept[1:] & (batch[1:] == batch[:-1])).tolist():
            start, stop = np.searchsorted(batch, [batch[cut], batch[cut] + 1])
            draws, fit = uniforms(self._seed, labels.row[places[start:stop]]), stop - cut - 1
            kept[start:stop] = False
            kept[start + np.argpartition(draws, fit)[:fit]] = True
        return places[kept]

    def export(self) -> dict[str, Any]:
        return self._trimmed(self._pieces)._asdict() if self._pieces else {}

    def restore(self, saved: dict[str, Any]) -> None:
        self._pieces = [_Labels(**saved)] if saved else []
