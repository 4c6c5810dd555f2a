"""The ledger: which predictions are pending, which are settled, and which labels wait. A monitor has one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cpmon.engine import admission, lanes, records
from cpmon.engine.admission import ENTRY, Admitted
from cpmon.engine.events import VALUES
from cpmon.engine.jit import Array, Bools, Direct, Floats, Ints
from cpmon.engine.pending import Column, Pending
from cpmon.engine.records import ANONYMOUS, NO_PART, NO_SLOT, NONE, RECORD, REMEMBERED, RULES, SLOT, Tables
from cpmon.engine.state import Stateful, conformed
from cpmon.engine.tables import Table, grown

ADMIT = Direct(admission.admit)
_MOVED_AT_ONCE = 65_536

Move = tuple[Array, Any, Any, Ints | None]
"""One step of a compaction: `target[place] = source.take(rows)`, or `= source` if there are no rows."""


class Shape(NamedTuple):
    """What the ledger must know of a monitor's events and answers."""

    classify: bool
    grouped: bool
    features: int
    limits: Floats
    """A row for every field of an event: see `inspection.LOWEST`."""
    answer_width: int


class Ledger(Stateful):
    """Accepts predictions, and joins each label to the predictions of its id. The rules are in `admission`."""

    state = {"counters": "counters", "groups": "groups", "parts": "parts"}

    def __init__(self, shape: Shape) -> None:
        self.rules = np.zeros(1, RULES)
        self.rules["classify"], self.rules["grouped"] = shape.classify, shape.grouped
        self.limits = shape.limits.T.copy()
        self.counters, self.groups = Table(records.COUNTERS, 1), Table(records.GROUP_FIELDS, 1)
        self.counters.rows["records"] = self.counters.rows["slots"] = NONE + 1
        self.parts = Table(records.PART_FIELDS)
        self.records = Column(np.zeros(NONE + 1, RECORD))
        self.records.values["closed"] = ANONYMOUS
        self.answers = Column(np.full((NONE + 1, shape.answer_width), np.nan))
        """For each record, the answer that was issued at every alpha. That of `NONE` is NaN."""
        self.pending = Pending()
        self.slots = self.pending.column("slots", dtype=SLOT)
        self.slots.values["part"] = NO_PART
        self._values = self.pending.column("values", len(shape.limits) - VALUES - shape.features)
        self._features = self.pending.column("features", shape.features, np.float32)
        self._moves: list[Move] = []
        self._indexes: Sequence[Array] | None = None
        self._refresh()

    def count(self, name: str) -> int:
        return int(self.counters.versions[name][0, 0])

    @property
    def predictions(self) -> int:
        return int(self.groups.rows["predictions"].sum())

    def scratch(self, events: int) -> Admitted:
        """Return arrays for `admit` to write to. A prediction makes one entry, and at most one more for its label."""
        most = 2 * events + self.count("slots") * (len(self.parts.rows) > 1)
        return Admitted(np.empty(events, np.int64), np.empty(events, np.int64), np.empty(most, ENTRY))

    # Parts and groups

    def expect_groups(self, count: int) -> None:
        """Make room for the groups whose codes go up to `count`."""
        if count >= len(self.groups.versions):
            self.groups.versions = grown(self.groups.versions, count + 1)
            self._refresh()

    def add_part(self, number: int, group: int, version: int, call: int) -> None:
        part, totals = self.parts.cleared(number, call), self.groups.edit(group, call)
        part["group"], part["version"], part["last_row"] = group, version, totals["predictions"]
        part["stamp"], part["last_stamp"], part["restamped_row"] = np.nan, np.nan, -1
        part["earlier_part"], totals["newest_part"] = totals["newest_part"], number + 1
        self._refresh()

    def drop_part(self, number: int, call: int) -> None:
        """Let all of a part's pending predictions expire, and take it out of its group."""
        self.expire(number, np.nan, call, most=0)
        parts = self.parts.rows
        group, earlier = parts["group"][number], parts["earlier_part"][number]
        if self.groups.rows["newest_part"][group] == number + 1:
            self.groups.edit(group, call)["newest_part"] = earlier
        for later in np.flatnonzero(parts["earlier_part"] == number + 1).tolist():
            self.parts.edit(later, call)["earlier_part"] = earlier
        self.parts.edit(number, call)["earlier_part"] = 0

    def expire(self, number: int, now: float, call: int, most: int = 2**62) -> None:
        rows = self.counters.edit(0, call), self.parts.edit(number, call)
        records.expire(
            *rows, self.records.values, self.slots.values, most, self.rules["max_age"][0], now, np.inf
        )

    def open_predictions(self) -> tuple[Array, Array]:
        """Return the records and the slots of the pending predictions."""
        found = self.records.values[: self.count("records")]
        found = found[(found["closed"] == 0) & (found["slot"] != NO_SLOT)]
        return found, self.slots.values[found["slot"]]

    # Undoing a call

    def roll_back(self, call: int) -> None:
        """Forget all that a call did."""
        self._finish_moves()
        self._indexes = None
        for table in (self.counters, self.groups, self.parts):
            table.roll_back(call)
        kept = self.records.values[: self.count("records")]
        waited = kept["slot"] == NO_SLOT
        reopened = kept["closed"] > np.where(waited, self.count("released"), self.count("settled"))
        kept["label"][reopened & ~waited] = np.nan
        kept["closed"][reopened] = 0
        self._relink()

    # Making room

    @property
    def room(self) -> int:
        """How many more events can be admitted."""
        slots = self.pending.capacity - self.count("slots")
        return min(slots, self._record_capacity - self.count("records"))

    @property
    def _record_capacity(self) -> int:
        return min(len(self.records.values), len(self.answers.values))

    def make_room(self, events: int, slack: int, needed: Bools, call: int | None) -> None:
        """Make room for so many events, and `slack` more, by dropping what no later event can ask for.

        The slots that are `needed` stay, and so do those of pending predictions. Slots move up to fill the gaps.
        If a `call` is under way, only what it has added may be dropped or moved, so that it can still be undone.
        """
        counters = self.counters.versions[0]
        start = {"records": NONE + 1, "slots": NONE + 1}
        fixed = counters[int(counters[0]["call"] == call)] if call else start
        fixed_records, fixed_slots = int(fixed["records"]), int(fixed["slots"])
        records_full = self.count("records") + events > self._record_capacity
        # Arrays that grow are freed one by one only if nothing else holds on to them.
        vars(self).pop("tables", None)

        kept = self._compact_slots(needed, fixed_slots)
        self.pending.resize(kept, kept + max(kept // 8, slack) + events)
        if records_full:
            kept = self._compact_records(fixed_records)
            for column in (self.records, self.answers):
                column.resize(kept, kept + max(min(kept, 2 * REMEMBERED), kept // 8, slack) + events)
        self._relink()

    def _compact_slots(self, needed: Bools, fixed: int) -> int:
        owners = self.slots.values["record"][: self.count("slots")]
        kept = needed | (self.records.values["closed"][owners] == 0)
        kept[:fixed] = True
        keep = np.flatnonzero(kept)
        moves = _packing(self.pending.columns.values(), keep)
        moves.append((self.records.values["slot"], owners[keep], np.arange(len(keep)), None))
        self._move([*moves, (self.counters.rows["slots"], 0, len(keep), None)])
        return len(keep)

    def _compact_records(self, fixed: int) -> int:
        kept = np.zeros(self.count("records"), np.bool_)
        owners = self.slots.values["record"][: self.count("slots")]
        kept[:fixed] = kept[owners] = True
        records.mark_remembered(self.counters.versions, self.records.values, kept)
        keep, counters, self._indexes = np.flatnonzero(kept), self.counters.rows, None
        moves = _packing((self.records, self.answers), keep)
        moves.append((owners, ..., np.searchsorted(keep, owners), None))
        moves += (counters["records"], 0, len(keep), None), (counters["oldest_waiting"], 0, 0, None)
        self._move(moves)
        return len(keep)

    def _move(self, moves: list[Move]) -> None:
        self._moves = moves[::-1]
        self._finish_moves()

    def _finish_moves(self) -> None:
        """Rows are moved in place, to spare memory. Each step can be taken twice, so an interrupt harms nothing."""
        moves = self._moves
        while moves:
            target, place, source, rows = moves[-1]
            if rows is None:
                target[place] = source
                moves.pop()
            else:
                moves[-1] = target, place, source.take(rows, axis=0), None

    def _relink(self) -> None:
        records.link_all(self.parts.versions, self.slots.values[: self.count("slots")])
        self._refresh()

    def _refresh(self) -> None:
        """Gather the arrays anew, and build the indexes if records have moved."""
        indexes, capacity, grouped = self._indexes, len(self.records.values), self.rules["grouped"][0]
        if stale := indexes is None:
            size = 1 << (4 * capacity // 3).bit_length()
            indexes = [np.zeros(length, np.uint32) for length in (size, size * grouped, capacity * grouped)]
            indexes.append(np.zeros(capacity, lanes.LINKS))
        small = self.rules, self.limits, self.counters.versions, self.groups.versions, self.parts.versions
        columns = self.records, self.slots, self._values, self._features
        self.tables = Tables(*small, *indexes or (), *(column.values for column in columns))
        if stale:
            lanes.fill_indexes(self.tables)
        self._indexes = indexes

    # Saving

    def export(self) -> dict[str, Any]:
        used, slots = self.count("records"), self.count("slots")
        return super().export() | {
            "records": self.records.values[:used],
            "answers": self.answers.values[:used],
            "pending": {name: values[:slots] for name, values in self.pending.export().items()},
        }

    def restore(self, saved: dict[str, Any]) -> None:
        super().restore(saved)
        self.records.values, self.answers.values = conformed(saved["records"], RECORD), saved["answers"]
        self.pending.restore(saved["pending"])
        self._indexes = None
        self._relink()

    def is_unused(self, number: int) -> bool:
        """Whether no slot belongs to this part any more, so that another can have its number."""
        return bool(self.parts.rows["newest_slot"][number] == NONE)


def _packing(columns: Any, keep: Ints) -> list[Move]:
    """Return the moves that bring the rows `keep`, which ascend, to the front of each column."""
    in_place = int(np.searchsorted(keep - np.arange(len(keep)), 0, "right"))
    spans = [
        slice(start, min(start + _MOVED_AT_ONCE, len(keep)))
        for start in range(in_place, len(keep), _MOVED_AT_ONCE)
    ]
    return [(column.values, span, column.values, keep[span]) for column in columns for span in spans]
