"""Arrays that grow as they are needed, and tables whose changes in a failed call can be taken back."""

from typing import Any

import numpy as np

from cpmon.engine.jit import Array, scan
from cpmon.engine.state import Stateful


def grown(values: Array, *sizes: int) -> Array:
    """Return the array if its first axes have at least these sizes, or else a copy padded with zeros.

    An axis that grows is at least doubled, so that growing one step at a time stays cheap.
    """
    if all(size <= length for size, length in zip(sizes, values.shape, strict=False)):
        return values
    shape = [n if size <= n else max(size, 2 * n) for size, n in zip(sizes, values.shape, strict=False)]
    larger = np.zeros((*shape, *values.shape[len(sizes) :]), values.dtype)
    larger[tuple(map(slice, values.shape))] = values
    return larger


@scan
def edit(versions: Array, i: int, call: int) -> Any:
    """Return row i of a `Table`, to be changed. The first time in each call, a copy of it is kept."""
    if versions[i, 0]["call"] != call:
        versions[i, 1] = versions[i, 0]
        versions[i, 0]["call"] = call
    return versions[i, 0]


class Table(Stateful):
    """Records that are changed through `edit` only, so that `roll_back` can undo the latest call."""

    def __init__(self, fields: list[Any], rows: int = 0) -> None:
        self.versions = np.zeros((rows, 2), np.dtype([("call", "i8"), *fields], align=True))
        """Each row as it is, and as it was before the last call that changed it."""

    @property
    def rows(self) -> Array:
        return self.versions[:, 0]

    def edit(self, i: int, call: int) -> Any:
        self.versions = grown(self.versions, i + 1)
        edit(self.versions, i, call)
        return self.versions[i, 0]

    def cleared(self, i: int, call: int) -> Any:
        """Set row i to zeros, and return it to be changed."""
        self.edit(i, call)
        blank = np.zeros(1, self.versions.dtype)
        blank["call"] = call
        self.versions[i, :1] = blank
        return self.versions[i, 0]

    def roll_back(self, call: int) -> None:
        changed = np.flatnonzero(self.rows["call"] == call)
        self.versions[changed, 0] = self.versions[changed, 1]

    def export(self) -> dict[str, Any]:
        return {name: self.rows[name].copy() for name in self.versions.dtype.names[1:]}  # type: ignore[index]

    def restore(self, saved: dict[str, Any]) -> None:
        self.versions = np.zeros((len(next(iter(saved.values()))), 2), self.versions.dtype)
        for name, values in saved.items():
            self.rows[name] = values
