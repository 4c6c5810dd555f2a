"""A block: predictions and labels in arrival order, as one array per field."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cpmon.engine.jit import Array, Bools, Floats, Ints, read_only

ISSUED_AT, ARRIVED_AT, LOGGED = range(3)
"""The first entries of `Block.columns` are two times in seconds, NaN where the rows do not say. The set that the
model already serves starts at `LOGGED`, and the columns that plugins need follow it."""

TAG = np.dtype(
    [
        ("record", "i4"),  # where the ledger keeps the prediction's answer
        ("part", "i4"),
        ("position", "i8"),  # the row at which users see this event: see `Issued.position`
        ("made_at", "i8"),  # the position of its prediction
        ("time", "f8"),  # the prediction's timestamp, or else the clock at its arrival
        # The label gate decides the rest.
        ("weight", "f8"),  # how many rows a label stands for in the counts; 0 if it has been counted before
        ("teaches", "?"),  # whether the monitor's method may learn from it now; true for every prediction
        ("sampled", "?"),  # whether it is a label that has just come, and belongs to the uniform sample
        ("matured", "?"),  # whether it belongs to a fair sample of a complete cohort, as evidence must
        ("bias", "i1"),  # whether labelled rows look picked: see `labels.selection_bias`
    ],
    align=True,
)
"""What the core knows of an event beside its values."""


class Arrays(NamedTuple):
    """A block's arrays, as kernels take them."""

    is_label: Bools
    slot: Ints
    row: Ints
    label: Floats
    outputs: Floats
    features: NDArray[np.float32]
    columns: Floats
    tags: Array

    @classmethod
    def blank(cls, events: int, outputs: int, features: int, columns: int) -> "Arrays":
        return cls(
            np.empty(events, np.bool_),
            np.empty(events, np.int64),
            np.empty(events, np.int64),
            np.empty(events),
            np.empty((events, outputs)),
            np.empty((events, features), np.float32),
            np.empty((events, columns)),
            np.empty(events, TAG),
        )


@dataclass(slots=True, eq=False)
class Block:
    """Events in arrival order. Every array has one entry per event, and is read-only.

    At a label, `slot`, `row`, `outputs`, `features` and `columns` are those of its prediction.
    """

    is_label: Bools
    slot: Ints
    """The prediction's place in the pending columns. It is valid in this block only."""
    row: Ints
    """How many predictions its part made before this one. Calibration rows count up to -1."""
    label: Floats
    """NaN at a prediction. For classes it is the class's index, or -1 for none of them."""
    outputs: Floats
    """Shape (events, 1) for regression, and (events, classes) for probabilities."""
    features: NDArray[np.float32]
    """Shape (events, features), with NaN for null. A category is a whole-number code."""
    columns: Floats
    """Further inputs, found by `Setup.index`."""
    tags: Array
    """For the core: a `TAG` for each event."""
    start: int = 0
    """How many events the plugins have been shown since calibration."""

    def __len__(self) -> int:
        return len(self.slot)

    def arrays(self) -> Arrays:
        return Arrays(
            self.is_label,
            self.slot,
            self.row,
            self.label,
            self.outputs,
            self.features,
            self.columns,
            self.tags,
        )

    @staticmethod
    def of(arrays: Sequence[Array]) -> "Block":
        """Make a block of these arrays, and lock them."""
        is_label, slot, row, label, outputs, features, columns, tags = map(read_only, arrays)
        return Block(is_label, slot, row, label, outputs, features, columns, tags)

    @staticmethod
    def join(blocks: Sequence["Block"]) -> "Block":
        fields = zip(*(block.arrays() for block in blocks), strict=True)
        return blocks[0] if len(blocks) == 1 else Block.of([_joined(parts) for parts in fields])

    def take(self, which: slice | Bools | Ints) -> "Block":
        """Return the events that a slice, mask or index array picks."""
        if isinstance(which, slice):
            return Block(
                self.is_label[which],
                self.slot[which],
                self.row[which],
                self.label[which],
                self.outputs[which],
                self.features[which],
                self.columns[which],
                self.tags[which],
            )
        places = which.nonzero()[0] if which.dtype == np.bool_ else which
        return Block.of([array.take(places, 0) for array in self.arrays()])

    def replace(self, **arrays: Array) -> "Block":
        """Return the same events with other arrays in these fields."""
        return Block.of(self.arrays()._replace(**arrays))

    def unlabelled(self) -> "Block":
        """Return the same rows as predictions."""
        return self.replace(is_label=np.zeros(len(self), np.bool_), label=np.full(len(self), np.nan))


def _joined(parts: Sequence[Array]) -> Array:
    """NumPy would compare the fields of records for each part, which takes far longer than copying them."""
    return np.frombuffer(b"".join(parts), TAG) if parts[0].dtype == TAG else np.concatenate(parts)  # type: ignore[arg-type]
