"""The ledger: which predictions are pending, which are settled, and which labels wait."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from cpmon.engine import admission
from cpmon.engine.admission import BOOK, NO_SLOT, RECORD, REMEMBERED, SLOT
from cpmon.engine.block import Block
from cpmon.engine.events import VALUES
from cpmon.engine.jit import Floats, Ints
from cpmon.engine.pending import SCRATCH, Pending, compacted
from cpmon.engine.state import Stateful

SLACK = 256
"""The least room that a compaction leaves, so that single events seldom cause one."""


class Shape(NamedTuple):
    """What the ledger must know of an event's values."""

    classify: bool
    outputs: int
    features: int
    limits: Floats
    """For every field of an event: its lowest and highest value, and 1 if it may be null."""


class Ledger(Stateful):
    """Turns events into blocks in which every label has its prediction's slot.

    Call `make_room` when `room` is short, then `admit`, then either `answer` or `undo`.
    """

    state = ("books", "records", "answers", "pending")

    def __init__(self, shape: Shape, answer_width: int, max_pending: int, max_age: float) -> None:
        self.books = np.zeros(2, BOOK)
        self.books["slots"] = self.books["oldest_slot"] = SCRATCH + 1
        self.books["outputs"], self.books["classify"] = shape.outputs, shape.classify
        self.books["max_pending"], self.books["max_age"] = max_pending, max_age
        self.records = np.zeros(0, RECORD)
        self.answers = np.zeros((0, answer_width))
        self.pending = Pending()
        self.room = 0
        """At least this many events can be admitted."""
        self._limits = shape.limits
        self._slots = self.pending.column("slot", dtype=SLOT)
        self._values = self.pending.column("values", len(shape.limits) - VALUES - shape.features)
        self._features = self.pending.column("features", shape.features, np.float32)
        self._reindex()

    def count(self, name: str) -> int:
        """Return one of the counts of `admission.BOOK`."""
        return int(self.books[name][0])

    def admit(self, events: Floats) -> tuple[Block, Ints, int]:
        """Return the block that the events make, the fate of each event, and how many need reporting."""
        self.room -= len(events)
        fates, notable, is_label, slot, row, label, outputs, features, columns = admission.admit(
            events,
            self._limits,
            self.books,
            self._index,
            self.records,
            self._slots.values,
            self._values.values,
            self._features.values,
        )
        return Block(is_label, slot, row, label, outputs, features, columns), fates, notable

    def answer(self, events: Floats, fates: Ints, issued: Floats) -> Floats:
        """Return an answer for every prediction among the events. A repeat gets its first one."""
        return admission.answer(events, fates, issued, self.answers)

    def undo(self) -> None:
        """Forget the last call of `admit`."""
        self.books[0] = before = self.books[1]
        records = self.records[: before["records"]]
        last = np.where(records["slot"] == NO_SLOT, before["released"], before["settled"])
        records["closed"][records["closed"] > last] = 0
        self._reindex()

    def make_room(self, events: int, tables: Iterable[Pending]) -> None:
        """Make room for so many events, here and in `tables`. Slots may move."""
        book = self.books[0]
        if book["records"] + events > len(self.records):
            self._compact_records(events)
        if book["slots"] + events > self.pending.capacity:
            self._compact_slots(events, tables)
        self.room = int(min(len(self.records) - book["records"], self.pending.capacity - book["slots"]))

    def _compact_records(self, events: int) -> None:
        book = self.books[0]
        records = self.records[: book["records"]]
        remembered = (records["slot"] != NO_SLOT) & (records["closed"] > book["settled"] - REMEMBERED)
        keep = np.flatnonzero((records["closed"] == 0) | remembered)
        capacity = len(keep) + max(min(len(keep), 2 * REMEMBERED), len(keep) // 4, SLACK) + events
        self.records = compacted(self.records, keep, capacity)
        self.answers = compacted(self.answers, keep, capacity)
        book["records"], book["oldest_waiting"] = len(keep), 0
        pending, owners = self._open(), self._slots.values["record"]
        owners[:] = -1
        owners[self.records["slot"][pending]] = pending
        self._reindex()

    def _compact_slots(self, events: int, tables: Iterable[Pending]) -> None:
        book = self.books[0]
        owners = self._slots.values["record"][: book["slots"]]
        alive = (owners >= 0) & (self.records["closed"][owners] == 0)
        alive[SCRATCH] = True
        keep = np.flatnonzero(alive)
        self.records["slot"][owners[keep[1:]]] = np.arange(1, len(keep))
        for table in (self.pending, *tables):
            table.compact(keep, len(keep) + max(len(keep) // 4, SLACK) + events)
        book["slots"], book["oldest_slot"] = len(keep), SCRATCH + 1

    def _open(self) -> Ints:
        records = self.records[: self.count("records")]
        return np.flatnonzero((records["closed"] == 0) & (records["slot"] != NO_SLOT))

    def _reindex(self) -> None:
        size = 1 << (2 * len(self.records)).bit_length()
        self._index = admission.build_index(self.records, self.count("records"), size)

    def restore(self, saved: dict[str, Any]) -> None:
        limits = self.books[["max_pending", "max_age"]].copy()
        super().restore(saved)
        self.books[["max_pending", "max_age"]] = limits
        self.room = 0
        self._reindex()
