"""How the categories of each feature are spelt. Events hold only their codes, which are hashes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cpmon.engine.state import Stateful
from cpmon.inputs.cells import category
from cpmon.inputs.vocabulary import LONGEST_NAME

_FEWEST, _MOST, _IN_ALL = 256, 20_000, 400_000
"""How many names a feature's table holds: its share of the last number, within the first two."""

Names = dict[float, str]


class Spellings(Stateful):
    """Each feature has a table that fills and the full one before it, so a name that is still in use is kept."""

    def __init__(self, features: int) -> None:
        self.most = min(max(_IN_ALL // max(features, 1), _FEWEST), _MOST)
        self._tables: dict[int, tuple[Names, Names]] = {}

    def reader(self, feature: int) -> Callable[[str | None], float]:
        """Return a function that gives a category's code, and notes its name. It serves for one call's rows."""
        new, old = self._tables.setdefault(feature, ({}, {}))
        if len(new) >= self.most:
            new, old = self._tables[feature] = {}, new

        def read(text: str | None) -> float:
            code = category(text)
            if code not in new and text and code == code and len(new) < self.most:
                new[code] = old.get(code) or text.strip()[:LONGEST_NAME]
            return code

        return read

    def is_full(self, feature: int) -> bool:
        return len(self._tables[feature][0]) >= self.most

    def is_fresh(self, feature: int, code: float) -> bool:
        """Whether reading this category would note something."""
        return code == code and not (feature in self._tables and code in self._tables[feature][0])

    def name(self, feature: int, code: float) -> str | None:
        return next((table[code] for table in self._tables.get(feature, ()) if code in table), None)

    def checkpoint(self) -> Callable[[], None]:
        """Return a function that forgets what is read from now on."""
        tables, sizes = self._tables.copy(), [len(new) for new, _ in self._tables.values()]

        def roll_back() -> None:
            self._tables = tables.copy()
            for (new, _), size in zip(tables.values(), sizes, strict=True):
                while len(new) > size:
                    new.popitem()

        return roll_back

    def export(self) -> dict[str, Any]:
        return {
            str(feature): [
                {"codes": np.fromiter(each, np.float32), "names": [*each.values()]} for each in both
            ]
            for feature, both in self._tables.items()
        }

    def restore(self, saved: dict[str, Any]) -> None:
        def table(part: dict[str, Any]) -> Names:
            return dict(zip(part["codes"].tolist(), part["names"], strict=True))

        self._tables = {int(feature): (table(new), table(old)) for feature, (new, old) in saved.items()}
