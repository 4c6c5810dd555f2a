"""A block: predictions and labels in arrival order, as one array per field."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cpmon.engine.jit import Array, Bools, Floats, Ints

ISSUED_AT, ARRIVED_AT, CHANCE, LOGGED = range(4)
"""The first entries of `Block.columns`: two times in seconds and the chance of being labelled, NaN where the
rows do not say. What the model already serves follows, and then what plugins need."""


@dataclass(slots=True, eq=False)
class Block:
    """Events in arrival order. Every array has one entry per event, and is not to be written to.

    At a label, `slot`, `row`, `outputs`, `features` and `columns` are those of its prediction.
    """

    is_label: Bools
    slot: Ints
    """The prediction's place in the pending columns. It is valid in this block only."""
    row: Ints
    """How many predictions came before this one. Calibration rows count up to -1."""
    label: Floats
    """NaN at a prediction. For classes it is the class's index, or -1 for none of them."""
    outputs: Floats
    """Shape (events, 1) for regression, and (events, classes) for probabilities."""
    features: NDArray[np.float32]
    """Shape (events, features), with NaN for null. A category is a whole-number code."""
    columns: Floats
    """Further inputs, found by `Setup.index`."""
    start: int = 0
    """How many events the plugins have been shown since calibration."""

    def __len__(self) -> int:
        return len(self.slot)

    def arrays(self) -> list[Array]:
        return [self.is_label, self.slot, self.row, self.label, self.outputs, self.features, self.columns]

    def take(self, which: slice | Bools | Ints) -> "Block":
        """Return the events that a slice, mask or index array picks."""
        return Block.of([array[which] for array in self.arrays()])

    @staticmethod
    def of(arrays: Sequence[Array]) -> "Block":
        is_label, slot, row, label, outputs, features, columns = arrays
        return Block(is_label, slot, row, label, outputs, features, columns)

    @staticmethod
    def join(blocks: Sequence["Block"]) -> "Block":
        fields = zip(*(block.arrays() for block in blocks), strict=True)
        return Block.of([np.concatenate(parts) for parts in fields])

    def unlabelled(self) -> "Block":
        """Return the same rows as predictions."""
        block = self.take(slice(None))
        block.is_label, block.label = np.zeros(len(self), np.bool_), np.full(len(self), np.nan)
        return block
