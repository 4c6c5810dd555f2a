"""The columnar table of predictions that await their label."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from cpmon.engine.jit import Array, Ints
from cpmon.engine.state import Stateful

SCRATCH = 0
"""The slot of predictions that no label can find. It is written to and never kept."""
_STEP = 65_536


class Column:
    """One value, or one row of values, per slot.

    Read `values` anew in every block, since the array is replaced as the table grows.
    """

    __slots__ = ("values",)

    def __init__(self, values: Array) -> None:
        self.values = values


class Pending(Stateful):
    """Named columns that grow and are compacted together."""

    def __init__(self, capacity: int = 1) -> None:
        self._columns: dict[str, Column] = {}
        self.capacity = capacity
        self.used: int | None = None
        """If set, only so many slots are exported."""

    def column(self, name: str, width: int | None = None, dtype: DTypeLike = np.float64) -> Column:
        """Return the column of this name, declaring it on first use."""
        if name not in self._columns:
            shape = (self.capacity,) if width is None else (self.capacity, width)
            self._columns[name] = Column(np.zeros(shape, dtype))
        return self._columns[name]

    def compact(self, keep: Ints, capacity: int) -> None:
        """Move the slots `keep` to the front, in order, and make the table `capacity` slots long."""
        for column in self._columns.values():
            column.values = compacted(column.values, keep, capacity)
        self.capacity = capacity

    def export(self) -> dict[str, Any]:
        return {name: column.values[: self.used] for name, column in self._columns.items()}

    def restore(self, saved: dict[str, Any]) -> None:
        for name, values in saved.items():
            self.column(name).values = values
            self.capacity = len(values)


def compacted(values: Array, keep: Ints, capacity: int) -> Array:
    """Return an array of `capacity` rows that starts with the rows `keep`, which ascend. `values` is used up.

    It lies in a longer array whose untouched pages take no memory, so that rows can mostly move in place.
    """
    whole = values.base if isinstance(values.base, np.ndarray) and values.base.ndim == values.ndim else values
    if capacity > len(whole) or 4 * capacity < len(values) or whole.dtype != values.dtype:
        whole = np.zeros((_reserve(values, len(keep), capacity), *values.shape[1:]), values.dtype)
    for start in range(0, len(keep), _STEP):
        rows = keep[start : start + _STEP]
        if whole is not values.base or rows[-1] != start + len(rows) - 1:
            whole[start : start + len(rows)] = values.take(rows, axis=0)
    return whole[:capacity]


def _reserve(values: Array, kept: int, capacity: int) -> int:
    """Return how many rows to reserve. Moving a large column needs its memory twice, so that is done early."""
    if kept < 4 * _STEP:
        return 2 * capacity if kept > 1 else capacity
    return max(2 * capacity, min(32 * capacity, 2**30 // max(values[0].nbytes, 1)))
