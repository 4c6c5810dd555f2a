"""Replays a log through a monitor, as if its rows and labels arrived one by one."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import polars as pl

from cpmon.engine.events import KEY, LABEL, LABEL_TIME, TIME, gather
from cpmon.engine.jit import Array, Floats, Ints, kernel
from cpmon.engine.quantiles import REACH, scores_needed
from cpmon.errors import InputError
from cpmon.logs import cells, schedule
from cpmon.logs.columns import Header
from cpmon.logs.files import Reader
from cpmon.logs.tables import Rows
from cpmon.monitor import Monitor
from cpmon.regime.audit import CELLS, HIT, NOT_JUDGED, OWN, ROW, SERVED_ALREADY

USUAL_WARMUP = 1000


@dataclass(frozen=True)
class Replay:
    """The outcome of `replay`."""

    rows: pl.DataFrame
    """The result columns and `covered`, for each prediction after the warm-up, in event order."""
    summary: dict[str, Any]
    monitor: Monitor
    """The monitor as the last event left it."""


def replay(
    log: Rows,
    *,
    labels: Rows | None = None,
    calibration: Rows | None = None,
    warmup: int | None = None,
    label_delay: int | str | None = None,
    format: str | None = None,
    reading: dict[str, Any] | None = None,
    progress: Callable[[int, int], None] | None = None,
    **settings: Any,
) -> Replay:
    """Run a log through a new monitor, in the order of its timestamps if it has any.

    `log`, `labels` and `calibration` are rows or paths. The first `warmup` rows calibrate, unless `calibration`
    is given. Each label is revealed after `label_delay` further predictions, and not before its
    `label_timestamp`. `progress` is told the events done and their total. `settings` are those of `Monitor`.

    >>> log = {"prediction": [0] * 21, "label": [*range(1, 20), 18, 19]}
    >>> replay(log, warmup=19, method="split").rows["covered"].to_list()
    [True, False]
    """
    label_delay = int(label_delay) if isinstance(label_delay, str) else label_delay
    for name, count in (("warmup", warmup), ("label_delay", label_delay)):
        if count is not None and not (isinstance(count, int | np.integer) and count >= 0):
            raise InputError(f"{name} must be a whole number of rows, 0 or more, but it is {count!r}")
    if warmup and calibration is not None:
        raise InputError("give either a warm-up or calibration rows, not both")
    monitor = Monitor(**{"max_age_days": None, "max_pending": 10**9} | settings)
    reader = Reader(monitor.config, format, reading)
    frame = pl.concat(reader.predictions(log))
    if not len(frame):
        raise InputError("the log has no rows")
    header = Header(frame.columns, monitor.config)
    header.check_renamed("id", "timestamp", "lower", "upper", "set", *(["label"] if labels is None else []))
    if calibration is not None and not monitor.calibrate(pl.concat(reader.predictions(calibration))).accepted:
        raise InputError(f"no calibration row is usable: {monitor.status()['rejected_reasons']}")

    fields, ids = _predictions(monitor, frame, header)
    assert monitor.binding is not None
    layout, total = monitor.binding.layout, len(frame)
    lone, owner = np.zeros((layout.width, 0)), np.zeros(0, np.int64)
    if labels is not None:
        lone = layout.read_labels(pl.concat(reader.labels(labels)))
        lone = lone[:, schedule.is_event(lone)]
        owner = schedule.owners(fields, lone)

    known = _first_labels(fields, lone, owner)
    chosen = warmup is None and calibration is None and layout.forecasts
    start = _usual_warmup(fields, known, monitor.config.alpha) if chosen else int(warmup or 0)
    if start >= total:
        raise InputError(
            f"a warm-up of {start:,} rows leaves nothing of the log's {total:,}; choose a smaller one"
        )
    if start:
        _calibrate(monitor, fields[:, :start], known[:start], header)
        later = (owner < 0) | (owner >= start)
        lone, owner = lone[:, later], owner[later]

    fields = np.hstack([fields, lone]) if len(owner) else fields
    order = schedule.event_order(fields, start, total, owner, int(label_delay or 0))
    rows = _run(monitor, fields, order, ids[start:], progress)

    timed = not np.isnan(fields[LABEL_TIME]).all() and not np.isnan(fields[TIME]).all()
    summary = monitor.status() | {"warmup": start, "unused_columns": layout.unused(header)}
    summary["best_case"] = layout.forecasts and label_delay is None and not timed
    summary["notes"] += _notes(summary, chosen)
    return Replay(rows, summary, monitor)


def _predictions(monitor: Monitor, frame: pl.DataFrame, header: Header) -> tuple[Floats, pl.Series]:
    """Return the log's fields and ids in time order. The id defaults to the row number."""
    column = header.role("id")
    ids = frame[column] if column else pl.int_range(len(frame), eager=True)
    fields = monitor.read(frame if column else frame.with_columns(ids.alias(monitor.config.id)))
    if len(unnamed := np.flatnonzero(np.isnan(fields[KEY]))):
        # A row whose id is null needs a key for its own label, and one that no real id has.
        fields[KEY : KEY + 2, unnamed] = cells.keys("\0" + pl.Series(unnamed).cast(pl.String)).T
    order = schedule.time_order(fields)
    return (fields, ids) if order is None else (fields.take(order, axis=1), ids.gather(order))


def _first_labels(fields: Floats, lone: Floats, owner: Ints) -> Floats:
    """Return each row's label, from the row itself or else the first lone one for it."""
    if not len(owner):
        return fields[LABEL]
    usable = np.flatnonzero((owner >= 0) & np.isfinite(lone[LABEL]))
    usable = usable[np.argsort(lone[LABEL_TIME, usable], kind="stable")]
    rows, first = np.unique(owner[usable], return_index=True)
    known = fields[LABEL].copy()
    known[rows] = np.where(np.isnan(known[rows]), lone[LABEL, usable[first]], known[rows])
    return known


def _usual_warmup(fields: Floats, known: Floats, alpha: float) -> int:
    """Return the rows that hold the first 1,000 labels, or a quarter of a short log's. No timestamp is split."""
    labelled, needed = np.flatnonzero(~np.isnan(known)), scores_needed(Fraction(repr(alpha)))
    wanted = max(min(max(USUAL_WARMUP, 10 * needed), len(labelled) // 4), min(needed, len(labelled) // 2))
    if not wanted:
        return 0
    rows = int(labelled[wanted - 1]) + 1
    if (times := schedule.clock(fields[TIME])) is not None:
        whole = int(np.searchsorted(times, times[rows - 1], side="right"))
        rows = whole if whole <= len(times) // 2 else rows
    return rows


def _calibrate(monitor: Monitor, fields: Floats, labels: Floats, header: Header) -> None:
    fields = fields.copy()
    fields[LABEL] = labels
    receipt = monitor.calibrate_fields(fields)
    if not receipt.accepted:
        if np.isnan(labels).all() and "bad_prediction" not in receipt.reasons:
            header.require("label", "or give labels apart, with --labels")
        raise InputError(f"none of the {len(labels):,} warm-up rows is usable: {receipt.reasons}")


def _run(
    monitor: Monitor, fields: Floats, order: Ints, ids: pl.Series, progress: Callable[[int, int], None] | None
) -> pl.DataFrame:
    assert monitor.binding is not None
    layout = monitor.binding.layout
    answers = np.empty((len(ids), CELLS + layout.cells))
    marks = np.full(len(ids) + 1, NOT_JUDGED, np.int8)
    done, step = 0, 4 * REACH
    for first in range(0, len(order), step):
        fed = monitor.feed(gather(fields, order[first : first + step]))
        answers[done : done + len(fed.answers)] = fed.answers
        done += len(fed.answers)
        _mark(marks, fed.block.row, fed.marks, OWN if layout.forecasts else SERVED_ALREADY)
        if progress:
            progress(min(first + step, len(order)), len(order))

    marks = marks[np.nan_to_num(answers[:, ROW], nan=-1).astype(np.int64)]
    covered = pl.when(pl.Series(marks != NOT_JUDGED)).then(pl.Series(marks & HIT == HIT))
    return monitor.binding.results.frame(ids, answers).with_columns(covered=covered)


@kernel
def _mark(by_row: Array, row: Ints, marks: Array, method: int) -> None:
    for i in range(len(row)):
        by_row[row[i]] = max(by_row[row[i]], marks[i, method])


def _notes(summary: dict[str, Any], chosen: bool) -> list[str]:
    notes = []
    if chosen and summary["warmup"]:
        notes.append(
            f"The first {summary['warmup']:,} rows calibrate; choose otherwise with --warmup or --calibration."
        )
    if summary["best_case"]:
        notes.append(
            "Labels were revealed at once, so the adaptive figures are a best case; "
            "give label_timestamp or --label-delay for the real ones."
        )
    if summary["waiting_labels"]:
        notes.append(f"{summary['waiting_labels']:,} labels match no prediction's id.")
    if unused := summary["unused_columns"]:
        notes.append(
            f"Left out: {', '.join(unused[:20])}{', ...' * (len(unused) > 20)}. Name features with --features."
        )
    return notes
