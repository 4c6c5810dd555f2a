"""The ids of the rows that have just come, as text. The ledger keeps only their keys."""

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

    def find(self, keys: Floats) -> list[str | None]:
        found = [self.loose.get(key) for key in keys.tolist()] if self.loose else [None] * len(keys)
        for known, _ in self._columns[len(self._indexes) :]:
            _index(known, index := np.full(2 << len(known).bit_length(), -1, np.int32))
            self._indexes.append(index)
        for (known, ids), index in zip(self._columns, self._indexes, strict=True):
            _seek(known, index, np.array(keys), places := np.empty(len(keys), np.int64))
            if len(here := np.flatnonzero(places >= 0)):
                for place, id in zip(here.tolist(), cells.texts(ids[places[here]]).to_list(), strict=True):
                    found[place] = id
        return [*map(_spelled, found)]


def _spelled(id: Any) -> str | None:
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
        found: list[str | None] = [None] * len(keys)
        missing = np.arange(len(keys))
        for source in self._sources:
            if len(missing):
                for place, id in zip(missing.tolist(), source.find(keys[missing]), strict=True):
                    found[place] = id
                missing = missing[[found[place] is None for place in missing.tolist()]]
        return found
