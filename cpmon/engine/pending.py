"""The columns that hold what a label will need of its prediction. Each prediction has one slot in all of them."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from cpmon.engine.jit import Array
from cpmon.engine.state import Stateful, conformed

SCRATCH = 0
"""The slot of calibration rows. It is written to and never kept."""
_LARGE = 2**18


class Column:
    """One value, or one row of values, per slot.

    Read `values` anew in every block, since the array is replaced as the table grows.
    """

    __slots__ = ("values",)

    def __init__(self, values: Array) -> None:
        self.values = values

    def resize(self, used: int, capacity: int) -> None:
        """Make room for `capacity` rows, and keep the first `used`.

        The rows lie in a longer array whose untouched pages take no memory, so they seldom have to move. Moving a
        large column needs its memory twice, so that is done early.
        """
        values = self.values
        whole = values.base if isinstance(values.base, np.ndarray) else values
        reusable = whole.shape[1:] == values.shape[1:] and whole.dtype == values.dtype and whole.ndim > 0
        if not reusable or capacity > len(whole) or 4 * capacity < len(values):
            reserve = 2 * capacity if used > 1 else capacity
            if used >= _LARGE:
                reserve = max(reserve, min(32 * capacity, 2**30 // max(values[0].nbytes, 1)))
            whole = np.zeros((reserve, *values.shape[1:]), values.dtype)
            whole[:used] = values[:used]
        self.values = whole[:capacity]


class Pending(Stateful):
    """Named columns that grow and are compacted together. All parts of a monitor share them."""

    def __init__(self, capacity: int = SCRATCH + 1) -> None:
        self.columns: dict[str, Column] = {}
        self.capacity = capacity

    def column(self, name: str, width: int | None = None, dtype: DTypeLike = np.float64) -> Column:
        """Return the column of this name and width, declaring it on first use."""
        name, shape = (name, ()) if width is None else (f"{name}[{width}]", (width,))
        if name not in self.columns:
            self.columns[name] = Column(np.zeros((self.capacity, *shape), dtype))
        column = self.columns[name]
        column.values = conformed(column.values, np.dtype(dtype))
        return column

    def resize(self, used: int, capacity: int) -> None:
        self.capacity = min(self.capacity, capacity)
        for column in self.columns.values():
            column.resize(used, capacity)
        self.capacity = capacity

    def export(self) -> dict[str, Any]:
        return {name: column.values for name, column in self.columns.items()}

    def restore(self, saved: dict[str, Any]) -> None:
        self.capacity = len(next(iter(saved.values())))
        for column in self.columns.values():
            column.resize(0, self.capacity)
        for name, values in saved.items():
            column = self.columns.setdefault(name, Column(values))
            column.values = conformed(values, column.values.dtype)
