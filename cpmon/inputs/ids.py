"""The ids of the rows that have just come, as text. The ledger keeps only their keys."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from cpmon.engine.jit import Array, Floats, Ints, scan
from cpmon.inputs import cells
from cpmon.inputs.tables import as_text
from cpmon.inputs.vocabulary import LONGEST_NAME

_FEW = 1024
"""The ids of a call with at most so many rows go in a dict. Those of a larger one are indexed when first sought."""


class Ids:
    """Finds an id by the first half of its key."""

    def __init__(self) -> None:
        self.loose: dict[float, Any] = {}
        self._columns: list[tuple[Floats, pl.Series]] = []
        self._indexes: list[Array] = []

    def add(self, keys: Floats, ids: pl.Series) -> None:
        if len(keys) <= _FEW:
            self.loose.update(zip(keys.tolist(), cells.texts(ids).to_list(), strict=True))
        else:
            self._columns.append((keys.copy(), ids))

    def find(self, keys: Floats, found: list[Any]) -> None:
        """Fill the gaps in `found` with the ids of these keys, as far as they are known here."""
        if self.loose:
            found[:] = [
                self.loose.get(key) if id is None else id
                for key, id in zip(keys.tolist(), found, strict=True)
            ]
        for here, ids in self._indexed(keys):
            for place, id in zip(here.tolist(), ids.to_list(), strict=True):
                found[place] = found[place] or id

    def among(self, keys: Floats) -> tuple[Floats, pl.Series]:
        """Return those of these keys that are known, and their ids."""
        loose = [key for key in keys.tolist() if key in self.loose] if self.loose else []
        found = [(keys[here], ids) for here, ids in self._indexed(keys)]
        found.append(
            (np.array(loose, np.float64), pl.Series([self.loose[key] for key in loose], dtype=pl.String))
        )
        return np.concatenate([each for each, _ in found]), pl.concat([each for _, each in found])

    def _indexed(self, keys: Floats) -> Iterator[tuple[Ints, pl.Series]]:
        """Yield the places of the keys that each column has, and their ids."""
        for known, _ in self._columns[len(self._indexes) :]:
            _index(known, index := np.full(2 << len(known).bit_length(), -1, np.int32))
            self._indexes.append(index)
        for (known, ids), index in zip(self._columns, self._indexes, strict=True):
            _seek(known, index, keys, places := np.empty(len(keys), np.int64))
            if len(here := np.flatnonzero(places >= 0)):
                yield here, cells.texts(ids[places[here]])


def _spelled(id: Any) -> str | None:
    if type(id) is int or (type(id) is str and id.isascii()):
        return str(id).strip()[:LONGEST_NAME]
    text = "|".join(str(as_text(part)).strip() for part in id) if type(id) is tuple else as_text(id)
    return text and text.strip()[:LONGEST_NAME]


@scan
def _place(known: Floats, index: Array, key: float) -> int:
    """Return where the index holds a key, or would. Keys are hashes, so their last bits are as good as any."""
    place = int(key) & (len(index) - 1)
    while index[place] >= 0 and known[index[place]] != key:
        place = (place + 1) & (len(index) - 1)
    return place


@scan
def _index(known: Floats, index: Array) -> None:
    for row, key in enumerate(known):
        if not np.isnan(key):
            index[_place(known, index, key)] = row


@scan
def _seek(known: Floats, index: Array, keys: Floats, places: Ints) -> None:
    for i, key in enumerate(keys):
        places[i] = -1 if np.isnan(key) else index[_place(known, index, key)]


class RecentIds:
    """Keeps each id until observers have been shown its row, which is before the second `age` after it came."""

    def __init__(self) -> None:
        self.new, self._held = Ids(), Ids()
        self._released: list[Ids] = []
        self._old: list[Ids] = []

    def hold(self, ids: Ids) -> None:
        """Keep these ids until the next such call. A replay reads rows long before it enters their labels."""
        if ids is not self._held:
            self._released.append(self._held)
            self._held = ids

    def age(self) -> None:
        self.new, self._released, self._old = Ids(), [], [self.new, *self._released]

    def finder(self) -> "Finder":
        return Finder(self._held, self.new, *self._released, *self._old)


class Finder:
    """Returns the id of each key, or None. It goes on working after its monitor has forgotten them."""

    def __init__(self, *sources: Ids) -> None:
        self._sources = sources

    def __call__(self, keys: Floats) -> list[str | None]:
        found, keys = [None] * len(keys), np.array(keys)
        for source in self._sources:
            if None in found:
                source.find(keys, found)
        return [*map(_spelled, found)]
