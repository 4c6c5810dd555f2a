"""Feeds one group's rows to the monitor, chunk by chunk: first the warm-up, then predictions and their labels."""

from collections.abc import Callable
from fractions import Fraction

import numpy as np

from cpmon.engine.events import (
    FAULT,
    GROUP,
    IN_CALIBRATION,
    KEY,
    KIND,
    KNOWN_AT,
    LABEL,
    LABEL_PROPENSITY,
    LABEL_TIME,
    OWN_LABEL,
    TIME,
    VALUES,
    VERSION,
    codes,
)
from cpmon.engine.jit import Floats, Ints
from cpmon.engine.quantiles import scores_needed
from cpmon.engine.records import REMEMBERED
from cpmon.engine.state import Stateful
from cpmon.pipeline.sample import Quota
from cpmon.replays import schedule
from cpmon.replays.labels import Labels
from cpmon.runtime import Runtime


class Feeder(Stateful):
    """Holds back each label until its time has come, which may be in a later chunk or a later run."""

    state = {
        key: key
        for key in ("quota", "warming", "warmed", "calibrated", "rows", "held", "after", "moment", "tied")
    }

    def __init__(self, runtime: Runtime, warmup: int | None, delay: schedule.Delay) -> None:
        """`warmup` is a number of rows, or None for the usual one."""
        self._runtime, self._warmup, self._delay = runtime, warmup, delay
        self._layout, self._alpha = runtime.started.layout, min(runtime.config.alpha)
        self.labels_follow = False
        """Whether later runs may bring labels that this one lacks."""
        self.quota = Quota(None, self._alpha)
        self.warming = bool(warmup) or (warmup is None and self._layout.forecasts)
        self.warmed = self.calibrated = self.rows = 0
        """How many rows the warm-up has taken, how many of them were usable, and how many have been predicted."""
        self.held, self.after, self.moment = (
            np.zeros((self._layout.width, 0)),
            np.zeros(0, np.int64),
            np.zeros(0),
        )
        """Labels not yet revealed, how many predictions must come before each, and the time that must pass."""
        self.tied = np.nan
        """The time at which the usual warm-up ends, if the next chunk may have more rows of it."""

    def push(
        self, fields: Floats, labels: Labels, last: bool, progress: Callable[[int], None]
    ) -> tuple[int, Floats, Floats]:
        """Take rows in time order. Returns how many went to the warm-up, and the others' answers and labels."""
        label, row, source, _ = labels.take(fields, last)
        known = labels.fill(fields[LABEL : LABEL_PROPENSITY + 1 : LABEL_PROPENSITY - LABEL], source)
        if self._layout.versions.names and (fields[VERSION] > 0).any():
            shared = Labels(fields[:VALUES, ~np.isnan(fields[LABEL])])
            known = shared.fill(known, shared.pairs(fields).source)
        times = schedule.clock(fields[TIME])
        start = self._warm(fields, known[0], known[1], times, last) if self.warming else 0
        progress(start)

        label, row = label[row >= start], row[row >= start]
        lone = labels.fields[:, label]
        lone[GROUP] = fields[GROUP, row]
        self.delay(lone, row - start, None if times is None else times[row])
        return (
            start,
            self._predict(fields, start, None if times is None else times[start:], progress),
            known[0, start:],
        )

    def delay(self, labels: Floats, row: Ints, times: Floats | None) -> None:
        """Hold lone labels until they are due for these rows, counted from the next, which have these times."""
        labels = np.vstack([labels[:KNOWN_AT], labels[LABEL_TIME]])
        self.hold(labels, *self._due(row, labels[LABEL_TIME], times))

    def hold(self, labels: Floats, after: Ints, moment: Floats) -> None:
        padding = np.full((self._layout.width - len(labels), labels.shape[1]), np.nan)
        self.held = np.hstack([self.held, np.vstack([labels, padding])])
        self.after, self.moment = np.concatenate([self.after, after]), np.concatenate([self.moment, moment])

    def finish(self) -> None:
        """Reveal the labels that are left."""
        self._runtime.feed(self.held, np.lexsort((self.after, self.held[LABEL_TIME])))
        self.held, self.after, self.moment = self.held[:, :0], self.after[:0], self.moment[:0]

    def _due(self, row: Ints, known_at: Floats, times: Floats | None) -> tuple[Ints, Floats]:
        """Return when the labels of these rows, counted from the next, are due. A delay in time moves `known_at`."""
        after = self.rows + row + self._delay.rows + 1
        if times is None:
            return after, known_at
        np.fmax(known_at, times + self._delay.seconds, out=known_at)
        return after, np.fmax(known_at, times)

    def _predict(
        self, fields: Floats, start: int, times: Floats | None, progress: Callable[[int], None]
    ) -> Floats:
        stop = fields.shape[1]
        own = np.flatnonzero(~np.isnan(fields[LABEL, start:]))
        known_at = fields[LABEL_TIME, start:][own]
        after, moment = self._due(own, known_at, None if times is None else times[own])
        fields[LABEL_TIME, start:][own] = known_at
        labels = ~(start + own)
        if len(self.after):
            labels = np.concatenate([stop + np.arange(len(self.after)), labels])
            after, moment = np.concatenate([self.after, after]), np.concatenate([self.moment, moment])
            known_at = np.concatenate([self.held[LABEL_TIME], known_at])
            fields = np.hstack([fields, self.held])

        arrival = schedule.arrivals(after - self.rows, moment, times)
        late = np.flatnonzero(arrival >= stop - start)
        self.held, self.after = fields[:, np.maximum(labels[late], ~labels[late])], after[late]
        self.moment = moment[late]
        self.held[KIND, labels[late] < 0] = OWN_LABEL
        if (
            (after[1:] < after[:-1]).any()
            or not np.isnan(known_at).all()
            or (arrival[1:] < arrival[:-1]).any()
        ):
            order = np.lexsort((after, known_at, arrival))
            labels, arrival = labels[order], arrival[order]
        due = len(labels) - len(late)
        self.rows += stop - start
        return self._runtime.feed(fields, schedule.merge(start, stop, labels[:due], arrival[:due]), progress)

    def _warm(
        self, fields: Floats, known: Floats, propensities: Floats, times: Floats | None, last: bool
    ) -> int:
        """Calibrate on the rows that belong to the warm-up, and return how many those are."""
        if not np.isnan(self.tied):
            rows = 0 if times is None else int(np.searchsorted(times, self.tied, side="right"))
            self.warming = rows == len(known)
        elif self._warmup is None:
            rows = self._usual(fields[TIME], np.flatnonzero(~np.isnan(known)), times, last)
        else:
            rows = min(self._warmup - self.warmed, len(known))
            self.warming = self.warmed + rows < self._warmup
        missing = np.isnan(known[:rows])
        later = missing[rows * 3 // 4 :].all() or (self.labels_follow and missing.mean() > 0.02)
        if not self.warmed and not last and self._layout.forecasts and later:
            # Their labels are still to come. The rows stay pending, and the monitor warms up from its first labels.
            self.warming, rows = False, 0
        if rows:
            sample = fields[:, :rows].copy()
            sample[LABEL], sample[LABEL_PROPENSITY] = known[:rows], propensities[:rows]
            self.calibrated += self._runtime.calibrate_fields(sample).accepted
            _mark_repeats(fields, rows)
        self.warmed += rows
        return rows

    def _usual(self, stamps: Floats, labelled: Ints, times: Floats | None, last: bool) -> int:
        """Return the rows that hold the usual number of labels, or a quarter of a short log's, in whole batches."""
        wanted = self.quota.missing(stamps[labelled[: self.quota.most]])
        self.warming = wanted is None and not last and (self.warmed > 0 or 2 * len(labelled) >= len(stamps))
        if self.warming:
            self.quota.count(stamps[labelled])
            return len(stamps)
        if wanted is None and not last:
            return 0  # labels are scarce so far, so the monitor warms up from them as they come
        if wanted is None or (last and not self.warmed and 2 * wanted > len(labelled)):
            wanted = max(
                len(labelled) // 4, min(scores_needed(Fraction(repr(self._alpha))), len(labelled) // 2)
            )
        rows = int(labelled[wanted - 1]) + 1 if wanted else 0
        whole = (
            rows if times is None or not rows else int(np.searchsorted(times, times[rows - 1], side="right"))
        )
        if times is not None and whole == len(stamps) and not last:
            self.warming, self.tied = True, times[-1]
        return rows if last and whole == len(stamps) else whole


def _mark_repeats(fields: Floats, warmup: int) -> None:
    """Set aside the rows that repeat one of the warm-up, since the calibration holds their label."""
    later = fields[:, warmup : warmup + REMEMBERED]
    suspects = np.flatnonzero(np.isin(later[KEY], fields[KEY, :warmup]))
    # Rows are in the order of time, so the first of the reversed warm-up is an id's latest.
    earlier = fields[:VALUES, :warmup][:, ::-1]
    keys, latest = np.unique(earlier[KEY] + codes(earlier[VERSION]), return_index=True)
    wanted = later[KEY, suspects] + codes(later[VERSION, suspects])
    found = latest.take(np.searchsorted(keys, wanted), mode="clip")
    same = (earlier[KEY : KEY + 2, found] == later[KEY : KEY + 2, suspects]).all(axis=0)
    same &= codes(earlier[VERSION, found]) == codes(later[VERSION, suspects])
    later[FAULT, suspects[same & ~(later[TIME, suspects] > earlier[TIME, found])]] = IN_CALIBRATION
