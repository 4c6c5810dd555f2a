"""Labels that are logged apart from their predictions, indexed by id."""

import numpy as np

from cpmon.engine.events import GROUP, KEY, LABEL, LABEL_CHANCE, LABEL_TIME
from cpmon.engine.jit import Floats, Ints


class Labels:
    """The fields of lone labels, and which of them have met their prediction."""

    def __init__(self, fields: Floats) -> None:
        self.fields = fields
        self.matched = np.zeros(fields.shape[1], np.bool_)
        self._order = np.argsort(fields[KEY], kind="stable")
        self._keys = fields[KEY, self._order]

    def of(self, rows: Floats) -> tuple[Ints, Ints]:
        """Return every pair of one of these rows, all of one group, and a label with its id."""
        if not len(self._keys):
            return np.zeros(0, np.int64), np.zeros(0, np.int64)
        first, last = (np.searchsorted(self._keys, rows[KEY], side) for side in ("left", "right"))
        row = np.repeat(np.arange(rows.shape[1]), last - first)
        label = self._order[np.arange(len(row)) - np.cumsum(last - first)[row] + last[row]]
        group = self.fields[GROUP, label]
        same = (self.fields[KEY + 1, label] == rows[KEY + 1, row]) & (
            ~(group > 0) | (group == rows[GROUP, row])
        )
        self.matched[label[same]] = True
        return row[same], label[same]

    def fill(self, known: Floats, row: Ints, label: Ints) -> Floats:
        """Return the rows' labels and chances, with those of the first of its pairs for each row that has no label."""
        if not len(row):
            return known
        usable = np.flatnonzero(np.isfinite(self.fields[LABEL, label]) & np.isnan(known[0, row]))
        usable = usable[np.lexsort((label[usable], self.fields[LABEL_TIME, label[usable]]))]
        rows, first = np.unique(row[usable], return_index=True)
        known = known.copy()
        known[0, rows], chance = self.fields[[LABEL, LABEL_CHANCE]][:, label[usable[first]]]
        known[1, rows] = np.where(np.isnan(chance), known[1, rows], chance)
        return known
