"""The plain counts of one alpha: sets, labels and misses for each part, by method, class, segment and bucket."""

from typing import NamedTuple

import numpy as np

from cpmon.engine.block import ISSUED_AT, Arrays
from cpmon.engine.jit import Array, Bools, Direct, Floats, scan
from cpmon.engine.sets import METHODS, SERVED_ALREADY
from cpmon.engine.state import Stateful
from cpmon.engine.tables import Ragged, grown
from cpmon.plugin.observers import Issued
from cpmon.watch.timeline import BUCKET, BUCKETS, FIRST_SHIFT, halve

ISSUED, INFINITE, SIZE, LABELS, MISSES, WEIGHT, WEIGHTED_MISSES = TOTALS = range(7)
"""What is counted for each part and method. `SIZE` is the sum over finite sets."""
_PROGRESS = np.dtype(
    [
        ("rows", "i8"),
        ("logged_until", "i8"),  # how many rows there were after the last that said what the model serves
        ("halvings", "i8"),  # of the timeline
    ]
)
_BLANK = np.zeros(1, BUCKET)


class _Tables(NamedTuple):
    totals: Floats
    classes: Floats
    segments: Floats
    progress: Array
    buckets: Array
    spans: Array


_BY_PART = ("totals", "classes", "segments", "progress")


class Counters(Stateful):
    """Every table has a row for each part, and grows as rows call for it."""

    state = {name: name for name in (*_BY_PART, "timeline", "dropped")}

    def __init__(self, classify: bool, segment_column: int) -> None:
        """`segment_column` is the place of the segment in `block.columns`, or -1."""
        self._classify, self._segment_column = classify, segment_column
        self.totals = np.zeros((0, len(METHODS), len(TOTALS)))
        self.classes, self.segments = (np.zeros((0, 0, len(METHODS), 3)) for _ in range(2))
        """For each class, or segment, and method: the labels, their weight, and the weight of the misses."""
        self.progress, self.timeline = np.zeros(0, _PROGRESS), Ragged(BUCKET)
        self.dropped = np.zeros((len(METHODS), len(TOTALS)))
        """The totals of the parts that have been forgotten."""

    def restart(self, part: int) -> None:
        for name in _BY_PART:
            setattr(self, name, grown(getattr(self, name), part + 1))

    def forget(self, part: int) -> None:
        self.dropped = self.dropped + self.totals[part]
        for name in _BY_PART:
            getattr(self, name)[part] = 0
        self.timeline.of(part)[:] = 0

    def observe(self, issued: Issued) -> None:
        block, column = issued.block, self._segment_column
        parts, events = issued.events_by_part()
        self.timeline.reserve(parts, ((self.progress["rows"][parts] + events) >> FIRST_SHIFT) + 1, BUCKETS)
        if self._classify:
            self.classes = grown(self.classes, 0, int(np.fmax.reduce(block.label, initial=0)) + 1)
        if column >= 0:
            self.segments = grown(self.segments, 0, int(block.columns[:, column].max()) + 1)
        tables = _Tables(
            self.totals, self.classes, self.segments, self.progress, self.timeline.values, self.timeline.spans
        )
        _COUNT.call(
            tables, _BLANK, block.arrays(), issued.sets, issued.size, issued.missed, self._classify, column
        )

    def bucket_rows(self, part: int) -> int:
        return 1 << (FIRST_SHIFT + int(self.progress["halvings"][part]))

    def still_logged(self, part: int) -> bool:
        """Whether a part's rows still say what the model serves: a pause counts as the end once it is long."""
        progress, logged = self.progress[part], self.totals[part, SERVED_ALREADY, ISSUED]
        return bool(logged and progress["rows"] - progress["logged_until"] <= min(100 * logged, 10_000))


@scan
def _count_slice(slices: Floats, part: int, place: int, method: int, miss: bool, weight: float) -> None:
    slices[part, place, method, 0] += 1
    slices[part, place, method, 1] += weight
    slices[part, place, method, 2] += miss * weight


@scan
def _count(
    tables: _Tables,
    blank: Array,
    block: Arrays,
    sets: Floats,
    sizes: Floats,
    missed: Bools,
    classify: bool,
    column: int,
) -> None:
    totals = tables.totals
    for i in range(len(sets)):
        part, weight = block.tags[i]["part"], block.tags[i]["weight"]
        row, label = block.row[i], block.label[i]
        progress, start = tables.progress[part], tables.spans[part, 0]
        if row >> (FIRST_SHIFT + progress["halvings"]) >= BUCKETS:
            halve(tables.buckets[start : start + BUCKETS], blank)
            progress["halvings"] += 1
        shift = FIRST_SHIFT + progress["halvings"]
        bucket = tables.buckets[start + (row >> shift)]
        if not block.is_label[i]:
            progress["rows"] = row + 1
            if not np.isnan(sizes[i, SERVED_ALREADY]):
                progress["logged_until"] = row + 1
            if row & ((1 << shift) - 1) == 0:
                bucket["time"] = block.columns[i, ISSUED_AT]
                bucket["others"] = block.tags[i]["position"] - row
        elif not classify and not bucket["examples"]:
            bucket["examples"], example = 1, bucket["example"]
            example[0], example[1], example[2] = sets[i, 0], sets[i, 1], label

        for method in range(len(METHODS)):
            size, miss = sizes[i, method], missed[i, method]
            if np.isnan(size):
                continue
            if not block.is_label[i]:
                infinite, size = size == np.inf, 0.0 if size == np.inf else size
                totals[part, method, ISSUED] += 1
                totals[part, method, INFINITE] += infinite
                totals[part, method, SIZE] += size
                bucket["issued"][method] += 1
                bucket["infinite"][method] += infinite
                bucket["size"][method] += size
            elif weight:
                totals[part, method, LABELS] += 1
                totals[part, method, MISSES] += miss
                totals[part, method, WEIGHT] += weight
                totals[part, method, WEIGHTED_MISSES] += miss * weight
                bucket["labels"][method] += weight
                bucket["misses"][method] += miss * weight
                if classify and label >= 0:
                    _count_slice(tables.classes, part, int(label), method, miss, weight)
                if column >= 0:
                    _count_slice(tables.segments, part, int(block.columns[i, column]), method, miss, weight)


_COUNT = Direct(_count)
