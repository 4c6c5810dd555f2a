"""Arrays that grow as they are needed, and tables whose changes in a failed call can be taken back."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from cpmon.engine.jit import Array, Ints, scan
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


class Ragged(Stateful):
    """An array for each part, each only as long as that part needs. They lie end to end, so a kernel can take all.

    Part i has `values[start : start + length]`, where `start, length = spans[i]`.
    """

    state = {"values": "values", "spans": "spans"}

    def __init__(self, dtype: DTypeLike, *shape: int) -> None:
        self.values, self.spans = np.zeros((0, *shape), dtype), np.zeros((0, 2), np.int64)

    def of(self, part: int) -> Array:
        start, length = self.spans[part] if part < len(self.spans) else (0, 0)
        return self.values[start : start + length]

    def export(self) -> dict[str, Any]:
        return {"values": self.values[: self.spans.sum(axis=1).max(initial=0)], "spans": self.spans}

    def reserve(self, parts: Ints, lengths: Ints, most: int) -> None:
        """Make the arrays of these parts at least so long, but no longer than `most`. New entries are zero."""
        self.spans = grown(self.spans, int(parts.max()) + 1)
        short = np.minimum(lengths, most) > self.spans[parts, 1]
        end = int(self.spans.sum(axis=1).max()) if short.any() else 0
        for part, length in zip(
            parts[short].tolist(), np.minimum(2 * lengths[short], most).tolist(), strict=True
        ):
            self.values, old = grown(self.values, end + length), self.of(part)
            self.values[end : end + len(old)], self.spans[part] = old, (end, length)
            end += length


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
