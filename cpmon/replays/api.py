"""`cpmon.replay`."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from cpmon.errors import InputError
from cpmon.logs.columns import Header
from cpmon.logs.files import Reader
from cpmon.logs.output import write_table
from cpmon.logs.tables import Rows
from cpmon.monitor import Monitor
from cpmon.replays.folder import Folder
from cpmon.replays.run import OutOfOrder, Run
from cpmon.replays.schedule import Delay

CHUNK = 2**22
"""Chunks are gathered up to about this many cells. A log that is no larger is seen whole."""

Progress = Callable[[int, int], None]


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
    label_delay: int | str | timedelta | None = None,
    format: str | None = None,
    reading: dict[str, Any] | None = None,
    state: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    keep_rows: bool = True,
    progress: Progress | None = None,
    **settings: Any,
) -> Replay:
    """Run a log through a monitor, in the order of its timestamps if it has any. `settings` are those of `Monitor`.

    `log`, `labels` and `calibration` are rows or paths; `format` and `reading` say how files are read. The first
    `warmup` rows calibrate, unless `calibration` is given. Each label is revealed after `label_delay`, a number of
    predictions or a duration, and not before its `label_timestamp`.

    With a `state` folder the monitor goes on from the last run, and takes only rows that it has not seen. Result
    rows are written to `out`; without `keep_rows`, a log in time order needs little memory, however long it is.
    `progress` is told the rows done and their total, or 0 where that is not known.

    >>> log = {"prediction": [0] * 21, "label": [*range(1, 20), 18, 19]}
    >>> replay(log, warmup=19, method="split").rows["covered"].to_list()
    [True, False]
    """
    if warmup is not None and not (isinstance(warmup, int | np.integer) and warmup >= 0):
        raise InputError(f"warmup must be a whole number of rows, 0 or more, but it is {warmup!r}")
    if warmup and calibration is not None:
        raise InputError("give either a warm-up or calibration rows, not both")
    delay = Delay.read(label_delay)

    with contextlib.ExitStack() as stack:
        folder = state and stack.enter_context(Folder.open(Path(state)))
        spool = (
            None
            if keep_rows or out is None
            else Path(stack.enter_context(tempfile.TemporaryDirectory(dir=Path(out).parent)))
        )
        for whole in (folder is not None, True):
            monitor = _monitor(settings, folder.saved if folder else None)
            reader = Reader(monitor.config, format, reading)
            run = Run(
                monitor, 0 if calibration is not None else None if warmup is None else int(warmup), delay
            )
            if folder and folder.saved:
                run.restore(folder.saved)
            if calibration is not None:
                run.calibrate(pl.concat(reader.predictions(calibration)))
            run.expect_labels(() if labels is None else reader.labels(labels))
            with contextlib.suppress(OutOfOrder):
                chunks = _chunks(reader.predictions(log), whole)
                parts = [
                    _kept(rows, keep_rows, spool, place)
                    for place, rows in enumerate(_rows(run, chunks, folder or None, labels is None, progress))
                ]
                break
        run.finish()
        if not folder:
            run.check_warmup()
        rows = pl.concat(parts, how="diagonal_relaxed")
        if out is not None:
            write_table(rows, Path(out))
        monitor.reasons.update(reader.rejected)
        summary = _summary(
            run, warmup is None and calibration is None, label_delay is None, reader.notes
        )
        return Replay((rows if keep_rows else rows.clear()).collect(), summary, monitor)


def _monitor(settings: dict[str, Any], saved: dict[str, Any] | None) -> Monitor:
    if saved is None:
        return Monitor(**{"max_age_days": None} | settings)
    given = {key: value for key, value in settings.items() if value is not None}
    code = {key: option for key, option in given.get("options", {}).items() if callable(option)}
    monitor = Monitor.resume(saved["monitor"], options=code, plugins=given.pop("plugins", ()))
    monitor.adjust(**given)
    return monitor


def _chunks(frames: Iterable[pl.DataFrame], whole: bool) -> Iterator[tuple[pl.DataFrame, bool]]:
    """Gather small chunks, or all of them. Yields each with whether it is the last."""
    gathered: list[pl.DataFrame] = []
    cells = 0
    for frame in frames:
        if cells >= CHUNK and len(frame) and not whole:
            yield pl.concat(gathered), False
            gathered, cells = [], 0
        gathered.append(frame)
        cells += len(frame) * frame.width
    yield pl.concat(gathered) if gathered else pl.DataFrame(), True


def _rows(
    run: Run,
    chunks: Iterator[tuple[pl.DataFrame, bool]],
    folder: Folder | None,
    own_labels: bool,
    progress: Progress | None,
) -> Iterator[pl.DataFrame]:
    done = total = 0

    def advance(rows: int) -> None:
        nonlocal done
        done += rows
        if progress:
            progress(done, total)

    for frame, last in chunks:
        if not (len(frame) or (folder and folder.saved and frame.width)):
            raise InputError("the log has no rows")
        renamed = ("timestamp", "label_timestamp", "label") * own_labels
        Header(frame.columns, run.monitor.config).check_renamed(
            "timestamp", "lower", "upper", "set", "model_version", *renamed
        )
        total = done + len(frame) if last else 0
        yield run.resume(frame, folder, advance) if folder else run.push(frame, last, advance)


def _kept(rows: pl.DataFrame, keep: bool, spool: Path | None, place: int) -> pl.LazyFrame:
    if spool is None:
        return (rows if keep else rows.clear()).lazy()
    rows.write_parquet(spool / f"{place}.parquet", compression="lz4")
    return pl.scan_parquet(spool / f"{place}.parquet", glob=False)


def _summary(run: Run, usual: bool, at_once: bool, notes: list[str]) -> dict[str, Any]:
    assert run.header is not None
    summary, layout = run.monitor.status(), run.monitor.bound.layout
    summary["warmup"] = warmed = max(feeder.warmed for feeder in run.feeders.values())
    summary["unused_columns"] = unused = layout.unused(run.header)
    summary["best_case"] = layout.forecasts and at_once and not run.timed
    summary["warnings"] = [warning] if (warning := run.few_join()) else []
    notes = [*summary["notes"], *notes]
    if usual and warmed:
        each = " of each group, at the most," if layout.config.by else ""
        notes.append(
            f"The first {warmed:,} rows{each} calibrate; choose otherwise with --warmup or --calibration."
        )
    if summary["best_case"]:
        notes.append(
            "Labels were revealed at once, so the adaptive figures are a best case; "
            "give label_timestamp or --label-delay for the real ones."
        )
    if summary["waiting_labels"] and not warning:
        notes.append(f"{summary['waiting_labels']:,} labels match no prediction's id.")
    if unused:
        notes.append(
            f"Left out: {', '.join(unused[:20])}{', ...' * (len(unused) > 20)}. Name features with --features."
        )
    return summary | {"notes": notes}
