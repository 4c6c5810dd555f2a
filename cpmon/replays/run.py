"""One pass over a log: its chunks in time order, each group's rows to that group's feeder."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import polars as pl

from cpmon.engine.events import (
    FAULT,
    GROUP,
    KEY,
    KIND,
    LABEL,
    LABEL_TIME,
    LONE_LABEL,
    TIME,
    VALUES,
    VERSION,
    codes,
    split,
)
from cpmon.engine.jit import Array, Floats, Ints
from cpmon.engine.records import NONE
from cpmon.engine.state import Stateful
from cpmon.errors import InputError
from cpmon.inputs import cells
from cpmon.inputs.columns import Header
from cpmon.pipeline.calibrator import check_usable
from cpmon.pipeline.results import identity
from cpmon.replays import folder, schedule
from cpmon.replays.feeder import Feeder
from cpmon.replays.folder import FINGERPRINT, Folder
from cpmon.replays.held_ids import HeldIds
from cpmon.replays.labels import Labels
from cpmon.runtime import Runtime


class OutOfOrder(Exception):
    """A chunk starts before the last one ended, so the log has to be sorted whole."""


class Run(Stateful):
    """The runtime of a replay, and where its feeders have got to."""

    def __init__(self, runtime: Runtime, warmup: int | None, delay: schedule.Delay) -> None:
        self.runtime, self._warmup, self._delay = runtime, warmup, delay
        self.feeders: dict[int, Feeder] = {}
        self.labels = Labels(np.zeros((VALUES, 0)))
        self.rows, self.timed = 0, False
        """How many rows have been taken, and whether labels had times."""
        self.header: Header | None = None
        self.keeps_labels = False
        """Whether the rows of a regression get `label`, the outcome that `covered` went by."""
        self.examples: dict[str, Any] = {}
        """An id of the log, and one of the labels."""
        self._label_frames: Iterable[pl.DataFrame] = ()
        self._ids = HeldIds(runtime)
        self._latest, self._calibration = -np.inf, ""
        self._advice = ""
        """What is wrong with the outputs of the first rows, if anything."""

    def calibrate(self, frame: pl.DataFrame) -> None:
        """Calibrate on these rows, unless an earlier run has."""
        if not len(frame):
            raise InputError("the calibration file has no rows")
        header = Header(frame.columns, self.runtime.config)
        header.require("label", "calibration rows need their outcome")
        fields = self.runtime.read(frame)
        fingerprint = str(
            folder.row_prints(fields, self.runtime.started.layout, named=False)[-1]
            ^ folder.label_prints(fields).sum()
        )
        if fingerprint != self._calibration:
            order = schedule.time_order(schedule.clock(fields[TIME]))
            receipt = self.runtime.calibrate_fields(fields if order is None else fields.take(order, axis=1))
            check_usable(receipt, lambda: self.runtime.started.layout.advice(fields, header))
            self._calibration = fingerprint

    def few_join(self) -> str | None:
        """Say so if most of the labels that were logged apart have no row of the log."""
        joined, total = int(self.labels.matched.sum()), len(self.labels.matched)
        if 2 * joined >= min(total, self.rows):
            return None
        return (
            f"Only {joined:,} of {total:,} labels join a prediction. The log has ids such as "
            f"{self.examples['log']!r}, and the labels such as {self.examples['labels']!r}."
        )

    def expect_labels(self, frames: Iterable[pl.DataFrame]) -> None:
        """Take labels that are logged apart. They are read once the log has shown the task."""
        self._label_frames = frames

    def push(self, frame: pl.DataFrame, last: bool, progress: Callable[[int], None]) -> pl.DataFrame:
        """Replay one chunk, and return its result rows."""
        fields, ids = self._read(frame)
        self._ids.add(fields[KEY], ids["id"])
        return self._replay(*self._in_order(fields, ids), last, progress)

    def resume(
        self,
        frame: pl.DataFrame,
        state: Folder,
        progress: Callable[[int], None],
        before_save: Callable[[], None],
    ) -> pl.DataFrame:
        """Replay what the folder has not seen of a log, save the folder, and return the log's result rows."""
        fields, ids = self._read(frame, resumes=True)
        assert self.header is not None
        named = bool(self.header.ids())
        prints = folder.row_prints(fields, self.runtime.started.layout, named)
        if not named:
            # Without times either, equal first rows prove nothing, so only the same log as a whole is recognised.
            prints += (
                np.uint64(0)
                if self.header.role("timestamp")
                else prints.sum() ^ np.nan_to_num(fields[LABEL]).view(np.uint64).sum()
            )
            fields[KEY], fields[KEY + 1] = prints >> np.uint64(12), prints & np.uint64(0xFFF)
        new = ~state.seen(prints)
        if not named:
            ids = ids.with_columns(id=self.rows + np.cumsum(new) - 1)
        self._ids.add(fields[KEY], ids["id"] if named else ids["id"].set(pl.Series(~new), None))

        # A row that was seen without its label brings that as a lone one.
        own = np.flatnonzero(~np.isnan(fields[LABEL]) & (fields[FAULT] == 0))
        labels = np.hstack([self.labels.fields, fields[:VALUES, own]])
        awaited = np.concatenate([fields[KEY, new], self._unanswered()])
        unseen, label_prints = state.new_labels(labels, self.labels.fields.shape[1], awaited)
        lone = unseen & np.concatenate([np.ones(self.labels.fields.shape[1], np.bool_), ~new[own]])
        labels[KIND] = LONE_LABEL
        self.labels = Labels(labels[:, lone], whole=True)

        fields, ids = self._in_order(fields, ids.with_columns(pl.Series(FINGERPRINT, prints)))
        order = ids[FINGERPRINT].to_frame()
        fresh = np.isin(
            order[FINGERPRINT].to_numpy(), prints[new], kind="sort"
        )  # NumPy 2.0's table overflows
        self._hold_strangers(fields[:, fresh])
        for group, _ in self._groups(fields):
            self._feeder(group).labels_follow = "labels" in self.examples
        rows = self._replay(fields[:, fresh], ids.filter(fresh), False, progress)
        before_save()
        state.save(self.export(), np.concatenate([prints[new], label_prints]), rows)
        self.labels.matched[:] = True
        if not new.all() and (earlier := state.results(prints[~new])) is not None:
            known = pl.concat([earlier, rows], how="diagonal_relaxed").unique(FINGERPRINT, keep="first")
            rows = order.join(known, FINGERPRINT, maintain_order="left")
        return rows.drop(FINGERPRINT)

    def step(self, frame: pl.DataFrame, labels: pl.DataFrame) -> pl.DataFrame:
        """Replay one group's rows and labels that a stream brought together, each at its time, however old.

        Labels of one time keep their order, and none is held back for a later step.
        """
        self._latest = -np.inf
        fields, ids = self._in_order(*self._read(frame))
        lone, label_ids = self.runtime.read_labels(labels)
        self._ids.add(fields[KEY], ids["id"])
        self._ids.add(lone[KEY], label_ids)
        self._feeder(NONE).hold(lone, np.zeros(lone.shape[1], np.int64), lone[LABEL_TIME])
        rows = self._replay(fields, ids, False, lambda _: None)
        self.finish()
        return rows

    def finish(self) -> None:
        """Reveal the labels that are left, and then those that no row of the log had the id of."""
        for feeder in self.feeders.values():
            feeder.finish()
        self.runtime.feed(self.labels.fields, np.flatnonzero(~self.labels.matched))

    def _read(self, frame: pl.DataFrame, resumes: bool = False) -> tuple[Floats, pl.DataFrame]:
        """Return a chunk's fields, and the columns that identify its rows. The id defaults to the row number."""
        config = self.runtime.config
        self.header = header = Header(frame.columns, config)
        if not header.ids(None if config.id == ("id",) else "the id"):
            frame = frame.with_columns(pl.int_range(self.rows, self.rows + len(frame)).alias("id"))
        fields, ids = self.runtime.read(frame), identity(frame, Header(frame.columns, config))
        if len(unnamed := np.flatnonzero(np.isnan(fields[KEY]))):
            # A row whose id is null needs a key for its own label, and one that no real id has.
            fields[KEY : KEY + 2, unnamed] = cells.keys(
                "\0" + pl.Series(self.rows + unnamed).cast(pl.String)
            ).T
        if not np.isnan(self._delay.seconds) and len(frame):
            header.require("timestamp", "a label delay in time counts from it")
        if not self.rows:
            self._advice = self.runtime.started.layout.advice(fields[:, :1000], header)
        self.examples.setdefault("log", ids["id"].drop_nulls().first())
        self._read_labels(resumes)
        self.timed |= (
            bool(header.role("timestamp"))
            and not np.isnan([*fields[LABEL_TIME, :1000], *self.labels.fields[LABEL_TIME, :1000]]).all()
        )
        return fields, ids

    def _read_labels(self, resumes: bool) -> None:
        parts = []
        for frame in self._label_frames:
            if len(frame):
                fields, ids = self.runtime.read_labels(frame)
                parts.append(fields)
                self.examples.setdefault("labels", ids.drop_nulls().first())
                if resumes:  # otherwise the log has the id of each label that joins
                    self._ids.add(fields[KEY], ids)
        if parts:
            self.labels, self._label_frames = Labels(np.hstack(parts)), []

    def _in_order(self, fields: Floats, ids: pl.DataFrame) -> tuple[Floats, pl.DataFrame]:
        if (times := schedule.clock(fields[TIME])) is None:
            return fields, ids
        if times.min() < self._latest:
            raise OutOfOrder
        self._latest, order = times.max(), schedule.time_order(times)
        return (fields, ids) if order is None else (fields.take(order, axis=1), ids[order])

    def _groups(self, fields: Floats) -> list[tuple[int, Ints | slice]]:
        return (
            [*split(codes(fields[GROUP]))]
            if self.runtime.config.by and fields.size
            else [(NONE, slice(None))]
        )

    def _feeder(self, group: int) -> Feeder:
        if group not in self.feeders:
            self.feeders[group] = Feeder(self.runtime, self._warmup, self._delay)
        return self.feeders[group]

    def _unanswered(self) -> Floats:
        """Return the keys of the pending predictions for which no label is held."""
        keys = self.runtime.started.ledger.open_predictions()[0]["first"]
        return keys[~np.isin(keys, self._held_keys())]

    def _held_keys(self) -> Floats:
        return np.concatenate([np.zeros(0), *(feeder.held[KEY] for feeder in self.feeders.values())])

    def _hold_strangers(self, fields: Floats) -> None:
        """Let the labels of earlier runs' predictions arrive when they are due, or else before the new rows."""
        labels, (pending, ago) = self.labels, self._pending(fields)
        rows, unmatched = np.hstack([pending, fields[:VALUES]]), ~labels.matched
        for group, places in split(codes(rows[GROUP])):
            label, row, source, _ = labels.pairs(rows[:, places])
            unmatched[label], row = False, places[row]
            labels.distrust(np.setdiff1d(label[row >= len(ago)], source))
            label, row = label[row < len(ago)], row[row < len(ago)]
            if len(label):
                labels.hand_out(group, label)
                held = labels.fields[:, label]
                held[GROUP] = group
                self._feeder(group).delay(held, -ago[row], pending[TIME, row])
        self.runtime.feed(labels.fields, np.flatnonzero(unmatched))

    def _pending(self, fields: Floats) -> tuple[Floats, Ints]:
        """Return the pending predictions that a label may be for, as fields, and how many rows ago each was made."""
        ledger = self.runtime.started.ledger
        records, slots = ledger.open_predictions()
        # Without times, a label goes by the new row that has its id.
        wanted = ~(np.isnan(records["time"]) & np.isin(records["first"], fields[KEY]))
        wanted &= np.isin(records["first"], self.labels.fields[KEY])
        records, slots = records[wanted], slots[wanted]
        pending = np.full((VALUES, len(records)), np.nan)
        pending[[KEY, KEY + 1, GROUP, VERSION, TIME]] = [
            records[name] for name in ("first", "second", "group", "version", "time")
        ]
        return pending, ledger.parts.rows["predictions"][slots["part"]] - slots["row"]

    def _replay(
        self, fields: Floats, ids: pl.DataFrame, last: bool, progress: Callable[[int], None]
    ) -> pl.DataFrame:
        self.rows += len(ids)
        places, answers, known = [], [], []
        for group, rows in self._groups(fields):
            start, found, labels = self._feeder(group).push(fields[:, rows], self.labels, last, progress)
            places.append(start if isinstance(rows, slice) else rows[start:])
            answers.append(found)
            known.append(labels)
        self._ids.keep(self._held_keys())
        if isinstance(places[0], int):
            return self._results(ids[places[0] :], answers[0], known[0])
        order: Array = np.argsort(np.hstack(places))
        return self._results(
            ids[np.hstack(places)[order]], np.concatenate(answers)[order], np.concatenate(known)[order]
        )

    def _results(self, ids: pl.DataFrame, answers: Floats, known: Floats) -> pl.DataFrame:
        rows = self.runtime.started.results.frame(ids, answers, known)
        if self.keeps_labels and "lower" in rows:
            return rows.with_columns(pl.Series("label", known, nan_to_null=True))
        return rows

    def check_warmup(self) -> None:
        """Refuse a replay whose warm-up has left no rows, or found no usable one."""
        assert self.header is not None
        if not any(feeder.rows for feeder in self.feeders.values()):
            raise InputError(
                f"the warm-up leaves nothing of the log's {self.rows:,} rows; choose a smaller one"
            )
        if (
            not len(self.labels.matched)
            and not self.header.role("label")
            and self.runtime.summary()["warming_up"]
        ):
            self.header.require("label", "or give labels apart, with --labels")
        warmed = [feeder for feeder in self.feeders.values() if feeder.warmed]
        if warmed and not any(feeder.calibrated for feeder in warmed):
            reasons = self.runtime.summary()["rejected_reasons"]
            advice = self._advice or self.few_join() or ""
            raise InputError(
                f"none of the warm-up rows is usable; set aside were {reasons}. {advice}".strip()
            )

    def export(self) -> dict[str, Any]:
        feeders = {str(group): feeder.export() for group, feeder in self.feeders.items()}
        return {
            "monitor": self.runtime.export(),
            "rows": self.rows,
            "calibration": self._calibration,
            "label_delay": str(self._delay) if self._delay.rows or self._delay.seconds >= 0 else None,
            "feeders": feeders,
            "ids": self._ids.export(),
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self.rows, self._calibration = saved["rows"], saved["calibration"]
        if "ids" in saved:  # release 0.1.0 kept none
            self._ids.restore(saved["ids"])
        for group, state in saved["feeders"].items():
            self._feeder(int(group)).restore(state)
