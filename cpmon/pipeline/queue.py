"""Single events on their way into the engine."""

import struct
from collections.abc import Callable

import numpy as np

from cpmon.engine.jit import Floats
from cpmon.errors import PluginError
from cpmon.pipeline.fleet import Fed

LENGTH = 16
"""So many labels can wait. They enter with the next call of any other kind, as one block with its events."""


class Queue:
    """A small table of events that is written in place, since building an array would cost more than a scan."""

    def __init__(self, width: int) -> None:
        self._table = np.empty((LENGTH + 2, width))
        self._views = {count: self._table[:count] for count in (1, 2, 3)}
        self._pack, self._bytes, self._stride = (
            struct.Struct(f"{width}d").pack_into,
            self._table.data,
            8 * width,
        )
        self.count = 0
        self.suspect = False
        """Whether a plugin has failed on a block that held the waiting labels."""

    def put(self, label: list[float]) -> bool:
        """Add a label, and return whether the queue is full."""
        self._pack(self._bytes, self.count * self._stride, *label)
        self.count += 1
        return self.count >= LENGTH

    def send(self, enter: Callable[[Floats], Fed], *events: list[float]) -> Fed:
        """Enter the waiting labels and then these events. If that fails, the labels go on waiting."""
        waiting = count = self.count
        for event in events:
            self._pack(self._bytes, count * self._stride, *event)
            count += 1
        self.count = 0
        try:
            return enter(self._views[count] if count <= 3 else self._table[:count])
        except Warning:
            raise
        except BaseException:
            self.count, self.suspect = waiting, waiting > 0
            raise

    def sort_out(self, enter: Callable[[Floats], Fed], mend: Callable[[], None]) -> int:
        """Enter suspect labels one by one. Those on which a plugin fails again are dropped; returns how many."""
        dropped = 0
        while self.count:
            mend()
            try:
                enter(self._table[:1])
            except PluginError:
                dropped += 1
            self.count -= 1
            self._table[:-1] = self._table[1:]
        self.suspect = False
        return dropped
