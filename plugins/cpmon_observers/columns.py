"""The columns that an incident's `where` can name, as one table of numbers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cpmon.plugin import Array, Block, Bools, Ints, Setup, category

Where = Sequence[Mapping[str, Any]]
GROUP, VERSION, SEGMENT, OUTCOME, FEATURES = range(5)
"""The table's first columns. `OUTCOME` holds a classifier's label, or else the prediction."""
NULL, OTHERS = "null", "(other)"
"""How a missing value is named, and the segments past the cap."""
_MOST_FEATURES = 1000
_CUT = 200
"""A name of this length may have been cut, and then no longer gives its code."""


class Columns:
    """A value is NaN where it is null, or the monitor has no such column. A name is held as its code."""

    def __init__(self, setup: Setup) -> None:
        self._setup, config = setup, setup.monitor.config
        outcome = config.label if setup.classify else config.prediction
        self.names = [config.by, config.model_version, config.segment, outcome]
        self.names += setup.features[:_MOST_FEATURES]

    def categorical(self) -> Bools:
        features = self._setup.monitor.categorical[:_MOST_FEATURES]
        return np.array([True, True, True, self._setup.classify, *features])

    def values(self, block: Block, events: Ints, codes: Ints) -> Array:
        """Return the table of these events, whose groups and versions have these codes."""
        values = np.empty((len(events), len(self.names)), np.float32)
        values[:, :SEGMENT], values[:, SEGMENT:FEATURES] = np.where(codes > 0, codes, np.nan), np.nan
        if (segment := self.names[SEGMENT]) and self.place(segment, True) == SEGMENT:
            values[:, SEGMENT] = block.columns[events, self._setup.index("segment")]
        if self._setup.classify:
            values[:, OUTCOME] = np.where(block.label[events] >= 0, block.label[events], np.nan)
        elif block.outputs.shape[1]:
            values[:, OUTCOME] = block.outputs[events, 0].clip(-1e38, 1e38)
        values[:, FEATURES:] = block.features.take(events, 0)[:, :_MOST_FEATURES]
        return values

    def place(self, name: str, by_name: bool) -> int:
        """A column may have a role and be a feature too. If it is a category, the feature has all its values."""
        first, last = self.names.index(name), len(self.names) - 1 - self.names[::-1].index(name)
        return first if by_name and (first < SEGMENT or not self.categorical()[last]) else last

    def without(self, where: Where, *columns: int) -> Where:
        return [each for each in where if each["column"] not in [self.names[column] for column in columns]]

    def text(self, column: int, code: float) -> str | None:
        """Return the name behind a code, or None if it is no longer known."""
        monitor = self._setup.monitor
        if np.isnan(code):
            return NULL
        if column >= FEATURES:
            return monitor.category(column - FEATURES, code)
        if column == OUTCOME:
            return self._setup.classes[int(code)]
        name = (monitor.group, monitor.version, monitor.segment)[column](int(code))
        return OTHERS if name is None else name or NULL

    def shown(self, column: int, value: float) -> str | float | None:
        if np.isnan(value):
            return None
        return self.text(column, value) if self.categorical()[column] else float(str(np.float32(value)))

    def matches(self, values: Array, where: Where) -> Bools:
        """Return the rows on which all conditions hold. One on a column that is not here holds on all."""
        inside = np.ones(len(values), np.bool_)
        for condition in (each for each in where if each["column"] in self.names):
            found = values[:, column := self.place(condition["column"], "values" in condition)]
            if (names := condition.get("values")) is not None:
                inside &= np.isin(found, self._codes(column, found, names)) | (
                    np.isnan(found) & (NULL in names)
                )
            if condition.get("above") is not None:
                inside &= found > np.float32(condition["above"])
            if condition.get("up_to") is not None:
                inside &= found <= np.float32(condition["up_to"])
        return inside

    def _codes(self, column: int, found: Array, names: Sequence[str]) -> list[float]:
        if column >= FEATURES and max(map(len, names), default=0) < _CUT:
            return [*map(category, names)]
        wanted, present = set(names), np.unique(found[~np.isnan(found)]) if self.categorical()[column] else ()
        return [code for code in present if self.text(column, code) in wanted]
