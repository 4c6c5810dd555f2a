"""Single events on their way in. Labels wait here, and enter with the next prediction as one block.

That halves the time of a prediction and its label under `aci`.
"""

import struct
from collections.abc import Sequence

import numpy as np

from cpmon.engine.jit import Floats
from cpmon.pipeline.transaction import Transaction

LENGTH = 16
"""So many labels can wait."""


class Queue:
    """A small table of events that is written in place, since building an array would cost more than a scan."""

    def __init__(self, width: int) -> None:
        self._table = np.empty((LENGTH + 2, width))
        self._views = [self._table[:count] for count in range(LENGTH + 3)]
        self._pack, self._bytes = struct.Struct(f"{width}d").pack_into, self._table.data
        self._stride = 8 * width
        self.count = 0
        """How many labels wait."""
        self.suspect = False
        """Whether a call that held the waiting labels has failed."""

    def put(self, label: list[float]) -> None:
        self._pack(self._bytes, self.count * self._stride, *label)
        self.count += 1

    def empty(self, transaction: Transaction, more: Sequence[list[float]]) -> Floats:
        """Return the waiting labels, and then more events. If the call fails, the labels go on waiting."""
        count = self.count
        if count:
            transaction.undo.append((self._put_back, count))
            self.count, self.suspect = 0, False
        for event in more:
            self._pack(self._bytes, count * self._stride, *event)
            count += 1
        return self._views[count]

    def pop(self, transaction: Transaction) -> Floats:
        """Return the label that has waited longest."""
        before = self._table.copy()
        transaction.undo += (np.copyto, self._table, before), (self._put_back, self.count)
        self._table[:-1], self.count, self.suspect = before[1:], self.count - 1, self.count > 1
        return before[:1]

    def _put_back(self, count: int) -> None:
        self.count, self.suspect = count, True
