"""Labels that are logged apart from their predictions, indexed by id."""

import numpy as np

from cpmon.engine.events import GROUP, KEY, LABEL, LABEL_PROPENSITY, LABEL_TIME
from cpmon.engine.jit import Floats, Ints
from cpmon.engine.keys import SortedKeys


class Labels:
    """The fields of lone labels, and which of them have met their prediction."""

    def __init__(self, fields: Floats) -> None:
        self.fields = fields
        self.matched, self._keys = np.zeros(fields.shape[1], np.bool_), SortedKeys(fields[KEY])

    def of(self, rows: Floats) -> tuple[Ints, Ints]:
        """Return every pair of one of these rows, all of one group, and a label with its id."""
        if not len(self.matched):
            return np.zeros(0, np.int64), np.zeros(0, np.int64)
        row, label = self._keys.pairs(rows[KEY])
        group = self.fields[GROUP, label]
        same = (self.fields[KEY + 1, label] == rows[KEY + 1, row]) & (
            ~(group > 0) | (group == rows[GROUP, row])
        )
        self.matched[label[same]] = True
        return row[same], label[same]

    def fill(self, known: Floats, row: Ints, label: Ints) -> Floats:
        """Return the rows' labels and propensities, taking those of its first pair where a row has none."""
        if not len(row):
            return known
        usable = np.flatnonzero(np.isfinite(self.fields[LABEL, label]) & np.isnan(known[0, row]))
        usable = usable[np.lexsort((label[usable], self.fields[LABEL_TIME, label[usable]]))]
        rows, first = np.unique(row[usable], return_index=True)
        known = known.copy()
        known[0, rows], propensity = self.fields[[LABEL, LABEL_PROPENSITY]][:, label[usable[first]]]
        known[1, rows] = np.where(np.isnan(propensity), known[1, rows], propensity)
        return known
