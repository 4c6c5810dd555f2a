"""A bounded sample of rows that is dense for the latest predictions, and ever thinner for earlier ones.

Whether a row is kept depends on its age and on a seeded draw, and never on its values. So the rows of any slice and
time are a fair sample of that slice and time.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from cpmon.plugin import Array, Bools, Floats, Ints, Stateful, read_only, uniforms
from cpmon_observers.timeline import DAY

Rows = dict[str, Array]
"""Arrays of one length. Among them are each row's prediction `time` and `position`."""
_DECAY = 1.15
"""A row's chance falls with this power of its age. That bounds the sample at under 8 times `dense` rows."""
_LEAST_SHARE, _DENSE_A_DAY = 1 / 8, 2
"""Past so many times `dense` rows a day, fewer are let in, down to this share."""
MISDATED, _LATEST = 180 * DAY, 64
"""A few rows that are so far ahead of the last so many to arrive are taken to have no time."""
_PAGES, _SOONEST = 16, 1024


def moments(rows: Rows) -> tuple[Floats, bool]:
    """Return what orders the rows, and whether that is their time. One timestamp for all says nothing."""
    time, position = rows["time"], rows["position"]
    is_ahead = time > np.fmax.reduce(time[-_LATEST:]) + MISDATED
    if 0 < np.count_nonzero(is_ahead) < len(time) / 4:
        time = np.where(is_ahead, np.nan, time)
    known = time[np.isfinite(time)]
    if 2 * len(known) <= np.count_nonzero(position >= 0) or known.min() == known.max():
        return position.astype(np.float64), False
    return np.where(np.isnan(time), np.nan_to_num(np.fmax.accumulate(time), nan=known.min()), time), True


def taken(rows: Rows, which: Ints | Bools) -> Rows:
    places = np.flatnonzero(which) if which.dtype == np.bool_ else which
    return {name: read_only(values.take(places, 0)) for name, values in rows.items()}


class Reservoir(Stateful):
    """Rows lie in read-only pages, which a checkpoint need not copy. They are thinned at fixed counts."""

    state = {"pages": "_pages", "seen": "seen", "due": "_due", "share": "_share", "thinned_at": "_thinned_at"}

    def __init__(self, dense: int, seed: int) -> None:
        """About the latest `dense` rows are all kept."""
        self._dense, self._seed = dense, seed
        self._pages: list[Rows] = []
        self.seen, self._due, self._share, self._thinned_at = 0, _SOONEST, 1.0, [0, np.nan]

    def restore(self, saved: dict[str, Any]) -> None:
        self._pages = []
        super().restore(saved)
        self._pages = [{name: read_only(each) for name, each in page.items()} for page in self._pages]

    def offer(self, events: Ints, rows_of: Callable[[Ints], Rows]) -> Iterator[int]:
        """Take a sample of these events. Yields the last one taken, each time that the rows have been thinned."""
        while len(events):
            some, events = np.split(events, [self._due - self.seen])
            draws = uniforms(self._seed, np.arange(self.seen, self.seen + len(some)))
            self.seen += len(some)
            if (kept := draws < self._share).any():
                self.add(rows_of(some[kept]), draws[kept], self._share)
            if self.seen == self._due:
                self._thin()
                yield int(some[-1])

    def add(self, rows: Rows, draws: Floats, chance: float) -> None:
        page = rows | {"draw": draws.astype(np.float32), "chance": np.full(len(draws), chance, np.float32)}
        self._pages.append({name: read_only(each) for name, each in page.items()})
        if len(self._pages) > _PAGES:
            self._pages[1:] = [_joined(self._pages[1:])]

    def rows(self) -> Rows:
        """Return all rows in the order of their arrival, or nothing."""
        self._pages = [_joined(self._pages)] if len(self._pages) > 1 else self._pages
        return self._pages[0] if self._pages else {}

    def _thin(self) -> None:
        step, dated, newest = min(max(self.seen // 4, _SOONEST), 4 * self._dense), False, np.nan
        if rows := self.rows():
            when, dated = moments(rows)
            order = np.argsort(when, kind="stable")
            ages = np.cumsum(1 / rows["chance"][order][::-1], dtype=np.float64)[::-1]
            # A batch may be sorted, so all its rows are as old as its first.
            begins = np.flatnonzero(np.r_[True, when[order][1:] != when[order][:-1]])
            age = np.empty(len(when))
            age[order] = np.repeat(ages[begins], np.diff(begins, append=len(when)))
            chance = np.minimum(rows["chance"], self._share * (self._dense / self._share / age) ** _DECAY)
            self._pages = [taken(rows | {"chance": chance.astype(np.float32)}, rows["draw"] < chance)]
            self._pages, newest = self._pages * bool(len(self._pages[0]["draw"])), float(when.max())
        before, then = self._thinned_at
        if self.seen - before >= 8 * self._dense:
            days = (newest - then) / DAY if dated and then < newest else 0.0
            share = _DENSE_A_DAY * self._dense * days / (self.seen - before)
            self._share = min(max(share, _LEAST_SHARE), 1.0)
        if self.seen - before >= 8 * self._dense or not before:
            self._thinned_at = [self.seen, newest]
        self._due = self.seen + int(step / self._share)


def _joined(pages: list[Rows]) -> Rows:
    return {name: read_only(np.concatenate([page[name] for page in pages])) for name in pages[0]}
