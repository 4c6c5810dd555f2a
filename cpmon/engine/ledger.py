"""The ledger: which predictions are pending, which are settled, and which labels wait."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from cpmon.engine import admission
from cpmon.engine.block import ARRIVED_AT, LOGGED, Block
from cpmon.engine.events import FAULT, KEY, KIND, LABEL, LONE_LABEL, VALUES
from cpmon.engine.jit import Bools, Floats, Ints, direct
from cpmon.engine.pending import SCRATCH, Pending, compacted
from cpmon.engine.records import BOOK, NO_SLOT, RECORD, REMEMBERED, SLOT, expire, fill_index, find_predictions
from cpmon.engine.state import Stateful

SLACK = 512
"""The least room that a compaction leaves, so that single events seldom cause one."""
_BOOL, _INT, _SINGLE = np.dtype(np.bool_), np.dtype(np.int64), np.dtype(np.float32)


class Shape(NamedTuple):
    """What the ledger must know of an event's values."""

    classify: bool
    outputs: int
    features: int
    limits: Floats
    """A row for every field of an event: see `admission.LOWEST`."""


class Ledger(Stateful):
    """Turns events into blocks in which every label has its prediction's slot.

    Call `make_room` when `room` is short, then `admit`, then either `answer` or `undo`.
    """

    state = ("books", "records", "answers", "pending")

    def __init__(self, shape: Shape, answer_width: int) -> None:
        self.books = np.zeros(2, BOOK)
        self.books["slots"] = self.books["oldest_slot"] = SCRATCH + 1
        self.books[["clock", "stamp", "delay_seconds", "last_label", "origin", "reference", "mark"]] = np.nan
        self.books["max_pending"], self.books["max_age"], self.books["classify"] = (
            2**62,
            np.inf,
            shape.classify,
        )
        self.records = np.zeros(0, RECORD)
        self.answers = np.zeros((0, answer_width))
        self.pending = Pending()
        self.room = 0
        """At least this many events can be admitted."""
        self.detailed = False
        """Whether the last block had a timestamp or a chance of being labelled."""
        values = len(shape.limits) - VALUES - shape.features
        self._limits, self._waiting = shape.limits.T.copy(), 0
        self._widths = shape.outputs, shape.features, LOGGED + values - shape.outputs
        self.slots = self.pending.column("slot", dtype=SLOT)
        self._values = self.pending.column("values", values)
        self._features = self.pending.column("features", shape.features, np.float32)
        self._pair = np.empty((2, 2), _INT), self._blank(2)
        self._admit = direct(self, "_admit", admission.admit)
        self._answer = direct(self, "_answer", admission.answer)
        self._reindex()

    def count(self, name: str) -> int:
        """Return one of the counts of `BOOK`."""
        return int(self.books[name][0])

    def admit(self, events: Floats, fleeting: bool = False) -> tuple[Block, Ints, int]:
        """Return the block that the events make, the fate of each event, and how many need reporting.

        If nobody will keep them beyond the call, a label and a prediction take the arrays of the last such pair.
        """
        count = len(events)
        self.room -= count
        # A prediction whose label was waiting makes two events of one.
        most = count + min(count, self._waiting) if self._waiting else count
        pair = fleeting and count == most == 2
        fates, block = self._pair if pair else (np.empty((count, 2), _INT), self._blank(most))
        made, notable, self._waiting, self.detailed = self._admit(
            events,
            self._limits,
            self.books,
            self._index,
            self.records,
            self.slots.values,
            self._values.values,
            self._features.values,
            fates,
            block.is_label,
            block.slot,
            block.row,
            block.label,
            block.outputs,
            block.features,
            block.columns,
        )
        return block if made == most else block.take(slice(made)), fates, notable

    def _blank(self, events: int) -> Block:
        outputs, features, columns = self._widths
        return Block(
            np.empty(events, _BOOL),
            np.empty(events, _INT),
            np.empty(events, _INT),
            np.empty(events),
            np.empty((events, outputs)),
            np.empty((events, features), _SINGLE),
            np.empty((events, columns)),
        )

    def recall(self, slot: Ints, label: Floats) -> Block:
        """Return a block of labels that arrived earlier, and whose slots have been kept."""
        block = self._blank(len(slot))
        block.is_label[:], block.slot, block.label, block.columns[:, ARRIVED_AT] = True, slot, label, np.nan
        tables = self.slots.values, self._values.values, self._features.values
        admission.recall(slot, *tables, block.row, block.outputs, block.features, block.columns)
        return block

    def answer(self, events: Floats, fates: Ints, issued: Floats) -> Floats:
        """Return an answer for every prediction among the events. A repeat gets its first one."""
        answers = np.empty((len(events), issued.shape[1]))
        return answers[: self._answer(events, fates, issued, self.answers, answers)]

    def mark_predicted(self, keys: Floats, found: Bools) -> None:
        find_predictions(self._index, self.records, keys, found)

    def pending_rows(self, keys: Floats) -> tuple[Ints, Floats]:
        """Return the row and time of the pending prediction that has each first half of a key, or -1 and NaN."""
        records = self.records[self._open()]
        records = records[np.argsort(records["first"])]
        if not len(records):
            return np.full(len(keys), -1), np.full(len(keys), np.nan)
        nearest = records[np.minimum(np.searchsorted(records["first"], keys), len(records) - 1)]
        slots, found = self.slots.values[nearest["slot"]], nearest["first"] == keys
        return np.where(found, slots["row"], -1), np.where(found, slots["time"], np.nan)

    def expire(self, now: float) -> None:
        expire(self.books[0], self.records, self.slots.values, now, np.inf)

    def known_labels(self) -> Floats:
        """Return the labels that are remembered, as events."""
        book, records = self.books[0], self.records[: self.count("records")]
        waits = (records["slot"] == NO_SLOT) & (records["closed"] == 0)
        settled = (records["slot"] != NO_SLOT) & (records["closed"] > max(book["settled"] - REMEMBERED, 0))
        known = records[(waits | settled) & ~np.isnan(records["label"])]
        events = np.full((len(known), self._limits.shape[1]), np.nan)
        events[:, KIND], events[:, FAULT], events[:, LABEL] = LONE_LABEL, 0, known["label"]
        events[:, KEY], events[:, KEY + 1] = known["first"], known["second"]
        return events

    def undo(self) -> None:
        """Forget the last call of `admit`."""
        self.books[0] = before = self.books[1]
        records = self.records[: before["records"]]
        last = np.where(records["slot"] == NO_SLOT, before["released"], before["settled"])
        records["closed"][records["closed"] > last] = 0
        self._reindex()

    def make_room(self, events: int, tables: Iterable[Pending] = (), held_from: float = np.inf) -> None:
        """Make room for so many events, here and in `tables`. Slots move; those of rows from `held_from` on stay."""
        book = self.books[0]
        if book["records"] + events > len(self.records):
            self._compact_records(events)
        if book["slots"] + events > self.pending.capacity:
            self._compact_slots(events, tables, held_from)
        self.room = int(min(len(self.records) - book["records"], self.pending.capacity - book["slots"]))

    def _compact_records(self, events: int) -> None:
        book = self.books[0]
        records = self.records[: book["records"]]
        remembered = (records["slot"] != NO_SLOT) & (records["closed"] > book["settled"] - REMEMBERED)
        keep = np.flatnonzero((records["closed"] == 0) | remembered)
        capacity = len(keep) + max(min(len(keep), 2 * REMEMBERED), len(keep) // 8, SLACK) + events
        self.records = compacted(self.records, keep, capacity)
        self.answers = compacted(self.answers, keep, capacity)
        book["records"], book["oldest_waiting"] = len(keep), 0
        pending, owners = self._open(), self.slots.values["record"]
        owners[:] = -1
        owners[self.records["slot"][pending]] = pending
        self._reindex()

    def _compact_slots(self, events: int, tables: Iterable[Pending], held_from: float) -> None:
        book = self.books[0]
        slots = self.slots.values[: book["slots"]]
        pending = (slots["record"] >= 0) & (self.records["closed"][slots["record"]] == 0)
        alive = pending | (slots["row"] >= held_from)
        alive[SCRATCH] = True
        keep = np.flatnonzero(alive)
        self.records["slot"][slots["record"][pending]] = np.flatnonzero(pending[keep])
        for table in (self.pending, *tables):
            table.compact(keep, len(keep) + max(len(keep) // 8, SLACK) + events)
        book["slots"], book["oldest_slot"] = len(keep), SCRATCH + 1

    def _open(self) -> Ints:
        records = self.records[: self.count("records")]
        return np.flatnonzero((records["closed"] == 0) & (records["slot"] != NO_SLOT))

    def _reindex(self) -> None:
        size = 1 << (4 * len(self.records) // 3).bit_length()
        self._index, self._waiting = np.full(size, -1, np.int32), self.count("waiting")
        fill_index(self._index, self.records, self.count("records"))

    def export(self) -> dict[str, Any]:
        used = self.count("records")
        return super().export() | {"records": self.records[:used], "answers": self.answers[:used]}

    def restore(self, saved: dict[str, Any]) -> None:
        super().restore(saved)
        self.room = 0
        self._reindex()
