"""`cpmon.replay`."""

import contextlib
import os
import tempfile
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import polars as pl

from cpmon.inputs.tables import Rows
from cpmon.logs.output import write_table
from cpmon.monitor import Monitor, monitor_of
from cpmon.replays.folder import Folder
from cpmon.replays.replayer import Progress, Replayer
from cpmon.replays.run import OutOfOrder


@dataclass(frozen=True)
class Replay:
    """The outcome of `replay`."""

    rows: pl.DataFrame
    """The result columns and `covered`, for each prediction after the warm-up, in event order."""
    summary: dict[str, Any]
    monitor: Monitor
    """The monitor as the last event left it."""


def replay(
    log: Rows | None = None,
    *,
    labels: Rows | None = None,
    calibration: Rows | None = None,
    warmup: int | None = None,
    label_delay: int | str | timedelta | None = None,
    format: str | None = None,
    reading: dict[str, Any] | None = None,
    state: str | os.PathLike[str] | None = None,
    retire: Any = None,
    recalibrate: bool = False,
    out: str | os.PathLike[str] | None = None,
    keep_rows: bool = True,
    progress: Progress | None = None,
    **settings: Any,
) -> Replay:
    """Run a log through a monitor, in the order of its timestamps if it has any. `settings` are those of `Monitor`.

    `log`, `labels` and `calibration` are rows or paths; `format` and `reading` say how files are read. The first
    `warmup` rows calibrate, unless `calibration` is given. Each label is revealed after `label_delay`, a number of
    predictions or a duration, and not before its `label_timestamp`.

    With a `state` folder the monitor goes on from the last run, and takes only rows that it has not seen. After
    them it can `retire` a version or a list of them, and `recalibrate`; such a run needs no log.

    Result rows are written to `out`; without `keep_rows`, a log in time order needs little memory, however long
    it is. `progress` is told the rows done and their total, or 0 where that is not known.

    >>> log = {"prediction": [0] * 21, "label": [*range(1, 20), 18, 19]}
    >>> replay(log, warmup=19, method="split").rows["covered"].to_list()
    [True, False]
    """
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(Folder.open(Path(state))) if state else None
        spool = (
            None
            if keep_rows or out is None
            else Path(stack.enter_context(tempfile.TemporaryDirectory(dir=Path(out).parent)))
        )
        for whole in (folder is not None, True):
            replayer = Replayer(
                folder,
                labels=labels,
                calibration=calibration,
                warmup=warmup,
                label_delay=label_delay,
                format=format,
                reading=reading,
                retire=retire,
                recalibrate=recalibrate,
                **settings,
            )
            with contextlib.suppress(OutOfOrder):
                chunks = replayer.rows([log], whole, progress)
                parts = [_kept(rows, keep_rows, spool, place) for place, rows in enumerate(chunks)]
                break
        rows = pl.concat(parts, how="diagonal_relaxed")
        if out is not None:
            write_table(rows, Path(out))
        return Replay(
            (rows if keep_rows else rows.clear()).collect(), replayer.summary(), monitor_of(replayer.runtime)
        )


def _kept(rows: pl.DataFrame, keep: bool, spool: Path | None, place: int) -> pl.LazyFrame:
    if spool is None:
        return (rows if keep else rows.clear()).lazy()
    rows.write_parquet(spool / f"{place}.parquet", compression="lz4")
    return pl.scan_parquet(spool / f"{place}.parquet", glob=False)
